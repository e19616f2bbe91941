// Schedule, read-ahead, staging and the ring, put together.
#pragma once

#include "prefetcher.h"
#include "read_ahead.h"
#include "stager.h"

namespace torchshards {

// Memory that the pipeline's owner provides for one step, and what was put there.
struct Slot {
  // Either `staging`, of max_slot_bytes(), gets the narrow batch for a device to expand,
  // or it is null and `outputs` get the fields. The owner may change both while the slot is taken.
  void* staging = nullptr;
  Outputs outputs = {};

  SlotLayout layout = {};
  int32_t width = 0, num_segments = 0, max_seqlen = 0;
};

class Pipeline {
 public:
  Pipeline(Request request, Schedule schedule, std::vector<Slot> slots, size_t threads);

  Prefetcher& ring() { return ring_; }
  size_t depth() const { return slots_.size(); }
  Slot& slot(uint64_t step) { return slots_[step % slots_.size()]; }

 private:
  struct alignas(64) Worker {
    Stager stager;
    Draws draws = {};
    std::vector<uint32_t> tokens = {};
  };

  void fill(uint64_t step, Worker& worker);

  const Request request_;
  const Schedule schedule_;
  std::vector<Slot> slots_;
  std::vector<Worker> workers_;
  ReadAhead read_ahead_;
  Prefetcher ring_;  // last: its threads use all of the above
};

// Reads the input_ids of any rows on the calling thread, for a plain DataLoader.
class Fetcher {
 public:
  explicit Fetcher(std::shared_ptr<const Sources> sources) : sources_(std::move(sources)) {}

  uint32_t length() const { return sources_->length; }
  // `out` is [rows, length], whether or not a Loader would trim these rows.
  void fetch(const Draws& draws, int64_t* out);

 private:
  std::shared_ptr<const Sources> sources_;
  ReadAhead read_ahead_{0};
  std::atomic<uint64_t> fetches_{0};
};

}  // namespace torchshards
