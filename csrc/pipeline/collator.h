// What the pipeline knows of a kind of rows. Tokens, records and series each implement it.
#pragma once

#include <functional>
#include <optional>

#include "io/reader.h"
#include "order/mixture.h"
#include "pipeline/step.h"

namespace torchshards {

// Turns row numbers into a batch. Each thread has one of its own, so it may keep scratch space.
// It is called once for each step, and never for each row.
class Collator {
 public:
  virtual ~Collator() = default;
  // Says that these rows will be needed soon. `advice` is either for the disk only, or only for
  // naming the pieces that must be fetched or decoded first.
  virtual void advise(const Draws& draws, const Advice& advice) = 0;
  // For Assign::kCost: how much work each row is for the model.
  virtual std::vector<uint64_t> costs_of(const Draws&) {
    throw std::invalid_argument("these rows have no cost");
  }
  // For Request::step_targets_output: how many targets of these rows count in the loss.
  virtual int64_t count_targets(const Draws&) {
    throw std::invalid_argument("these rows have no targets");
  }
  // Writes every output of the step. If there are too few draws, filler rows complete the batch.
  virtual void collate(const Draws& draws, Step& step) = 0;
};

// How far ahead of their steps pieces are asked for. No bytes means that there are none.
struct PiecesAhead {
  uint64_t bytes = 0, rows = 0;
};

// The batches that a pipeline is asked to make.
struct Request {
  size_t batch_size = 0;
  std::vector<Output> outputs = {};
  std::function<std::unique_ptr<Collator>()> make_collator = nullptr;
  // The memory that an ordinary step takes, or 0 if that is not known before its rows are read.
  size_t usual_step_bytes = 0;
  // How many rows ahead reads from disk are started.
  uint64_t disk_ahead_rows = 256;
  // The same for whole chunks, or 0 if none are read, and how many bytes of them stay cached.
  uint64_t chunk_ahead_rows = 0, chunk_memory = 0;
  // Cached pieces take room on the disk and decoded ones in memory, so each kind has its own limit.
  PiecesAhead cached_ahead = {}, decoded_ahead = {};
  // The output, if any, that the pipeline sets to the targets of all ranks' rows of the step.
  std::optional<size_t> step_targets_output = std::nullopt;
};

}  // namespace torchshards
