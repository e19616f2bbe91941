#include "token_type.h"

#include <cstring>

#include "simd.h"

namespace torchshards {
namespace {

template <class Stored, class Staged>
bool convert(const uint8_t* __restrict from, bool is_signed, uint64_t count,
             Staged* __restrict out) {
  Stored bits = 0;
  for (uint64_t i = 0; i < count; ++i) {
    Stored token;
    std::memcpy(&token, from + i * sizeof token, sizeof token);
    bits |= token;
    out[i] = static_cast<Staged>(token);
  }
  if constexpr (sizeof(Stored) == 8) return bits >> 32 == 0;
  return !is_signed || bits >> (8 * sizeof(Stored) - 1) == 0;
}

template <class Staged>
bool convert_to(const uint8_t* from, TokenType type, uint64_t count, Staged* out) {
  switch (type.width) {
    case 1:
      return convert<uint8_t>(from, type.is_signed, count, out);
    case 2:
      return convert<uint16_t>(from, type.is_signed, count, out);
    case 4:
      return convert<uint32_t>(from, type.is_signed, count, out);
    default:
      return convert<uint64_t>(from, type.is_signed, count, out);
  }
}

}  // namespace

bool copy_tokens(const uint8_t* from, TokenType type, uint64_t count, void* out,
                 uint32_t out_width) {
  if (type.width == out_width && !type.is_signed) {
    std::memcpy(out, from, count * out_width);
    return true;
  }
  return with_simd([&] {
    return out_width == 2 ? convert_to(from, type, count, static_cast<uint16_t*>(out))
                          : convert_to(from, type, count, static_cast<uint32_t*>(out));
  });
}

}  // namespace torchshards
