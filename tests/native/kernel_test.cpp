// The real kernels, run on the host through cuda_shim, against the CPU path. Every buffer has
// exactly the size that the loader gives it, so that ASan sees any access outside.
#include <random>

#include "steps.h"
#include "token_specs.h"
#include "tokens/expand_cpu.h"
#include "tokens/expand_cuda.h"

using namespace torchshards;

namespace {

std::mt19937_64 generator(0);
uint32_t between(uint32_t low, uint32_t high) { return low + generator() % (high - low + 1); }

template <class Element>
std::shared_ptr<File> file_of(std::vector<Element> values) {
  const auto held = std::make_shared<std::vector<Element>>(std::move(values));
  return make_memory_file("memory", held->data(), held->size() * sizeof(Element), held);
}

template <class Token>
Shard random_shard(uint32_t longest, bool indexed) {
  std::vector<Token> tokens;
  std::vector<uint64_t> ends;
  for (uint32_t left = between(1, 30); left > 0; --left) {
    for (uint32_t i = between(0, longest); i > 0; --i)
      tokens.push_back(static_cast<Token>(generator()));
    if (tokens.empty() || between(0, 3)) tokens.push_back(7);
    ends.push_back(tokens.size());
  }
  Shard shard(file_of(tokens), {sizeof(Token)}, {0}, {tokens.size()},
              indexed ? make_ends_index(file_of(ends)) : nullptr);
  while (between(0, 2) == 0) {
    const uint32_t item_bits = between(0, 1) ? 1 : 8 << between(0, 3);
    const uint64_t first_bit = item_bits == 1 ? between(0, 9) : 8;
    std::vector<uint8_t> bytes((first_bit + tokens.size() * item_bits + 7) / 8);
    for (uint8_t& byte : bytes) byte = between(0, 1) ? static_cast<uint8_t>(generator()) : 0;
    shard.add_loss_mask(
        std::make_shared<LossMask>(file_of(bytes), item_bits, item_bits > 1 && between(0, 1),
                                   std::vector{first_bit}, std::vector<uint64_t>{tokens.size()}));
  }
  return shard;
}

std::shared_ptr<Rows> random_rows(uint32_t length, bool indexed) {
  const uint32_t longest = between(0, 1) ? 2 : 200;
  std::vector<Shard> shards;
  for (uint32_t left = between(1, 3); left > 0; --left) {
    shards.push_back(between(0, 2) ? random_shard<uint16_t>(longest, indexed)
                                   : random_shard<uint32_t>(longest, indexed));
  }
  const auto corpus = std::make_shared<Corpus>(shards, Separator{7, between(0, 1) == 1});
  RowShape shape{length, between(0, 9)};
  if (between(0, 3) == 0) return make_shuffled_windows(corpus, shape, 1 << between(0, 9));
  const uint32_t kind = indexed ? between(0, 2) : 0;
  if (kind == 0) return make_windows(corpus, shape, between(0, 1));
  if (kind == 1) return plan_rows(corpus, shape, RowRule::Overflow::kPack);
  shape.trim_to_multiple = between(0, 8);
  shape.prompt = {between(0, 3), between(3, 40), between(1, 3), between(0, 1) == 1};
  return plan_rows(corpus, shape, padded_overflow(between(0, 1)), between(0, 2));
}

using Buffers = std::array<std::vector<uint8_t>, kFieldCount>;

Outputs allocate(const TokenSpec& spec, const Batch& batch, uint8_t poison, Buffers& buffers) {
  Outputs out = {};
  for (Field field = 0; field < kFieldCount; ++field) {
    if (!spec.fields[field]) continue;
    const size_t bytes = field_bytes(field, batch.num_rows, batch.width, batch.num_segments);
    buffers[field].assign(bytes, poison);
    out.fields[field] = buffers[field].data();
  }
  return out;
}

struct Fields {
  Buffers arrays;
  std::array<int64_t, kFieldCount> numbers = {};

