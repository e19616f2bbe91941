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
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "io/bus_guard.h"
#include "io/piece_checksums.h"

namespace torchshards {
namespace {

using namespace std::chrono_literals;
using pieces::Job;

// Mapping a piece again costs about 20 us. Holding finished ones longer would make the cache evict
// pieces that were fetched ahead instead.
constexpr auto kLinger = 10ms;
constexpr size_t kMostMapped = 4096;
// Pieces that a reader waits for go beyond this, so that a stalled server holds up no other.
constexpr size_t kMostRunning = 16;
// A piece that is damaged this often in a row lies on a disk that will not keep it.
constexpr int kMostFetches = 4;

thread_local const Poll* waiting_poll = nullptr;

struct Mapped {
  std::shared_ptr<const Mapping> mapping;
  std::string path;
  bool used;
};

struct Fetch {
  const void* owner;
  bool urgent = false, started = false, finished = false;
  std::string error = {};
  uint64_t errors_before = 0;  // Board::errors_thrown when it started
};

struct Board {
  std::mutex mutex;
  std::condition_variable posted, finished, first_mapped;
  std::map<Job, Mapped> mapped;
  std::map<Job, std::shared_ptr<const Mapping>> decoded;
  std::map<Job, std::shared_ptr<Fetch>> fetches;
  std::deque<Job> queue;
  size_t running = 0;
  uint64_t errors_thrown = 0;
};

// Never destroyed, because threads may still wait on it while the process exits. A forked child
// has neither the parent's threads nor its pieces, and starts afresh.
Board* current_board = [] {
  pthread_atfork(nullptr, nullptr, [] { current_board = new Board; });
  return new Board;
}();

std::string path_of(const Pieces& file, uint64_t number) {
  return file.prefix + std::to_string(number);
}

// The cache evicts by modification time. False if there is no such file.
bool touch(const std::string& path) {
  return utimensat(AT_FDCWD, path.c_str(), nullptr, 0) == 0 || errno != ENOENT;
}

std::shared_ptr<const Mapping> map_piece(const std::string& path, uint64_t size) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  int error = descriptor < 0 && errno != ENOENT ? errno : 0;
  std::shared_ptr<const Mapping> mapping;
  if (descriptor >= 0) {
    // Never waiting: whoever is evicting it may have been stopped, and a mapping outlives the name.
    flock(descriptor, LOCK_SH | LOCK_NB);
    struct stat status;
    // One that has the wrong size is fetched again, like one that was evicted a moment ago.
    if (fstat(descriptor, &status) == 0 && status.st_nlink > 0 &&
        static_cast<uint64_t>(status.st_size) == size) {
      mapping = map_file(descriptor, size, Access::kScattered);
      if (!mapping) error = errno;
    }
    close(descriptor);
  }
  if (error) {
    throw DataError(path + ": this piece in the cache cannot be mapped (" +
                    std::generic_category().message(error) + "). Choose another cache_dir=.");
  }
  // Else a forked worker would hold the lock for as long as it lives.
  if (mapping) madvise(const_cast<uint8_t*>(mapping->data), size, MADV_DONTFORK);
  return mapping;
}

// The caller holds the mutex.
std::shared_ptr<Fetch> post(Board& board, Job job, const void* owner, bool urgent) {
  std::shared_ptr<Fetch>& fetch = board.fetches[job];
  if (!fetch)
    fetch = std::make_shared<Fetch>(Fetch{owner});
  else if (!urgent || fetch->started)
    return fetch;
  fetch->urgent = urgent;
  // An urgent one may now be in the queue twice. The later entry is passed over.
  urgent ? board.queue.push_front(job) : board.queue.push_back(job);
  board.posted.notify_one();
  return fetch;
}

// If the bytes are damaged, it deletes the piece and returns false.
bool keep_if_intact(const Pieces& file, uint64_t number, const Mapping& mapping, uint64_t offset,
                    uint64_t count) {
  const uint32_t seed = checksum_seed(file.prefix, number);
  const uint64_t start = file.start(number);
  bool intact = false;
  const bool finished = run_guarded([&] {
    intact = mapping.read_canary() == mapping.canary &&
             matches_checksums(seed, mapping.data, file.end(number) - start, offset - start, count);
  });
  if (finished && intact) return true;

  Board& board = *current_board;
  std::lock_guard lock(board.mutex);
  const auto found = board.mapped.find({file.handle, number});
  // Another thread may have seen the damage first, and have mapped a new copy by now.
  if (found != board.mapped.end() && found->second.mapping.get() != &mapping) return false;
  unlink(path_of(file, number).c_str());
  board.mapped.erase({file.handle, number});
  return false;
}

}  // namespace

WhileWaiting::WhileWaiting(Poll poll)
    : poll_(std::move(poll)), outer_(std::exchange(waiting_poll, &poll_)) {}

WhileWaiting::~WhileWaiting() { waiting_poll = outer_; }

