#include "tokens/collator.h"

#include "tokens/previewing.h"

namespace torchshards {
namespace {

// A pipeline's thread keeps many mappings at hand, because the shared cache of them takes a lock.
constexpr int kThreadMappingBits = 10, kFetcherMappingBits = 5;

// Counts the targets of any rank's rows. As for a resident corpus, it stages them with no token.
class TargetCounter {
 public:
  explicit TargetCounter(const TokenSpec& spec)
      : spec_(for_counting(spec)), stager_(spec_, kThreadMappingBits) {}

  int64_t count(const Draws& draws) {
    stager_.stage(draws, nullptr);
    return stager_.batch_number(kNumTargets);
  }

 private:
  static TokenSpec for_counting(TokenSpec spec) {
    spec.fields = {};
    spec.fields[kNumTargets] = spec.resident = true;
    spec.validate();
    return spec;
  }

  const TokenSpec spec_;
  Stager stager_;
};

class TokenCollator : public Collator {
 public:
  explicit TokenCollator(const TokenSpec& spec) : spec_(spec), stager_(spec_, kThreadMappingBits) {
    advise_disk_only();
  }

  void advise(const Draws& draws, const Advice& advice) final {
    stager_.reader().set_advice(advice);
    try {
      advise_rows(spec_, stager_.finder(), draws);
    } catch (...) {
      advise_disk_only();
      throw;
    }
    advise_disk_only();
  }

  std::vector<uint64_t> costs_of(const Draws& draws) final {
    return attention_costs(*spec_.sources, stager_.finder(), draws);
  }

  int64_t count_targets(const Draws& draws) final {
    if (!counter_) counter_ = std::make_unique<TargetCounter>(spec_);
    return counter_->count(draws);
  }

 protected:
  const TokenSpec spec_;
  Stager stager_;

 private:
  // Fetching pieces is left to PieceFetchAhead, which keeps to a budget.
  void advise_disk_only() { stager_.reader().set_advice(Advice::for_disk_only()); }

  std::unique_ptr<TargetCounter> counter_;
};

// Expands the fields on the CPU. Output n is the field `fields[n]`.
class ExpandingCollator final : public TokenCollator {
 public:
  ExpandingCollator(const TokenSpec& spec, std::vector<Field> fields)
      : TokenCollator(spec), fields_(std::move(fields)) {}

  void collate(const Draws& draws, Step& step) override {
    const uint64_t rows = spec_.batch_size, length = spec_.sources->length;
    Outputs out = {};
    for (size_t output = 0; output < fields_.size(); ++output) {
      const Field field = fields_[output];
      if (kFields[field].per == Per::kToken) {
        out.fields[field] = step.allocate(output, {rows, length});
      } else if (kFields[field].per == Per::kRow) {
        out.fields[field] = step.allocate(output, {rows});
      }
    }
    scratch_.resize(spec_.max_token_bytes() / sizeof(uint32_t) + 1);
    const Batch batch = stager_.stage(draws, scratch_.data(), &out);

    // The width and the number of segments are known only now.
    for (size_t output = 0; output < fields_.size(); ++output) {
      const Field field = fields_[output];
      const uint64_t width = batch.width, entries = batch.num_segments + 1;
      if (kFields[field].per == Per::kToken && width != length) {
        step.resize(output, {rows, width});
      } else if (field == kCuSeqlens) {
        auto* cu_seqlens = static_cast<int32_t*>(step.allocate(output, {entries}));
        std::copy_n(batch.segment_starts, entries, cu_seqlens);
      } else if (kFields[field].per == Per::kBatch) {
        step.value(output).number = stager_.batch_number(field);
      }
    }
  }

 private:
  const std::vector<Field> fields_;
  std::vector<uint32_t> scratch_;
};

// The fields that the host computes, even where a device writes the others.
std::vector<Field> batch_numbers_in(const TokenSpec& spec) {
  std::vector<Field> fields;
  for (Field field = 0; field < kFieldCount; ++field) {
    if (spec.fields[field] && kFields[field].per == Per::kBatch) fields.push_back(field);
  }
  return fields;
}

// Its outputs are the staged bytes, and then batch_numbers_in().
class NarrowCollator final : public TokenCollator {
 public:
  static constexpr size_t kStagedOutput = 0;

  using TokenCollator::TokenCollator;

