// Best-fit-decreasing bin packing. Saved runs depend on the exact result, ties included.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace torchshards {

// Packs one group of items at a time, in O(items + capacity) time and memory.
class BestFit {
 public:
  // Small enough for 16-bit item numbers and for the work to stay in cache.
  static constexpr uint32_t kGroupSize = 1 << 16;

  // A bin that holds `max_items` counts as full.
  BestFit(uint32_t capacity, uint32_t max_items)
      : capacity_(capacity),
        max_items_(max_items),
        newest_with_room_(capacity + 1),
        rooms_(capacity / 64 + 1),
        room_words_(capacity / 4096 + 1) {}

  // Items are placed longest first, and equal ones in their given order. Each goes to the fullest
  // bin that has room. Among equally full bins, it goes to the one that reached that fill last.
  // Items of size 0 are left out. Appends the item numbers to `items` bin by bin, ascending within
  // each bin. Appends each bin's first place among those to `bin_starts`.
  void pack(const std::vector<uint32_t>& sizes, std::vector<uint16_t>& items,
            std::vector<uint16_t>& bin_starts) {
    std::fill(rooms_.begin(), rooms_.end(), 0);
    std::fill(room_words_.begin(), room_words_.end(), 0);
    older_with_room_.clear();
    bin_counts_.clear();
    bin_of_.resize(sizes.size());

    sort_longest_first(sizes);
    for (const uint16_t item : sorted_) {
      uint32_t room = least_room_for(sizes[item]), bin;
      if (room == kNone) {
        room = capacity_;
        bin = static_cast<uint32_t>(bin_counts_.size());
        bin_counts_.push_back(0);
        older_with_room_.push_back(kNone);
      } else {
        bin = take_bin(room);
      }
      bin_of_[item] = bin;
      ++bin_counts_[bin];
      if (room > sizes[item] && bin_counts_[bin] < max_items_) offer_bin(bin, room - sizes[item]);
    }

    uint32_t start = 0;
    for (uint32_t& count : bin_counts_) {
      bin_starts.push_back(static_cast<uint16_t>(start));
      most_items_ = std::max(most_items_, count);
      start += count;
      count = start - count;
    }
    const size_t base = items.size();
    items.resize(base + start);
    for (size_t item = 0; item < sizes.size(); ++item) {
      if (sizes[item]) items[base + bin_counts_[bin_of_[item]]++] = static_cast<uint16_t>(item);
    }
  }

  uint32_t most_items_in_a_bin() const { return most_items_; }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  static uint64_t bit(uint32_t index) { return uint64_t{1} << index % 64; }
  static uint64_t bits_from(uint64_t word, uint32_t index) { return word & ~(bit(index) - 1); }

  // A counting sort, which keeps equal items in order.
  void sort_longest_first(const std::vector<uint32_t>& sizes) {
    places_.assign(*std::max_element(sizes.begin(), sizes.end()) + 1, 0);
    for (const uint32_t size : sizes) ++places_[size];
    uint32_t placed = 0;
    for (size_t size = places_.size() - 1; size > 0; --size) {
      placed += places_[size];
      places_[size] = placed - places_[size];
    }
    sorted_.resize(placed);
    for (size_t item = 0; item < sizes.size(); ++item) {
      if (sizes[item]) sorted_[places_[sizes[item]]++] = static_cast<uint16_t>(item);
    }
  }

  uint32_t least_room_for(uint32_t size) const {
    if (const uint64_t near = bits_from(rooms_[size / 64], size)) {
      return size / 64 * 64 + __builtin_ctzll(near);
    }
    const uint32_t next_word = size / 64 + 1;
    for (uint32_t top = next_word / 64; top < room_words_.size(); ++top) {
      if (const uint64_t words = bits_from(room_words_[top], std::max(next_word, top * 64))) {
        const uint32_t word = top * 64 + __builtin_ctzll(words);
        return word * 64 + __builtin_ctzll(rooms_[word]);
      }
    }
    return kNone;
  }

  uint32_t take_bin(uint32_t room) {
    const uint32_t bin = newest_with_room_[room];
    newest_with_room_[room] = older_with_room_[bin];
    if (older_with_room_[bin] == kNone && !(rooms_[room / 64] &= ~bit(room))) {
      room_words_[room / 4096] &= ~bit(room / 64);
    }
    return bin;
  }

  void offer_bin(uint32_t bin, uint32_t room) {
    older_with_room_[bin] = rooms_[room / 64] & bit(room) ? newest_with_room_[room] : kNone;
    newest_with_room_[room] = bin;
    rooms_[room / 64] |= bit(room);
    room_words_[room / 4096] |= bit(room / 64);
  }

  uint32_t capacity_, max_items_, most_items_ = 0;
  // For each amount of free room, a linked stack of the bins that have exactly that much.
  std::vector<uint32_t> newest_with_room_, older_with_room_;
  // A bit for each stack that is not empty, and a bit for each word of those that is not zero.
  std::vector<uint64_t> rooms_, room_words_;
  std::vector<uint32_t> places_, bin_of_, bin_counts_;
  std::vector<uint16_t> sorted_;
};

}  // namespace torchshards
