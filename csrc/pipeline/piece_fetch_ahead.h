// Requests the pieces of remote or compressed files before the steps that need them.
//
// It walks the schedule until the requested pieces that no step has reached yet fill a budget of
// bytes. So it looks far ahead under the block shuffle, where many steps share a piece, and hardly
// at all where every row needs another piece.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "io/reader.h"
#include "order/schedule.h"

namespace torchshards {

class PieceFetchAhead {
 public:
  // Gives the pieces that a step needs to the callback.
  using Advise = std::function<void(uint64_t step, const OnPiece&)>;

  PieceFetchAhead(const Schedule& schedule, uint64_t budget, uint64_t most_steps, Advise advise)
      : schedule_(schedule),
        budget_(budget),
        most_steps_(std::min<uint64_t>(most_steps, 1 << 14)),
        advise_(std::move(advise)) {}
  ~PieceFetchAhead() { pieces::cancel(this); }

  // Any thread may call it, for steps in any order.
  void before(uint64_t step);

 private:
  struct Wanted {
    uint64_t step, bytes;
    const Pieces* file;
    uint64_t number;
  };

  void note(const Pieces& file, uint64_t number);

  const Schedule& schedule_;
  const uint64_t budget_, most_steps_;
  std::mutex mutex_;
  Advise advise_;
  uint64_t next_ = 0;           // the first step that has not been looked at
  uint64_t current_ = 0;        // the latest step that a thread has started to read
  std::deque<Wanted> wanted_;   // the pieces that count against the budget, in order of their steps
  uint64_t wanted_bytes_ = 0;   // their total size
  uint64_t reached_bytes_ = 0;  // how much has left `wanted_` since its requests were renewed
  std::map<PieceId, uint64_t> last_needed_;  // the last step seen to need each piece
  size_t prune_at_size_ = 1024;              // of `last_needed_`
};

}  // namespace torchshards
