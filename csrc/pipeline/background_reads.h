// Threads that read parts of local files into the page cache before the steps that need them.
//
// The page cache is the buffer, so the ranks on a machine share what any of them has read. A read
// is either of a row's own bytes, or of a chunk: an aligned range that later rows will use too.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "base/intervals.h"
#include "io/file.h"

namespace torchshards {

class BackgroundReads {
 public:
  // A smaller chunk wastes less where machines share a server, and a larger one fills a huge page.
  static constexpr uint64_t kChunkBytes = 1 << 20;
  static uint64_t chunk_bytes_of(const File& file) {
    return file.reads() == Reads::kHinted ? kHugePageBytes : kChunkBytes;
  }

  // A chunk is not read again until `cached_bytes` of other chunks have been read after it.
  explicit BackgroundReads(uint64_t cached_bytes);
  ~BackgroundReads() { stop(); }

  // Files must outlive this object. Reads for earlier steps are made first.
  void request_chunks(const File& file, Range bytes, uint64_t step);
  void request_row(const File& file, Range bytes, uint64_t step);
  bool is_in_unread_chunk(const File& file, uint64_t offset);

  // Waits for the reads of this step and earlier ones. A failed read counts as done: the step that
  // needs its bytes meets the same error, and reports it.
  void wait_for(uint64_t step);
  // Whether so much is queued that more would hide no more latency.
  bool has_backlog() const { return unread_chunks_.load() >= kMostUnreadChunks; }

  // Whether a read of that kind has had to wait for its bytes since the last call.
  bool has_waited_for_chunks() { return take(waited_for_chunks_); }
  bool has_waited_for_rows() { return take(waited_for_rows_); }

  void stop();  // Drops the reads that have not started.

 private:
  static constexpr size_t kMostUnreadChunks = 32, kFewestThreads = 2, kMostThreads = 128;
  static constexpr uint64_t kNoStep = UINT64_MAX;

  struct Read {
    const File* file;
    Range bytes;
    bool is_chunk;
  };

  using ChunkId = std::pair<uint64_t, uint64_t>;  // the file's serial number, and the chunk's
  struct ChunkHash {
    size_t operator()(ChunkId id) const { return id.first * 0x9E3779B97F4A7C15 + id.second; }
  };

  static ChunkId chunk_at(const File& file, uint64_t offset) {
    return {file.serial(), offset / chunk_bytes_of(file)};
  }
  static bool take(std::atomic<bool>& flag) { return flag.load() && flag.exchange(false); }
  // The caller of these three holds the mutex.
  void enqueue(Read read, uint64_t step);
  void add_thread_if_needed();
  void finish(const Read& read, uint64_t step);
  void work();

  const uint64_t most_cached_bytes_;
  const size_t most_threads_;
  std::mutex mutex_;
  std::condition_variable queued_, finished_;
  std::multimap<uint64_t, Read> queue_;    // by step
  std::map<uint64_t, size_t> unfinished_;  // how many reads each step is still waiting for
  std::unordered_map<ChunkId, bool, ChunkHash> chunk_was_read_;
  std::deque<std::pair<ChunkId, uint64_t>> chunks_;  // the same with their sizes, oldest first
  uint64_t cached_bytes_ = 0;
  std::vector<std::thread> threads_;
  size_t idle_threads_ = 0, useful_threads_ = kFewestThreads;
  bool stopping_ = false;
  std::atomic<uint64_t> first_unfinished_step_{kNoStep};
  std::atomic<size_t> unread_chunks_{0};
  std::atomic<bool> waited_for_chunks_{false}, waited_for_rows_{false};
};

}  // namespace torchshards
