// Reads the loss masks of a batch into one table of bits. See Batch::flags in expand.h.
#pragma once

#include "tokens/corpus.h"
#include "tokens/expand.h"

namespace torchshards {

class LossFlags {
 public:
  // Starts a batch in which every flag is set.
  void reset(size_t rows, int32_t width) {
    row_words_ = flag_words_in_row(width);
    words_.assign(rows * row_words_, UINT64_MAX);
    wanted_.clear();
    bytes_.clear();
    num_read_ = 0;
    all_mapped_ = true;
  }

  // Notes tokens that lie in `row` from `column` on. Rows must come in order.
  void add(Reader& reader, const Corpus& corpus, Range tokens, size_t row, uint64_t column) {
    uint64_t first = 64 * row * row_words_ + column;
    corpus.for_each_in_shard(tokens, [&](const Shard& shard, Range part) {
      for (const auto& mask : shard.loss_masks()) {
        uint64_t bit = first;
        mask->for_each_extent(part, [&](LossMask::Extent extent) {
          Wanted& wanted = wanted_.emplace_back();
          wanted.mask = mask.get(), wanted.extent = extent, wanted.first = bit;
          bit += extent.count;
          bytes_.push_back(mask->mapped_bytes(reader, extent));
          all_mapped_ = all_mapped_ && bytes_.back().start;
        });
      }
      first += part.count;
    });
  }

  // Whether reading never has to wait for a piece or fill a buffer.
  bool all_mapped() const { return all_mapped_; }

  // A prefetcher for what read() would read.
  CachePrefetcher prefetcher(size_t end_row) const {
    return {bytes_.data() + num_read_, end_of(end_row) - num_read_};
  }

  // Reads the flags of the rows before `end_row` that have not been read yet.
  void read(Reader& reader, size_t end_row) {
    for (const size_t end = end_of(end_row); num_read_ < end; ++num_read_) {
      const Wanted& wanted = wanted_[num_read_];
      wanted.mask->clear_unset(reader, wanted.extent, words_.data(), wanted.first);
    }
  }

  const std::vector<uint64_t>& words() const { return words_; }

  // How many flags of these columns of a row are set.
  uint64_t count(size_t row, uint64_t first, uint64_t end) const {
    const uint64_t* words = &words_[row * row_words_];
    const auto set_below = [&](uint64_t column) {
      return __builtin_popcountll(words[column / 64] & ((uint64_t{1} << column % 64) - 1));
    };
    int64_t total = set_below(end) - set_below(first);
    for (uint64_t i = first / 64; i < end / 64; ++i) total += __builtin_popcountll(words[i]);
    return total;
  }

 private:
  struct Wanted {
    const LossMask* mask;
    LossMask::Extent extent;
    uint64_t first;  // in `words_`
  };

  // How many extents the rows before this one have.
  size_t end_of(size_t end_row) const {
    size_t end = num_read_;
    while (end < wanted_.size() && wanted_[end].first < 64 * end_row * row_words_) ++end;
    return end;
  }

  size_t row_words_ = 0, num_read_ = 0;
  bool all_mapped_ = true;
  std::vector<uint64_t> words_;
  std::vector<Wanted> wanted_;
  std::vector<Bytes> bytes_;  // of each of `wanted_`
};

// How many of these documents have tokens, and no flag set.
inline uint64_t count_untrained(const Corpus& corpus, Range documents) {
  constexpr uint64_t kTokensAtOnce = 1 << 16;
  Reader reader;
  LossFlags flags;
  uint64_t untrained = 0;
  for (uint64_t i = 0; i < documents.count; ++i) {
    const Range tokens = corpus.document(reader, documents.start + i);
    bool is_trained = tokens.count == 0;
    for (uint64_t at = tokens.start; at < tokens.end() && !is_trained; at += kTokensAtOnce) {
      const uint64_t count = std::min(kTokensAtOnce, tokens.end() - at);
      reader.refresh();
      flags.reset(1, static_cast<int32_t>(count));
      flags.add(reader, corpus, {at, count}, 0, 0);
      flags.read(reader, 1);
      is_trained = flags.count(0, 0, count) > 0;
    }
    untrained += !is_trained;
  }
  return untrained;
}

}  // namespace torchshards
