#pragma once

#include <stdexcept>
#include <string>
#include <system_error>

namespace torchshards {

// Reaches Python as torchshards.DataError. The message names the file, the cause and the way out.
struct DataError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Unlike strerror(), this is safe on any thread.
inline std::string describe_errno(int error) { return std::generic_category().message(error); }

// Reaches Python as ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace torchshards
