// The block shuffle, for data that is too far away to be read a row at a time.
// Saved runs depend on every bit computed here.
//
// Blocks are permuted, and each is cut into `window` slices of randomly chosen rows. Round r holds
// slice j of block r - j, for every j, shuffled. So the window slides: in each round one block
// comes in and one is finished with, and no step has to wait for a whole new window.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/errors.h"
#include "base/intervals.h"
#include "order/permute.h"

namespace torchshards {

// Rows that lie close together: `count` from `first` on, then `more_count` from `more_first` on.
struct Block {
  uint64_t first, count, more_first = 0, more_count = 0;

  uint64_t size() const { return count + more_count; }
  uint64_t row(uint64_t i) const { return i < count ? first + i : more_first + (i - count); }
  // The reverse of row(). It gives size() for a row of another block.
  uint64_t index_of(uint64_t row) const {
    if (row - first < count) return row - first;
    return row - more_first < more_count ? count + row - more_first : size();
  }
};

using Blocks = std::vector<Block>;

class BlockOrder {
 public:
  static constexpr uint64_t kMostWindow = 4096;

  BlockOrder(std::shared_ptr<const Blocks> blocks, uint64_t window)
      : blocks_(std::move(blocks)), window_(window) {
    require(blocks_ && window > 0 && window <= kMostWindow, "window out of range");
    for (const Block& block : *blocks_) size_ += block.size();
  }

  uint64_t size() const { return size_; }

  // If `areas` is not null, it gets a number for each row's block. See area_of().
  void fill(uint64_t key, uint64_t first, size_t count, uint64_t* out, uint64_t* areas) const {
    while (count > 0) {
      const std::shared_ptr<const Round> round = round_at(key, first);
      const size_t taken = std::min<uint64_t>(count, round->start + round->size() - first);
      shuffle_of(*round).fill(first - round->start, taken, out);
      for (size_t i = 0; i < taken; ++i) {
        const size_t place = interval_of(round->slice_starts, out[i]);
        const Slice& slice = round->slices[place];
        slice.shuffle.fill(slice.first + out[i] - round->slice_starts[place], 1, &out[i]);
        out[i] = slice.block->row(out[i]);
        if (areas) *areas++ = area_of(slice.place);
      }
      first += taken;
      out += taken;
      count -= taken;
    }
  }

  // The reverse of fill().
  uint64_t position_of(uint64_t key, uint64_t row) const {
    const std::shared_ptr<const Epoch> epoch = make_epoch(key);
    for (uint64_t place = 0; place < blocks_->size(); ++place) {
      const Block& block = (*blocks_)[epoch->blocks[place]];
      if (block.index_of(row) == block.size()) continue;
      const uint64_t turn = shuffle_within(*epoch, place).position_of(block.index_of(row));
      uint64_t number = place;
      while (given_before(*epoch, place, number + 1) <= turn) ++number;
      const Round round = make_round(epoch, number);
      size_t slice = 0;
      while (round.slices[slice].block != &block) ++slice;
      const uint64_t in_round = round.slice_starts[slice] + turn - round.slices[slice].first;
      return round.start + shuffle_of(round).position_of(in_round);
    }
    throw std::invalid_argument("no block has this row");
  }

 private:
  static constexpr uint64_t kRoundStream = 0x726F756E64, kBlockStream = 0x626C6F636B;
  static constexpr size_t kRoundsKept = 8;

  struct Epoch {
    uint64_t key;
    std::vector<uint64_t> blocks, starts;  // in this epoch's order; the rows before each
  };

  struct Slice {
    const Block* block;
    uint64_t place, first;
    Feistel shuffle;
  };

  struct Round {
    std::shared_ptr<const Epoch> epoch;
    uint64_t number, start;
    std::vector<Slice> slices = {};
    std::vector<uint64_t> slice_starts = {0};

    uint64_t size() const { return slice_starts.back(); }
  };

