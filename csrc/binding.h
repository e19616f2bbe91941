// What the parts of the _C module share. Only binding.h and module*.cpp see pybind11.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <vector>

namespace torchshards {

namespace py = pybind11;

void bind_corpus(py::module_& module);
void bind_batches(py::module_& module);

// Not gil_scoped_release: Python ends a daemon thread at exit by unwinding it from the call that
// takes the GIL back, and unwinding out of a destructor aborts the process.
template <class Work>
void without_gil(Work&& work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

inline void raise_pending_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

using Numbers = py::array_t<uint64_t, py::array::c_style | py::array::forcecast>;

inline std::vector<uint64_t> to_vector(const Numbers& numbers) {
  return {numbers.data(), numbers.data() + numbers.size()};
}

}  // namespace torchshards
