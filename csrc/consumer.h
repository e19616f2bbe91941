// Handing a ring's steps to Python.
#pragma once

#include <unistd.h>

#include "binding.h"
#include "buffer_pool.h"
#include "prefetcher.h"

namespace torchshards {

// The consumer's end of a pipeline.
template <class Pipeline>
class Consumer {
 public:
  template <class... Arguments>
  explicit Consumer(Arguments&&... arguments)
      : pipeline_(std::make_unique<Pipeline>(std::forward<Arguments>(arguments)...)) {}

  ~Consumer() {
    // Threads do not survive fork, and may have left the ring locked: a child must not touch it.
    if (getpid() != pid_) static_cast<void>(pipeline_.release());
  }

  Pipeline& pipeline() { return *pipeline_; }

  uint64_t take() {
    if (waiting_) throw std::runtime_error("a loader cannot be iterated by two threads at once");
    Prefetcher& ring = pipeline_->ring();
    // A ready step keeps the GIL: getting it back from another thread can take milliseconds.
    for (bool ready = ring.ready(); !ready;) {
      const Flag waiting(waiting_);
      without_gil([&] { ready = ring.wait(std::chrono::milliseconds(50)); });
      if (!ready) raise_pending_signals();
    }
    return ring.take();
  }

  void close() {
    if (getpid() == pid_) without_gil([&] { pipeline_->ring().stop(); });
  }

 private:
  struct Flag {
    explicit Flag(bool& target) : flag(target) { flag = true; }
    ~Flag() { flag = false; }
    bool& flag;
  };

  std::unique_ptr<Pipeline> pipeline_;
  const pid_t pid_ = getpid();
  bool waiting_ = false;
};

// The buffer returns to its pool when the last array that has this for its base is gone.
inline py::capsule owner_of(BufferPool::Buffer buffer) {
  return py::capsule(new BufferPool::Buffer(std::move(buffer)),
                     [](void* held) { delete static_cast<BufferPool::Buffer*>(held); });
}

}  // namespace torchshards
