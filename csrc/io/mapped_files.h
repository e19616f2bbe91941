// Files are mapped on first use, and a process-wide budget bounds how many stay mapped.
// No descriptor stays open. Every read is bounds-checked and survives a file that shrinks.
#pragma once

#include <array>
#include <cstring>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "io/bus_guard.h"
#include "io/pieces.h"

namespace torchshards {

class File {
 public:
  File(std::string path, FileIdentity identity, Access access);
  // Bytes already in memory, which `owner` keeps alive.
  File(std::string name, const void* data, uint64_t size, std::shared_ptr<const void> owner);
  // In object storage.
  File(std::string name, Pieces pieces);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& name() const { return name_; }
  uint64_t size() const { return identity_.size; }
  bool is_remote() const { return pieces_ != nullptr; }

 private:
  friend class MappingCache;
  friend class Reader;

  std::string name_;
  FileIdentity identity_;
  Access access_ = Access::kDense;
  uint64_t serial_;
  std::shared_ptr<const void> owner_;  // null for a file on disk
  std::unique_ptr<const Pieces> pieces_;
  mutable std::shared_ptr<const Mapping> mapping_;
  mutable std::list<const File*>::iterator cache_entry_;
};

// How many files may stay mapped. Lowering it takes effect at the next mapping.
size_t mapping_budget();
void set_mapping_budget(size_t mappings);

// Page tables grow with the data touched, and only munmap frees them. So readers report their page
// faults, and once those have added too much, every file is mapped afresh.
void note_page_faults(uint64_t count);

// One thread's access to files. It holds on to the mappings it used last, so that most reads take
// no lock and nothing is unmapped under it.
class Reader {
 public:
  // It holds up to 2^`capacity_bits` mappings.
  explicit Reader(int capacity_bits = 3) : held_(size_t{1} << capacity_bits) { refresh(); }

  // Call between pieces of work. It lets go of everything if the budget has evicted anything.
  void refresh();

  // Calls use(bytes) for [offset, offset + size). `use` obeys the rules of run_guarded.
  template <class Use>
  void read(const File& file, uint64_t offset, uint64_t size, Use&& use) {
    if (size == 0) return;
    check_bounds(file, offset, size);
    if (file.pieces_) return read_pieces(file, offset, size, std::ref(use));
    read_mapped(file, locate(file), offset, use);
  }

  // Starts reading these bytes from disk, or fetching them, without waiting.
  void advise(const File& file, uint64_t offset, uint64_t size);

  // From now on, advise() gives the pieces of remote files to `on_piece` instead of having them
  // fetched, and reads ahead from the disk only if `also_from_disk`.
  using OnPiece = std::function<void(const Pieces& file, uint64_t number)>;
  void divert_advice(OnPiece on_piece, bool also_from_disk) {
    on_piece_ = std::move(on_piece);
    advises_disk_ = also_from_disk;
  }

  struct Place {
    const Mapping* mapping;
    const uint8_t* bytes;
  };
  // Where these bytes are, until unpin() or refresh(). Null if no cached piece holds them all.
  Place pin(const File& file, uint64_t offset, uint64_t size) {
    check_bounds(file, offset, size);
    if (file.pieces_) return pin_piece(*file.pieces_, offset, size);
    const Mapping& mapping = locate(file, /*pin=*/true);
    return {&mapping, mapping.data + offset};
  }
  void unpin() { pinned_.clear(); }

 private:
  struct Held {
    uint64_t serial = 0;
    std::shared_ptr<const Mapping> mapping;
    uint64_t pinned_in = 0;  // which refresh
  };

  static void check_bounds(const File& file, uint64_t offset, uint64_t size) {
    if (offset > file.size() || size > file.size() - offset) throw_outside(file, offset);
  }

  const Mapping& locate(const File& file, bool pin = false) {
    Held& held = held_[file.serial_ & (held_.size() - 1)];
    if (held.serial != file.serial_) replace(held, file);
    if (pin) held.pinned_in = refreshes_;
    return *held.mapping;
  }

  Place pin_piece(const Pieces& layout, uint64_t offset, uint64_t size);
  void replace(Held& held, const File& file);

  template <class Use>
  static void read_mapped(const File& file, const Mapping& mapping, uint64_t offset, Use&& use) {
    bool intact = false;
    const bool finished = run_guarded([&] {
      use(mapping.data + offset);
      std::atomic_signal_fence(std::memory_order_seq_cst);
      intact = mapping.read_canary() == mapping.canary;
    });
    if (!finished || !intact) throw_damaged(file, offset);
  }

  void read_pieces(const File& file, uint64_t offset, uint64_t size,
                   const std::function<void(const uint8_t*)>& use);

  static std::shared_ptr<const Mapping> acquire(const File& file);
  [[noreturn]] static void throw_damaged(const File& file, uint64_t offset);
  [[noreturn]] static void throw_outside(const File& file, uint64_t offset);

  std::vector<Held> held_;
  std::vector<std::shared_ptr<const Mapping>> pinned_;  // and no longer in `held_`
  uint64_t evictions_seen_ = 0, refreshes_ = 0;
  OnPiece on_piece_;
  bool advises_disk_ = true;
  pieces::Job last_advised_{UINT64_MAX, 0};
};

}  // namespace torchshards
