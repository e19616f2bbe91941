// How a file stores its ids. Whatever that is, they are staged as uint16 or uint32.
#pragma once

#include <cstdint>

namespace torchshards {

struct TokenType {
  uint32_t width;  // 1, 2, 4 or 8 bytes
  bool is_signed = false;

  uint32_t staged_width() const { return width <= 2 ? 2 : 4; }
};

// `from` need not be aligned, and `out_width` is at least the staged width.
// False if an id is negative or needs more than 32 bits.
bool copy_tokens(const uint8_t* from, TokenType type, uint64_t count, void* out,
                 uint32_t out_width);

}  // namespace torchshards
