#include "pipeline/step.h"

#include <cstring>
#include <utility>

#include "base/errors.h"

namespace torchshards {

Step::Step(const std::vector<Output>& outputs, Pools pools, Staging staging,
           size_t largest_array_bytes)
    : outputs_(outputs),
      pools_(std::move(pools)),
      staging_(staging),
      largest_array_bytes_(largest_array_bytes),
      values_(outputs.size()) {}

void Step::begin(size_t worker) {
  worker_ = worker;
  bytes_ = 0;
  sizes.clear();
  for (Value& value : values_) {
    value.buffer.reset();
    value.texts.clear();
  }
}

void* Step::allocate(size_t output, const Shape& shape) {
  Value& value = values_[output];
  value.bytes = bytes_of(output, shape);
  value.shape = shape;
  value.offset = aligned(bytes_);
  bytes_ = value.offset + value.bytes;
  last_allocated_ = output;
  if (!fits(value)) value.buffer = pools_[output]->take(value.bytes, worker_);
  return data(output);
}

void* Step::resize(size_t output, const Shape& shape) {
  Value& value = values_[output];
  const size_t old_bytes = value.bytes, new_bytes = bytes_of(output, shape);
  require(output == last_allocated_ || new_bytes <= old_bytes, "only the last array can grow");
  value.bytes = new_bytes;
  value.shape = shape;
  if (output == last_allocated_) bytes_ = value.offset + value.bytes;
  if (value.buffer && fits(value)) {
    std::memcpy(staging_.memory + value.offset, value.buffer.get(), value.bytes);
    value.buffer.reset();
  } else if (value.bytes > old_bytes && !fits(value)) {
    BufferPool::Buffer larger = pools_[output]->take(value.bytes, worker_);
    std::memcpy(larger.get(), data(output), old_bytes);
    value.buffer = std::move(larger);
  }
  return data(output);
}

void* Step::data(size_t output) {
  const Value& value = values_[output];
  return value.buffer ? value.buffer.get() : staging_.memory + value.offset;
}

void Step::move_to(Staging larger) {
  require(larger.memory && larger.capacity >= bytes_, "the step does not fit in the new memory");
  for (size_t output = 0; output < values_.size(); ++output) {
    if (outputs_[output].kind != Output::Kind::kArray) continue;
    std::memcpy(larger.memory + values_[output].offset, data(output), values_[output].bytes);
    values_[output].buffer.reset();
  }
  staging_ = larger;
}

size_t Step::bytes_of(size_t output, const Shape& shape) const {
  size_t bytes = outputs_[output].item_bytes;
  for (const uint64_t extent : shape) {
    if (extent > largest_array_bytes_ || __builtin_mul_overflow(bytes, extent, &bytes) ||
        bytes > largest_array_bytes_) {
      throw DataError("A padded batch of " + outputs_[output].name +
                      " would take over a terabyte. Check its shapes.");
    }
  }
  return bytes;
}

bool Step::fits(const Value& value) const {
  return staging_.memory && value.offset + value.bytes <= staging_.capacity;
}

Step::Pools make_pools(size_t outputs, size_t workers) {
  Step::Pools pools(outputs);
  for (auto& pool : pools) pool = std::make_shared<BufferPool>(workers);
  return pools;
}

}  // namespace torchshards
