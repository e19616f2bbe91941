// A stored flag for each token of a shard, which says whether predicting it counts in the loss.
// Every layout is read in place, into a row of bits.
#pragma once

#include "base/cache_prefetcher.h"
#include "base/intervals.h"
#include "io/reader.h"

namespace torchshards {

class LossMask {
 public:
  // An item has 1, 8, 16, 32 or 64 bits. It is set unless it is 0, or with `are_labels`, negative.
  // Run i has the flags of `run_tokens[i]` tokens, from bit `run_bits[i]` of the file.
  LossMask(std::shared_ptr<const File> file, uint32_t item_bits, bool are_labels,
           std::vector<uint64_t> run_bits, const std::vector<uint64_t>& run_tokens);

  const std::string& name() const { return file_->name(); }
  uint64_t num_tokens() const { return starts_[starts_.size() - 1]; }

  // The flags of consecutive tokens that lie together in the file.
  struct Extent {
    uint64_t first_bit, count;
  };

  template <class Visit>
  void for_each_extent(Range tokens, Visit&& visit) const {
    for (size_t run = starts_.last_up_to(tokens.start); tokens.count > 0; ++run) {
      const uint64_t taken = std::min(tokens.count, starts_[run + 1] - tokens.start);
      if (taken) visit(Extent{run_bits_[run] + (tokens.start - starts_[run]) * item_bits_, taken});
      tokens = {tokens.start + taken, tokens.count - taken};
    }
  }

  void advise(Reader& reader, Range tokens) const;
  // What to prefetch of an extent. Both pointers are null unless the file is mapped.
  Bytes mapped_bytes(Reader& reader, Extent extent) const {
    if (!file_->is_addressable()) return {nullptr, nullptr};
    const Range bytes = bytes_of(extent);
    const uint8_t* start = reader.borrow(*file_, bytes.start, bytes.count).bytes;
    return {start, start + std::min(bytes.count, kMostPrefetched)};
  }
  // Clears the bit of each token that is not set. The first token's is bit `first` of `words`,
  // which must have a word to spare after the last.
  void clear_unset(Reader& reader, Extent extent, uint64_t* words, uint64_t first) const;

 private:
  Range bytes_of(Extent extent) const {
    const uint64_t start = extent.first_bit / 8;
    return {start, (extent.first_bit + extent.count * item_bits_ + 7) / 8 - start};
  }

  std::shared_ptr<const File> file_;
  uint32_t item_bits_;
  bool are_labels_;
  std::vector<uint64_t> run_bits_;
  SortedNumbers starts_;  // of each run, in tokens, and then the total
};

}  // namespace torchshards
