// Bindings of corpora, their rows and batches of those.
#include "base/errors.h"
#include "python/binding.h"
#include "tokens/collator.h"

namespace torchshards {
namespace {

py::array read_tokens(const Corpus& corpus, uint64_t start, uint64_t count) {
  require(count <= corpus.num_tokens(), "more tokens than the corpus holds");
  py::array tokens(py::dtype(corpus.width() == 2 ? "<u2" : "<u4"),
                   py::array::ShapeContainer{count});
  auto* out = static_cast<uint8_t*>(tokens.mutable_data());
  without_gil([&] {
    constexpr uint64_t kChunk = 1 << 22;
    for (uint64_t done = 0; done < count; done += kChunk) {
      if (done) poll_signals();
      Reader reader;
      corpus.advise(reader, {start + done, std::min(2 * kChunk, count - done)});
      corpus.copy(reader, {start + done, std::min(kChunk, count - done)},
                  out + done * corpus.width(), corpus.width());
    }
  });
  return tokens;
}

Numbers read_document_starts(const Corpus& corpus, uint64_t first, uint64_t count) {
  require(count <= corpus.num_documents(), "more documents than the corpus holds");
  Numbers starts(static_cast<py::ssize_t>(count + 1));
  uint64_t* out = starts.mutable_data();
  without_gil([&] {
    Reader reader;
    corpus.advise_index(reader, {first, count});
    corpus.document_starts(reader, {first, count}, out);
  });
  return starts;
}

// An empty checksum stands for none.
std::vector<Shard> with_checksums(std::vector<Shard> shards,
                                  const std::vector<std::string>& sha256s) {
  require(shards.size() == sha256s.size(), "each shard needs an entry");
  const auto intact_bytes = std::make_shared<std::atomic<uint64_t>>(0);
  for (size_t number = 0; number < shards.size(); ++number) {
    if (!sha256s[number].empty()) shards[number].set_sha256(sha256s[number], intact_bytes);
  }
  return shards;
}

void bind_rows(py::module_& module) {
  py::class_<Prompt>(module, "Prompt")
      .def(py::init<uint32_t, uint32_t, uint32_t, bool, bool>(), py::arg("shortest"),
           py::arg("longest"), py::arg("min_completion"), py::arg("masked"),
           py::arg("is_drawn_within_row") = false);

  py::class_<Rows, std::shared_ptr<Rows>>(module, "Rows")
      .def_property_readonly("size", &Rows::size)
      .def_property_readonly("num_tokens", &Rows::num_tokens)
      .def_property_readonly("lengths_hash", &Rows::lengths_hash)
      .def("blocks", [](const Rows& rows) {
        return make_without_gil(
            [&] { return BlockList{std::make_shared<Blocks>(rows.blocks(poll_signals))}; });
      });
  module.def("shuffled_windows", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id,
                                    uint32_t strip_tokens) {
    return make_shuffled_windows(corpus, {length, pad_id}, strip_tokens);
  });
  module.def("windows", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id,
                           bool across) { return make_windows(corpus, {length, pad_id}, across); });

  py::enum_<RowRule::Overflow>(module, "Overflow")
      .value("truncate", RowRule::Overflow::kTruncate)
      .value("split", RowRule::Overflow::kSplit)
      .value("pack", RowRule::Overflow::kPack);
  py::class_<RowRule>(module, "RowRule")
      .def(py::init<uint32_t, RowRule::Overflow, uint64_t, uint32_t, uint32_t>());
  module.attr("ROW_PLAN_VERSION") = kRowPlanVersion;
  module.def("write_row_plan",
             [](const Corpus& corpus, const RowRule& rule, const py::function& write) {
               without_gil([&] { write_row_plan(corpus, rule, poll_signals, writing_to(write)); });
             });
  module.def("listed_rows", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id,
                               const Numbers& bounds) {
    return make_listed_rows(std::move(corpus), {length, pad_id}, to_vector(bounds));
  });
  module.def("planned_rows", [](std::shared_ptr<Corpus> corpus, const RowRule& rule,
                                std::shared_ptr<File> plan, int64_t pad_id, uint32_t trim,
                                const Prompt& prompt, bool predicts_across_splits, bool keeps_eos) {
    return make_without_gil([&] {
      return make_planned_rows(
          corpus, {rule.length, pad_id, trim, prompt, predicts_across_splits, keeps_eos}, rule,
          plan);
    });
  });
}