  // How many rows the block at `place` gives before `round`. Rounded from a seeded offset, or else
  // blocks of equal size would all give their rows in the same few rounds.
  uint64_t given_before(const Epoch& epoch, uint64_t place, uint64_t round) const {
    const uint64_t rows = epoch.starts[place + 1] - epoch.starts[place];
    const uint64_t offset = splitmix64(epoch.key ^ place) % window_;
    return static_cast<uint64_t>((uint128{rows} * (round - place) + offset) / window_);
  }

  // A block that enters the window gets the area of the one that leaves, so the others keep their
  // places in a list that is sorted by area. Multiples of the golden ratio spread the areas evenly
  // even while the window is opening or closing.
  uint64_t area_of(uint64_t place) const { return place % window_ * 0x9E3779B97F4A7C15; }

  uint64_t oldest_in(uint64_t round) const {
    return std::min<uint64_t>(round - std::min(round, window_ - 1), blocks_->size());
  }

  uint64_t start_of(const Epoch& epoch, uint64_t round) const {
    uint64_t start = epoch.starts[oldest_in(round)];
    for (uint64_t place = oldest_in(round); place < std::min(round, blocks_->size()); ++place) {
      start += given_before(epoch, place, round);
    }
    return start;
  }

  std::shared_ptr<const Epoch> make_epoch(uint64_t key) const {
    Epoch epoch{key, std::vector<uint64_t>(blocks_->size()), {0}};
    Feistel(blocks_->size(), key).fill(0, blocks_->size(), epoch.blocks.data());
    for (const uint64_t block : epoch.blocks) {
      epoch.starts.push_back(epoch.starts.back() + (*blocks_)[block].size());
    }
    return std::make_shared<Epoch>(std::move(epoch));
  }

  static Feistel shuffle_of(const Round& round) {
    return {round.size(), derive_key(derive_key(round.epoch->key, kRoundStream), round.number)};
  }

  Feistel shuffle_within(const Epoch& epoch, uint64_t place) const {
    return {(*blocks_)[epoch.blocks[place]].size(),
            derive_key(derive_key(epoch.key, kBlockStream), place)};
  }

  uint64_t round_of(const Epoch& epoch, uint64_t position) const {
    uint64_t number = interval_of(epoch.starts, position);
    for (uint64_t left = window_; left > 1; left -= left / 2) {
      if (start_of(epoch, number + left / 2) <= position) number += left / 2;
    }
    return number;
  }

  Round make_round(std::shared_ptr<const Epoch> shared, uint64_t number) const {
    const Epoch& epoch = *shared;
    Round round{std::move(shared), number, start_of(epoch, number)};
    for (uint64_t place = oldest_in(number); place <= number && place < blocks_->size(); ++place) {
      const Block& block = (*blocks_)[epoch.blocks[place]];
      const uint64_t first = given_before(epoch, place, number);
      const uint64_t count = given_before(epoch, place, number + 1) - first;
      if (count == 0) continue;
      round.slices.push_back({&block, place, first, shuffle_within(epoch, place)});
      round.slice_starts.push_back(round.size() + count);
    }
    return round;
  }

  // A few are kept, since reading and looking ahead are in different rounds.
  std::shared_ptr<const Round> round_at(uint64_t key, uint64_t position) const {
    std::lock_guard lock(mutex_);
    std::shared_ptr<const Epoch> epoch;
    for (auto kept = rounds_.begin(); kept != rounds_.end(); ++kept) {
      const Round& round = **kept;
      if (round.epoch->key != key) continue;
      epoch = round.epoch;
      if (position - round.start >= round.size()) continue;
      std::rotate(rounds_.begin(), kept, kept + 1);
      return rounds_.front();
    }
    if (rounds_.size() == kRoundsKept) rounds_.pop_back();
    if (!epoch) epoch = make_epoch(key);
    const auto round = std::make_shared<Round>(make_round(epoch, round_of(*epoch, position)));
    rounds_.insert(rounds_.begin(), round);
    return round;
  }

  std::shared_ptr<const Blocks> blocks_;
  uint64_t window_, size_ = 0;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<const Round>> rounds_;
};

}  // namespace torchshards
