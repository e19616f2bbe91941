#include "io/pieces.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "io/piece_checksums.h"

namespace torchshards {
namespace {

using namespace std::chrono_literals;

// How long an unused piece stays mapped. Mapping it again costs only about 20 us. A mapped piece
// cannot be evicted, so a longer time would make the cache evict pieces that were fetched ahead.
constexpr auto kIdleTime = 10ms;
constexpr size_t kMostMapped = 4096;
// The limit on fetches that run at once. A piece that a reader is waiting for starts regardless, so
// that one stalled server does not hold up the others.
constexpr size_t kMostRunning = 16;
// If a piece is found damaged this many times in a row, the cache's disk is at fault.
constexpr int kMostFetches = 4;

thread_local const Poll* waiting_poll = nullptr;

struct MappedPiece {
  std::shared_ptr<const Mapping> mapping;
  std::string path;
  bool used;  // since the last call of unmap_idle()
};

struct Fetch {
  const void* owner;    // who may cancel it, or null
  bool urgent = false;  // a reader is waiting for it
  bool started = false, finished = false;
  std::string error = {};
  uint64_t errors_before = 0;  // PieceRegistry::errors_thrown when it started
};

// The process's pieces and the requests for them. The mutex guards all of it.
struct PieceRegistry {
  std::mutex mutex;
  std::condition_variable requested, finished, first_mapped;
  std::map<PieceId, MappedPiece> mapped;
  std::map<PieceId, DecodedPiece> decoded;
  std::map<PieceId, std::shared_ptr<Fetch>> fetches;
  std::deque<PieceId> queue;
  size_t running = 0;
  uint64_t errors_thrown = 0;
};

// It is never destroyed, because threads may still wait on it while the process exits. A forked
// child has neither the parent's threads nor its pieces, so it starts with a new one.
PieceRegistry* current_registry = [] {
  pthread_atfork(nullptr, nullptr, [] { current_registry = new PieceRegistry; });
  return new PieceRegistry;
}();

std::string path_of(const Pieces& file, uint64_t number) {
  return file.prefix + std::to_string(number);
}

// Marks a piece as recently used, since the cache evicts by modification time. False if it is gone.
bool touch(const std::string& path) {
  return utimensat(AT_FDCWD, path.c_str(), nullptr, 0) == 0 || errno != ENOENT;
}

std::shared_ptr<const Mapping> map_piece(const std::string& path, uint64_t size) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  int error = descriptor < 0 && errno != ENOENT ? errno : 0;
  std::shared_ptr<const Mapping> mapping;
  if (descriptor >= 0) {
    // This does not wait for the lock, because a process that is evicting the piece may have been
    // stopped. Going without is safe: a mapping stays valid after its file is deleted.
    flock(descriptor, LOCK_SH | LOCK_NB);
    struct stat status;
    // A piece that has the wrong size, or was evicted a moment ago, counts as missing.
    if (fstat(descriptor, &status) == 0 && status.st_nlink > 0 &&
        static_cast<uint64_t>(status.st_size) == size) {
      mapping = map_file(descriptor, size, Access::kScattered);
      if (!mapping) error = errno;
    }
    close(descriptor);
  }
  if (error) {
    throw DataError(path + ": this piece in the cache cannot be mapped (" + describe_errno(error) +
                    "). Choose another cache_dir=.");
  }
  // A forked worker that inherited the mapping would hold the lock for as long as it lives.
  if (mapping) madvise(const_cast<uint8_t*>(mapping->data), size, MADV_DONTFORK);
  return mapping;
}

// Requests a piece, or makes an earlier request for it urgent. The caller holds the mutex.
std::shared_ptr<Fetch> enqueue(PieceRegistry& registry, PieceId piece, const void* owner,
                               bool urgent) {
  std::shared_ptr<Fetch>& fetch = registry.fetches[piece];
  if (fetch && (!urgent || fetch->started)) return fetch;
  if (!fetch) fetch = std::make_shared<Fetch>(Fetch{owner});
  fetch->urgent = urgent;
  // An urgent request may now be in the queue twice. next_request() skips the later entry.
  urgent ? registry.queue.push_front(piece) : registry.queue.push_back(piece);
  registry.requested.notify_one();
  return fetch;
}

// Waits for one fetch of a piece. The piece may be missing all the same afterwards, for example if
// another process has evicted it already, so callers look for it again in a loop.
void fetch_and_wait(PieceId piece) {
  PieceRegistry& registry = *current_registry;
  if (waiting_poll) (*waiting_poll)();
  std::unique_lock lock(registry.mutex);
  const std::shared_ptr<Fetch> fetch = enqueue(registry, piece, nullptr, true);
  fetch->owner = nullptr;  // so that it can no longer be cancelled
  // A caller that tries again after an error must get a new attempt. So the failure of a fetch
  // that started before that error was thrown is not reported.
  const bool is_old = fetch->started && fetch->errors_before < registry.errors_thrown;
  while (!registry.finished.wait_for(lock, 50ms, [&] { return fetch->finished; })) {
    lock.unlock();
    if (waiting_poll) (*waiting_poll)();
    lock.lock();
  }
  if (fetch->error.empty() || is_old) return;
  ++registry.errors_thrown;
  throw DataError(fetch->error);
}

// If the bytes are damaged, it deletes the piece and returns false.
bool keep_if_intact(const Pieces& file, uint64_t number, const Mapping& mapping, uint64_t offset,
                    uint64_t count) {
  const uint32_t seed = checksum_seed(file.prefix, number);
  const uint64_t start = file.start(number);
  bool intact = false;
  const bool finished = run_guarded([&] {
    intact = mapping.is_intact() &&
             matches_checksums(seed, mapping.data, file.end(number) - start, offset - start, count);
  });
  if (finished && intact) return true;

  PieceRegistry& registry = *current_registry;
  std::lock_guard lock(registry.mutex);
  const auto found = registry.mapped.find({file.handle, number});
  // Another thread may have seen the damage first, and have mapped a new copy by now.
  if (found != registry.mapped.end() && found->second.mapping.get() != &mapping) return false;
  unlink(path_of(file, number).c_str());
  registry.mapped.erase({file.handle, number});
  return false;
}

}  // namespace

