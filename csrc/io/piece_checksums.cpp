#include "io/piece_checksums.h"

#include <algorithm>
#include <cstring>

#include "base/crc32c.h"

namespace torchshards {

uint32_t checksum_seed(const std::string& prefix, uint64_t number) {
  const size_t name = prefix.rfind('/') + 1;
  return crc32c(reinterpret_cast<const uint8_t*>(prefix.data()) + name, prefix.size() - name,
                static_cast<uint32_t>(number));
}

std::string stripe_checksums(uint32_t seed, uint64_t stripe_bytes,
                             const std::vector<Bytes>& parts) {
  std::string table;
  uint32_t crc = seed;
  uint64_t in_stripe = 0;
  const auto end_stripe = [&] {
    table.append(reinterpret_cast<const char*>(&crc), sizeof crc);
    crc = seed;
    in_stripe = 0;
  };
  for (const Bytes& part : parts) {
    for (const uint8_t* at = part.start; at < part.end;) {
      const uint64_t count = std::min<uint64_t>(part.end - at, stripe_bytes - in_stripe);
      crc = crc32c(at, count, crc);
      at += count;
      in_stripe += count;
      if (in_stripe == stripe_bytes) end_stripe();
    }
  }
  if (in_stripe) end_stripe();
  return table;
}

bool matches_checksums(uint32_t seed, const uint8_t* piece, uint64_t size, uint64_t offset,
                       uint64_t count) {
  for (uint64_t stripe = offset / kStripeBytes; stripe * kStripeBytes < offset + count; ++stripe) {
    const uint64_t start = stripe * kStripeBytes;
    uint32_t stored;
    std::memcpy(&stored, piece + size + stripe * sizeof stored, sizeof stored);
    if (crc32c(piece + start, std::min(kStripeBytes, size - start), seed) != stored) return false;
  }
  return true;
}

}  // namespace torchshards
