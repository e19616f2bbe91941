// The gather behind torchshards.gather, for your own C++ and CUDA extensions. Header only.
//
//   out[row][column] = tokens[starts[row] + column], widened to int64
//
// Token is uint16_t or uint32_t. All arrays are contiguous.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#include <cuda_runtime.h>
#define TORCHSHARDS_HOST_DEVICE __host__ __device__
#else
#define TORCHSHARDS_HOST_DEVICE
#endif

namespace torchshards {

TORCHSHARDS_HOST_DEVICE inline bool row_fits(int64_t start, int64_t length, int64_t num_tokens) {
  return start >= 0 && start <= num_tokens - length;
}

// Returns -1, or the first row that does not lie within the tokens; later rows are not written.
template <class Token>
inline int64_t gather_cpu(const Token* tokens, int64_t num_tokens, const int64_t* starts,
                          int64_t num_rows, int64_t length, int64_t* out) {
  for (int64_t row = 0; row < num_rows; ++row) {
    const int64_t start = starts[row];
    if (!row_fits(start, length, num_tokens)) return row;
    for (int64_t column = 0; column < length; ++column) {
      out[row * length + column] = tokens[start + column];
    }
  }
  return -1;
}

#ifdef __CUDACC__

namespace detail {

constexpr unsigned kBlockThreads = 256;

__device__ inline int64_t thread_index() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

// Runs `kernel` on at least `threads` threads.
template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), int64_t threads, cudaStream_t stream,
                   Arguments... arguments) {
  if (threads == 0) return cudaSuccess;
  const int64_t blocks = (threads + kBlockThreads - 1) / kBlockThreads;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kBlockThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <class Token>
__global__ void gather_kernel(const Token* tokens, int64_t num_tokens, const int64_t* starts,
                              int64_t num_rows, int64_t length, int64_t* out) {
  const int64_t index = thread_index();
  if (index >= num_rows * length) return;
  const int64_t row = index / length, start = starts[row];
  if (!row_fits(start, length, num_tokens)) __trap();
  out[index] = tokens[start + (index - row * length)];
}

}  // namespace detail

// Takes device pointers and does not wait. As with torch's own indexing, a row that does not lie
// within the tokens aborts the kernel, and the error shows at a later CUDA call.
template <class Token>
cudaError_t gather_cuda(const Token* tokens, int64_t num_tokens, const int64_t* starts,
                        int64_t num_rows, int64_t length, int64_t* out, cudaStream_t stream) {
  return detail::launch(detail::gather_kernel<Token>, num_rows * length, stream, tokens, num_tokens,
                        starts, num_rows, length, out);
}

#endif  // __CUDACC__

}  // namespace torchshards