  void collate(const Draws& draws, Step& step) override {
    const Batch batch =
        stager_.stage(draws, step.allocate(kStagedOutput, {spec_.max_token_bytes()}));
    const TableOffsets tables = stager_.table_offsets();
    stager_.append_tables(step.resize(kStagedOutput, {tables.end}));
    step.sizes = {uint64_t(batch.width), uint64_t(batch.num_segments),  tables.rows, tables.spans,
                  tables.segment_starts, batch.flags ? tables.flags : 0};
    for (size_t i = 0; i < numbers_.size(); ++i) {
      step.value(1 + i).number = stager_.batch_number(numbers_[i]);
    }
  }

 private:
  const std::vector<Field> numbers_ = batch_numbers_in(spec_);
};

// Marks the fields in `spec`, checks it, and gives their numbers.
std::vector<Field> choose_fields(TokenSpec& spec, const std::vector<std::string>& names) {
  std::vector<Field> fields;
  for (const std::string& name : names) {
    const Field field = fields.emplace_back(find_field(name));
    require(field < kFieldCount && !spec.fields[field], "a field is unknown, or named twice");
    spec.fields[field] = true;
  }
  spec.validate();
  return fields;
}

void add_output(Request& request, Field field) {
  const FieldInfo& info = kFields[field];
  if (field == kStepTargets) request.step_targets_output = request.outputs.size();
  request.outputs.push_back({std::string(info.name),
                             info.per == Per::kBatch ? Output::Kind::kNumber : Output::Kind::kArray,
                             std::string(info.dtype), info.item_bytes});
}

Request request_without_outputs(const TokenSpec& spec) {
  // Enough rows in flight to fill a disk's queue, and few enough bytes to stay cached until used.
  constexpr uint64_t kRowsAhead = 512, kTokensAhead = 16 << 20;
  const Sources& sources = *spec.sources;
  Request request{spec.batch_size};
  request.disk_ahead_rows = std::min(kRowsAhead, kTokensAhead / sources.length);
  if (std::count(spec.in_chunks.begin(), spec.in_chunks.end(), true)) {
    request.chunk_ahead_rows = 2 * kTokensAhead / sources.length;
    request.chunk_memory = spec.chunk_memory;
  }
  request.cached_ahead = {spec.fetch_ahead_bytes,
                          spec.fetch_ahead_bytes / sources.length / sources.token_bytes};
  return request;
}

}  // namespace

Request token_request(TokenSpec spec, const std::vector<std::string>& names) {
  require(!spec.resident, "only a device can hold the corpus");
  const std::vector<Field> fields = choose_fields(spec, names);
  Request request = request_without_outputs(spec);
  for (const Field field : fields) {
    add_output(request, field);
    request.usual_step_bytes += Step::aligned(spec.usual_field_bytes(field));
  }
  request.make_collator = [=] { return std::make_unique<ExpandingCollator>(spec, fields); };
  return request;
}

Request narrow_token_request(TokenSpec spec, const std::vector<std::string>& names) {
  choose_fields(spec, names);
  Request request = request_without_outputs(spec);
  request.outputs.push_back({"staged", Output::Kind::kArray, "uint8", 1});
  for (const Field field : batch_numbers_in(spec)) add_output(request, field);
  request.usual_step_bytes = spec.usual_narrow_bytes();
  request.make_collator = [=] { return std::make_unique<NarrowCollator>(spec); };
  return request;
}

void Fetcher::fetch(const Draws& draws, int64_t* out) {
  if (draws.rows.empty()) return;
  require(draws.rows.size() <= INT32_MAX, "too many rows");
  TokenSpec spec{sources_, static_cast<uint32_t>(draws.rows.size())};
  spec.fields[kInputIds] = true;
  spec.trim = false;
  spec.validate();
  Stager stager(spec, kFetcherMappingBits);
  const std::unique_ptr<KeptLanes> kept(lanes_.exchange(nullptr));
  if (kept) std::swap(stager.lanes(), *kept);

  const uint64_t number = fetches_++;
  disk_read_ahead_.before(
      number, [&](uint64_t, const Advice&) { advise_rows(spec, stager.finder(), draws); });
  const std::unique_ptr<uint32_t[]> scratch(new uint32_t[spec.max_token_bytes() / 4 + 1]);
  Outputs outputs = {};
  outputs.fields[kInputIds] = out;
  stager.stage(draws, scratch.get(), &outputs);
  disk_read_ahead_.after(number);
  delete lanes_.exchange(new KeptLanes(std::move(stager.lanes())));
}

}  // namespace torchshards
