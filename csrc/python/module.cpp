// torchshards._C. It links no libtorch: arrays cross as NumPy arrays or plain addresses.
#include "base/errors.h"
#include "base/simd.h"
#include "python/binding.h"
#include "tokens/expand_cpu.h"

namespace torchshards {
namespace {

void translate_data_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const DataError& data_error) {
    const py::object type = py::module_::import("torchshards.common.errors").attr("DataError");
    // The message holds a path, which need not be UTF-8.
    py::set_error(type,
                  py::reinterpret_steal<py::str>(PyUnicode_DecodeFSDefault(data_error.what())));
  }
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
  bind_files(module);
  bind_pipeline(module);
  bind_tokens(module);
  bind_documents(module);
  bind_records(module);
  bind_series(module);
}
