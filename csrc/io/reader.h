// One thread's access to files. Every read is bounds-checked and survives a file that shrinks.
#pragma once

#include <vector>

#include "io/file.h"

namespace torchshards {

// A Reader keeps the mappings of the addressable files that it used last. Reading such a file again
// takes no lock, virtual call or allocation, and nothing is unmapped while it is being read.
class Reader {
 public:
  // It keeps up to 2^`capacity_bits` mappings.
  explicit Reader(int capacity_bits = 3);

  // Call this before each unit of work, such as a batch. It ends all borrows. If any mapping has
  // been evicted, it also drops the ones it keeps, so that the limit on mappings holds.
  void refresh();

  // Calls use(bytes) for [offset, offset + size). `use` must obey the rules of run_guarded().
  template <class Use>
  void read(const File& file, uint64_t offset, uint64_t size, Use&& use) {
    if (size == 0) return;
    check_bounds(file, offset, size);
    if (!file.is_addressable()) return read_once(file, offset, size, std::ref(use));
    const Mapping& mapping = *kept_mapping(file).mapping;
    if (!mapping.read_guarded([&] { use(mapping.data + offset); })) throw_damaged(file, offset);
  }

  // The same, but it keeps no mapping, and the caller checks the bounds.
  static void read_once(const File& file, uint64_t offset, uint64_t size,
                        const std::function<void(const uint8_t*)>& use);

  // Starts reading these bytes from disk, or fetching them, and does not wait.
  void advise(const File& file, uint64_t offset, uint64_t size);

  // Says what advise() is to do from now on.
  void set_advice(Advice advice) { advice_ = std::move(advice); }
  const Advice& advice() const { return advice_; }

  struct Borrowed {
    const Mapping* mapping;
    const uint8_t* bytes;
  };
  // Gives the address of these bytes, for a caller that guards many reads at once. It stays valid
  // until end_borrows() or refresh(). Both pointers are null if the bytes would have to be waited
  // for or copied, and the caller then falls back on read().
  Borrowed borrow(const File& file, uint64_t offset, uint64_t size) {
    check_bounds(file, offset, size);
    if (!file.is_addressable()) return borrow_view(file, offset, size);
    KeptMapping& kept = kept_mapping(file);
    kept.borrowed_at = refreshes_;
    return {kept.mapping.get(), kept.mapping->data + offset};
  }
  void end_borrows() { borrowed_.clear(); }

 private:
  struct KeptMapping {
    uint64_t file_serial = 0;
    std::shared_ptr<const Mapping> mapping;
    uint64_t borrowed_at = 0;  // the value of `refreshes_` when it was last borrowed from
  };

  static void check_bounds(const File& file, uint64_t offset, uint64_t size) {
    if (offset > file.size() || size > file.size() - offset) throw_outside(file, offset);
  }

  KeptMapping& kept_mapping(const File& file) {
    KeptMapping& kept = kept_[file.serial() & (kept_.size() - 1)];
    if (kept.file_serial != file.serial()) replace(kept, file);
    return kept;
  }

  void replace(KeptMapping& kept, const File& file);
  Borrowed borrow_view(const File& file, uint64_t offset, uint64_t size);
  [[noreturn]] static void throw_damaged(const File& file, uint64_t offset);
  [[noreturn]] static void throw_outside(const File& file, uint64_t offset);

  std::vector<KeptMapping> kept_;  // a direct-mapped cache, indexed by the file's serial number
  std::vector<std::shared_ptr<const Mapping>> borrowed_;  // those that `kept_` does not hold
  uint64_t evictions_seen_ = 0, refreshes_ = 0;
  Advice advice_;
};

}  // namespace torchshards
