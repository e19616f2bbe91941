#include "pipeline/ring.h"

#include <pthread.h>

#include <utility>

#include "base/errors.h"
#include "io/pieces.h"

namespace torchshards {
namespace {

constexpr std::chrono::microseconds kShortestSleep(500);

}  // namespace

Ring::Ring(size_t depth, size_t threads, Fill fill, bool consumer_helps)
    : fill_(std::move(fill)), consumer_helps_(consumer_helps || threads == 0), slots_(depth) {
  require(depth > 0, "the ring needs a slot");
  try {
    for (size_t worker = 1; worker <= threads; ++worker) {
      threads_.emplace_back(&Ring::work, this, worker);
    }
  } catch (...) {
    stop();
    throw;
  }
}

bool Ring::ready() {
  std::lock_guard lock(mutex_);
  return is_ready();
}

bool Ring::wait(std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::unique_lock lock(mutex_);
  require(taken_ < released_ + slots_.size(), "every slot is taken: release one first");
  // release() may have left free slots without waking a thread, and no further release comes while
  // the consumer waits.
  if (!consumer_helps_ && !is_ready()) {
    if (has_work()) slot_freed_.notify_one();
    // A consumer that is faster than the threads would sleep and be woken for every step. So it
    // first waits briefly for most of the ring to fill.
    wake_margin_ = (released_ + slots_.size() - taken_) * 3 / 4;
    slot_filled_.wait_for(lock, std::min<Clock::duration>(patience, kShortestSleep), [this] {
      return stopping_ || slots_[(taken_ + wake_margin_) % slots_.size()].filled;
    });
    wake_margin_ = 0;
  }
  while (consumer_helps_ && !is_ready() && has_work()) {
    fill_next(lock, 0);
    if (std::chrono::steady_clock::now() >= deadline) break;
  }
  return slot_filled_.wait_until(lock, deadline, [this] { return is_ready(); });
}

uint64_t Ring::take() {
  std::lock_guard lock(mutex_);
  require(!stopping_, "the loader was closed");
  Slot& slot = slots_[taken_ % slots_.size()];
  require(slot.filled, "the next step is not ready");
  if (slot.error) std::rethrow_exception(slot.error);
  slot.filled = false;
  return taken_++;
}

void Ring::release() {
  std::unique_lock lock(mutex_);
  require(released_ < taken_, "no slot is taken");
  ++released_;
  const Clock::time_point now = Clock::now();
  step_time_ = std::min(now - std::exchange(last_release_, now), 2 * step_time_ + kShortestSleep);
  // Waking a thread costs the consumer more than the rest of a step. So none is woken until half
  // the slots are free, or if one is going to wake by itself, unless the ring is almost empty.
  const bool is_half_free = released_ + slots_.size() - claimed_ >= slots_.size() / 2;
  const bool worth_waking =
      claimed_ == taken_ || (is_half_free && (!in_timed_sleep_ || claimed_ == taken_ + 1));
  lock.unlock();
  if (worth_waking) slot_freed_.notify_one();
}

void Ring::stop() {
  std::vector<std::thread> threads;
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    threads.swap(threads_);
  }
  slot_freed_.notify_all();
  slot_filled_.notify_all();
  for (std::thread& thread : threads) thread.join();
}

void Ring::fill_next(std::unique_lock<std::mutex>& lock, size_t worker) {
  const uint64_t step = claimed_++;
  const bool more = has_work();
  lock.unlock();
  if (more) slot_freed_.notify_one();
  std::exception_ptr error;
  try {
    fill_(step, worker);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  slots_[step % slots_.size()] = {true, std::move(error)};
  if (step == taken_ + wake_margin_) slot_filled_.notify_one();
}

void Ring::work(size_t worker) {
  pthread_setname_np(pthread_self(), "torchshards");
  const WhileWaiting until_stopped([this] {
    std::lock_guard lock(mutex_);
    require(!stopping_, "the loader was closed");
  });
  std::unique_lock lock(mutex_);
  while (true) {
    const auto is_wanted = [this] { return stopping_ || has_work(); };
    // One thread sleeps for as long as the consumer takes to free half the ring, which saves the
    // consumer from waking it. It does so only once: if there is still no work, the consumer has
    // paused, and polling it would waste CPU time.
    if (const auto timeout = step_time_ * (slots_.size() / 2);
        !is_wanted() && !in_timed_sleep_ && timeout > kShortestSleep) {
      in_timed_sleep_ = true;
      slot_freed_.wait_for(lock, timeout);
      in_timed_sleep_ = false;
    }
    slot_freed_.wait(lock, is_wanted);
    if (stopping_) return;
    fill_next(lock, worker);
  }
}

}  // namespace torchshards
