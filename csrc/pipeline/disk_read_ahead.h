// Decides which steps of local files are read before they are needed, and how.
//
// It looks ahead twice. The rows of the next few steps are read by themselves: the kernel is given
// a hint, or a background thread reads them. Further ahead, sources whose order will soon need the
// neighbouring rows too are read in whole chunks.
//
// Looking ahead costs more than copying a cached row, so each kind is on only while reads are seen
// to wait. mincore() cannot tell that: it reports everything as cached in files that the user may
// not write to.
#pragma once

#include "order/schedule.h"
#include "pipeline/background_reads.h"

namespace torchshards {

class DiskReadAhead {
 public:
  struct Settings {
    uint64_t row_steps = 0, chunk_steps = 0;  // how far ahead; no chunks are read at 0
    uint64_t batch_size = 1;
    uint64_t chunk_memory = 0;  // see BackgroundReads
    bool may_start_threads = false;
    const Schedule* schedule = nullptr;  // needed for chunks
  };
  // Has the rows of a step advised in that way.
  using Announce = std::function<void(uint64_t step, const Advice&)>;

  explicit DiskReadAhead(Settings settings);

  // Announces the steps that are due, and waits for the background reads of this one. Any thread
  // may call it, for steps in any order.
  template <class Callback>
  void before(uint64_t step, Callback&& announce) {
    if (rows_.is_on(step) || chunks_.is_on(step)) announce_due(step, std::ref(announce));
    if (background_) background_->wait_for(step);
  }

  // Call this on the thread that has just read `step`. It checks whether that used the disk.
  void after(uint64_t step);

  void stop() {
    if (background_) background_->stop();
  }

 private:
  // How far one kind of looking ahead has got, and how long it stays on.
  struct Horizon {
    const uint64_t distance, steps_to_stay_on;
    std::atomic<uint64_t> on_until{0}, next{0};

    bool is_on(uint64_t step) const { return step < on_until.load(); }
    void keep_on(uint64_t step) { on_until = step + steps_to_stay_on; }
    // The next step from `first` to `last` that no thread has announced.
    std::optional<uint64_t> claim(uint64_t first, uint64_t last);
  };

  void announce_due(uint64_t step, const Announce& announce);
  uint64_t announce_chunks(uint64_t step, const Announce& announce);
  Advice advice_for_chunks(uint64_t step);
  Advice advice_for_rows(uint64_t step);

  const std::unique_ptr<BackgroundReads> background_;  // null if it may start no threads
  const Schedule* const schedule_;
  Horizon rows_, chunks_;
  const uint64_t misses_to_read_rows_;
};

}  // namespace torchshards
