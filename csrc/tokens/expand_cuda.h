// Kernel launches. All pointers are on `device`; nothing here waits for it. Failures throw.
#pragma once

#include "tokens/expand.h"

namespace torchshards {

void expand_cuda(const Batch& batch, const Outputs& out, int device, void* stream);

void gather_rows_cuda(const void* tokens, int token_bytes, int64_t num_tokens,
                      const int64_t* starts, int64_t num_rows, int64_t length, int64_t* out,
                      int device, void* stream);

int cuda_runtime_version();

}  // namespace torchshards
