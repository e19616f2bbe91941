// Schedule, read-ahead, staging and the ring, put together.
#pragma once

#include "buffer_pool.h"
#include "look_ahead.h"
#include "prefetcher.h"
#include "read_ahead.h"
#include "stager.h"

namespace torchshards {

// One step's memory, and what was put there.
struct Slot {
  // The owner's max_slot_bytes(), which get the narrow batch for a device to expand. If it is null,
  // each field is written to a buffer instead, which the owner may take away with the step.
  void* staging = nullptr;
  std::array<BufferPool::Buffer, kFieldCount> fields = {};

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

  std::vector<Worker> make_workers(size_t count) const;
  void fill(uint64_t step, size_t worker_number);

  const Request request_;
  const Schedule schedule_;
  std::vector<Slot> slots_;
  std::vector<Worker> workers_;
  std::array<std::shared_ptr<BufferPool>, kFieldCount> pools_;
  ReadAhead read_ahead_;
  std::unique_ptr<LookAhead> look_ahead_;  // for remote files
  Prefetcher ring_;                        // last: its threads use all of the above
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
