// Copies many ranges of tokens. Finding them all first lets the next be prefetched, and lets a
// group of them share one guard.
#pragma once

#include "tokens/corpus.h"

namespace torchshards {

class Gatherer {
 public:
  // Where stretches go. Either may be null.
  struct Targets {
    uint8_t* narrow;  // end to end, each token `narrow_width` bytes
    uint32_t narrow_width;
    int64_t* wide;  // a [rows, row_width] matrix
    size_t row_width;
  };

  void clear() {
    stretches_.clear();
    bytes_.clear();
    all_pinned_ = true;
  }

  // How many stretches have been added. A range gives one for each run that it touches.
  size_t size() const { return stretches_.size(); }

  // Tokens that lie in `row` from `column` on. With `one_more`, the token after them is copied too,
  // but only narrow. `reader` must not be refreshed until they have been copied.
  // Copying throws at an id above `largest_id`.
  void add(Reader& reader, const Corpus& corpus, uint32_t largest_id, Range tokens, bool one_more,
           uint32_t row, uint32_t column) {
    tokens.count += one_more;
    corpus.for_each_stretch(tokens, [&](const Shard& shard, uint64_t offset, uint64_t count) {
      const uint64_t size = count * shard.type().width;
      const auto [mapping, start] = reader.pin(shard.file(), offset, size);
      all_pinned_ = all_pinned_ && mapping;
      // Field by field: a whole struct would be built on the stack, and stall when it is copied.
      Stretch& stretch = stretches_.emplace_back();
      stretch.shard = &shard, stretch.mapping = mapping, stretch.offset = offset;
      stretch.count = stretch.wide_count = static_cast<uint32_t>(count);
      stretch.row = row, stretch.column = column, stretch.largest_id = largest_id;
      Bytes& bytes = bytes_.emplace_back();
      bytes.start = start, bytes.end = start + (mapping ? std::min(size, kMostPrefetched) : 0);
      column += static_cast<uint32_t>(count);
    });
    if (one_more) --stretches_.back().wide_count;
  }

  CachePrefetcher prefetcher(size_t first, size_t end) const {
    return {bytes_.data() + first, end - first};
  }

  void copy(Reader& reader, size_t first, size_t end, Targets to,
            CachePrefetcher& prefetcher) const;

 private:
  // Beyond this, the CPU has noticed that the reading goes straight on.
  static constexpr uint64_t kMostPrefetched = 32 << 10;

  struct Stretch {
    const Shard* shard;
    const Mapping* mapping;
    uint64_t offset;
    uint32_t count, wide_count, row, column, largest_id;
  };

  bool copy_mapped(size_t first, size_t end, Targets to, CachePrefetcher& prefetcher) const;

  std::vector<Stretch> stretches_;
  std::vector<Bytes> bytes_;
  bool all_pinned_ = true;
};

}  // namespace torchshards
