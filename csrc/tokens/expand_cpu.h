#pragma once

#include <cstddef>

#include "base/cache_prefetcher.h"
#include "tokens/expand.h"

namespace torchshards {

// Writes the per-token fields of spans [first, end). Span `end` need only have its start.
// In input_ids it writes only the padding, because the tokens are widened straight from their
// files. It advances `prefetcher` while it applies loss masks.
void expand_spans(const Batch& batch, const Outputs& out, size_t first, size_t end,
                  CachePrefetcher& prefetcher);
// Writes the other fields. The tables must be complete.
void expand_rows(const Batch& batch, const Outputs& out);

// gather_cpu from torchshards/gather.h, with the chosen instruction set.
int64_t gather_rows_cpu(const void* tokens, int token_bytes, int64_t num_tokens,
                        const int64_t* starts, int64_t num_rows, int64_t length, int64_t* out);

}  // namespace torchshards
