#include "base/crc32c.h"

#include <array>
#include <cstring>

#include "base/simd.h"

#ifdef __x86_64__
#include <nmmintrin.h>
#endif

namespace torchshards {
namespace {

using Tables = std::array<std::array<uint32_t, 256>, 8>;

// Tables for slicing by 8. Table k gives the effect of a byte that is followed by k more.
constexpr Tables kTables = [] {
  Tables tables = {};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82F63B78;
      table[byte] = crc;
    }
  }
  return tables;
}();

uint64_t word_at(const uint8_t* data) {
  uint64_t word;
  std::memcpy(&word, data, sizeof word);
  return word;
}

uint32_t add_words(uint32_t crc, const uint8_t* data, size_t words) {
  for (size_t i = 0; i < words; ++i) {
    const uint64_t word = word_at(data + 8 * i) ^ crc;
    crc = 0;
    for (int k = 0; k < 8; ++k) crc ^= kTables[7 - k][word >> 8 * k & 255];
  }
  return crc;
}

#ifdef __x86_64__
constexpr size_t kLaneWords = 64;

// Tables that advance a checksum over a lane of zeros, one for each of its bytes. They combine the
// checksums of consecutive lanes.
const auto kSkipLane = [] {
  const uint8_t zeros[8 * kLaneWords] = {};
  std::array<std::array<uint32_t, 256>, 4> tables = {};
  for (int k = 0; k < 4; ++k) {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      tables[k][byte] = add_words(byte << 8 * k, zeros, kLaneWords);
    }
  }
  return tables;
}();

uint32_t skip_lane(uint64_t crc) {
  uint32_t skipped = 0;
  for (int k = 0; k < 4; ++k) skipped ^= kSkipLane[k][crc >> 8 * k & 255];
  return skipped;
}

// The CRC instruction takes three cycles, but one can start in every cycle. So this checksums three
// lanes of the data side by side.
__attribute__((target("avx2"))) uint32_t add_words_avx2(uint64_t crc, const uint8_t* data,
                                                        size_t words) {
  for (; words >= 3 * kLaneWords; words -= 3 * kLaneWords, data += 24 * kLaneWords) {
    uint64_t second = 0, third = 0;
    for (size_t i = 0; i < kLaneWords; ++i) {
      crc = _mm_crc32_u64(crc, word_at(data + 8 * i));
      second = _mm_crc32_u64(second, word_at(data + 8 * (kLaneWords + i)));
      third = _mm_crc32_u64(third, word_at(data + 8 * (2 * kLaneWords + i)));
    }
    crc = skip_lane(skip_lane(crc) ^ second) ^ third;
  }
  for (size_t i = 0; i < words; ++i) crc = _mm_crc32_u64(crc, word_at(data + 8 * i));
  return static_cast<uint32_t>(crc);
}
#else
#define add_words_avx2 add_words
#endif

}  // namespace

uint32_t crc32c(const uint8_t* data, size_t size, uint32_t crc) {
  crc = simd::chosen == simd::kAvx2 ? add_words_avx2(~crc, data, size / 8)
                                    : add_words(~crc, data, size / 8);
  for (size_t i = size / 8 * 8; i < size; ++i) crc = crc >> 8 ^ kTables[0][(crc ^ data[i]) & 255];
  return ~crc;
}

}  // namespace torchshards
