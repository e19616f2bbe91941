// Batches of tokens, for the pipeline and for a plain DataLoader.
#pragma once

#include "pipeline/collator.h"
#include "pipeline/disk_read_ahead.h"
#include "tokens/stager.h"

namespace torchshards {

// Finished batches, with these fields in this order. `spec.fields` is set from them.
Request token_request(TokenSpec spec, const std::vector<std::string>& fields);

// Batches for the CUDA kernel to expand. The array "staged" holds the narrow tokens and their
// tables. Step::sizes holds the batch's width, its number of segments, and the byte offsets of the
// rows, the spans and the segment starts in that array. Fields that are numbers come finished.
Request narrow_token_request(TokenSpec spec, const std::vector<std::string>& fields);

// Reads the input_ids of any rows on the calling thread, for a plain DataLoader.
class Fetcher {
 public:
  explicit Fetcher(std::shared_ptr<const Sources> sources) : sources_(std::move(sources)) {}
  ~Fetcher() { delete lanes_.load(); }

  uint32_t length() const { return sources_->length; }
  // `out` is [rows, length], whether or not a Loader would trim these rows.
  void fetch(const Draws& draws, int64_t* out);

 private:
  std::shared_ptr<const Sources> sources_;
  DiskReadAhead disk_read_ahead_{DiskReadAhead::Settings{}};
  std::atomic<uint64_t> fetches_{0};
  // A call takes these away while it runs, so neither another thread nor a forked child can wait
  // for their locks.
  std::atomic<KeptLanes*> lanes_{nullptr};
};

}  // namespace torchshards
