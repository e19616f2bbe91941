#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace torchshards {

// The index of the interval that holds `value`, given each interval's start in ascending order.
inline size_t interval_of(const std::vector<uint64_t>& starts, uint64_t value) {
  // Branch-free: under a shuffle every comparison would be mispredicted half the time.
  size_t base = 0;
  for (size_t left = starts.size(); left > 1; left -= left / 2) {
    base += starts[base + left / 2] <= value ? left / 2 : 0;
  }
  return base;
}

}  // namespace torchshards
