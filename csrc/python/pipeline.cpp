// The consumer's end of a pipeline, which hands its steps to Python.
#include "pipeline/pipeline.h"

#include <unistd.h>

#include "python/binding.h"

namespace torchshards {
namespace {

Staging staging_in(const py::object& memory) {
  if (memory.is_none()) return {};
  require(py::isinstance<py::array>(memory), "staging memory is a NumPy array");
  auto array = py::reinterpret_borrow<py::array>(memory);
  require(array.dtype().kind() == 'u' && array.flags() & py::array::c_style &&
              reinterpret_cast<uintptr_t>(array.data()) % 16 == 0,
          "staging memory must be plain bytes, contiguous and aligned");
  return {static_cast<uint8_t*>(array.mutable_data()), static_cast<size_t>(array.nbytes())};
}

// The buffer returns to its pool when the last array that has this for its base is gone.
py::capsule owner_of(BufferPool::Buffer buffer) {
  return py::capsule(new BufferPool::Buffer(std::move(buffer)),
                     [](void* held) { delete static_cast<BufferPool::Buffer*>(held); });
}

// The value of an output that is no array.
py::object plain_value(const Output& output, const Step::Value& value) {
  if (output.kind == Output::Kind::kNumber) return py::int_(value.number);
  py::list texts(value.texts.size());
  for (size_t row = 0; row < value.texts.size(); ++row) {
    texts[row] = value.texts[row] ? text_of(*value.texts[row]) : py::none();
  }
  return std::move(texts);
}

// The arguments of torch's as_strided that pick an array out of its slot.
py::tuple place_in_slot(const Output& output, const Step::Value& value) {
  Step::Shape strides(value.shape.size(), 1);
  for (size_t axis = strides.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<uint64_t>(1, value.shape[axis]);
  }
  return py::make_tuple(tuple_of(value.shape), tuple_of(strides), value.offset / output.item_bytes);
}

// The host feed calls next(). The device feed calls take(), perhaps move_to(), and later release().
class PythonPipeline {
 public:
  // For one output: the NumPy type of its array, and the function that makes a tensor of that.
  using Conversion = std::pair<py::dtype, py::object>;

  // The ring has a slot for each of `stagings`, which is an array of bytes, or None for no memory.
  PythonPipeline(const Request& request, const Schedule& schedule, size_t threads,
                 std::vector<py::object> stagings, std::vector<Conversion> conversions)
      : stagings_(std::move(stagings)), conversions_(std::move(conversions)) {
    for (const Output& output : request.outputs) names_.push_back(text_of(output.name));
    std::vector<Staging> memory;
    for (const py::object& staging : stagings_) memory.push_back(staging_in(staging));
    pipeline_ = std::make_unique<Pipeline>(request, schedule, memory, threads);
  }

  ~PythonPipeline() {
    // Threads do not survive fork, and may have left the ring locked: a child must not touch it.
    if (getpid() != pid_) static_cast<void>(pipeline_.release());
  }

  // The next step as a finished batch, which owns its memory.
  py::dict next() {
    require(conversions_.size() == names_.size(), "each output needs a conversion");
    Step& step = take_step();
    py::dict batch;
    for (size_t number = 0; number < names_.size(); ++number) {
      const Output& output = pipeline_->outputs()[number];
      Step::Value& value = step.value(number);
      if (output.kind != Output::Kind::kArray) {
        batch[names_[number]] = plain_value(output, value);
        continue;
      }
      const auto& [dtype, to_tensor] = conversions_[number];
      require(value.buffer && size_t(dtype.itemsize()) == output.item_bytes,
              "an array must lie outside the slot, and have items of the right size");
      const void* data = value.buffer.get();
      batch[names_[number]] =
          to_tensor(array_over(dtype, value.shape, data, owner_of(std::move(value.buffer))));
    }
    release();
    return batch;
  }

  // The next step, left in its slot. Gives the slot's number, the bytes of staging memory that the
  // step needs if the slot has too few (else 0), each output's value or place, and Step::sizes.
  py::tuple take() {
    Step& step = take_step();
    py::dict found;
    for (size_t number = 0; number < names_.size(); ++number) {
      const Output& output = pipeline_->outputs()[number];
      found[names_[number]] = output.kind == Output::Kind::kArray
                                  ? place_in_slot(output, step.value(number))
                                  : plain_value(output, step.value(number));
    }
    const size_t needed = step.is_staged() ? 0 : std::max<size_t>(1, step.bytes());
    return py::make_tuple(pipeline_->slot_of(*taken_), needed, found, tuple_of(step.sizes));
  }

  // Moves the step that was just taken to larger staging memory, which its slot then keeps.
  void move_to(py::object staging) {
    require(taken_.has_value(), "no step is taken");
    pipeline_->step(*taken_).move_to(staging_in(staging));
    stagings_[pipeline_->slot_of(*taken_)] = std::move(staging);
  }

  // Frees the slot of the oldest step that was taken.
  void release() {
    taken_.reset();
    pipeline_->ring().release();
  }

  void close() {
    if (getpid() == pid_) without_gil([&] { pipeline_->stop(); });
  }

 private:
  struct ScopedFlag {
    explicit ScopedFlag(bool& target) : flag(target) { flag = true; }
    ~ScopedFlag() { flag = false; }
    bool& flag;
  };

  Step& take_step() {
    if (is_waiting_) throw std::runtime_error("a loader cannot be iterated by two threads at once");
    Ring& ring = pipeline_->ring();
    // A ready step keeps the GIL: getting it back from another thread can take milliseconds.
    for (bool ready = ring.ready(); !ready;) {
      const ScopedFlag waiting(is_waiting_);
      without_gil([&] { ready = ring.wait(std::chrono::milliseconds(50)); });
      if (!ready) raise_pending_signals();
    }
    taken_ = ring.take();
    return pipeline_->step(*taken_);
  }

  std::vector<py::object> stagings_, names_;
  std::vector<Conversion> conversions_;
  std::optional<uint64_t> taken_;
  const pid_t pid_ = getpid();
  bool is_waiting_ = false;
  std::unique_ptr<Pipeline> pipeline_;  // last: its threads write to the stagings
};

// The name of each output, and torch's name for its type if it is an array.
py::dict describe_outputs(const Request& request) {
  py::dict dtypes;
  for (const Output& output : request.outputs) {
    const bool is_array = output.kind == Output::Kind::kArray;
    dtypes[text_of(output.name)] = is_array ? text_of(output.dtype) : py::none();
  }
  return dtypes;
}

}  // namespace

void bind_pipeline(py::module_& module) {
  py::class_<Request>(module, "Request")
      .def(py::init([](size_t batch_size) { return Request{batch_size}; }))
      .def("outputs", describe_outputs)
      .def_readonly("usual_step_bytes", &Request::usual_step_bytes);
  py::class_<PythonPipeline>(module, "Pipeline")
      .def(py::init<const Request&, const Schedule&, size_t, std::vector<py::object>,
                    std::vector<PythonPipeline::Conversion>>())
      .def("next", &PythonPipeline::next)
      .def("take", &PythonPipeline::take)
      .def("move_to", &PythonPipeline::move_to)
      .def("release", &PythonPipeline::release)
      .def("close", &PythonPipeline::close);
}

}  // namespace torchshards
