// The pinned memory of one slot of a ring.
//
// Only the consumer can allocate it, since reader threads never call Python or CUDA. A step that
// does not fit is written to ordinary memory, and the consumer then gives the slot more.
#pragma once

#include <cstdint>

#include "pipeline/buffer_pool.h"

namespace torchshards {

struct Staging {
  uint8_t* memory = nullptr;
  size_t capacity = 0;
  BufferPool::Buffer overflow = {};  // the step, if it did not fit; the consumer takes it away

  // Where to write a step of this size. `pool` is the calling thread's, and is replaced as needed.
  uint8_t* room_for(size_t bytes, std::shared_ptr<BufferPool>& pool) {
    if (bytes <= capacity) return memory;
    if (!pool || pool->bytes() < bytes) pool = std::make_shared<BufferPool>(bytes + bytes / 8, 1);
    overflow = pool->take(0);
    return static_cast<uint8_t*>(overflow.get());
  }
};

}  // namespace torchshards
