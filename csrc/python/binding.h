// What the parts of the _C module share. Only this, consumer.h and module*.cpp see pybind11.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <vector>

#include "io/pieces.h"
#include "order/blocks.h"

namespace torchshards {

namespace py = pybind11;

void bind_files(py::module_& module);
void bind_corpus(py::module_& module);
void bind_batches(py::module_& module);
void bind_arrays(py::module_& module);

inline void raise_pending_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// For long work that runs without the GIL, so that Ctrl-C still ends it.
inline void poll_signals() {
  py::gil_scoped_acquire gil;
  raise_pending_signals();
}

// Every read goes through this: one of a remote file waits for Python threads.
// Not gil_scoped_release: Python ends a daemon thread at exit by unwinding it from the call that
// takes the GIL back, and unwinding out of a destructor aborts the process.
template <class Work>
void without_gil(Work&& work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    const WhileWaiting interruptible(poll_signals);
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

template <class Make>
auto make_without_gil(Make&& make) {
  decltype(make()) made{};
  without_gil([&] { made = make(); });
  return made;
}

// Of a contiguous buffer. They last while the object does, unless it is resized.
inline Bytes bytes_of(py::handle object) {
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_SIMPLE) != 0) throw py::error_already_set();
  const auto* start = static_cast<const uint8_t*>(view.buf);
  const Bytes bytes{start, start + view.len};
  PyBuffer_Release(&view);
  return bytes;
}

struct BlockList {  // or else pybind11 would turn it into a list
  std::shared_ptr<const Blocks> blocks;
};

using Numbers = py::array_t<uint64_t, py::array::c_style | py::array::forcecast>;

inline std::vector<uint64_t> to_vector(const Numbers& numbers) {
  return {numbers.data(), numbers.data() + numbers.size()};
}

}  // namespace torchshards
