// Stands in for CUDA, so that the real kernels and their launch code run on the host, one thread
// after another. That checks their arithmetic and memory accesses. It is not a GPU run.
#pragma once

#include <cstdlib>

#define __host__
#define __device__
#define __global__
#define CUDART_VERSION 0

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
inline dim3 blockIdx, blockDim, threadIdx;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

[[noreturn]] inline void __trap() { std::abort(); }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

// Backwards, since a GPU promises no order.
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  if (config->gridDim.x == 0 || config->blockDim.x > 1024) return cudaErrorInvalidConfiguration;
  blockDim = config->blockDim;
  for (blockIdx.x = config->gridDim.x; blockIdx.x-- > 0;) {
    for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;) kernel(arguments...);
  }
  return cudaSuccess;
}
