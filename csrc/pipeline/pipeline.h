// Reads a schedule's steps ahead of their use, for any kind of rows.
//
// For each step, a thread asks the schedule which rows it has, announces the rows of later steps to
// the disk or the network, and has its collator write the batch into a slot of the ring. Here and
// in the ring, a step is one batch, even where that is only a micro-batch of the run's step.
#pragma once

#include "pipeline/collator.h"
#include "pipeline/disk_read_ahead.h"
#include "pipeline/piece_fetch_ahead.h"
#include "pipeline/ring.h"

namespace torchshards {

class Pipeline {
 public:
  // The ring gets a slot for each of `stagings`. The threads start at once.
  Pipeline(Request request, Schedule schedule, const std::vector<Staging>& stagings,
           size_t threads);

  Ring& ring() { return ring_; }
  void stop();  // Ends all its threads.
  const std::vector<Output>& outputs() const { return request_.outputs; }
  size_t slot_of(uint64_t step) const { return step % slots_.size(); }
  // The consumer may use it between Ring::take and Ring::release.
  Step& step(uint64_t number) { return slots_[slot_of(number)]; }

 private:
  struct alignas(64) Worker {  // a cache line each, since every thread writes to its own
    std::unique_ptr<Collator> collator;
    Draws draws = {};
    uint64_t counted_step = UINT64_MAX;
    int64_t step_targets = 0;  // of that step
  };

  std::vector<Worker> make_workers(size_t threads) const;
  std::vector<Step> make_slots(const std::vector<Staging>& stagings) const;
  std::unique_ptr<PieceFetchAhead> make_fetch_ahead(PiecesAhead ahead, bool for_decoded) const;
  void draw(uint64_t step, Worker& worker) const;
  int64_t step_targets(uint64_t number, Worker& worker) const;
  void fill(uint64_t number, size_t worker_number);

  const Request request_;
  const Schedule schedule_;
  std::vector<Worker> workers_;
  std::vector<Step> slots_;
  DiskReadAhead disk_read_ahead_;
  std::unique_ptr<PieceFetchAhead> fetch_ahead_, decode_ahead_;  // null with no such pieces
  Ring ring_;  // last: its threads use all of the above
};

}  // namespace torchshards
