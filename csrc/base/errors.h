#pragma once

#include <stdexcept>

namespace torchshards {

// Reaches Python as torchshards.DataError. The message names the file, the cause and the way out.
struct DataError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace torchshards
