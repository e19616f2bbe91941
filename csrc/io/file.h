// The one interface through which tokens, indexes, series and records get their bytes.
//
// A File has two operations: advise() says that a range will be needed, and view() gives a range.
// To add a way of reading, implement those two and declare a factory at the end of this header.
// Code that reads many ranges goes through a Reader (reader.h), which adds bounds checks, survives
// files that shrink, and makes no virtual call for a file that is already mapped.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "io/known_file.h"
#include "io/mapping.h"
#include "io/pieces.h"

namespace torchshards {

using OnPiece = std::function<void(const Pieces& file, uint64_t number)>;

class File;

// How a local file is read. docs/clusters.md says which suits which file system.
enum class Reads {
  kHinted,    // The kernel is asked to read ahead, and rows are copied from a mapping.
  kExplicit,  // Threads read ahead with pread(), and rows are copied from a mapping.
  kUnmapped,  // Rows are read with pread() too.
};

// What one thread wants File::advise() to do.
struct Advice {
  // If set, it is told of each piece that is needed, and decides itself when to have it fetched.
  OnPiece on_piece;
  // Whether to start reads from the local disk.
  bool from_disk = true;
  // If set, a Reader offers it each range of a local file first. True means that it took it.
  std::function<bool(const File& file, uint64_t offset, uint64_t size)> take_over = nullptr;
  // Whether the ranges will be widened to whole chunks, so that naming each once, roughly, will do.
  bool is_for_chunks = false;
  // The piece that the previous range ended in. Its overlap may hold the next range too.
  PieceId last_piece{UINT64_MAX, 0};

  static Advice for_pieces_only(OnPiece on_piece) { return {std::move(on_piece), false}; }
  static Advice for_disk_only() {
    return {[](const Pieces&, uint64_t) {}, true};
  }
};

// Gives a buffer that is large enough for the range that was asked for.
using MakeBuffer = std::function<uint8_t*()>;

// A range of a file's bytes.
struct View {
  const uint8_t* bytes = nullptr;
  // The mapping that `bytes` points into, or null if they were copied to the caller's buffer.
  // Mapped bytes must be read inside Mapping::read_guarded().
  std::shared_ptr<const Mapping> mapping = nullptr;
};

// Any number of threads may use one File at once.
class File {
 public:
  virtual ~File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  // Says that [offset, offset + size) will be needed. It starts reading or fetching those bytes,
  // and does not wait for them.
  virtual void advise(uint64_t offset, uint64_t size, Advice& advice) const = 0;

  // For a local file: reads these bytes into the page cache, and waits for them.
  virtual void load(uint64_t /*offset*/, uint64_t /*size*/) const {}

  // Gives [offset, offset + size), which must lie within size().
  //
  // With `make_buffer`, it waits for the bytes if it has to, and it may copy them to that buffer.
  // An empty view then means that the file has lost them. Without `make_buffer`, it gives only
  // bytes that can be used in place right now, and otherwise an empty view.
  virtual View view(uint64_t offset, uint64_t size, const MakeBuffer* make_buffer) const = 0;

  // Called after a read has failed, so that a restored file is read afresh.
  virtual void invalidate() const {}
  // Called when its content has proved wrong, so that the right one does not count as a change.
  virtual void forget_content() const {}

  const std::string& name() const { return name_; }
  uint64_t size() const { return size_; }
  // Whether every view points into one mapping of the whole file. A reader may then keep that
  // mapping, and a wide view costs no more than a narrow one.
  bool is_addressable() const { return is_addressable_; }
  std::optional<Reads> reads() const { return reads_; }  // of a local file
  // Whether touching a few pages that nobody advised is cheap, as it is on a local disk.
  bool is_nearby() const { return is_addressable_ && reads_ != Reads::kExplicit; }
  // Unlike the object's address, this number is never used again for another file.
  uint64_t serial() const { return serial_; }

 protected:
  File(std::string name, uint64_t size, bool is_addressable, std::optional<Reads> reads = {})
      : name_(std::move(name)), size_(size), is_addressable_(is_addressable), reads_(reads) {}

 private:
  static inline std::atomic<uint64_t> next_serial_{1};

  const std::string name_;
  const uint64_t size_, serial_ = next_serial_++;
  const bool is_addressable_;
  const std::optional<Reads> reads_;
};

// A local file that is mapped on first use. See mapped_file.h for the limits on mappings.
std::shared_ptr<File> make_mapped_file(std::shared_ptr<const KnownFile> file, Access access,
                                       Reads reads);

// A local file that is mapped now and stays mapped, so that it can be read even once it is deleted.
std::shared_ptr<File> make_pinned_file(const std::string& path);

// Bytes that are already in memory. `owner` keeps them alive.
std::shared_ptr<File> make_memory_file(std::string name, const void* data, uint64_t size,
                                       std::shared_ptr<const void> owner);

// A remote or compressed file, whose pieces are fetched into the local cache. See pieces.h.
std::shared_ptr<File> make_fetched_file(std::string name, Pieces pieces);

// A local file that is never mapped: each range is read into a buffer with pread().
std::shared_ptr<File> make_unmapped_file(std::shared_ptr<const KnownFile> file);
// How many of this thread's reads of such files were too slow to have come from the page cache.
uint64_t& uncached_reads();

// An unmapped file that writers append to, such as a record cache's. It has no identity to
// check, and its size() is only an upper bound. Its views always lie in the caller's buffer.
std::shared_ptr<File> make_growing_file(std::string path);

}  // namespace torchshards
