// Files are mapped on first use, and a process-wide budget bounds how many stay mapped.
// No descriptor stays open. Every read is bounds-checked and survives a file that shrinks.
#pragma once

#include <array>
#include <cstring>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "bus_guard.h"
#include "file_identity.h"

namespace torchshards {

struct Mapping {
  const uint8_t* data = nullptr;
  uint64_t size = 0;
  // A cut file gives SIGBUS only on whole lost pages; the rest of its last page reads as zeros.
  // So each read ends with a look at the file's last non-zero bytes, which any cut would take.
  uint64_t canary_offset = 0, canary_size = 0, canary = 0;

  uint64_t read_canary() const {
    uint64_t value = 0;
    if (canary_size == sizeof value) {
      std::memcpy(&value, data + canary_offset, sizeof value);
    } else {
      for (uint64_t i = 0; i < canary_size; ++i) value = value << 8 | data[canary_offset + i];
    }
    return value;
  }
};

// kScattered turns the kernel's read-ahead off: it would read a hundred times the row asked for.
enum class Access { kScattered, kDense };

class File {
 public:
  File(std::string path, FileIdentity identity, Access access);
  // Bytes already in memory, which `owner` keeps alive.
  File(std::string name, const void* data, uint64_t size, std::shared_ptr<const void> owner);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& name() const { return name_; }
  uint64_t size() const { return identity_.size; }

 private:
  friend class MappingCache;
  friend class Reader;

  std::string name_;
  FileIdentity identity_;
  Access access_ = Access::kDense;
  uint64_t serial_;
  std::shared_ptr<const void> owner_;  // null for a file on disk
  mutable std::shared_ptr<const Mapping> mapping_;
  mutable std::list<const File*>::iterator cache_entry_;
};

// How many files may stay mapped. Lowering it takes effect at the next mapping.
size_t mapping_budget();
void set_mapping_budget(size_t mappings);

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
    const Mapping& mapping = locate(file, offset, size);
    bool intact = false;
    const bool finished = run_guarded([&] {
      use(mapping.data + offset);
      std::atomic_signal_fence(std::memory_order_seq_cst);
      intact = mapping.read_canary() == mapping.canary;
    });
    if (!finished || !intact) throw_damaged(file, offset);
  }

  // Starts reading these bytes from disk without waiting for them.
  void advise(const File& file, uint64_t offset, uint64_t size);

  // Only for prefetch instructions, which never fault.
  const uint8_t* address_of(const File& file, uint64_t offset) {
    const Mapping& mapping = locate(file, offset, 1);
    __builtin_prefetch(mapping.data + mapping.canary_offset);  // a read is going to follow
    return mapping.data + offset;
  }

 private:
  struct Held {
    uint64_t serial = 0;
    std::shared_ptr<const Mapping> mapping;
  };

  const Mapping& locate(const File& file, uint64_t offset, uint64_t size) {
    if (offset > file.size() || size > file.size() - offset) throw_outside(file, offset);
    Held& held = held_[file.serial_ & (held_.size() - 1)];
    if (held.serial != file.serial_) held = {file.serial_, acquire(file)};
    return *held.mapping;
  }

  static std::shared_ptr<const Mapping> acquire(const File& file);
  [[noreturn]] static void throw_damaged(const File& file, uint64_t offset);
  [[noreturn]] static void throw_outside(const File& file, uint64_t offset);

  std::vector<Held> held_;
  uint64_t evictions_seen_ = 0;
};

}  // namespace torchshards
