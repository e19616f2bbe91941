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
  }

  // Notes tokens that lie in `row` from `column` on.
  void add(const Corpus& corpus, Range tokens, size_t row, uint64_t column) {
    uint64_t first = 64 * row * row_words_ + column;
    corpus.for_each_in_shard(tokens, [&](const Shard& shard, Range part) {
      for (const auto& mask : shard.loss_masks()) {
        uint64_t bit = first;
        mask->for_each_extent(part, [&](LossMask::Extent extent) {
          Wanted& wanted = wanted_.emplace_back();
          wanted.mask = mask.get(), wanted.extent = extent, wanted.first = bit;
          bit += extent.count;
        });
      }
      first += part.count;
    });
  }

  void read(Reader& reader) {
    constexpr size_t kExtentsAhead = 6;
    for (size_t i = 0, prefetched = 0; i < wanted_.size(); ++i) {
      for (; prefetched < std::min(i + kExtentsAhead, wanted_.size()); ++prefetched) {
        wanted_[prefetched].mask->prefetch_extent(reader, wanted_[prefetched].extent);
      }
      wanted_[i].mask->clear_unset(reader, wanted_[i].extent, words_.data(), wanted_[i].first);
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

  size_t row_words_ = 0;
  std::vector<uint64_t> words_;
  std::vector<Wanted> wanted_;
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
      flags.add(corpus, {at, count}, 0, 0);
      flags.read(reader);
      is_trained = flags.count(0, 0, count) > 0;
    }
    untrained += !is_trained;
  }
  return untrained;
}

}  // namespace torchshards
