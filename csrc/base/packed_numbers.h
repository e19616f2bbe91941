// A long list of numbers in little memory. Each block of 64 keeps its lowest number, and how far
// above that the others are, in as few bytes as the largest difference needs.
#pragma once

#include <cstring>
#include <memory>

#include "base/intervals.h"

namespace torchshards {

class PackedNumbers {
 public:
  static constexpr size_t kBlockSize = 64;

  // Only the last block may have fewer than kBlockSize numbers.
  void append_block(const uint64_t* numbers, size_t count, bool ascends) {
    uint64_t lowest = numbers[0], highest = numbers[count - 1];
    for (size_t i = 0; i < count && !ascends; ++i) {
      lowest = std::min(lowest, numbers[i]);
      highest = std::max(highest, numbers[i]);
    }
    const uint32_t width = (71 - __builtin_clzll((highest - lowest) | 1)) / 8;
    uint8_t* bytes = allocate(count * width);
    for (size_t i = 0; i < count; ++i) {
      const uint64_t difference = numbers[i] - lowest;
      std::memcpy(bytes + i * width, &difference, 8);  // The next number overwrites the excess.
    }
    lowest_.push_back(lowest);
    blocks_.push_back({bytes, width});
    size_ += count;
  }

  size_t size() const { return size_; }

  uint64_t operator[](size_t i) const {
    return lowest_[i / kBlockSize] + blocks_[i / kBlockSize].at(i % kBlockSize);
  }

  // For ascending numbers: the index of the last that is at most `value`, or 0 if there is none.
  size_t last_up_to(uint64_t value) const {
    const size_t number = interval_of(lowest_, value);
    if (value < lowest_[number]) return 0;
    const Block block = blocks_[number];
    const uint64_t difference = value - lowest_[number];
    size_t base = 0;
    for (size_t left = std::min(kBlockSize, size_ - number * kBlockSize); left > 1;
         left -= left / 2) {
      base += block.at(base + left / 2) <= difference ? left / 2 : 0;
    }
    return number * kBlockSize + base;
  }

 private:
  struct Block {
    const uint8_t* bytes;
    uint32_t width;

    uint64_t at(size_t i) const {
      uint64_t word;
      std::memcpy(&word, bytes + i * width, 8);
      return word & UINT64_MAX >> (64 - 8 * width);
    }
  };

  // Memory comes in pages that never move, since growing one vector would briefly need it twice.
  uint8_t* allocate(size_t bytes) {
    if (bytes + 8 > room_) {
      room_ = size_t{1024} << std::min<size_t>(pages_.size(), 10);
      next_ = pages_.emplace_back(new uint8_t[room_]).get();
    }
    room_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }

  size_t size_ = 0, room_ = 0;
  uint8_t* next_ = nullptr;
  std::vector<uint64_t> lowest_;
  std::vector<Block> blocks_;
  std::vector<std::unique_ptr<uint8_t[]>> pages_;
};

}  // namespace torchshards
