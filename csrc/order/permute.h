// Seeded permutations of [0, size) in O(1) memory.
// Saved runs depend on every bit computed here.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>

#include "base/simd.h"

namespace torchshards {

using uint128 = unsigned __int128;

constexpr uint64_t splitmix64(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Hashed rather than added, so that (seed 1, epoch 0) is unrelated to (seed 0, epoch 1).
constexpr uint64_t derive_key(uint64_t key, uint64_t value) {
  return splitmix64(splitmix64(key) ^ value);
}

// Scales 64 random bits to a number in [0, limit).
constexpr uint64_t below(uint64_t limit, uint64_t random) {
  return static_cast<uint64_t>(uint128{random} * limit >> 64);
}

// A Feistel network over the next power of two, walked until it lands inside [0, size).
class Feistel {
 public:
  Feistel(uint64_t size, uint64_t key) : size_(size) {
    int bits = kMinBits;
    while (bits < 64 && (size - 1) >> bits) ++bits;
    low_bits_ = bits / 2;
    low_mask_ = (uint64_t{1} << low_bits_) - 1;
    high_mask_ = (uint64_t{1} << (bits - low_bits_)) - 1;
    for (int round = 0; round < kRounds; ++round) keys_[round] = derive_key(key, round);
  }

  // One position is a long chain of dependent multiplies, so many are advanced side by side.
  void fill(uint64_t first, size_t count, uint64_t* out) const {
    for (size_t done = 0; done < count; done += kLanes) {
      size_t pending = std::min(kLanes, count - done);
      uint64_t values[kLanes];
      size_t places[kLanes];
      for (size_t i = 0; i < pending; ++i) {
        places[i] = done + i;
        values[i] = first + done + i;
      }
      while (pending) {
        if (pending < kFewestForSimd) {
          encrypt(values, pending);
        } else {
          with_simd([&] { encrypt(values, pending); });
        }
        size_t outside = 0;
        for (size_t i = 0; i < pending; ++i) {
          const uint64_t value = values[i];
          out[places[i]] = value;
          values[outside] = value;
          places[outside] = places[i];
          outside += value >= size_;
        }
        pending = outside;
      }
    }
  }

  // The reverse of fill().
  uint64_t position_of(uint64_t value) const {
    do {
      uint64_t high = value >> low_bits_, low = value & low_mask_;
      for (int round = kRounds - 2; round >= 0; round -= 2) {
        low = (low - splitmix64(high ^ keys_[round + 1])) & low_mask_;
        high = (high - splitmix64(low ^ keys_[round])) & high_mask_;
      }
      value = high << low_bits_ | low;
    } while (value >= size_);
    return value;
  }

 private:
  // Fewer bits or rounds, or XOR in place of addition, is measurably biased at small sizes.
  static constexpr int kMinBits = 6;
  static constexpr int kRounds = 8;
  static constexpr size_t kLanes = 64, kFewestForSimd = 8;

  void encrypt(uint64_t* values, size_t count) const {
    uint64_t high[kLanes], low[kLanes];
    for (size_t i = 0; i < count; ++i) {
      high[i] = values[i] >> low_bits_;
      low[i] = values[i] & low_mask_;
    }
    for (int round = 0; round < kRounds; round += 2) {
      for (size_t i = 0; i < count; ++i) {
        high[i] = (high[i] + splitmix64(low[i] ^ keys_[round])) & high_mask_;
        low[i] = (low[i] + splitmix64(high[i] ^ keys_[round + 1])) & low_mask_;
      }
    }
    for (size_t i = 0; i < count; ++i) values[i] = high[i] << low_bits_ | low[i];
  }

  uint64_t size_, low_mask_, high_mask_;
  int low_bits_;
  uint64_t keys_[kRounds];
};

// (a * position + b) mod size. A poor shuffle, kept for runs that began with it.
class Affine {
 public:
  Affine(uint64_t size, uint64_t seed, uint64_t epoch) : size_(size) {
    const uint64_t hash = splitmix64(seed ^ splitmix64(epoch));
    offset_ = hash % size;
    multiplier_ = std::max<uint64_t>(1, splitmix64(hash) % size);
    while (std::gcd(multiplier_, size) != 1) ++multiplier_;
  }

  void fill(uint64_t first, size_t count, uint64_t* out) const {
    for (size_t i = 0; i < count; ++i) {
      out[i] = static_cast<uint64_t>((uint128{multiplier_} * (first + i) + offset_) % size_);
    }
  }

  uint64_t position_of(uint64_t value) const {
    __int128 inverse = 1, other = 0;  // the extended Euclidean algorithm
    for (uint64_t a = multiplier_, b = size_; b; a = std::exchange(b, a % b)) {
      inverse = std::exchange(other, inverse - a / b * other);
    }
    const uint128 positive = (inverse % size_ + size_) % size_;
    return static_cast<uint64_t>(positive * ((uint128{value} + size_ - offset_) % size_) % size_);
  }

 private:
  uint64_t size_, multiplier_, offset_;
};

}  // namespace torchshards
