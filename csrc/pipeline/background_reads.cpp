#include "pipeline/background_reads.h"

#include <pthread.h>
#include <sys/resource.h>

#include <system_error>

namespace torchshards {
namespace {

// How often this thread has gone to sleep. Not every file system counts its reads in ru_inblock.
long times_slept() {
  rusage usage;
  return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nvcsw : 0;
}

}  // namespace

// Each thread may have a file open, so they are limited by the descriptors too.
BackgroundReads::BackgroundReads(uint64_t cached_bytes)
    : most_cached_bytes_(cached_bytes),
      most_threads_(std::clamp<size_t>(descriptor_limit() / 8, 1, kMostThreads)) {}

void BackgroundReads::request_chunks(const File& file, Range bytes, uint64_t step) {
  const std::lock_guard lock(mutex_);
  const uint64_t stride = chunk_bytes_of(file);
  for (uint64_t start = bytes.start / stride * stride; start < bytes.end(); start += stride) {
    const ChunkId id = chunk_at(file, start);
    if (!chunk_was_read_.try_emplace(id, false).second) continue;
    for (; cached_bytes_ > most_cached_bytes_; chunks_.pop_front()) {
      chunk_was_read_.erase(chunks_.front().first);
      cached_bytes_ -= chunks_.front().second;
    }
    const uint64_t size = std::min(stride, file.size() - start);
    chunks_.emplace_back(id, size);
    cached_bytes_ += size;
    enqueue({&file, {start, size}, true}, step);
  }
}

void BackgroundReads::request_row(const File& file, Range bytes, uint64_t step) {
  const std::lock_guard lock(mutex_);
  for (uint64_t start = bytes.start; start < bytes.end(); start += kChunkBytes) {
    enqueue({&file, {start, std::min(kChunkBytes, bytes.end() - start)}, false}, step);
  }
}

bool BackgroundReads::is_in_unread_chunk(const File& file, uint64_t offset) {
  if (unread_chunks_.load() == 0) return false;
  const std::lock_guard lock(mutex_);
  const auto found = chunk_was_read_.find(chunk_at(file, offset));
  return found != chunk_was_read_.end() && !found->second;
}

void BackgroundReads::wait_for(uint64_t step) {
  if (first_unfinished_step_.load() > step) return;
  std::unique_lock lock(mutex_);
  finished_.wait(lock,
                 [&] { return stopping_ || threads_.empty() || first_unfinished_step_ > step; });
}

void BackgroundReads::stop() {
  std::vector<std::thread> threads;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    threads.swap(threads_);
  }
  queued_.notify_all();
  finished_.notify_all();
  for (std::thread& thread : threads) thread.join();
}

void BackgroundReads::enqueue(Read read, uint64_t step) {
  queue_.emplace(step, read);
  ++unfinished_[step];
  unread_chunks_ += read.is_chunk;
  first_unfinished_step_ = unfinished_.begin()->first;
  add_thread_if_needed();
  queued_.notify_one();
}

void BackgroundReads::add_thread_if_needed() {
  if (stopping_ || queue_.size() <= idle_threads_ ||
      threads_.size() >= std::min(useful_threads_, most_threads_)) {
    return;
  }
  try {
    threads_.emplace_back(&BackgroundReads::work, this);
    ++idle_threads_;
  } catch (const std::system_error&) {
    // The threads that there are will do. With none, steps read their own bytes.
  }
}

void BackgroundReads::finish(const Read& read, uint64_t step) {
  if (read.is_chunk) {
    --unread_chunks_;
    const auto found = chunk_was_read_.find(chunk_at(*read.file, read.bytes.start));
    if (found != chunk_was_read_.end()) found->second = true;
  }
  if (--unfinished_[step] > 0) return;
  unfinished_.erase(step);
  first_unfinished_step_ = unfinished_.empty() ? kNoStep : unfinished_.begin()->first;
  if (first_unfinished_step_ > step) finished_.notify_all();
}

void BackgroundReads::work() {
  pthread_setname_np(pthread_self(), "torchshards-io");
  std::unique_lock lock(mutex_);
  while (true) {
    queued_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    const auto [step, read] = *queue_.begin();
    queue_.erase(queue_.begin());
    --idle_threads_;
    add_thread_if_needed();
    lock.unlock();
    const long slept = times_slept();
    try {
      read.file->load(read.bytes.start, read.bytes.count);
    } catch (const std::exception&) {
      // See wait_for().
    }
    const bool has_waited = times_slept() != slept;
    if (has_waited) (read.is_chunk ? waited_for_chunks_ : waited_for_rows_) = true;
    lock.lock();
    // Threads are there to wait side by side, so cached data gets only a few.
    if (has_waited) useful_threads_ = std::min(4 * useful_threads_, kMostThreads);
    ++idle_threads_;
    finish(read, step);
  }
}

}  // namespace torchshards
