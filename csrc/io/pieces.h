// A file in object storage is read through pieces of it, each a whole file in the local cache.
//
// Reader threads never call Python. They post the pieces that they lack, and Python threads take
// those, fetch them and report back. A piece holds a shared flock while it is mapped, which keeps
// every process from evicting it, and is unmapped moments after its last use. Its file ends with
// checksums: see piece_checksums.h.
//
// Compressed series and records come the same way, but their pieces are decoded into memory.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/cache_prefetcher.h"
#include "io/mapping.h"

namespace torchshards {

// Piece n is bytes [n * stride, (n + 1) * stride + overlap) of the file. Thanks to the overlap, a
// row needs only the piece that it starts in.
struct Pieces {
  std::string prefix;  // piece n is the file prefix + n; empty if pieces are in memory
  uint64_t size, stride, overlap;
  uint64_t handle;  // how Python knows the file; never used again for another

  uint64_t start(uint64_t number) const { return number * stride; }
  uint64_t end(uint64_t number) const { return std::min(size, start(number) + stride + overlap); }
};

struct Decoded : Mapping {
  std::vector<Bytes> buffers;
};

// Of a piece in memory.
inline const std::vector<Bytes>& buffers_of(const std::shared_ptr<const Mapping>& piece) {
  return static_cast<const Decoded&>(*piece).buffers;
}

namespace pieces {

struct Job {
  uint64_t handle, number;
  bool operator<(const Job& other) const {
    return std::pair(handle, number) < std::pair(other.handle, other.number);
  }
};

// For readers.
std::shared_ptr<const Mapping> if_cached(const Pieces& file, uint64_t number);
std::shared_ptr<const Mapping> wait_for(const Pieces& file, uint64_t number);
// The same, for reading bytes [offset, offset + count) of the file from a piece in the cache. If
// those are damaged, the piece is deleted, and counts as one that was never fetched.
std::shared_ptr<const Mapping> if_intact(const Pieces& file, uint64_t number, uint64_t offset,
                                         uint64_t count);
std::shared_ptr<const Mapping> wait_for_intact(const Pieces& file, uint64_t number, uint64_t offset,
                                               uint64_t count);
// Has it fetched in the background, unless cancel(owner) comes first. False if it is there.
bool want(const Pieces& file, uint64_t number, const void* owner);
void cancel(const void* owner);

// For the threads that fetch. `error` is empty after a success.
Job next_job();
void finish(Job job, std::string error);
void supply(Job job, std::vector<Bytes> buffers);
bool withdraw(Job job);  // false while it is being read
// Unmaps the pieces that were not used since the last call. With `wait`, it sleeps first: for a
// moment, and for as long as none is mapped.
void unmap_idle(bool wait);

}  // namespace pieces

// Called now and then during long work; it throws to abandon the work.
using Poll = std::function<void()>;

// Sets what this thread polls while it waits for a piece.
class WhileWaiting {
 public:
  explicit WhileWaiting(Poll poll);
  ~WhileWaiting();

 private:
  Poll poll_;
  const Poll* outer_;
};

}  // namespace torchshards
