// The order in which one source's rows are visited, epoch after epoch.
// Saved runs depend on every bit computed here: a different order needs a new Shuffle value.
#pragma once

#include "order/blocks.h"

namespace torchshards {

enum class Shuffle { kNone, kFeistel, kAffine, kBlock };

struct Order {
  uint64_t size;
  Shuffle shuffle;
  uint64_t seed;
  uint64_t source = 0;
  std::shared_ptr<const BlockOrder> blocks = nullptr;  // for kBlock

  uint64_t key(uint64_t epoch) const { return derive_key(derive_key(seed, source), epoch); }

  // The rows at positions [first, first + count) of an epoch, which must lie below `size`.
  void fill(uint64_t epoch, uint64_t first, size_t count, uint64_t* out) const {
    switch (shuffle) {
      case Shuffle::kNone:
        return std::iota(out, out + count, first);
      case Shuffle::kFeistel:
        return Feistel(size, key(epoch)).fill(first, count, out);
      case Shuffle::kAffine:
        return Affine(size, seed, epoch).fill(first, count, out);
      case Shuffle::kBlock:
        require(blocks && blocks->size() == size, "the blocks must hold every row");
        return blocks->fill(key(epoch), first, count, out);
    }
  }
};

}  // namespace torchshards
