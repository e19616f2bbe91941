// Schedule, read-ahead, staging and the ring, put together.
#pragma once

#include "pipeline/buffer_pool.h"
#include "pipeline/disk_read_ahead.h"
#include "pipeline/piece_fetch_ahead.h"
#include "pipeline/ring.h"
#include "pipeline/staging.h"
#include "tokens/stager.h"

namespace torchshards {

// What the threads make of a step.
enum class Output {
  kHostFields,    // each field in a buffer of its own, which the owner may take away with the step
  kStagedFields,  // the fields side by side in the slot's staging memory, to be copied to a device
  kStagedNarrow,  // narrow tokens and their tables in the staging memory, for a device to expand
};

// Where each field lies in a slot of Output::kStagedFields, in bytes, and then where they end.
std::array<size_t, kFieldCount + 1> staged_field_offsets(const Request& request);
// The least staging memory that a slot needs.
size_t staging_bytes(const Request& request, Output output);

// One step's memory, and what was put there.
struct Slot {
  Staging staging = {};
  std::array<BufferPool::Buffer, kFieldCount> fields = {};

  SlotLayout layout = {};
  int32_t width = 0, num_segments = 0, max_seqlen = 0;
};

class Pipeline {
 public:
  Pipeline(Request request, Schedule schedule, Output output, std::vector<Slot> slots,
           size_t threads);

  Ring& ring() { return ring_; }
  size_t depth() const { return slots_.size(); }
  Slot& slot(uint64_t step) { return slots_[step % slots_.size()]; }

 private:
  struct alignas(64) Worker {
    Stager stager;
    Draws draws = {};
    std::vector<uint32_t> tokens = {};
    std::shared_ptr<BufferPool> overflow_pool = nullptr;
  };

  std::vector<Worker> make_workers(size_t count) const;
  void fill(uint64_t step, size_t worker_number);
  Batch write_narrow(Worker& worker, Slot& slot);
  Batch write_fields(size_t worker_number, Slot& slot);

  const Request request_;
  const Schedule schedule_;
  const Output output_;
  const std::array<size_t, kFieldCount + 1> field_offsets_;
  std::vector<Slot> slots_;
  std::vector<Worker> workers_;
  std::array<std::shared_ptr<BufferPool>, kFieldCount> pools_;
  DiskReadAhead read_ahead_;
  std::unique_ptr<PieceFetchAhead> look_ahead_;  // for remote files
  Ring ring_;                                    // last: its threads use all of the above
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
  DiskReadAhead read_ahead_{0};
  std::atomic<uint64_t> fetches_{0};
};

}  // namespace torchshards
