// torchshards._C. It links no libtorch: arrays cross as NumPy arrays or plain addresses.
#include "binding.h"
#include "errors.h"
#include "expand_cpu.h"
#include "schedule.h"

namespace torchshards {
namespace {

void translate_data_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const DataError& data_error) {
    const py::object type = py::module_::import("torchshards.errors").attr("DataError");
    // The message holds a path, which need not be UTF-8.
    py::set_error(type,
                  py::reinterpret_steal<py::str>(PyUnicode_DecodeFSDefault(data_error.what())));
  }
}

void bind_order(py::module_& module) {
  py::enum_<Shuffle>(module, "Shuffle")
      .value("none", Shuffle::kNone)
      .value("feistel", Shuffle::kFeistel)
      .value("affine", Shuffle::kAffine);
  py::enum_<Tail>(module, "Tail")
      .value("drop", Tail::kDrop)
      .value("fill", Tail::kFill)
      .value("carry_over", Tail::kCarryOver);

  py::class_<Order>(module, "Order")
      .def(py::init<uint64_t, Shuffle, uint64_t, uint64_t>(), py::arg("size"), py::arg("shuffle"),
           py::arg("seed"), py::arg("source") = 0)
      .def("rows", [](const Order& order, uint64_t epoch, uint64_t first, uint64_t count) {
        require(first < order.size && count <= order.size - first, "positions out of range");
        py::array_t<uint64_t> rows(static_cast<py::ssize_t>(count));
        order.fill(epoch, first, count, rows.mutable_data());
        return rows;
      });

  py::class_<Schedule>(module, "Schedule")
      .def(py::init([](const Order& order, uint64_t batch_size, uint64_t rank, uint64_t world_size,
                       Tail tail, uint64_t epoch, uint64_t offset) {
        return Schedule(order, batch_size, rank, world_size, tail, {epoch, offset});
      }))
      .def("steps_in", &Schedule::steps_in)
      .def("after", [](const Schedule& schedule, uint64_t steps) {
        const Cursor cursor = schedule.after(steps);
        return std::pair(cursor.epoch, cursor.offset);
      });
}

void bind_simd(py::module_& module) {
  module.def("simd_levels", simd_levels);
  module.def("simd_level", simd_level);
  module.def("set_simd_level", set_simd_level);
  module.def("gather", [](uintptr_t tokens, int token_bytes, int64_t num_tokens, uintptr_t starts,
                          int64_t num_rows, int64_t length, uintptr_t out) {
    int64_t bad_row = -1;
    without_gil([&] {
      bad_row = gather_rows_cpu(reinterpret_cast<const void*>(tokens), token_bytes, num_tokens,
                                reinterpret_cast<const int64_t*>(starts), num_rows, length,
                                reinterpret_cast<int64_t*>(out));
    });
    return bad_row;
  });
}

}  // namespace
}  // namespace torchshards

PYBIND11_MODULE(_C, module) {
  using namespace torchshards;
  py::register_local_exception_translator(translate_data_error);
  bind_order(module);
  bind_simd(module);
  bind_corpus(module);
  bind_batches(module);
}
