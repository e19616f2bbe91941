// Copies many ranges of tokens in two passes: add() finds their extents, and copy() copies them.
// That lets the next extents be prefetched, and lets a group of them share one SIGBUS guard.
#pragma once

#include "tokens/corpus.h"

namespace torchshards {

class Gatherer {
 public:
  // Where the tokens go: as uint16 or uint32 to `narrow`, and as int64 to `wide`. Either may be
  // null.
  struct Targets {
    uint8_t* narrow;  // end to end, each token `narrow_width` bytes
    uint32_t narrow_width;
    int64_t* wide;  // a [rows, row_width] matrix
    size_t row_width;
  };

  void clear() {
    extents_.clear();
    bytes_.clear();
    all_borrowed_ = true;
  }

  // How many extents have been added. A range gives one for each run that it touches.
  size_t size() const { return extents_.size(); }

  // Adds tokens that go to `row` from `column` on. With `one_more`, the token after them is copied
  // too, but only to `narrow`. `reader` must not be refreshed until they have been copied.
  // Copying throws at an id above `largest_id`.
  void add(Reader& reader, const Corpus& corpus, uint32_t largest_id, Range tokens, bool one_more,
           uint32_t row, uint32_t column) {
    tokens.count += one_more;
    corpus.for_each_extent(tokens, [&](const Shard& shard, uint64_t offset, uint64_t count) {
      const uint64_t size = count * shard.type().width;
      const auto [mapping, start] = reader.borrow(shard.file(), offset, size);
      all_borrowed_ = all_borrowed_ && mapping;
      // Set each field in place. A whole struct would be built on the stack, and copying it stalls.
      Extent& extent = extents_.emplace_back();
      extent.shard = &shard, extent.mapping = mapping, extent.offset = offset;
      extent.count = extent.wide_count = static_cast<uint32_t>(count);
      extent.row = row, extent.column = column, extent.largest_id = largest_id;
      Bytes& bytes = bytes_.emplace_back();
      bytes.start = start, bytes.end = start + (mapping ? std::min(size, kMostPrefetched) : 0);
      column += static_cast<uint32_t>(count);
    });
    if (one_more) --extents_.back().wide_count;
  }

  // A prefetcher for extents [first, end).
  CachePrefetcher prefetcher(size_t first, size_t end) const {
    return {bytes_.data() + first, end - first};
  }

  // Copies extents [first, end), and advances `prefetcher` meanwhile.
  void copy(Reader& reader, size_t first, size_t end, Targets to,
            CachePrefetcher& prefetcher) const;

 private:
  struct Extent {
    const Shard* shard;
    const Mapping* mapping;
    uint64_t offset;
    uint32_t count, wide_count, row, column, largest_id;
  };

  // The fast path. It returns false at any sign of trouble, and copy() then starts again.
  bool copy_mapped(size_t first, size_t end, Targets to, CachePrefetcher& prefetcher) const;

  std::vector<Extent> extents_;
  std::vector<Bytes> bytes_;
  bool all_borrowed_ = true;
};

}  // namespace torchshards
