// A local file whose bytes are compared with stored checksums before they are used.
#pragma once

#include "io/file.h"

namespace torchshards {

// A table of block checksums has a little-endian CRC-32C for each block of this many bytes. The
// last block may be shorter. Stored corpora depend on it.
constexpr uint64_t kChecksumBlockBytes = 4096;

struct FileChecks {
  enum class Blocks {
    kAtTheEnds,  // the first and the last, at first use, which shows that it is the right file
    kOnce,       // each block, the first time that it is read
    kAlways,
  };

  std::shared_ptr<const File> table;  // It may be null, and then no block is checked.
  uint64_t table_offset;
  Blocks blocks;
  std::string sha256;   // If it is not empty, the whole file is hashed at first use.
  std::string way_out;  // the last sentence of error messages
};

// Gives the first `size` bytes of `file`.
std::shared_ptr<File> make_checked_file(std::shared_ptr<const File> file, uint64_t size,
                                        FileChecks checks);

}  // namespace torchshards
