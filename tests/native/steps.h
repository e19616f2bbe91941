// What the tests of the three kinds of rows share: a consumer of steps, and a lone step.
#pragma once

#include <cstring>

#include "check.h"
#include "pipeline/pipeline.h"

namespace torchshards {

inline uint64_t take(Ring& ring) {
  while (!ring.wait(std::chrono::milliseconds(1))) continue;
  return ring.take();
}

// Staging memory of exactly the size that was asked for, so that ASan sees any access outside it.
class ExactMemory {
 public:
  explicit ExactMemory(size_t bytes = 0) : memory_(new uint8_t[bytes]), bytes_(bytes) {
    std::memset(memory_.get(), 0x55, bytes);
  }
  Staging staging() const { return {memory_.get(), bytes_}; }

 private:
  std::unique_ptr<uint8_t[]> memory_;
  size_t bytes_;
};

// Does what the device feed does: a step that overflowed its slot moves to larger memory.
inline void stage(Step& step, ExactMemory& memory) {
  if (step.is_staged()) return;
  ExactMemory larger(step.bytes());
  step.move_to(larger.staging());
  memory = std::move(larger);
  CHECK(step.is_staged());
}

// A step outside any pipeline. `request` must outlive it.
inline Step make_step(const Request& request, Staging staging) {
  constexpr size_t kLargestArrayBytes = 1 << 20;  // ASan aborts where new would throw
  return {request.outputs, make_pools(request.outputs.size(), 1), staging, kLargestArrayBytes};
}

// Finds the outputs of a finished step by name.
struct NamedStep {
  const Request& request;
  Step& step;

  size_t number_of(const std::string& name) const {
    const auto found = std::find_if(request.outputs.begin(), request.outputs.end(),
                                    [&](const Output& output) { return output.name == name; });
    CHECK(found != request.outputs.end());
    return found - request.outputs.begin();
  }
  const Step::Value& value(const std::string& name) const { return step.value(number_of(name)); }
  template <class Item = int64_t>
  const Item* items(const std::string& name) const {
    return static_cast<const Item*>(step.data(number_of(name)));
  }
};

}  // namespace torchshards
