// What the parts of the _C module share. Only this folder sees pybind11.
// It is compiled with little optimisation, so loops over rows or tokens belong in the other
// folders.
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

void bind_order(py::module_& module);
void bind_files(py::module_& module);
void bind_pipeline(py::module_& module);
void bind_tokens(py::module_& module);
void bind_documents(py::module_& module);
void bind_records(py::module_& module);
void bind_series(py::module_& module);

inline void raise_pending_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// For long work that runs without the GIL, so that Ctrl-C still ends it.
inline void poll_signals() {
  py::gil_scoped_acquire gil;
  raise_pending_signals();
}

// Every read goes through this, because a read of a remote file waits for Python threads.
// It does not use gil_scoped_release. At exit, Python ends a daemon thread by unwinding it from the
// call that takes the GIL back, and unwinding out of a destructor aborts the process.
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

// The bytes of a contiguous buffer. They stay valid until the object is freed or resized.
inline Bytes bytes_of(py::handle object) {
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_SIMPLE) != 0) throw py::error_already_set();
  const auto* start = static_cast<const uint8_t*>(view.buf);
  const Bytes bytes{start, start + view.len};
  PyBuffer_Release(&view);
  return bytes;
}

// For work that runs without the GIL. `write` is given bytes, and must outlive the result.
inline auto writing_to(const py::function& write) {
  return [&write](const void* bytes, size_t size) {
    py::gil_scoped_acquire gil;
    write(py::bytes(static_cast<const char*>(bytes), size));
  };
}

// Wraps the vector of blocks, which pybind11 would otherwise copy into a Python list.
struct BlockList {
  std::shared_ptr<const Blocks> blocks;
};

using Numbers = py::array_t<uint64_t, py::array::c_style | py::array::forcecast>;

inline std::vector<uint64_t> to_vector(const Numbers& numbers) {
  return {numbers.data(), numbers.data() + numbers.size()};
}

// Pieces that Python decodes into memory, of which there may be any number.
inline Pieces in_memory(uint64_t handle, uint64_t typical_bytes) {
  return {"", UINT64_MAX, std::clamp<uint64_t>(typical_bytes, 1, uint64_t{1} << 36), 0, handle};
}

// Names may hold lone surrogates, which are kept. Other bytes that are not UTF-8 are replaced.
inline py::object text_of(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogatepass");
  if (!decoded) PyErr_Clear();
  return py::reinterpret_steal<py::object>(
      decoded ? decoded : PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

// A writable, contiguous array over memory that `owner` keeps alive. py::array's constructor does
// the same, but first copies the shape and works out strides, in two allocations for each array.
inline py::object array_over(const py::dtype& dtype, const std::vector<uint64_t>& shape,
                             const void* data, const py::object& owner) {
  const auto& numpy = py::detail::npy_api::get();
  auto array = py::reinterpret_steal<py::object>(numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, dtype.inc_ref().ptr(), static_cast<int>(shape.size()),
      reinterpret_cast<const Py_intptr_t*>(shape.data()), nullptr, const_cast<void*>(data),
      py::detail::npy_api::NPY_ARRAY_WRITEABLE_, nullptr));
  if (!array || numpy.PyArray_SetBaseObject_(array.ptr(), owner.inc_ref().ptr()) != 0) {
    throw py::error_already_set();
  }
  return array;
}

inline py::tuple tuple_of(const std::vector<uint64_t>& shape) {
  py::tuple tuple(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) tuple[axis] = shape[axis];
  return tuple;
}

}  // namespace torchshards
