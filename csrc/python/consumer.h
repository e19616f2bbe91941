// Handing a ring's steps to Python.
#pragma once

#include <unistd.h>

#include "pipeline/ring.h"
#include "pipeline/staging.h"
#include "python/binding.h"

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
    Ring& ring = pipeline_->ring();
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

inline Staging staging_in(py::array& array, size_t least_bytes) {
  require(array.dtype().kind() == 'u', "a slot must hold plain bytes");
  require(array.flags() & py::array::c_style &&
              static_cast<size_t>(array.nbytes()) >= least_bytes &&
              reinterpret_cast<uintptr_t>(array.data()) % 16 == 0,
          "a slot must be contiguous, aligned and large enough");
  return {static_cast<uint8_t*>(array.mutable_data()), static_cast<size_t>(array.nbytes())};
}

// The consumer of a pipeline whose slots may have staging memory, which Python owns.
template <class Pipeline>
class StagingConsumer {
 public:
  // Gives the slot that was just taken other memory, for its later steps.
  void set_staging(py::array array) {
    require(taken_.has_value(), "no slot is taken");
    Staging& staging = taken_slot().staging;
    staging = staging_in(array, staging.capacity);
    stagings_[taken_slot_number()] = std::move(array);
  }

  void release() {
    taken_.reset();
    consumer_.pipeline().ring().release();
  }
  void close() { consumer_.close(); }

 protected:
  template <class... Arguments>
  explicit StagingConsumer(std::vector<py::object> stagings, Arguments&&... arguments)
      : stagings_(std::move(stagings)), consumer_(std::forward<Arguments>(arguments)...) {}

  auto& take_slot() {
    taken_ = consumer_.take();
    return taken_slot();
  }

  // What take() gives to Python: the slot's number, the step's bytes if they did not fit in the
  // slot, how many they are, and what lies where.
  py::tuple describe_taken(size_t bytes, py::tuple layout) {
    py::object overflow = py::none();
    if (BufferPool::Buffer& buffer = taken_slot().staging.overflow) {
      const auto* data = static_cast<uint8_t*>(buffer.get());
      overflow =
          py::array_t<uint8_t>(static_cast<py::ssize_t>(bytes), data, owner_of(std::move(buffer)));
    }
    return py::make_tuple(taken_slot_number(), overflow, bytes, layout);
  }

 private:
  auto& taken_slot() { return consumer_.pipeline().slot(*taken_); }
  size_t taken_slot_number() const { return *taken_ % stagings_.size(); }

  std::vector<py::object> stagings_;
  std::optional<uint64_t> taken_;
  Consumer<Pipeline> consumer_;  // last: its threads write to the stagings
};

}  // namespace torchshards