namespace pieces {

std::shared_ptr<const Mapping> if_cached(const Pieces& file, uint64_t number) {
  Board& board = *current_board;
  const Job job{file.handle, number};
  {
    std::lock_guard lock(board.mutex);
    if (file.prefix.empty()) {
      const auto found = board.decoded.find(job);
      return found == board.decoded.end() ? nullptr : found->second;
    }
    if (const auto found = board.mapped.find(job); found != board.mapped.end()) {
      found->second.used = true;
      return found->second.mapping;
    }
  }
  std::string path = path_of(file, number);
  auto mapping = map_piece(path, size_with_checksums(file.end(number) - file.start(number)));
  std::lock_guard lock(board.mutex);
  if (mapping && board.mapped.size() < kMostMapped) {
    if (board.mapped.empty()) board.first_mapped.notify_one();
    board.mapped.emplace(job, Mapped{mapping, std::move(path), true});
  }
  return mapping;
}

std::shared_ptr<const Mapping> wait_for(const Pieces& file, uint64_t number) {
  Board& board = *current_board;
  while (true) {  // another process may evict it before it is mapped
    if (auto mapping = if_cached(file, number)) return mapping;
    if (waiting_poll) (*waiting_poll)();
    std::unique_lock lock(board.mutex);
    const std::shared_ptr<Fetch> fetch = post(board, {file.handle, number}, nullptr, true);
    fetch->owner = nullptr;  // no longer to be cancelled
    // A caller that tries again after an error is owed a new fetch, not the failure of an old one.
    const bool is_old = fetch->started && fetch->errors_before < board.errors_thrown;
    while (!board.finished.wait_for(lock, 50ms, [&] { return fetch->finished; })) {
      lock.unlock();
      if (waiting_poll) (*waiting_poll)();
      lock.lock();
    }
    if (fetch->error.empty() || is_old) continue;
    ++board.errors_thrown;
    throw DataError(fetch->error);
  }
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
    auto mapping = wait_for(file, number);
    if (keep_if_intact(file, number, *mapping, offset, count)) return mapping;
  }
  throw DataError(path_of(file, number) +
                  ": this piece in the cache is damaged, and fetching it again did not help. Check "
                  "the disk, or choose another cache_dir=.");
}

bool want(const Pieces& file, uint64_t number, const void* owner) {
  if (file.prefix.empty() ? if_cached(file, number) != nullptr : touch(path_of(file, number)))
    return false;
  Board& board = *current_board;
  std::lock_guard lock(board.mutex);
  post(board, {file.handle, number}, owner, false);
  return true;
}

void cancel(const void* owner) {
  Board& board = *current_board;
  std::lock_guard lock(board.mutex);
  for (auto entry = board.fetches.begin(); entry != board.fetches.end();) {
    const bool unwanted = entry->second->owner == owner && !entry->second->started;
    entry = unwanted ? board.fetches.erase(entry) : std::next(entry);
  }
}

Job next_job() {
  Board& board = *current_board;
  std::unique_lock lock(board.mutex);
  while (true) {
    board.posted.wait(lock, [&] { return !board.queue.empty(); });
    const Job job = board.queue.front();
    const auto found = board.fetches.find(job);
    const bool is_open = found != board.fetches.end() && !found->second->started;
    if (is_open && !found->second->urgent && board.running >= kMostRunning) {
      board.posted.wait(lock);
      continue;
    }
    board.queue.pop_front();
    if (!is_open) continue;
    found->second->started = true;
    found->second->errors_before = board.errors_thrown;
    ++board.running;
    return job;
  }
}

void finish(Job job, std::string error) {
  Board& board = *current_board;
  std::lock_guard lock(board.mutex);
  const auto found = board.fetches.find(job);
  if (found == board.fetches.end() || !found->second->started) return;
  --board.running;
  found->second->finished = true;
  found->second->error = std::move(error);
  board.fetches.erase(found);
  board.finished.notify_all();
}

void supply(Job job, std::vector<Bytes> buffers) {
  Board& board = *current_board;
  std::lock_guard lock(board.mutex);
  // Never in place of one that is there: withdraw() would lose sight of that one's readers.
  board.decoded.try_emplace(job, std::make_shared<Decoded>(Decoded{{}, std::move(buffers)}));
}

bool withdraw(Job job) {
  Board& board = *current_board;
  std::lock_guard lock(board.mutex);
  const auto found = board.decoded.find(job);
  if (found != board.decoded.end() && found->second.use_count() > 1) return false;
  board.decoded.erase(job);
  return true;
}

void unmap_idle(bool wait) {
  Board& board = *current_board;
  std::vector<Mapped> idle;
  std::unique_lock lock(board.mutex);
  if (wait) {
    board.first_mapped.wait(lock, [&] { return !board.mapped.empty(); });
    lock.unlock();
    std::this_thread::sleep_for(kLinger);
    lock.lock();
  }
  for (auto entry = board.mapped.begin(); entry != board.mapped.end();) {
    if (std::exchange(entry->second.used, false)) {
      ++entry;
    } else {
      idle.push_back(std::move(entry->second));
      entry = board.mapped.erase(entry);
    }
  }
  lock.unlock();
  for (const Mapped& piece : idle) touch(piece.path);
}

}  // namespace pieces
}  // namespace torchshards