WhileWaiting::WhileWaiting(Poll poll)
    : poll_(std::move(poll)), outer_(std::exchange(waiting_poll, &poll_)) {}

WhileWaiting::~WhileWaiting() { waiting_poll = outer_; }

namespace pieces {

std::shared_ptr<const Mapping> if_cached(const Pieces& file, uint64_t number) {
  PieceRegistry& registry = *current_registry;
  const PieceId piece{file.handle, number};
  {
    std::lock_guard lock(registry.mutex);
    if (const auto found = registry.mapped.find(piece); found != registry.mapped.end()) {
      found->second.used = true;
      return found->second.mapping;
    }
  }
  std::string path = path_of(file, number);
  auto mapping = map_piece(path, size_with_checksums(file.end(number) - file.start(number)));
  std::lock_guard lock(registry.mutex);
  if (mapping && registry.mapped.size() < kMostMapped) {
    if (registry.mapped.empty()) registry.first_mapped.notify_one();
    registry.mapped.emplace(piece, MappedPiece{mapping, std::move(path), true});
  }
  return mapping;
}

DecodedPiece if_decoded(const Pieces& file, uint64_t number) {
  PieceRegistry& registry = *current_registry;
  std::lock_guard lock(registry.mutex);
  const auto found = registry.decoded.find({file.handle, number});
  return found == registry.decoded.end() ? nullptr : found->second;
}

DecodedPiece wait_for_decoded(const Pieces& file, uint64_t number) {
  DecodedPiece decoded;
  while (!(decoded = if_decoded(file, number))) fetch_and_wait({file.handle, number});
  return decoded;
}

std::shared_ptr<const Mapping> if_intact(const Pieces& file, uint64_t number, uint64_t offset,
                                         uint64_t count) {
  auto mapping = if_cached(file, number);
  if (mapping && !keep_if_intact(file, number, *mapping, offset, count)) mapping.reset();
  return mapping;
}

std::shared_ptr<const Mapping> wait_for_intact(const Pieces& file, uint64_t number, uint64_t offset,
                                               uint64_t count) {
  for (int fetches = 0; fetches < kMostFetches; ++fetches) {
    std::shared_ptr<const Mapping> mapping;
    while (!(mapping = if_cached(file, number))) fetch_and_wait({file.handle, number});
    if (keep_if_intact(file, number, *mapping, offset, count)) return mapping;
  }
  throw DataError(path_of(file, number) +
                  ": this piece in the cache is damaged, and fetching it again did not help. Check "
                  "the disk, or choose another cache_dir=.");
}

bool want(const Pieces& file, uint64_t number, const void* owner) {
  const bool is_there =
      file.are_decoded() ? if_decoded(file, number) != nullptr : touch(path_of(file, number));
  if (is_there) return false;
  PieceRegistry& registry = *current_registry;
  std::lock_guard lock(registry.mutex);
  enqueue(registry, {file.handle, number}, owner, false);
  return true;
}

void cancel(const void* owner) {
  PieceRegistry& registry = *current_registry;
  std::lock_guard lock(registry.mutex);
  for (auto entry = registry.fetches.begin(); entry != registry.fetches.end();) {
    const bool unwanted = entry->second->owner == owner && !entry->second->started;
    entry = unwanted ? registry.fetches.erase(entry) : std::next(entry);
  }
}

PieceId next_request() {
  PieceRegistry& registry = *current_registry;
  std::unique_lock lock(registry.mutex);
  while (true) {
    registry.requested.wait(lock, [&] { return !registry.queue.empty(); });
    const PieceId piece = registry.queue.front();
    const auto found = registry.fetches.find(piece);
    const bool is_pending = found != registry.fetches.end() && !found->second->started;
    if (is_pending && !found->second->urgent && registry.running >= kMostRunning) {
      registry.requested.wait(lock);
      continue;
    }
    registry.queue.pop_front();
    if (!is_pending) continue;
    found->second->started = true;
    found->second->errors_before = registry.errors_thrown;
    ++registry.running;
    return piece;
  }
}

void finish(PieceId piece, std::string error) {
  PieceRegistry& registry = *current_registry;
  std::lock_guard lock(registry.mutex);
  const auto found = registry.fetches.find(piece);
  if (found == registry.fetches.end() || !found->second->started) return;
  --registry.running;
  found->second->finished = true;
  found->second->error = std::move(error);
  registry.fetches.erase(found);
  registry.finished.notify_all();
}

void supply(PieceId piece, std::vector<Bytes> buffers) {
  PieceRegistry& registry = *current_registry;
  std::lock_guard lock(registry.mutex);
  // An entry that is already there stays, since withdraw() counts its readers by its use count.
  registry.decoded.try_emplace(piece, std::make_shared<std::vector<Bytes>>(std::move(buffers)));
}

bool withdraw(PieceId piece) {
  PieceRegistry& registry = *current_registry;
  std::lock_guard lock(registry.mutex);
  const auto found = registry.decoded.find(piece);
  if (found != registry.decoded.end() && found->second.use_count() > 1) return false;
  registry.decoded.erase(piece);
  return true;
}

void unmap_idle(bool wait) {
  PieceRegistry& registry = *current_registry;
  std::vector<MappedPiece> idle;
  std::unique_lock lock(registry.mutex);
  if (wait) {
    registry.first_mapped.wait(lock, [&] { return !registry.mapped.empty(); });
    lock.unlock();
    std::this_thread::sleep_for(kIdleTime);
    lock.lock();
  }
  for (auto entry = registry.mapped.begin(); entry != registry.mapped.end();) {
    if (std::exchange(entry->second.used, false)) {
      ++entry;
    } else {
      idle.push_back(std::move(entry->second));
      entry = registry.mapped.erase(entry);
    }
  }
  lock.unlock();
  for (const MappedPiece& unused : idle) touch(unused.path);
}

}  // namespace pieces
}  // namespace torchshards