  bool operator==(const Fields& other) const {
    return arrays == other.arrays && numbers == other.numbers;
  }
};

Fields expand_on_the_cpu(const TokenSpec& spec, const Draws& draws) {
  Fields fields;
  Stager stager(spec, 2);
  std::vector<uint8_t> scratch(spec.max_token_bytes());
  const Outputs out = allocate(spec, stager.stage(draws, scratch.data()), 0xAA, fields.arrays);
  stager.stage(draws, scratch.data(), &out);
  for (const Field field : {kMaxSeqlen, kNumTargets}) {
    if (spec.fields[field]) fields.numbers[field] = stager.batch_number(field);
  }
  return fields;
}

int overflowing_steps = 0;

// Collates into a slot of the usual size, and moves to a larger one if that overflows.
Step collate(const Request& request, const Draws& draws, ExactMemory& memory) {
  memory = ExactMemory(request.usual_step_bytes);
  Step step = make_step(request, memory.staging());
  request.make_collator()->collate(draws, step);
  overflowing_steps += !step.is_staged();
  stage(step, memory);
  return step;
}

Fields collate_finished_fields(const TokenSpec& spec, const Draws& draws) {
  const Request request = request_of(spec, /*narrow=*/false);
  ExactMemory memory;
  Step step = collate(request, draws, memory);
  Fields fields;
  for (size_t output = 0; output < request.outputs.size(); ++output) {
    const Field field = find_field(request.outputs[output].name);
    const Step::Value& value = step.value(output);
    const uint8_t* start = memory.staging().memory + value.offset;
    fields.arrays[field].assign(start, start + value.bytes);
    if (kFields[field].per == Per::kBatch) fields.numbers[field] = value.number;
  }
  return fields;
}

std::vector<uint8_t> all_tokens(const Sources& sources) {
  std::vector<uint8_t> tokens;
  Reader reader;
  for (const auto& rows : sources.rows) {
    const uint64_t count = rows->corpus().num_tokens(), start = tokens.size();
    tokens.resize(start + count * sources.token_bytes);
    rows->corpus().copy(reader, {0, count}, tokens.data() + start, sources.token_bytes);
  }
  tokens.shrink_to_fit();
  return tokens;
}

Fields expand_with_the_kernel(const TokenSpec& spec, const Draws& draws) {
  const Request request = request_of(spec, /*narrow=*/true);
  ExactMemory memory;
  Step step = collate(request, draws, memory);
  const uint8_t* slot = memory.staging().memory;
  const std::vector<uint8_t> uploaded(slot, slot + step.bytes());
  const auto resident = spec.resident ? all_tokens(*spec.sources) : std::vector<uint8_t>();
  const std::vector<uint64_t>& sizes = step.sizes;
  const Batch batch{
      spec.resident ? resident.data() : uploaded.data(),
      reinterpret_cast<const Row*>(uploaded.data() + sizes.at(2)),
      reinterpret_cast<const Span*>(uploaded.data() + sizes.at(3)),
      reinterpret_cast<const int32_t*>(uploaded.data() + sizes.at(4)),
      static_cast<int32_t>(spec.sources->token_bytes),
      static_cast<int32_t>(spec.batch_size),
      static_cast<int32_t>(sizes[0]),
      static_cast<int32_t>(sizes[1]),
      sizes.at(5) ? reinterpret_cast<const uint64_t*>(uploaded.data() + sizes[5]) : nullptr};
  Fields fields;
  expand_cuda(batch, allocate(spec, batch, 0x55, fields.arrays), 0, nullptr);
  for (const Field field : {kMaxSeqlen, kNumTargets}) {
    const std::string name(kFields[field].name);
    if (spec.fields[field]) fields.numbers[field] = NamedStep{request, step}.value(name).number;
  }
  return fields;
}

bool compare_one_batch() {
  const bool indexed = between(0, 3);
  const uint32_t length = between(1, 90);
  std::vector<std::shared_ptr<const Rows>> all(between(1, 3));
  for (auto& rows : all) {
    if ((rows = random_rows(length, indexed))->size() == 0) return false;
  }
  TokenSpec spec{std::make_shared<Sources>(all), between(1, 9)};
  for (bool& field : spec.fields) field = between(0, 2);
  spec.mask_boundaries = between(0, 1);
  if (between(0, 2) == 0) spec.max_segments = spec.elements() + between(0, 300);
  for (size_t source = between(0, 1) ? 0 : all.size(); source < all.size(); ++source) {
    const Corpus corpus = all[source]->corpus().indexed([] {});
    std::vector<uint64_t> numbers;
    for (uint64_t n = between(0, 3); n < corpus.num_documents(); n += between(1, 4))
      numbers.push_back(n);
    spec.exclusions.push_back(std::make_shared<Exclusions>(corpus, numbers));
  }
  Draws draws;
  for (uint32_t left = between(0, 3) ? spec.batch_size : between(0, spec.batch_size); left > 0;
       --left) {
    draws.sources.push_back(generator() % all.size());
    draws.rows.push_back(generator() % all[draws.sources.back()]->size());
    draws.keys.push_back(generator());
    draws.tracks.push_back(nullptr);
  }

  // The poisons differ, so an element that neither side wrote fails too.
  const Fields expected = expand_on_the_cpu(spec, draws);
  CHECK(collate_finished_fields(spec, draws) == expected);
  spec.resident = indexed && between(0, 1);
  CHECK(expand_with_the_kernel(spec, draws) == expected);
  return true;
}

template <class Token>
void compare_one_gather() {
  std::vector<Token> tokens(between(300, 600));
  for (Token& token : tokens) token = static_cast<Token>(generator());
  const int64_t length = between(0, 300), last = tokens.size() - length;
  const std::vector<int64_t> starts{last, 0, between(0, last)};
  std::vector<int64_t> out(starts.size() * length, -1);
  gather_rows_cuda(tokens.data(), sizeof(Token), tokens.size(), starts.data(), starts.size(),
                   length, out.data(), 0, nullptr);
  for (size_t i = 0; i < out.size(); ++i) CHECK(out[i] == tokens[starts[i / length] + i % length]);
}

}  // namespace

int main() {
  int compared = 0;
  for (int round = 0; round < 3000; ++round) compared += compare_one_batch();
  CHECK(compared > 2000 && overflowing_steps > 100);
  for (int round = 0; round < 100; ++round) {
    compare_one_gather<uint16_t>();
    compare_one_gather<uint32_t>();
  }
  std::puts("all passed");
}
