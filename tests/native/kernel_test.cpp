// The real kernels, run on the host through cuda_shim, against the CPU path. Every buffer has
// exactly the size that the loader gives it, so that ASan sees any access outside.
#include <random>

#include "check.h"
#include "tokens/expand_cpu.h"
#include "tokens/expand_cuda.h"
#include "tokens/stager.h"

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
  return {file_of(tokens),
          {sizeof(Token)},
          {0},
          {tokens.size()},
          indexed ? make_ends_index(file_of(ends)) : nullptr};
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
  const uint32_t kind = indexed ? between(0, 2) : 0;
  if (kind == 0) return make_windows(corpus, shape, between(0, 1));
  if (kind == 1) return make_packed(corpus, shape, [] {});
  shape.trim_to_multiple = between(0, 8);
  shape.prompt = {between(0, 3), between(3, 40), between(1, 3), between(0, 1) == 1};
  return make_padded(corpus, shape, between(0, 1), between(0, 2), [] {});
}

using Buffers = std::array<std::vector<uint8_t>, kFieldCount>;

Outputs allocate(const Request& request, const Batch& batch, uint8_t poison, Buffers& buffers) {
  Outputs out = {};
  const size_t elements = size_t(batch.num_rows) * batch.width;
  for (int field = 0; field < kFieldCount; ++field) {
    if (!request.fields[field]) continue;
    const size_t bytes = field < kAttentionMask    ? 8 * elements
                         : field == kAttentionMask ? elements
                         : field == kCuSeqlens     ? 4 * size_t(batch.num_segments + 1)
                                                   : 8 * size_t(batch.num_rows);
    buffers[field].assign(bytes, poison);
    out.fields[field] = buffers[field].data();
  }
  return out;
}

bool compare_one_batch() {
  const bool indexed = between(0, 3);
  const uint32_t length = between(1, 90);
  std::vector<std::shared_ptr<const Rows>> all(between(1, 3));
  for (auto& rows : all) {
    if ((rows = random_rows(length, indexed))->size() == 0) return false;
  }
  const auto sources = std::make_shared<Sources>(all);
  Request request{sources, between(1, 9)};
  for (bool& field : request.fields) field = between(0, 2);
  request.mask_boundaries = between(0, 1);
  if (between(0, 2) == 0) request.max_segments = request.elements() + between(0, 300);
  Draws draws;
  for (uint32_t left = between(0, 3) ? request.batch_size : between(0, request.batch_size);
       left > 0; --left) {
    draws.sources.push_back(generator() % all.size());
    draws.rows.push_back(generator() % all[draws.sources.back()]->size());
    draws.keys.push_back(generator());
  }

  Buffers expected, found;
  Stager stager(request, 2);
  std::vector<uint8_t> slot(request.usual_slot_bytes());
  Batch batch = stager.stage(draws, slot.data());
  const Outputs on_cpu = allocate(request, batch, 0xAA, expected);
  stager.stage(draws, slot.data(), &on_cpu);
  batch = stager.stage(draws, slot.data());

  std::vector<uint8_t> resident;
  if ((request.resident = indexed && between(0, 1))) {
    Reader reader;
    for (const auto& rows : all) {
      const uint64_t count = rows->corpus().num_tokens(), start = resident.size();
      resident.resize(start + count * sources->token_bytes);
      rows->corpus().copy(reader, {0, count}, resident.data() + start, sources->token_bytes);
    }
    resident.shrink_to_fit();
    slot = std::vector<uint8_t>(request.usual_slot_bytes());
    batch = stager.stage(draws, slot.data());
  }
  const SlotLayout layout = stager.slot_layout();
  slot.resize(layout.end);
  stager.append_tables(slot.data());
  const std::vector<uint8_t> uploaded(slot.begin(), slot.begin() + layout.end);
  batch.tokens = request.resident ? resident.data() : uploaded.data();
  batch.rows = reinterpret_cast<const Row*>(uploaded.data() + layout.rows);
  batch.spans = reinterpret_cast<const Span*>(uploaded.data() + layout.spans);
  batch.segment_starts = reinterpret_cast<const int32_t*>(uploaded.data() + layout.segment_starts);
  expand_cuda(batch, allocate(request, batch, 0x55, found), 0, nullptr);
  CHECK(found == expected);  // the poisons differ, so an element that neither wrote fails too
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
  CHECK(compared > 2000);
  for (int round = 0; round < 100; ++round) {
    compare_one_gather<uint16_t>();
    compare_one_gather<uint32_t>();
  }
  std::puts("all passed");
}
