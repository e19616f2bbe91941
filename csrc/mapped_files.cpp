#include "mapped_files.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <mutex>
#include <system_error>
#include <utility>

#include "errors.h"

namespace torchshards {
namespace {

const uint64_t kPageBytes = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
// A quarter of x86-64's user address space.
constexpr uint64_t kMappedBytesBudget = uint64_t{32} << 40;
// Linux reads at most the device's read-ahead size for each call, and that can be this small.
constexpr uint64_t kAdviceBytes = 128 << 10;

std::atomic<uint64_t> next_serial{1}, evictions{0};

size_t default_budget() {
  size_t limit = 65530;
  std::ifstream("/proc/sys/vm/max_map_count") >> limit;
  return std::clamp<size_t>(limit / 4, 16, 65536);
}

void place_canary(Mapping& mapping) {
  const uint64_t last_page = (mapping.size - 1) / kPageBytes * kPageBytes;
  uint64_t end = mapping.size;
  while (end > last_page + 1 && mapping.data[end - 1] == 0) --end;
  mapping.canary_size = std::min<uint64_t>(end - last_page, sizeof mapping.canary);
  mapping.canary_offset = end - mapping.canary_size;
  mapping.canary = mapping.read_canary();
}

void unmap(Mapping* mapping) {
  if (mapping->data) munmap(const_cast<uint8_t*>(mapping->data), mapping->size);
  delete mapping;
}

}  // namespace

// First in, first out: under a shuffle, recent use says nothing about the next.
class MappingCache {
 public:
  // Never destroyed, because reader threads may still run while the process exits.
  static MappingCache& instance() {
    static MappingCache* cache = new MappingCache;
    return *cache;
  }

  std::shared_ptr<const Mapping> acquire(const File& file) {
    {
      std::lock_guard lock(mutex_);
      if (file.mapping_) return file.mapping_;
    }
    const std::shared_ptr<const Mapping> mapping = map(file);  // slow, so not under the lock
    Evicted evicted;
    std::lock_guard lock(mutex_);
    if (!file.mapping_) {
      while (!mapped_.empty() &&
             (mapped_.size() >= budget || mapped_bytes_ + file.size() > kMappedBytesBudget)) {
        evicted.push_back(remove(*mapped_.front()));
      }
      file.cache_entry_ = mapped_.insert(mapped_.end(), &file);
      file.mapping_ = mapping;
      mapped_bytes_ += file.size();
    }
    return file.mapping_;
  }

  void forget(const File& file) {
    std::shared_ptr<const Mapping> evicted;
    std::lock_guard lock(mutex_);
    if (file.mapping_) evicted = remove(file);
  }

  std::atomic<size_t> budget{default_budget()};

 private:
  // Declared before the lock is taken, so that munmap runs after it is released.
  using Evicted = std::vector<std::shared_ptr<const Mapping>>;

  MappingCache() {
    // A DataLoader may fork while a reader thread is in here.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::shared_ptr<const Mapping> remove(const File& file) {
    ++evictions;
    mapped_.erase(file.cache_entry_);
    mapped_bytes_ -= file.size();
    return std::move(file.mapping_);
  }

  void evict_all() {
    Evicted evicted;
    std::lock_guard lock(mutex_);
    while (!mapped_.empty()) evicted.push_back(remove(*mapped_.front()));
  }

  std::shared_ptr<const Mapping> map(const File& file) {
    const OpenFile opened(file.name());
    const std::shared_ptr<Mapping> mapping(new Mapping, unmap);
    const auto try_map = [&] {
      return mmap(nullptr, file.size(), PROT_READ, MAP_SHARED, opened.descriptor(), 0);
    };
    void* address = try_map();
    if (address == MAP_FAILED && errno == ENOMEM) {
      evict_all();
      address = try_map();
    }
    if (address == MAP_FAILED) {
      const std::string cause = std::generic_category().message(errno);
      throw DataError(file.name() + ": cannot be mapped (" + cause +
                      "). Raise `ulimit -v`, or copy it to a file system that supports mmap.");
    }
    mapping->data = static_cast<const uint8_t*>(address);
    mapping->size = file.size();
    if (file.access_ == Access::kScattered) madvise(address, file.size(), MADV_RANDOM);
    const bool readable = run_guarded([&] { place_canary(*mapping); });
    opened.check_unchanged(file.identity_);  // last, so that no cut comes between it and the canary
    if (!readable) throw DataError(file.name() + ": its end cannot be read. Check the disk.");
    return mapping;
  }

  std::mutex mutex_;
  std::list<const File*> mapped_;
  uint64_t mapped_bytes_ = 0;
};

size_t mapping_budget() { return MappingCache::instance().budget; }
void set_mapping_budget(size_t mappings) { MappingCache::instance().budget = mappings; }

File::File(std::string path, FileIdentity identity, Access access)
    : name_(std::move(path)), identity_(identity), access_(access), serial_(next_serial++) {
  MappingCache::instance();  // set up now, on a thread that cannot be overtaken by fork
}

File::File(std::string name, const void* data, uint64_t size, std::shared_ptr<const void> owner)
    : name_(std::move(name)),
      identity_{size},
      serial_(next_serial++),
      owner_(std::move(owner)),
      mapping_(std::make_shared<Mapping>(Mapping{static_cast<const uint8_t*>(data), size})) {
  require(owner_ != nullptr, "memory needs an owner");
}

File::~File() {
  if (!owner_) MappingCache::instance().forget(*this);
}

std::shared_ptr<const Mapping> Reader::acquire(const File& file) {
  return file.owner_ ? file.mapping_ : MappingCache::instance().acquire(file);
}

void Reader::refresh() {
  install_bus_handler();
  const uint64_t now = evictions.load(std::memory_order_relaxed);
  if (std::exchange(evictions_seen_, now) != now) std::fill(held_.begin(), held_.end(), Held{});
}

void Reader::advise(const File& file, uint64_t offset, uint64_t size) {
  if (file.owner_ || size == 0) return;
  uint8_t* data = const_cast<uint8_t*>(locate(file, offset, size).data);
  const uint64_t end = offset + size;
  for (uint64_t at = offset / kPageBytes * kPageBytes; at < end; at += kAdviceBytes) {
    madvise(data + at, std::min(kAdviceBytes, end - at), MADV_WILLNEED);
  }
}

void Reader::throw_damaged(const File& file, uint64_t offset) {
  if (!file.owner_)
    MappingCache::instance().forget(file);  // so that a restored file is read afresh
  throw DataError(file.name() + ": reading at byte " + std::to_string(offset) +
                  " failed: the file was shortened or overwritten while in use, or its disk "
                  "failed. Restore the file.");
}

void Reader::throw_outside(const File& file, uint64_t offset) {
  throw DataError(file.name() + ": a read at byte " + std::to_string(offset) + " runs past its " +
                  std::to_string(file.size()) + " bytes. Restore the file and its index.");
}

}  // namespace torchshards
