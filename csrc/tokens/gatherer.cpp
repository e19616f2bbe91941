#include "tokens/gatherer.h"

#include "base/errors.h"

namespace torchshards {
namespace {

// `ids` were copied from byte `offset` of the shard.
template <class Id>
void check_ids(const Shard& shard, uint64_t offset, const Id* ids, uint32_t count,
               uint32_t largest_id) {
  const Id* found = std::find_if(ids, ids + count, [&](Id id) { return id > largest_id; });
  if (found == ids + count) return;
  throw DataError(shard.name() + ": has the id " + std::to_string(*found) + " at byte " +
                  std::to_string(offset + (found - ids) * shard.type().width) +
                  ", but its vocabulary ends at " + std::to_string(largest_id) +
                  ". Restore the file, or check dtype= and vocab_size=. If such ids are meant, "
                  "give the Loader check_ids=False.");
}

}  // namespace

inline bool Gatherer::copy_mapped(size_t first, size_t end, Targets to,
                                  CachePrefetcher& shared) const {
  CachePrefetcher prefetcher = shared;  // a local copy can stay in registers
  for (size_t number = first; number < end; ++number) {
    const auto& [shard, mapping, offset, count, wide_count, row, column, largest_id] =
        extents_[number];
    const uint8_t* from = bytes_[number].start;
    if (to.wide && !copy_tokens(from, shard->type(), wide_count,
                                to.wide + row * to.row_width + column, 8, prefetcher, largest_id)) {
      return false;
    }
    if (to.narrow) {
      if (!copy_tokens(from, shard->type(), count, to.narrow, to.narrow_width, prefetcher,
                       largest_id)) {
        return false;
      }
      to.narrow += size_t{count} * to.narrow_width;
    }
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (!mapping->is_intact()) return false;
    if (shard->may_be_zeroed(*mapping, from, count)) return false;
  }
  shared = prefetcher;
  return true;
}

void Gatherer::copy(Reader& reader, size_t first, size_t end, Targets to,
                    CachePrefetcher& prefetcher) const {
  bool copied = false;
  if (all_borrowed_) {
    run_guarded(
        [&] { copied = with_simd([&] { return copy_mapped(first, end, to, prefetcher); }); });
  } else {
    // Borrowed pieces cannot be evicted, and a missing piece may need their room in the cache.
    reader.end_borrows();
  }
  if (copied) return;
  // The slow path can wait for pieces and read into buffers, and it reports what exactly is wrong.
  for (size_t number = first; number < end; ++number) {
    const auto& [shard, mapping, offset, count, wide_count, row, column, largest_id] =
        extents_[number];
    if (to.wide) {
      int64_t* ids = to.wide + row * to.row_width + column;
      shard->copy(reader, offset, wide_count, ids, 8);
      check_ids(*shard, offset, ids, wide_count, largest_id);
    }
    if (to.narrow) {
      shard->copy(reader, offset, count, to.narrow, to.narrow_width);
      if (to.narrow_width == 2) {
        check_ids(*shard, offset, reinterpret_cast<uint16_t*>(to.narrow), count, largest_id);
      } else {
        check_ids(*shard, offset, reinterpret_cast<uint32_t*>(to.narrow), count, largest_id);
      }
      to.narrow += size_t{count} * to.narrow_width;
    }
  }
}

}  // namespace torchshards
