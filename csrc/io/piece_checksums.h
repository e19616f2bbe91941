// The stored format of a cached piece: its bytes, then a little-endian CRC-32C for each stripe of
// 1,536 bytes. The last stripe may be shorter.
//
// Every read checks the stripes that it touches. That costs in proportion to the bytes read,
// however often a piece is mapped again, and it notices damage at any time after the piece was
// stored.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/cache_prefetcher.h"

namespace torchshards {

// The smallest size at which crc32c() runs at full speed.
constexpr uint64_t kStripeBytes = 1536;

inline uint64_t size_with_checksums(uint64_t size) {
  return size + (size + kStripeBytes - 1) / kStripeBytes * sizeof(uint32_t);
}

// The initial value of each of a piece's checksums. It depends on the piece's file name, so that an
// intact copy of another piece fails too. It leaves out the folder, so that a cache can be moved.
uint32_t checksum_seed(const std::string& prefix, uint64_t number);

// A checksum for each `stripe_bytes` of `parts`, laid end to end.
std::string stripe_checksums(uint32_t seed, uint64_t stripe_bytes, const std::vector<Bytes>& parts);

// Checks [offset, offset + count) of a piece whose checksums start at piece[size].
bool matches_checksums(uint32_t seed, const uint8_t* piece, uint64_t size, uint64_t offset,
                       uint64_t count);

}  // namespace torchshards