py::array_t<uint8_t> narrow_bytes(const Sources& sources, size_t source, uint64_t start,
                                  uint32_t count) {
  py::array_t<uint8_t> bytes(py::ssize_t{count} * sources.token_bytes);
  uint8_t* out = bytes.mutable_data();
  without_gil([&] { sources.copy_narrow(source, {start, count}, out); });
  return bytes;
}

// Each row of the step: its source, its number, and the start and count of each of its parts.
auto rows_of_step(const Sources& sources, const Schedule& schedule, uint64_t step) {
  using Parts = std::vector<std::pair<uint64_t, uint64_t>>;
  std::vector<std::tuple<uint32_t, uint64_t, Parts>> found;
  without_gil([&] {
    Draws draws;
    schedule.draw(step, draws);
    RowFinder finder;
    for (size_t number = 0; number < draws.rows.size(); ++number) {
      const Draw draw = draws[number];
      const Rows& rows = *sources.rows.at(draw.source);
      require(draw.row < rows.size(), "row number out of range");
      std::vector<RowPart> parts;
      rows.locate(finder, draw, parts);
      Parts ranges;
      for (const RowPart& part : parts) ranges.emplace_back(part.tokens.start, part.tokens.count);
      found.emplace_back(draw.source, draw.row, std::move(ranges));
    }
  });
  return found;
}

py::array_t<int64_t> fetch(Fetcher& fetcher, const Numbers& sources, const Numbers& ids,
                           const Numbers& keys) {
  require(sources.size() == ids.size() && keys.size() == ids.size(),
          "each row needs a source and a key");
  const Draws draws{to_vector(ids),
                    to_vector(keys),
                    {sources.data(), sources.data() + sources.size()},
                    std::vector<const Tracks*>(ids.size())};
  py::array_t<int64_t> rows({ids.size(), py::ssize_t{fetcher.length()}});
  int64_t* out = rows.mutable_data();
  without_gil([&] { fetcher.fetch(draws, out); });
  return rows;
}

Request make_token_request(std::shared_ptr<Sources> sources, const std::vector<std::string>& fields,
                           uint32_t batch_size, bool mask_boundaries, uint32_t max_segments,
                           uint64_t fetch_ahead_bytes, bool narrow, bool resident,
                           const std::vector<std::shared_ptr<Exclusions>>& exclusions,
                           std::vector<bool> in_chunks, uint64_t chunk_memory) {
  TokenSpec spec{std::move(sources), batch_size};
  spec.mask_boundaries = mask_boundaries;
  spec.max_segments = max_segments;
  spec.fetch_ahead_bytes = fetch_ahead_bytes;
  spec.resident = resident;
  spec.in_chunks = std::move(in_chunks);
  spec.chunk_memory = chunk_memory;
  spec.exclusions.assign(exclusions.begin(), exclusions.end());
  return narrow ? narrow_token_request(spec, fields) : token_request(spec, fields);
}

// The name, type, Per and need of document boundaries of each field, in the kernel's order.
py::list list_token_fields() {
  py::list fields;
  for (const FieldInfo& field : kFields) {
    fields.append(py::make_tuple(field.name, field.dtype, field.per, field.needs_boundaries));
  }
  return fields;
}

