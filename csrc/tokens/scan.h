// Looks for one id among stored tokens, at the speed of memory.
#pragma once

#include "tokens/token_type.h"

namespace torchshards {
namespace scan {

template <class Stored, class Found>
void one_by_one(const uint8_t* bytes, uint64_t first, uint64_t end, Stored id, Found& found) {
  for (uint64_t i = first; i < end; ++i) {
    Stored token;
    std::memcpy(&token, bytes + i * sizeof token, sizeof token);
    if (token == id) found(i);
  }
}

#ifdef __x86_64__
// A bit for each of 32 bytes, set where the byte's token equals `id`.
template <class Stored>
__attribute__((target("avx2"))) uint64_t equal_bytes(const uint8_t* bytes, Stored id) {
  typedef Stored Vector __attribute__((vector_size(32)));
  Vector tokens;
  std::memcpy(&tokens, bytes, sizeof tokens);
  return static_cast<uint32_t>(_mm256_movemask_epi8(reinterpret_cast<__m256i>(tokens == id)));
}

template <class Stored, class Found>
__attribute__((target("avx2"))) void by_lines(const uint8_t* bytes, uint64_t count, Stored id,
                                              Found& found) {
  constexpr uint64_t kLine = 64 / sizeof(Stored);
  constexpr uint64_t kFirstBytes = UINT64_MAX / ((1 << sizeof(Stored)) - 1);
  // The CPU's own prefetcher stops at the end of each page.
  constexpr uint64_t kBytesAhead = 4096;
  uint64_t done = 0;
  for (; done + kLine <= count; done += kLine) {
    const uint8_t* line = bytes + done * sizeof(Stored);
    prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(line) + kBytesAhead));
    uint64_t hits = (equal_bytes(line, id) | equal_bytes(line + 32, id) << 32) & kFirstBytes;
    for (; hits; hits &= hits - 1) found(done + __builtin_ctzll(hits) / sizeof(Stored));
  }
  one_by_one(bytes, done, count, id, found);
}
#endif

// Compilers vectorise the count, which rules most groups out.
template <class Stored, class Found>
void by_groups(const uint8_t* bytes, uint64_t count, Stored id, Found& found) {
  constexpr uint64_t kGroup = 32;
  uint64_t done = 0;
  for (; done + kGroup <= count; done += kGroup) {
    Stored hits = 0;
    const auto count_hit = [&](uint64_t) { ++hits; };
    one_by_one(bytes + done * sizeof(Stored), 0, kGroup, id, count_hit);
    if (hits) one_by_one(bytes, done, done + kGroup, id, found);
  }
  one_by_one(bytes, done, count, id, found);
}

}  // namespace scan

// Calls found(index), in order, for each of `count` tokens that equals `id`.
template <class Found>
void for_each_match(const uint8_t* bytes, TokenType type, uint64_t count, uint32_t id,
                    Found&& found) {
  if (!type.are_ids(id)) return;
  type.visit([&](auto zero) {
    const auto stored_id = static_cast<decltype(zero)>(id);
#ifdef __x86_64__
    if (simd::chosen == simd::kAvx2) return scan::by_lines(bytes, count, stored_id, found), 0;
#endif
    return scan::by_groups(bytes, count, stored_id, found), 0;
  });
}

}  // namespace torchshards
