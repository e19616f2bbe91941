// The order in which one source's rows are visited, epoch after epoch.
// Saved runs depend on every bit computed here: a different order needs a new Shuffle value.
#pragma once

#include "order/blocks.h"
#include "order/tracks.h"

namespace torchshards {

enum class Shuffle { kNone, kFeistel, kAffine, kBlock };

// One row that the order has chosen.
struct Draw {
  uint64_t row;
  uint64_t key = 0;  // of the row's epoch, for seeded choices within the row
  uint32_t source = 0;
  const Tracks* tracks = nullptr;  // for shuffled documents; null stands for the usual ones
};

// Where a row lies, as a key to sort by. Rows that are read together have keys close together.
struct Home {
  uint64_t source, area, offset;
};

// The epochs of a source of shuffled documents, from when the run took its present length.
// Its rows come in the order of their numbers, and the epoch's key decides what they hold.
struct TrackedEpochs {
  uint64_t drawn, epoch;  // how many rows the source had given by then, and which epoch it was in
  Tracks begun, later;    // for that epoch, and for those after it
  bool repeats_first;     // whether every epoch has the key of the first
};

struct Order;

// The epoch that a source was in when it last gained rows. It ends as it would have, and then goes
// on to the new rows. Later epochs shuffle all the rows together.
struct GrownEpoch {
  uint64_t drawn, epoch;     // how many rows the source had given before that epoch, and its number
  std::vector<Order> parts;  // of consecutive ranges of rows; none if the epoch had not begun
};

struct Order {
  uint64_t size;
  Shuffle shuffle;
  uint64_t seed;
  uint64_t source = 0;
  std::shared_ptr<const BlockOrder> blocks = nullptr;  // for kBlock
  std::shared_ptr<const TrackedEpochs> tracked = nullptr;
  std::shared_ptr<const GrownEpoch> grown = nullptr;

  uint64_t key(uint64_t epoch) const {
    return derive_key(derive_key(seed, source), tracked && tracked->repeats_first ? 0 : epoch);
  }

  const Tracks* tracks(uint64_t epoch) const {
    if (!tracked) return nullptr;
    return epoch == tracked->epoch ? &tracked->begun : &tracked->later;
  }

  // The epoch, and the position within it, of the row that follows `drawn` others.
  std::pair<uint64_t, uint64_t> place_after(uint64_t drawn) const {
    if (grown) return {grown->epoch + (drawn - grown->drawn) / size, (drawn - grown->drawn) % size};
    if (!tracked) return {drawn / size, drawn % size};
    const uint64_t rows = drawn - tracked->drawn + tracked->begun.first_row();
    return {tracked->epoch + rows / size, rows % size};
  }

  // The rows at positions [first, first + count) of an epoch, which must lie below `size`.
  void fill(uint64_t epoch, uint64_t first, size_t count, uint64_t* out,
            uint64_t* block_areas = nullptr) const {
    if (grown && epoch == grown->epoch && !grown->parts.empty()) {
      return fill_from_parts(epoch, first, count, out, block_areas);
    }
    switch (shuffle) {
      case Shuffle::kNone:
        return std::iota(out, out + count, first);
      case Shuffle::kFeistel:
        return Feistel(size, key(epoch)).fill(first, count, out);
      case Shuffle::kAffine:
        return Affine(size, seed, epoch).fill(first, count, out);
      case Shuffle::kBlock:
        require(blocks && blocks->size() == size, "the blocks must hold every row");
        return blocks->fill(key(epoch), first, count, out, block_areas);
    }
  }

  // Its source is the key of the source's name, so ranks agree however they list their sources.
  Home home_of(const Draw& draw, uint64_t block_area) const {
    return {source, block_area, draw.tracks ? draw.tracks->place_of(draw.row) : draw.row};
  }

  // The reverse of fill().
  uint64_t position_of(uint64_t epoch, uint64_t row) const {
    require(row < size && !grown, "row number out of range, or an order that has grown");
    if (shuffle == Shuffle::kFeistel) return Feistel(size, key(epoch)).position_of(row);
    if (shuffle == Shuffle::kAffine) return Affine(size, seed, epoch).position_of(row);
    return shuffle == Shuffle::kBlock ? blocks->position_of(key(epoch), row) : row;
  }

 private:
  void fill_from_parts(uint64_t epoch, uint64_t first, size_t count, uint64_t* out,
                       uint64_t* block_areas) const {
    uint64_t start = 0;  // a part's first row, and also its first position
    for (const Order& part : grown->parts) {
      const uint64_t from = std::max(first, start), to = std::min(first + count, start + part.size);
      if (from < to) {
        part.fill(epoch, from - start, to - from, out + (from - first),
                  block_areas ? block_areas + (from - first) : nullptr);
        for (uint64_t at = from; at < to; ++at) out[at - first] += start;
      }
      start += part.size;
    }
  }
};

}  // namespace torchshards
