// A piece in the cache is its bytes, followed by a little-endian CRC-32C for each small block.
//
// Every read checks the blocks that it touches. That costs in proportion to the bytes read, however
// often a piece is mapped again, and it notices damage at any time after the piece was stored.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/cache_prefetcher.h"

namespace torchshards {

// The smallest size at which crc32c() runs at full speed.
constexpr uint64_t kChecksumBlockBytes = 1536;

inline uint64_t size_with_checksums(uint64_t size) {
  return size + (size + kChecksumBlockBytes - 1) / kChecksumBlockBytes * sizeof(uint32_t);
}

// Where each of a piece's checksums starts from. It depends on the piece's file name, so that a
// sound copy of another piece fails too, but not on the folder, so that a cache can be moved.
uint32_t checksum_seed(const std::string& prefix, uint64_t number);

// What follows a piece that consists of `parts`.
std::string piece_checksums(uint32_t seed, const std::vector<Bytes>& parts);

// Checks [offset, offset + count) of a piece whose checksums start at piece[size].
bool matches_checksums(uint32_t seed, const uint8_t* piece, uint64_t size, uint64_t offset,
                       uint64_t count);

}  // namespace torchshards
