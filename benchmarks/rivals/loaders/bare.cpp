// The machine's limit for this job: shuffled uint16 rows, widened to int64, and nothing else.
// No thread waits for another, and nothing is handed to a consumer.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace {

constexpr size_t kBatch = 32, kLength = 2048;
constexpr size_t kTokensALine = 32;  // in a cache line
constexpr size_t kClaim = 8;         // batches taken at once, so the counter is seldom touched

inline void widen_line(const uint16_t* from, int64_t* to) {
#ifdef __AVX2__
  for (size_t i = 0; i < kTokensALine; i += 4) {
    const __m128i four = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from + i));
    _mm256_store_si256(reinterpret_cast<__m256i*>(to + i), _mm256_cvtepu16_epi64(four));
  }
#else
  for (size_t i = 0; i < kTokensALine; ++i) to[i] = from[i];
#endif
}

// The hardware cannot guess the next row, so a later row is fetched line by line beside this one.
template <int kLocality>
void fill(const uint16_t* tokens, const int64_t* rows, size_t ahead, int64_t* out) {
  for (size_t row = 0; row < kBatch; ++row, out += kLength) {
    const uint16_t* from = tokens + rows[row] * kLength;
    const uint16_t* later = tokens + rows[row + ahead] * kLength;
    for (size_t i = 0; i < kLength; i += kTokensALine) {
      __builtin_prefetch(later + i, /*write=*/0, kLocality);
      widen_line(from + i, out + i);
    }
  }
}

}  // namespace

// `order` has `ahead` spare entries at its end. `out` has one aligned batch for each thread.
extern "C" void gather(const uint16_t* tokens, const int64_t* order, size_t batches, size_t ahead,
                       bool bypass_l2, int64_t* out) {
  std::atomic<size_t> next{0};
  const auto work = [&](int64_t* buffer) {
    for (size_t first; (first = next.fetch_add(kClaim)) < batches;) {
      for (size_t batch = first; batch < first + kClaim && batch < batches; ++batch) {
        (bypass_l2 ? fill<0> : fill<2>)(tokens, order + batch * kBatch, ahead, buffer);
      }
    }
  };
  std::thread other(work, out + kBatch * kLength);
  work(out);
  other.join();
}
