#include "gatherer.h"

namespace torchshards {

inline bool Gatherer::copy_mapped(size_t first, size_t end, Targets to, Warmer& shared) const {
  Warmer warmer = shared;  // in registers
  for (size_t number = first; number < end; ++number) {
    const auto& [shard, mapping, offset, count, wide_count, row, column] = stretches_[number];
    const uint8_t* from = bytes_[number].start;
    if (to.wide && !copy_tokens(from, shard->type(), wide_count,
                                to.wide + row * to.row_width + column, 8, warmer)) {
      return false;
    }
    if (to.narrow) {
      if (!copy_tokens(from, shard->type(), count, to.narrow, to.narrow_width, warmer))
        return false;
      to.narrow += size_t{count} * to.narrow_width;
    }
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (mapping->read_canary() != mapping->canary) return false;
  }
  shared = warmer;
  return true;
}

void Gatherer::copy(Reader& reader, size_t first, size_t end, Targets to, Warmer& warmer) const {
  bool copied = false;
  if (all_pinned_) {
    run_guarded([&] { copied = with_simd([&] { return copy_mapped(first, end, to, warmer); }); });
  } else {
    reader.unpin();  // a missing piece may need the room that the others take
  }
  if (copied) return;
  // The slower way waits for pieces, and says what is wrong.
  for (size_t number = first; number < end; ++number) {
    const auto& [shard, mapping, offset, count, wide_count, row, column] = stretches_[number];
    if (to.wide) shard->copy(reader, offset, wide_count, to.wide + row * to.row_width + column, 8);
    if (to.narrow) {
      shard->copy(reader, offset, count, to.narrow, to.narrow_width);
      to.narrow += size_t{count} * to.narrow_width;
    }
  }
}

}  // namespace torchshards
