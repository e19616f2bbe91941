#pragma once

#include "expand.h"

namespace torchshards {

void expand_cpu(const Batch& batch, const Outputs& out);

// gather_cpu from torchshards/gather.h, with the chosen instruction set.
int64_t gather_rows_cpu(const void* tokens, int token_bytes, int64_t num_tokens,
                        const int64_t* starts, int64_t num_rows, int64_t length, int64_t* out);

}  // namespace torchshards
