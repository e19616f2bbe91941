// One step's outputs, and the memory that they are written to.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "pipeline/buffer_pool.h"

namespace torchshards {

// One entry of every batch.
struct Output {
  enum class Kind { kArray, kTexts, kNumber };

  std::string name;
  Kind kind = Kind::kArray;
  std::string dtype = "int64";  // torch's name for the type of an array's items
  size_t item_bytes = 8;
};

// Memory that a device can copy from. Only the consumer can allocate it, because reader threads
// never call Python or CUDA. A pipeline that ends on the host has none.
struct Staging {
  uint8_t* memory = nullptr;
  size_t capacity = 0;
};

// A slot of the ring. Its arrays lie end to end in its staging memory. An array that does not fit
// there gets a buffer of its own, so on the host a batch can keep its row_ids without its tokens.
class Step {
 public:
  using Shape = std::vector<uint64_t>;
  using Pools = std::vector<std::shared_ptr<BufferPool>>;  // one for each output

  // What a collator wrote to one output. The output's kind says which members count.
  struct Value {
    Shape shape;
    size_t offset = 0, bytes = 0;  // its place in the staging memory, if that is large enough
    BufferPool::Buffer buffer;     // set if it is not
    std::vector<std::optional<std::string>> texts;
    int64_t number = 0;
  };

  static constexpr size_t kAlignment = 64;
  static constexpr size_t aligned(size_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  // `outputs` must outlive it. An array larger than `largest_array_bytes` is taken for bad data.
  Step(const std::vector<Output>& outputs, Pools pools, Staging staging,
       size_t largest_array_bytes = size_t{1} << 40);

  // Forgets the slot's previous step. `worker` is the number of the thread that fills this one.
  void begin(size_t worker);

  // Memory for an array, which is not initialised.
  void* allocate(size_t output, const Shape& shape);
  // Changes an array's shape and keeps its bytes, as realloc does. Only the array that was
  // allocated last can grow.
  void* resize(size_t output, const Shape& shape);

  // An int64 array of `batch_size` entries: `numbers`, and then `filler`.
  template <class Numbers>
  void write_per_row(size_t output, size_t batch_size, const Numbers& numbers, int64_t filler) {
    auto* out = static_cast<int64_t*>(allocate(output, {batch_size}));
    std::fill(std::copy(numbers.begin(), numbers.end(), out), out + batch_size, filler);
  }

  Value& value(size_t output) { return values_[output]; }
  void* data(size_t output);

  // How much staging memory would hold all the arrays.
  size_t bytes() const { return bytes_; }
  bool is_staged() const { return staging_.memory && bytes_ <= staging_.capacity; }
  // Moves all the arrays to larger staging memory, which the slot keeps for its later steps.
  void move_to(Staging larger);

  // For a batch that a device still has to expand: the sizes that the host needs to launch that.
  std::vector<uint64_t> sizes;

 private:
  size_t bytes_of(size_t output, const Shape& shape) const;
  bool fits(const Value& value) const;

  const std::vector<Output>& outputs_;
  Pools pools_;
  Staging staging_;
  size_t largest_array_bytes_;
  std::vector<Value> values_;
  size_t bytes_ = 0, worker_ = 0, last_allocated_ = 0;
};

Step::Pools make_pools(size_t outputs, size_t workers);

}  // namespace torchshards
