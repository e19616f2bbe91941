// The addressable files: mapped ones, and bytes in memory.
#include "io/mapped_file.h"

#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <list>
#include <mutex>
#include <utility>

#include "base/errors.h"
#include "io/file.h"

namespace torchshards {
namespace {

// A quarter of x86-64's user address space.
constexpr uint64_t kMappedBytesBudget = uint64_t{32} << 40;

// A page table entry of 8 bytes covers 4 KiB, so this is enough for 32 GiB that is all in use.
constexpr uint64_t kPageTableBudget = 64 << 20, kBytesPerPageTableByte = 512;
constexpr uint64_t kFaultsBetweenChecks = 2048, kBytesMappedByAFault = 64 << 10;

// The number on the first line of a /proc file that matches the scanf `format`.
size_t read_proc_number(const char* path, const char* format, size_t fallback) {
  size_t number = fallback;
  if (FILE* file = std::fopen(path, "re")) {
    char line[256];
    while (std::fgets(line, sizeof line, file) && std::sscanf(line, format, &number) != 1) continue;
    std::fclose(file);
  }
  return number;
}

uint64_t page_table_bytes() { return read_proc_number("/proc/self/status", "VmPTE: %zu", 0) << 10; }

size_t default_budget() {
  const size_t limit = read_proc_number("/proc/sys/vm/max_map_count", "%zu", 65530);
  return std::clamp<size_t>(limit / 4, 16, 65536);
}

[[noreturn]] void throw_unmappable(const std::string& path, int error) {
  if (error == EIO) throw DataError(path + ": its end cannot be read. Check the disk.");
  throw DataError(path + ": cannot be mapped (" + describe_errno(error) +
                  "). Raise `ulimit -v`, or open the corpus with reads=\"unmapped\".");
}

std::atomic<uint64_t> evictions{0};

// The files that are mapped now. The oldest is evicted first, because under a shuffle recent use
// says nothing about the next.
class MappingCache {
 public:
  // What the cache knows of one file. The cache's mutex guards `mapping` and `place`.
  struct Entry {
    const std::shared_ptr<const KnownFile> known;
    const Access access;
    const bool is_kept_open;
    std::shared_ptr<const Mapping> mapping = nullptr;
    std::list<Entry*>::iterator place = {};
  };

  // It is never destroyed, because reader threads may still run while the process exits.
  static MappingCache& instance() {
    static MappingCache* cache = new MappingCache;
    return *cache;
  }

  std::shared_ptr<const Mapping> acquire(Entry& file) {
    {
      std::lock_guard lock(mutex_);
      if (file.mapping) return file.mapping;
    }
    const std::shared_ptr<const Mapping> mapping = map(file);  // slow, so not under the lock
    Evicted evicted;
    std::lock_guard lock(mutex_);
    if (!file.mapping) {
      while (!mapped_.empty() && (mapped_.size() >= budget ||
                                  mapped_bytes_ + file.known->size() > kMappedBytesBudget)) {
        evicted.push_back(remove(*mapped_.front()));
      }
      file.place = mapped_.insert(mapped_.end(), &file);
      file.mapping = mapping;
      mapped_bytes_ += file.known->size();
    }
    return file.mapping;
  }

  void evict(Entry& file) {
    std::shared_ptr<const Mapping> evicted;
    std::lock_guard lock(mutex_);
    if (file.mapping) evicted = remove(file);
  }

  void limit_page_tables() {
    {
      std::lock_guard lock(mutex_);
      if (mapped_bytes_ / kBytesPerPageTableByte <= kPageTableBudget) return;
    }
    const uint64_t now = page_table_bytes();
    if (now < page_table_baseline_) page_table_baseline_ = now;
    if (now - page_table_baseline_ <= kPageTableBudget) return;
    // The growth may have come from the rest of the process, so the baseline is measured anew.
    page_table_baseline_ = UINT64_MAX;
    evict_all();
  }

  std::atomic<size_t> budget{default_budget()};

 private:
  // Declare this before taking the lock, so that munmap runs after the lock is released.
  using Evicted = std::vector<std::shared_ptr<const Mapping>>;

  MappingCache() {
    // A DataLoader may fork while a reader thread holds the mutex.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::shared_ptr<const Mapping> remove(Entry& file) {
    ++evictions;
    mapped_.erase(file.place);
    mapped_bytes_ -= file.known->size();
    return std::move(file.mapping);
  }

  void evict_all() {
    Evicted evicted;
    std::lock_guard lock(mutex_);
    while (!mapped_.empty()) evicted.push_back(remove(*mapped_.front()));
  }

