// Writes an int64 array from start to end in whole cache lines, whatever the lengths of its pieces.
//
// Whole lines can be streamed past the cache. That spares reading each line in order to overwrite
// it, which made these writes three times as slow, and leaves the training thread's cache alone.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace torchshards {

constexpr int kLineElements = 8;

// Plain loops, which compilers turn into SSE2 or NEON.
struct PortableLines {
  template <class Element>
  static void widen(const Element* __restrict from, int64_t lines, int64_t* __restrict out) {
    for (int64_t i = 0; i < lines * kLineElements; ++i) out[i] = from[i];
  }
  static void ramp(int64_t first, int64_t step, int64_t lines, int64_t* out) {
    for (int64_t i = 0; i < lines * kLineElements; ++i, first += step) out[i] = first;
  }
  static void finish() {}
};

#ifdef __x86_64__
// Streaming needs aligned lines.
template <bool kStream>
struct Avx2Lines {
  template <class Element>
  __attribute__((target("avx2"))) static void widen(const Element* from, int64_t lines,
                                                    int64_t* out) {
    for (int64_t i = 0; i < lines * kLineElements; i += 4) {
      const auto* address = reinterpret_cast<const __m128i*>(from + i);
      if constexpr (sizeof(Element) == 2) {
        store(out + i, _mm256_cvtepu16_epi64(_mm_loadl_epi64(address)));
      } else if constexpr (sizeof(Element) == 4) {
        store(out + i, _mm256_cvtepu32_epi64(_mm_loadu_si128(address)));
      } else {
        store(out + i, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(address)));
      }
    }
  }

  __attribute__((target("avx2"))) static void ramp(int64_t first, int64_t step, int64_t lines,
                                                   int64_t* out) {
    __m256i values = _mm256_setr_epi64x(first, first + step, first + 2 * step, first + 3 * step);
    for (int64_t i = 0; i < lines * kLineElements; i += 4) {
      store(out + i, values);
      values = _mm256_add_epi64(values, _mm256_set1_epi64x(4 * step));
    }
  }

  // Streamed stores are not ordered by the lock that hands the batch over.
  static void finish() {
    if (kStream) _mm_sfence();
  }

 private:
  __attribute__((target("avx2"))) static void store(int64_t* out, __m256i values) {
    auto* address = reinterpret_cast<__m256i*>(out);
    kStream ? _mm256_stream_si256(address, values) : _mm256_storeu_si256(address, values);
  }
};
#endif

template <class Lines>
class LineWriter {
 public:
  explicit LineWriter(int64_t* out) : out_(out) {}

  template <class Token>
  void widen(const Token* tokens, int64_t count) {
    append(
        count, [&](int64_t i) { return tokens[i]; },
        [&](int64_t i, int64_t lines) { Lines::widen(tokens + i, lines, out_); });
  }

  // first, first + step, first + 2 * step, ...
  void ramp(int64_t first, int64_t step, int64_t count) {
    append(
        count, [&](int64_t i) { return first + i * step; },
        [&](int64_t i, int64_t lines) { Lines::ramp(first + i * step, step, lines, out_); });
  }

  void finish() {
    std::memcpy(out_, partial_, held_ * sizeof(int64_t));
    Lines::finish();
  }

 private:
  template <class Element, class WholeLines>
  void append(int64_t count, Element&& element, WholeLines&& whole_lines) {
    int64_t i = 0;
    if (held_) {
      while (held_ < kLineElements && i < count) partial_[held_++] = element(i++);
      if (held_ < kLineElements) return;
      Lines::widen(partial_, 1, out_);
      out_ += kLineElements;
      held_ = 0;
    }
    const int64_t lines = (count - i) / kLineElements;
    whole_lines(i, lines);
    out_ += lines * kLineElements;
    for (i += lines * kLineElements; i < count; ++i) partial_[held_++] = element(i);
  }

  int64_t* out_;
  int64_t partial_[kLineElements] = {};
  int held_ = 0;
};

}  // namespace torchshards
