#include "io/mapped_files.h"

#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/errors.h"

namespace torchshards {
namespace {

// A quarter of x86-64's user address space.
constexpr uint64_t kMappedBytesBudget = uint64_t{32} << 40;

// Enough for 32 GiB of data that is all in use.
constexpr uint64_t kPageTableBudget = 64 << 20, kFaultsBetweenLooks = 2048;

uint64_t page_table_bytes() {
  std::ifstream status("/proc/self/status");
  uint64_t kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPTE:" && status >> kilobytes) break;
  }
  return kilobytes << 10;
}

std::atomic<uint64_t> next_serial{1}, evictions{0};

size_t default_budget() {
  size_t limit = 65530;
  std::ifstream("/proc/sys/vm/max_map_count") >> limit;
  return std::clamp<size_t>(limit / 4, 16, 65536);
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

  void limit_page_tables() {
    {
      std::lock_guard lock(mutex_);
      if (mapped_bytes_ / 512 <= kPageTableBudget) return;
    }
    const uint64_t now = page_table_bytes();
    if (now < fewest_page_tables_) fewest_page_tables_ = now;
    if (now - fewest_page_tables_ <= kPageTableBudget) return;
    fewest_page_tables_ = UINT64_MAX;  // the rest of the process may have grown
    evict_all();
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
    const auto try_map = [&] { return map_file(opened.descriptor(), file.size(), file.access_); };
    std::shared_ptr<const Mapping> mapping = try_map();
    if (!mapping && errno == ENOMEM) {
      evict_all();
      mapping = try_map();
    }
    const int error = mapping ? 0 : errno;
    opened.check_unchanged(file.identity_);  // last, so that no cut comes between it and the canary
    if (error == EIO) throw DataError(file.name() + ": its end cannot be read. Check the disk.");
    if (error) {
      throw DataError(file.name() + ": cannot be mapped (" +
                      std::generic_category().message(error) +
                      "). Raise `ulimit -v`, or copy it to a file system that supports mmap.");
    }
    return mapping;
  }

  std::mutex mutex_;
  std::list<const File*> mapped_;
  uint64_t mapped_bytes_ = 0;
  std::atomic<uint64_t> fewest_page_tables_{UINT64_MAX};
};

size_t mapping_budget() { return MappingCache::instance().budget; }
void set_mapping_budget(size_t mappings) { MappingCache::instance().budget = mappings; }

void note_page_faults(uint64_t count) {
  static std::atomic<uint64_t> faults{0};
  const uint64_t before = faults.fetch_add(count);
  if ((before + count) / kFaultsBetweenLooks != before / kFaultsBetweenLooks) {
    MappingCache::instance().limit_page_tables();
  }
}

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

File::File(std::string name, Pieces pieces)
    : name_(std::move(name)),
      identity_{pieces.size},
      serial_(next_serial++),
      pieces_(std::make_unique<Pieces>(std::move(pieces))) {
  require(!pieces_->prefix.empty() && pieces_->stride > 0 &&
              std::max({size(), pieces_->stride, pieces_->overlap}) < 1ull << 62,
          "piece size out of range");
}

File::~File() {
  if (!owner_) MappingCache::instance().forget(*this);
}

std::shared_ptr<const Mapping> Reader::acquire(const File& file) {
  return file.owner_ ? file.mapping_ : MappingCache::instance().acquire(file);
}

void Reader::replace(Held& held, const File& file) {
  std::shared_ptr<const Mapping> mapping = acquire(file);
  if (held.pinned_in == refreshes_) pinned_.push_back(std::move(held.mapping));
  held = {file.serial_, std::move(mapping)};
}

void Reader::refresh() {
  install_bus_handler();
  ++refreshes_;
  unpin();
  const uint64_t now = evictions.load(std::memory_order_relaxed);
  if (std::exchange(evictions_seen_, now) != now) std::fill(held_.begin(), held_.end(), Held{});
}

Reader::Place Reader::pin_piece(const Pieces& layout, uint64_t offset, uint64_t size) {
  const uint64_t number = offset / layout.stride;
  auto mapping = offset + size <= layout.end(number)
                     ? pieces::if_intact(layout, number, offset, size)
                     : nullptr;
  if (!mapping) return {nullptr, nullptr};
  pinned_.push_back(std::move(mapping));
  return {pinned_.back().get(), pinned_.back()->data + (offset - layout.start(number))};
}

void Reader::read_pieces(const File& file, uint64_t offset, uint64_t size,
                         const std::function<void(const uint8_t*)>& use) {
  const Pieces& layout = *file.pieces_;
  const uint64_t end = offset + size;
  uint64_t number = offset / layout.stride;
  if (end <= layout.end(number)) {
    std::shared_ptr<const Mapping> mapping = pieces::if_intact(layout, number, offset, size);
    // The later runs of a row can lie wholly in the overlap of the piece that it started in.
    if (!mapping && number > 0 && end <= layout.end(number - 1)) {
      number -= (mapping = pieces::if_intact(layout, number - 1, offset, size)) != nullptr;
    }
    if (!mapping) mapping = pieces::wait_for_intact(layout, number, offset, size);
    return read_mapped(file, *mapping, offset - layout.start(number), use);
  }
  std::vector<uint8_t> joined(size);
  for (uint64_t at = offset; at < end; at = layout.end(number++)) {
    const uint64_t count = std::min(end, layout.end(number)) - at;
    read_mapped(file, *pieces::wait_for_intact(layout, number, at, count),
                at - layout.start(number),
                [&](const uint8_t* from) { std::memcpy(&joined[at - offset], from, count); });
  }
  use(joined.data());
}

void Reader::advise(const File& file, uint64_t offset, uint64_t size) {
  if (file.owner_ || size == 0) return;
  check_bounds(file, offset, size);
  if (!file.pieces_) return advises_disk_ ? locate(file).advise(offset, size) : void();

  const Pieces& layout = *file.pieces_;
  const uint64_t end = offset + size;
  uint64_t number = offset / layout.stride;
  number -= last_advised_.handle == layout.handle && last_advised_.number + 1 == number &&
            end <= layout.end(number - 1);  // as in read_pieces
  for (uint64_t at = offset; at < end; at = layout.end(number++)) {
    last_advised_ = {layout.handle, number};
    on_piece_ ? on_piece_(layout, number) : void(pieces::want(layout, number, nullptr));
    if (const auto mapping = advises_disk_ ? pieces::if_cached(layout, number) : nullptr) {
      mapping->advise(at - layout.start(number), std::min(end, layout.end(number)) - at);
    }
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
