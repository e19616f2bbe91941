// torchshards._cuda. It takes plain addresses and a raw stream, and so needs no torch headers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <atomic>

#include "tokens/expand_cuda.h"

namespace torchshards {
namespace {

template <class Target>
Target* at(uintptr_t address) {
  return reinterpret_cast<Target*>(address);
}

// Tests read it, to be sure that a run has checked the kernels and not the fallback.
std::atomic<uint64_t> launches{0};

void expand(uintptr_t tokens, uintptr_t rows, uintptr_t spans, uintptr_t segment_starts,
            uintptr_t flags, int32_t token_bytes, int32_t num_rows, int32_t width,
            int32_t num_segments, const std::array<uintptr_t, kFieldCount>& outputs, int device,
            uintptr_t stream) {
  Outputs out;
  for (int field = 0; field < kFieldCount; ++field) out.fields[field] = at<void>(outputs[field]);
  expand_cuda({at<void>(tokens), at<Row>(rows), at<Span>(spans), at<int32_t>(segment_starts),
               token_bytes, num_rows, width, num_segments, at<uint64_t>(flags)},
              out, device, at<void>(stream));
  ++launches;
}

void gather(uintptr_t tokens, int token_bytes, int64_t num_tokens, uintptr_t starts,
            int64_t num_rows, int64_t length, uintptr_t out, int device, uintptr_t stream) {
  gather_rows_cuda(at<void>(tokens), token_bytes, num_tokens, at<int64_t>(starts), num_rows, length,
                   at<int64_t>(out), device, at<void>(stream));
  ++launches;
}

}  // namespace
}  // namespace torchshards

PYBIND11_MODULE(_cuda, module) {
  module.def("expand", torchshards::expand);
  module.def("gather", torchshards::gather);
  module.def("launches", [] { return torchshards::launches.load(); });
  module.def("runtime_version", torchshards::cuda_runtime_version);
}