  std::shared_ptr<const Mapping> map(const Entry& file) {
    const std::string& path = file.known->path();
    const auto opened =
        file.is_kept_open ? file.known->open() : std::make_shared<const OpenFile>(path);
    const auto try_map = [&] {
      return map_file(opened->descriptor(), file.known->size(), file.access);
    };
    std::shared_ptr<const Mapping> mapping = try_map();
    if (!mapping && errno == ENOMEM) {
      evict_all();
      mapping = try_map();
    }
    const int error = mapping ? 0 : errno;
    // This comes last. A truncation before the canary was read is caught here, and a later one by
    // the canary.
    try {
      file.known->check(*opened);
    } catch (const DataError&) {
      file.known->close();  // so that a restored file is opened afresh
      throw;
    }
    if (error) throw_unmappable(path, error);
    return mapping;
  }

  std::mutex mutex_;
  std::list<Entry*> mapped_;
  uint64_t mapped_bytes_ = 0;
  std::atomic<uint64_t> page_table_baseline_{UINT64_MAX};  // the least seen since the last reset
};

class MappedFile final : public File {
 public:
  MappedFile(std::shared_ptr<const KnownFile> file, Access access, Reads reads)
      : File(file->path(), file->size(), /*is_addressable=*/true, reads),
        entry_{std::move(file), access, reads == Reads::kExplicit} {}
  ~MappedFile() override { cache_.evict(entry_); }

  void advise(uint64_t offset, uint64_t size, Advice& advice) const override {
    if (advice.from_disk) cache_.acquire(entry_)->advise(offset, size);
  }

  void load(uint64_t offset, uint64_t size) const override {
    if (reads() == Reads::kExplicit) entry_.known->open()->load(offset, size);
    const std::shared_ptr<const Mapping> mapping = cache_.acquire(entry_);
    if (reads() == Reads::kHinted) {
      if (size == kHugePageBytes && offset % size == 0) mapping->read_as_huge_page(offset);
      mapping->advise(offset, size);
    }
    mapping->populate(offset, size);
    note_page_faults(size / kBytesMappedByAFault + 1);
  }

  View view(uint64_t offset, uint64_t, const MakeBuffer*) const override {
    std::shared_ptr<const Mapping> mapping = cache_.acquire(entry_);
    return {mapping->data + offset, std::move(mapping)};
  }

  void invalidate() const override {
    cache_.evict(entry_);
    entry_.known->close();
  }
  void forget_content() const override { entry_.known->forget(); }

 private:
  // The cache is created here and not by a reader thread, which a fork could interrupt halfway.
  MappingCache& cache_ = MappingCache::instance();
  mutable MappingCache::Entry entry_;
};

class MemoryFile final : public File {
 public:
  MemoryFile(std::string name, Mapping memory, std::shared_ptr<const void> owner)
      : File(std::move(name), memory.size, /*is_addressable=*/true),
        memory_(std::make_shared<Mapping>(memory)),
        owner_(std::move(owner)) {}

  void advise(uint64_t, uint64_t, Advice&) const override {}

  View view(uint64_t offset, uint64_t, const MakeBuffer*) const override {
    return {memory_->data + offset, memory_};
  }

 private:
  const std::shared_ptr<const Mapping> memory_;
  const std::shared_ptr<const void> owner_;
};

}  // namespace

std::shared_ptr<File> make_mapped_file(std::shared_ptr<const KnownFile> file, Access access,
                                       Reads reads) {
  return std::make_shared<MappedFile>(std::move(file), access, reads);
}

std::shared_ptr<File> make_pinned_file(const std::string& path) {
  const OpenFile opened(path);
  install_bus_handler();
  const auto mapping = map_file(opened.descriptor(), opened.size(), Access::kDense);
  if (!mapping) throw_unmappable(path, errno);
  return std::make_shared<MemoryFile>(path, *mapping, mapping);
}

std::shared_ptr<File> make_memory_file(std::string name, const void* data, uint64_t size,
                                       std::shared_ptr<const void> owner) {
  require(owner != nullptr, "memory needs an owner");
  return std::make_shared<MemoryFile>(
      std::move(name), Mapping{static_cast<const uint8_t*>(data), size}, std::move(owner));
}

size_t mapping_budget() { return MappingCache::instance().budget; }
void set_mapping_budget(size_t mappings) { MappingCache::instance().budget = mappings; }
uint64_t mapping_evictions() { return evictions.load(std::memory_order_relaxed); }

void note_page_faults(uint64_t count) {
  static std::atomic<uint64_t> faults{0};
  const uint64_t before = faults.fetch_add(count);
  if ((before + count) / kFaultsBetweenChecks != before / kFaultsBetweenChecks) {
    MappingCache::instance().limit_page_tables();
  }
}

}  // namespace torchshards
