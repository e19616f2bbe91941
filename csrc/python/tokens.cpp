// Bindings of corpora and rows.
#include "base/errors.h"
#include "python/binding.h"
#include "tokens/rows.h"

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
      .def(py::init<uint32_t, uint32_t, uint32_t, bool>(), py::arg("shortest"), py::arg("longest"),
           py::arg("min_completion"), py::arg("masked"));

  py::class_<Rows, std::shared_ptr<Rows>>(module, "Rows")
      .def_property_readonly("size", &Rows::size)
      .def_property_readonly("num_tokens", &Rows::num_tokens)
      .def_property_readonly("lengths_hash", &Rows::lengths_hash)
      .def("blocks",
           [](const Rows& rows) {
             return make_without_gil(
                 [&] { return BlockList{std::make_shared<Blocks>(rows.blocks(poll_signals))}; });
           })
      .def("pieces", [](const Rows& rows, uint64_t row) {
        require(row < rows.size(), "row number out of range");
        std::vector<RowPart> pieces;
        without_gil([&] {
          Reader reader;
          rows.locate(reader, row, pieces);
        });
        std::vector<std::pair<uint64_t, uint64_t>> ranges;
        for (const RowPart& piece : pieces)
          ranges.emplace_back(piece.tokens.start, piece.tokens.count);
        return ranges;
      });
  module.def("windows", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id,
                           bool across) { return make_windows(corpus, {length, pad_id}, across); });
  module.def("padded", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id,
                          bool split, uint64_t min_length, uint32_t trim, const Prompt& prompt) {
    return make_without_gil([&] {
      return make_padded(corpus, {length, pad_id, trim, prompt}, split, min_length, poll_signals);
    });
  });
  module.def("packed", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id) {
    return make_without_gil([&] { return make_packed(corpus, {length, pad_id}, poll_signals); });
  });
}

}  // namespace

void bind_corpus(py::module_& module) {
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
      .def_property_readonly("width", &Corpus::width)
      .def("file_starts", &Corpus::file_starts)
      .def("place_of", &Corpus::place_of)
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
      .def("with_indexes", &Corpus::with_indexes)
      .def("select", [](const Corpus& corpus, const Numbers& firsts, const Numbers& counts) {
        require(firsts.size() == counts.size(), "each range needs a start and a count");
        std::vector<Range> kept(firsts.size());
        for (size_t i = 0; i < kept.size(); ++i) kept[i] = {firsts.data()[i], counts.data()[i]};
        return make_without_gil([&] { return std::make_shared<Corpus>(corpus.select(kept)); });
      });
  bind_rows(module);
}

}  // namespace torchshards
