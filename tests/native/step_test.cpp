// The memory of a step: staged, overflowing, resized and moved. For ASan and UBSan.
#include <random>

#include "steps.h"

using namespace torchshards;

namespace {

using Contents = std::vector<uint8_t>;

std::mt19937_64 generator(0);
uint64_t below(uint64_t limit) { return generator() % limit; }

const Request kRequest{1,
                       {{"bytes", Output::Kind::kArray, "uint8", 1},
                        {"names", Output::Kind::kTexts},
                        {"words", Output::Kind::kArray, "int32", 4},
                        {"count", Output::Kind::kNumber},
                        {"ids"}}};
constexpr size_t kBytes = 0, kNames = 1, kWords = 2, kIds = 4;
constexpr size_t kArrays[] = {kBytes, kWords, kIds};

// A step, and what each of its arrays should hold.
struct CheckedStep {
  Step& step;
  Contents expected[5] = {};

  void allocate(size_t output, uint64_t items) { fill(output, step.allocate(output, {items})); }
  void resize(size_t output, uint64_t items) { fill(output, step.resize(output, {items})); }

  // Writes only the bytes that are new, so the old ones must have been kept.
  void fill(size_t output, void* memory) {
    const Step::Value& value = step.value(output);
    CHECK(memory == step.data(output));
    CHECK(value.bytes == value.shape.at(0) * kRequest.outputs[output].item_bytes);
    size_t at = expected[output].size();
    for (expected[output].resize(value.bytes); at < value.bytes; ++at) {
      static_cast<uint8_t*>(memory)[at] = expected[output][at] = below(256);
    }
  }

  void check(Staging staging) const {
    CHECK(step.is_staged() == (staging.memory && step.bytes() <= staging.capacity));
    for (const size_t output : kArrays) {
      const Step::Value& value = step.value(output);
      const auto* found = static_cast<const uint8_t*>(step.data(output));
      CHECK(std::equal(expected[output].begin(), expected[output].end(), found));
      CHECK(value.offset % Step::kAlignment == 0 && value.offset + value.bytes <= step.bytes());
      // A device gets only the staging memory, and the host feed only the buffers.
      if (step.is_staged()) CHECK(!value.buffer && found == staging.memory + value.offset);
      if (!staging.memory) CHECK(value.buffer != nullptr);
    }
  }
};

// Allocates every array, and between those resizes some of the arrays that exist.
void write_at_random(CheckedStep& checked) {
  size_t order[] = {kBytes, kWords, kIds};
  std::shuffle(std::begin(order), std::end(order), generator);
  for (size_t last = 0; last < std::size(order); ++last) {
    checked.allocate(order[last], below(4) ? below(60) : 0);
    while (below(2)) {
      const size_t place = below(last + 1), items = checked.step.value(order[place]).shape[0];
      checked.resize(order[place], below(place == last ? 90 : items + 1));
    }
  }
}

void arrays_keep_their_bytes_wherever_they_lie() {
  int staged = 0, moved = 0;
  for (int round = 0; round < 2000; ++round) {
    const bool on_host = round % 4 == 0;
    ExactMemory memory(below(800));
    const auto staging = [&] { return on_host ? Staging{} : memory.staging(); };
    Step step = make_step(kRequest, staging());
    for (int turn = 0; turn < 4; ++turn) {  // a slot is used again, with the memory that it got
      step.begin(0);
      CheckedStep checked{step};
      write_at_random(checked);
      checked.check(staging());
      if (on_host) continue;
      ++(step.is_staged() ? staged : moved);
      stage(step, memory);
      checked.check(staging());
    }
  }
  CHECK(staged > 1000 && moved > 1000);
}

void a_new_step_forgets_the_previous_one() {
  Step step = make_step(kRequest, {});
  step.write_per_row(kIds, 3, std::vector<uint32_t>{7}, -1);
  const auto* ids = static_cast<const int64_t*>(step.data(kIds));
  CHECK(ids[0] == 7 && ids[1] == -1 && ids[2] == -1 && step.bytes() == 24);
  step.value(kNames).texts = {"a name"};
  step.sizes = {1};
  step.begin(0);
  CHECK(step.bytes() == 0 && step.sizes.empty());
  CHECK(step.value(kNames).texts.empty() && !step.value(kIds).buffer);
}

void a_buffer_outlives_its_step_and_is_not_reused_meanwhile() {
  BufferPool::Buffer kept;
  {
    Step step = make_step(kRequest, {});
    std::memset(step.allocate(kBytes, {100}), 1, 100);
    kept = std::move(step.value(kBytes).buffer);
    for (const uint64_t bytes : {100, 100, 5000, 100}) {
      step.begin(0);
      std::memset(step.allocate(kBytes, {bytes}), 2, bytes);
    }
  }
  CHECK(std::memcmp(kept.get(), Contents(100, 1).data(), 100) == 0);
}

void impossible_requests_are_refused() {
  const ExactMemory memory(256), smaller(64);
  Step step = make_step(kRequest, memory.staging());
  step.allocate(kBytes, {10});
  step.allocate(kIds, {10});
  CHECK(throws<std::invalid_argument>([&] { step.resize(kBytes, {11}); }));
  CHECK(throws<std::invalid_argument>([&] { step.move_to(smaller.staging()); }));
  CHECK(throws<std::invalid_argument>([&] { step.move_to({}); }));
  CHECK(throws<DataError>([&] { step.resize(kIds, {1 << 20}); }));
  CHECK(step.value(kBytes).bytes == 10 && step.value(kIds).shape == Step::Shape{10});

  Step unlimited(kRequest.outputs, make_pools(kRequest.outputs.size(), 1), {});
  for (const Step::Shape& shape :
       {Step::Shape{1ull << 38}, {1ull << 36, 1ull << 36}, {0, UINT64_MAX}}) {
    CHECK(throws<DataError>([&] { unlimited.allocate(kIds, shape); }));
  }
}

}  // namespace

int main() {
  arrays_keep_their_bytes_wherever_they_lie();
  a_new_step_forgets_the_previous_one();
  a_buffer_outlives_its_step_and_is_not_reused_meanwhile();
  impossible_requests_are_refused();
  std::puts("all passed");
}
