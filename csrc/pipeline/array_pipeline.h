// Batches of arrays whose shapes are known only once their rows are read: records and series.
// The ring, the order and the read-ahead are those of token batches. A step is one block of memory.
#pragma once

#include <optional>

#include "pipeline/disk_read_ahead.h"
#include "pipeline/piece_fetch_ahead.h"
#include "pipeline/ring.h"
#include "pipeline/staging.h"

namespace torchshards {

// What lies where in a step's memory.
struct Layout {
  struct Array {
    std::string name, dtype;  // torch's name for the type
    std::vector<uint64_t> shape;
    size_t offset, bytes;
  };
  struct Texts {
    std::string name;
    std::vector<std::optional<std::string>> rows;
  };

  // Gives its offset.
  size_t add(std::string name, std::string dtype, size_t item_bytes, std::vector<uint64_t> shape);

  std::vector<Array> arrays;
  std::vector<Texts> texts;
  size_t bytes = 0;
};

// One thread's way of making batches. Rows beyond the draws are fillers.
class Collator {
 public:
  virtual ~Collator() = default;
  // Starts reading from disk, or with `on_piece`, names the pieces that have to be decoded.
  virtual void advise(const Draws& draws, const Reader::OnPiece& on_piece) = 0;
  virtual void plan(const Draws& draws, size_t batch_size, Layout& layout) = 0;
  virtual void write(uint8_t* memory) = 0;
};

struct ArrayRequest {
  std::function<std::unique_ptr<Collator>()> make_collator;
  uint64_t decode_ahead_bytes = 0, decode_ahead_rows = 0;
};

class ArrayPipeline {
 public:
  struct Slot {
    Staging staging = {};  // with no memory, as on the CPU, every step is handed over as overflow
    Layout layout = {};
  };

  ArrayPipeline(const ArrayRequest& request, Schedule schedule, size_t depth, size_t threads);

  Ring& ring() { return ring_; }
  Slot& slot(uint64_t step) { return slots_[step % slots_.size()]; }

 private:
  struct alignas(64) Worker {
    std::unique_ptr<Collator> collator;
    Draws draws = {};
    std::shared_ptr<BufferPool> pool = nullptr;
  };

  static std::vector<Worker> make_workers(const ArrayRequest& request, size_t count);
  std::unique_ptr<PieceFetchAhead> make_look_ahead(const ArrayRequest& request);
  void fill(uint64_t step, size_t worker_number);

  const Schedule schedule_;
  std::vector<Slot> slots_;
  std::vector<Worker> workers_;
  DiskReadAhead read_ahead_;
  std::unique_ptr<PieceFetchAhead> look_ahead_;
  Ring ring_;  // last: its threads use all of the above
};

// Writes `values`, and then `filler` up to `count`.
template <class Values>
void write_per_row(const Values& values, size_t count, int64_t filler, uint8_t* memory) {
  auto* out = reinterpret_cast<int64_t*>(memory);
  std::fill(std::copy(values.begin(), values.end(), out), out + count, filler);
}

}  // namespace torchshards
