// How reader threads get the pieces of remote and compressed files from Python.
//
// Reader threads never call Python. They queue a request for each piece that they lack. Python
// threads (torchshards/storage/pieces) take the requests, fetch the pieces and report back.
//
// A piece ends up in one of two places:
// - A cached piece is a file in the local cache, which ends with checksums (piece_checksums.h).
//   While it is mapped, a shared flock keeps every process from evicting it. It is unmapped moments
//   after its last use. make_fetched_file() reads through such pieces.
// - A decoded piece is a list of buffers in Python's memory, such as the columns of a compressed
//   Arrow batch, or one unpacked record.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "base/cache_prefetcher.h"
#include "io/mapping.h"

namespace torchshards {

// How one file is divided. Piece n is bytes [n * stride, (n + 1) * stride + overlap) of the file.
// Thanks to the overlap, a row needs only the piece that it starts in.
struct Pieces {
  std::string prefix;  // cached piece n is the file prefix + n; decoded pieces have no prefix
  uint64_t size, stride, overlap;
  uint64_t handle;  // Python's number for the file, which it never uses again for another

  bool are_decoded() const { return prefix.empty(); }
  uint64_t start(uint64_t number) const { return number * stride; }
  uint64_t end(uint64_t number) const { return std::min(size, start(number) + stride + overlap); }
};

struct PieceId {
  uint64_t handle, number;
  bool operator<(const PieceId& other) const {
    return std::pair(handle, number) < std::pair(other.handle, other.number);
  }
};

// The buffers of a decoded piece. Python keeps them alive while any reader holds this pointer.
using DecodedPiece = std::shared_ptr<const std::vector<Bytes>>;

namespace pieces {

// For reader threads. The if_ functions give null for a piece that is not there. The wait_for_
// functions have it fetched, and throw a DataError if that fails.

// A cached piece whose checksums have not been checked.
std::shared_ptr<const Mapping> if_cached(const Pieces& file, uint64_t number);
// A cached piece in which bytes [offset, offset + count) of the file match their checksums. A
// damaged piece is deleted, and then counts as one that was never fetched.
std::shared_ptr<const Mapping> if_intact(const Pieces& file, uint64_t number, uint64_t offset,
                                         uint64_t count);
std::shared_ptr<const Mapping> wait_for_intact(const Pieces& file, uint64_t number, uint64_t offset,
                                               uint64_t count);
DecodedPiece if_decoded(const Pieces& file, uint64_t number);
DecodedPiece wait_for_decoded(const Pieces& file, uint64_t number);
// Has a piece fetched in the background. False if it is already there.
bool want(const Pieces& file, uint64_t number, const void* owner);
// Drops the requests that `owner` made with want() and that have not started.
void cancel(const void* owner);

// For the Python threads that fetch.

// Waits for a request, which the caller must answer with finish().
PieceId next_request();
// `error` is empty after a success.
void finish(PieceId piece, std::string error);
// Offers a decoded piece to readers.
void supply(PieceId piece, std::vector<Bytes> buffers);
// Takes a decoded piece back. False if it is being read, and then its buffers must stay alive.
bool withdraw(PieceId piece);
// Unmaps the cached pieces that were not used since the last call. With `wait`, it first sleeps
// until some piece is mapped, and then for a moment more.
void unmap_idle(bool wait);

}  // namespace pieces

// Called now and then during long work. It throws to abandon the work.
using Poll = std::function<void()>;

// Until the end of the scope, this thread calls `poll` whenever it waits for a piece.
class WhileWaiting {
 public:
  explicit WhileWaiting(Poll poll);
  ~WhileWaiting();

 private:
  Poll poll_;
  const Poll* outer_;
};

}  // namespace torchshards
