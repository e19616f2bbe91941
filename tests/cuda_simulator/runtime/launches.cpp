// Kernel launches, and the calls by which nvcc's generated code registers and starts kernels.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <unordered_map>

#include "simulator.h"

namespace simulator {
namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Configuration pushed_configuration;

// Each kernel's mangled name, by the address of its host function.
std::unordered_map<const void*, const char*>& kernel_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

const Kernel* find_kernel(const char* mangled_name) {
  static const auto& kernels = *new std::vector<Kernel>(translated_kernels());
  const auto found = std::find_if(kernels.begin(), kernels.end(), [&](const Kernel& kernel) {
    return std::strstr(mangled_name, "torchshards") && std::strstr(mangled_name, kernel.name);
  });
  return found == kernels.end() ? nullptr : &*found;
}

// Backwards, since a GPU promises no order.
void run_grid(const Kernel& kernel, const std::vector<std::string>& parameters, uint32_t blocks,
              uint32_t block_size, int device) {
  try {
    for (uint32_t block = blocks; block-- > 0;) {
      for (uint32_t thread = block_size; thread-- > 0;) {
        kernel.run_thread(parameters, {block, block_size, thread, device});
      }
    }
  } catch (const Fault& fault) {
    report_fault(std::string(kernel.name) + ": " + fault.description);
  }
}

cudaError_t launch(const void* function, dim3 grid, dim3 block, void** arguments,
                   cudaStream_t stream) {
  const auto held = lock();
  const int device = current_device();
  if (device_of(stream) != device) return fail(cudaErrorInvalidResourceHandle);
  if (grid.x == 0 || block.x > 1024) return fail(cudaErrorInvalidConfiguration);
  create_context();
  const char* name = kernel_names().at(function);
  const Kernel* kernel = find_kernel(name);
  if (!kernel) {
    const bool is_sleep = std::strstr(name, "spin_kernel");  // torch.cuda._sleep
    if (!is_sleep) report_fault(std::string("cannot run torch's kernel ") + name);
    enqueue(stream, [] {}, /*is_slow=*/is_sleep);
    return cudaSuccess;
  }
  if (std::getenv("SIMULATOR_REFUSE_KERNELS")) return fail(cudaErrorNoKernelImageForDevice);
  std::vector<std::string> parameters;  // copied at the launch, as on a GPU
  for (const size_t bytes : kernel->parameter_bytes) {
    parameters.emplace_back(static_cast<const char*>(arguments[parameters.size()]), bytes);
  }
  enqueue(stream, [=] { run_grid(*kernel, parameters, grid.x, block.x, device); });
  return cudaSuccess;
}

}  // namespace
}  // namespace simulator

using namespace simulator;

extern "C" {

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  return launch(function, grid, block, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return launch(function, config->gridDim, config->blockDim, arguments, config->stream);
}

// What the <<<...>>> syntax compiles to.

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed_configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = pushed_configuration.grid;
  *block = pushed_configuration.block;
  *shared_bytes = pushed_configuration.shared_bytes;
  *stream = pushed_configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch(kernel, grid, block, arguments, stream);
}

// What a library with kernels calls as it is loaded. Only their names are needed.

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  const auto held = lock();
  kernel_names()[function] = name;
}

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 1; }

// torchshards._cuda is linked against this library alone, and asks it for its error texts.
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default:
      return "another error, or a call that the simulator lacks";
  }
}

}  // extern "C"
