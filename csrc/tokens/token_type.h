// How a file stores its ids, and the loops that copy them out. Call those inside with_simd().
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/cache_prefetcher.h"
#include "base/simd.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace torchshards {

struct TokenType {
  uint32_t width;  // 1, 2, 4 or 8 bytes
  bool is_signed = false;

  // The width of a narrow copy, which is what a batch is staged in: uint16 or uint32.
  uint32_t staged_width() const { return width <= 2 ? 2 : 4; }
  // Whether some values are all ids, given the largest of them read as unsigned. An id is not
  // negative and fits in 32 bits.
  bool are_ids(uint64_t largest) const {
    return largest >> (width == 8 ? 32 : 8 * width - is_signed) == 0;
  }

  // Calls work() with a zero of the unsigned type of this width, and returns its result.
  template <class Work>
  uint64_t visit(Work&& work) const {
    return width == 2   ? work(uint16_t{})
           : width == 4 ? work(uint32_t{})
           : width == 8 ? work(uint64_t{})
                        : work(uint8_t{});
  }
};

// The loops below return the largest value that they copied. If that is over 32 bits, they may
// return any number over 32 bits. `from` need not be aligned.

// This is used even between equal types, because memcpy's `rep movsb` is slower at a row's length.
template <class Stored, class Out>
uint64_t convert(const uint8_t* __restrict from, uint64_t count, Out* __restrict out) {
  Stored largest = 0;
  for (uint64_t i = 0; i < count; ++i) {
    Stored token;
    std::memcpy(&token, from + i * sizeof token, sizeof token);
    largest = std::max(largest, token);
    out[i] = static_cast<Out>(token);
  }
  return largest;
}

#ifdef __x86_64__
// This uses intrinsics because the compiler widens in stages, with more shuffles than stores.
template <class Stored>
__attribute__((target("avx2"))) __m256i load_four(const uint8_t* at) {
  return sizeof(Stored) == 2
             ? _mm256_cvtepu16_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at)))
         : sizeof(Stored) == 4
             ? _mm256_cvtepu32_epi64(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)))
             : _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

template <class Stored>
__attribute__((target("avx2"))) __m256i widen_four(const uint8_t* from, uint64_t i, int64_t* out) {
  const __m256i wide = load_four<Stored>(from + i * sizeof(Stored));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), wide);
  return wide;
}

// The first four and the last four tokens are stored separately and overlap the rest, so that the
// other stores are aligned. AVX2 has no 64-bit maximum, so the low and high halves of the values
// each have their own. The high half of an id is zero.
template <class Stored>
__attribute__((target("avx2"))) uint64_t widen_avx2(const uint8_t* from, uint64_t count,
                                                    int64_t* out, CachePrefetcher& prefetcher) {
  if (count < 4) return convert<Stored>(from, count, out);
  constexpr uint64_t kLine = 64 / sizeof(Stored);
  __m256i largest = widen_four<Stored>(from, 0, out);
  uint64_t done = -(reinterpret_cast<uintptr_t>(out) / 8) % 4;
  for (; done + kLine <= count; done += kLine) {
    prefetcher.step();
#pragma GCC unroll 8
    for (uint64_t i = 0; i < kLine; i += 4) {
      largest = _mm256_max_epu32(largest, widen_four<Stored>(from, done + i, out));
    }
  }
  prefetcher.step();
  for (; done < count; done += 4) {
    largest = _mm256_max_epu32(largest, widen_four<Stored>(from, std::min(done, count - 4), out));
  }
  // Each step leaves the larger of two lanes in the lowest.
  largest = _mm256_max_epu32(largest, _mm256_permute4x64_epi64(largest, 0b1110));
  largest = _mm256_max_epu32(largest, _mm256_permute4x64_epi64(largest, 0b01));
  return largest[0];
}
#endif

template <class Stored>
uint64_t widen(const uint8_t* from, uint64_t count, int64_t* out, CachePrefetcher& prefetcher) {
#ifdef __x86_64__
  if constexpr (sizeof(Stored) > 1) {
    if (simd::chosen.load(std::memory_order_relaxed) == simd::kAvx2) {
      return widen_avx2<Stored>(from, count, out, prefetcher);
    }
  }
#endif
  constexpr uint64_t kTokensAtOnce = 256 / sizeof(Stored);
  uint64_t largest = 0;
  for (uint64_t done = 0; done < count; done += kTokensAtOnce) {
    for (int line = 0; line < 4; ++line) prefetcher.step();
    largest = std::max(largest, convert<Stored>(from + done * sizeof(Stored),
                                                std::min(kTokensAtOnce, count - done), out + done));
  }
  return largest;
}

// Copies tokens, making each `out_width` bytes wide: 2, 4 or 8, and at least the staged width.
// Returns false if any value is not an id or is above `largest_id`.
inline bool copy_tokens(const uint8_t* from, TokenType type, uint64_t count, void* out,
                        uint32_t out_width, CachePrefetcher& prefetcher,
                        uint32_t largest_id = UINT32_MAX) {
  const uint64_t largest = type.visit([&](auto zero) {
    using Stored = decltype(zero);
    return out_width == 8   ? widen<Stored>(from, count, static_cast<int64_t*>(out), prefetcher)
           : out_width == 4 ? convert<Stored>(from, count, static_cast<uint32_t*>(out))
                            : convert<Stored>(from, count, static_cast<uint16_t*>(out));
  });
  return type.are_ids(largest) && largest <= largest_id;
}

}  // namespace torchshards
