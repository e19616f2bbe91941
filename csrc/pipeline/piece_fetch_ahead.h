// Has the pieces of remote or compressed files made ready before the steps that need them.
//
// It walks the schedule until the pieces that are still to be used come to a budget, so it looks
// far ahead under the block shuffle, and hardly at all where every row needs another piece.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "io/reader.h"
#include "order/schedule.h"

namespace torchshards {

class PieceFetchAhead {
 public:
  // Gives the pieces that some rows need to the callback.
  using Advise = std::function<void(const Draws&, const Reader::OnPiece&)>;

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
  Draws draws_;
  uint64_t next_ = 0, current_ = 0, wanted_bytes_ = 0, reached_bytes_ = 0;
  std::deque<Wanted> wanted_;
  std::map<PieceId, uint64_t> last_needed_;  // by which step
  size_t tidy_at_ = 1024;
};

}  // namespace torchshards
