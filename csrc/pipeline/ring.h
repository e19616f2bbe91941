// A ring of slots that threads fill out of order and one consumer takes in order.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace torchshards {

class Ring {
 public:
  // fill(step, worker) writes slot `step % depth`. Worker 0 is the consumer's own thread.
  using Fill = std::function<void(uint64_t step, size_t worker)>;

  // Every slot starts out free, so filling begins at once. With `consumer_helps`, the consumer
  // fills steps itself while it would otherwise wait.
  Ring(size_t depth, size_t threads, Fill fill, bool consumer_helps = true);
  ~Ring() { stop(); }

  // True if take() can be called.
  bool ready();
  // The same, after filling steps or sleeping for up to about `patience`.
  bool wait(std::chrono::milliseconds patience);
  // The next step's number. Its slot is the consumer's until release(). If filling the step threw,
  // this throws the same, every time: steps are never skipped.
  uint64_t take();
  // Frees the slot of the oldest step that was taken.
  void release();
  void stop();

 private:
  using Clock = std::chrono::steady_clock;

  struct Slot {
    bool filled = false;
    std::exception_ptr error;
  };

  bool has_work() const { return claimed_ < released_ + slots_.size(); }
  bool is_ready() const { return stopping_ || slots_[taken_ % slots_.size()].filled; }
  void fill_next(std::unique_lock<std::mutex>& lock, size_t worker);
  void work(size_t worker);

  const Fill fill_;
  const bool consumer_helps_;
  std::mutex mutex_;
  std::condition_variable slot_freed_, slot_filled_;
  std::vector<Slot> slots_;
  // How many steps have been claimed for filling, taken by the consumer, and released by it.
  uint64_t claimed_ = 0, taken_ = 0, released_ = 0;
  uint64_t wake_margin_ = 0;  // the consumer is woken by the step this far beyond its next one
  bool stopping_ = false;
  bool in_timed_sleep_ = false;  // whether some thread is going to wake by itself
  Clock::time_point last_release_ = {};
  Clock::duration step_time_ = {};  // the recent time between two releases
  std::vector<std::thread> threads_;
};

}  // namespace torchshards
