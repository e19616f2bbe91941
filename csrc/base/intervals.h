#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/cache_prefetcher.h"

namespace torchshards {

struct Range {
  uint64_t start, count;
  uint64_t end() const { return start + count; }
};

// The index of the interval that holds `value`, given each interval's start in ascending order.
inline size_t interval_of(const uint64_t* starts, size_t count, uint64_t value) {
  // This avoids branches, which under a shuffle would be mispredicted half the time.
  size_t base = 0;
  for (size_t left = count; left > 1; left -= left / 2) {
    base += starts[base + left / 2] <= value ? left / 2 : 0;
  }
  return base;
}

inline size_t interval_of(const std::vector<uint64_t>& starts, uint64_t value) {
  return interval_of(starts.data(), starts.size(), value);
}

// Ascending numbers with a fast search. Evenly spaced ones, such as the offsets of samples of one
// size, take no memory. Any others are listed.
class SortedNumbers {
 public:
  explicit SortedNumbers(std::vector<uint64_t> numbers) : size_(numbers.size()) {
    if (size_ > 0) first_ = numbers[0];
    if (size_ > 1) step_ = numbers[1] - first_;
    for (size_t i = 2; i < size_; ++i) {
      if (numbers[i] - numbers[i - 1] == step_) continue;
      listed_ = std::move(numbers);
      make_guide();
      return;
    }
  }

  size_t size() const { return size_; }
  uint64_t operator[](size_t i) const { return listed_.empty() ? first_ + i * step_ : listed_[i]; }

  // The index of the last number that is at most `value`, or 0 if there is none.
  size_t last_up_to(uint64_t value) const {
    if (value < first_ || size_ == 0) return 0;
    if (listed_.empty()) {
      if (value >= (*this)[size_ - 1]) return size_ - 1;
      return size_ == 2 ? 0 : (value - first_) / step_;
    }
    const size_t bucket = bucket_of(value), low = guide_[bucket];
    return low + interval_of(&listed_[low], guide_[bucket + 1] - low + 1, value);
  }

  bool is_listed() const { return !listed_.empty(); }
  // An index close to last_up_to(value), at the cost of one cache miss. Only for listed numbers.
  size_t near(uint64_t value) const { return guide_[bucket_of(value)]; }
  void prefetch_near(uint64_t value) const { prefetch(&guide_[bucket_of(value)]); }
  void prefetch_from(size_t i) const {
    if (listed_.empty()) return;
    for (size_t more : {0, 8}) prefetch(&listed_[std::min(i + more, size_ - 1)]);
  }

 private:
  size_t bucket_of(uint64_t value) const {
    return std::min<uint64_t>((value - first_) >> shift_, guide_.size() - 2);
  }

  // A binary search of many numbers is a chain of cache misses. The guide divides the values into
  // equal buckets, which leaves two to four numbers to search on average.
  void make_guide() {
    const uint64_t spread = listed_.back() - first_;
    while (shift_ < 63 && (spread >> shift_) > size_ / 2) ++shift_;
    size_t low = 0;
    for (uint64_t bucket = 0; bucket <= spread >> shift_; ++bucket) {
      while (low + 1 < size_ && listed_[low + 1] - first_ <= bucket << shift_) ++low;
      guide_.push_back(low);
    }
    guide_.push_back(size_ - 1);
  }

  size_t size_;
  uint64_t first_ = 0, step_ = 0;
  std::vector<uint64_t> listed_;
  std::vector<size_t> guide_;  // last_up_to() for every 2^shift_-th value
  int shift_ = 0;
};

}  // namespace torchshards