void bind_batches(py::module_& module) {
  py::enum_<Per>(module, "Per")
      .value("token", Per::kToken)
      .value("row", Per::kRow)
      .value("segment", Per::kSegment)
      .value("batch", Per::kBatch);
  py::class_<Exclusions, std::shared_ptr<Exclusions>>(module, "Exclusions")
      .def(py::init([](const Corpus& corpus, const Numbers& documents) {
        const std::vector<uint64_t> numbers = to_vector(documents);
        return make_without_gil([&] { return std::make_shared<Exclusions>(corpus, numbers); });
      }));
  module.def("token_fields", list_token_fields);
  py::class_<Sources, std::shared_ptr<Sources>>(module, "Sources")
      .def(py::init([](const std::vector<std::shared_ptr<Rows>>& rows,
                       std::vector<uint32_t> largest_ids, uint32_t length) {
             return std::make_shared<Sources>(
                 std::vector<std::shared_ptr<const Rows>>(rows.begin(), rows.end()),
                 std::move(largest_ids), length);
           }),
           py::arg("rows"), py::arg("largest_ids") = std::vector<uint32_t>(), py::arg("length") = 0)
      .def("rows_of_step", rows_of_step)
      .def("narrow_bytes", narrow_bytes);
  module.def("token_request", make_token_request, py::arg("sources"), py::arg("fields"),
             py::arg("batch_size"), py::arg("mask_boundaries"), py::arg("max_segments"),
             py::arg("fetch_ahead_bytes"), py::arg("narrow"), py::arg("resident"),
             py::arg("exclusions") = py::list(), py::arg("in_chunks") = py::list(),
             py::arg("chunk_memory") = 0);
  py::class_<Fetcher>(module, "Fetcher")
      .def(py::init([](std::shared_ptr<Sources> sources) {
        require(sources != nullptr, "a fetcher needs rows");
        return std::make_unique<Fetcher>(std::move(sources));
      }))
      .def("fetch", fetch);
}

}  // namespace

void bind_tokens(py::module_& module) {
  module.def("with_checksums", with_checksums);
  py::class_<Corpus, std::shared_ptr<Corpus>>(module, "Corpus")
      .def(py::init([](std::vector<Shard> shards, std::optional<uint32_t> separator, bool first) {
        return std::make_shared<Corpus>(
            std::move(shards),
            separator ? std::optional(Separator{*separator, first}) : std::nullopt);
      }))
      .def_property_readonly("num_tokens", &Corpus::num_tokens)
      .def_property_readonly("num_documents", &Corpus::num_documents)
      .def_property_readonly("has_index", &Corpus::has_index)
      .def_property_readonly(
          "is_in_stored_order",
          [](const Corpus& corpus) { return !corpus.selection() || corpus.selection()->ascends(); })
      .def_property_readonly("width", &Corpus::width)
      .def("place_of", &Corpus::place_of)
      .def("stored_position", &Corpus::stored_position)
      .def("document_at",
           [](const Corpus& corpus, uint64_t position) {
             return make_without_gil([&] {
               Reader reader;
               return corpus.document_at(reader, position);
             });
           })
      .def("tokens", read_tokens)
      .def("document_starts", read_document_starts)
      .def("indexed",
           [](const Corpus& corpus) {
             return make_without_gil(
                 [&] { return std::make_shared<Corpus>(corpus.indexed(poll_signals)); });
           })
      .def("write_ends",
           [](const Corpus& corpus, size_t shard, const py::function& write) {
             uint64_t count = 0;
             without_gil([&] {
               corpus.find_ends(shard, poll_signals, [&](const std::vector<uint64_t>& ends) {
                 writing_to(write)(ends.data(), ends.size() * sizeof(uint64_t));
                 count += ends.size();
               });
             });
             return count;
           })
      .def("with_indexes", &Corpus::with_indexes)
      .def_property_readonly("has_loss_masks", &Corpus::has_loss_masks)
      .def_property_readonly("first_documents", &Corpus::first_documents);
  bind_rows(module);
  bind_batches(module);
}

}  // namespace torchshards
