// The kernels use no shared memory and no warp operations, so that tests can run this very file on
// the host.
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "tokens/expand_cuda.h"

namespace torchshards {
namespace {

// There is one thread for each element, or for each entry of cu_seqlens if those are more.
template <class Token>
__global__ void expand_kernel(const Batch batch, const Outputs out) {
  const int64_t thread = detail::thread_index();
  if (out.get<int32_t>(kCuSeqlens) && thread <= batch.num_segments) {
    out.get<int32_t>(kCuSeqlens)[thread] = batch.segment_starts[thread];
  }
  if (thread >= batch.num_rows * batch.width) return;
  const int32_t index = static_cast<int32_t>(thread);
  if (index < batch.num_rows) write_row_fields(batch, out, index);

  const int32_t row_number = index / batch.width, column = index % batch.width;
  const Row* row = batch.rows + row_number;
  int32_t number = row[0].first_span;
  for (int32_t left = row[1].first_span - number; left > 1; left -= left / 2) {
    if (batch.spans[number + left / 2].start <= index) number += left / 2;
  }
  const Span span = batch.spans[number];
  const int32_t length = batch.spans[number + 1].start - span.start;
  const int32_t i = index - span.start;

  const Token* tokens = static_cast<const Token*>(batch.tokens);
  const auto write_tokens = [&](Field field, bool counts) {
    if (int64_t* ids = out.get(field)) {
      ids[index] = counts ? token_rule(field, span, length).at(tokens, i) : kIgnoreIndex;
    }
  };
  const bool target_counts = is_flagged(batch, row_number, column + 1);
  write_tokens(kInputIds, true);
  write_tokens(kTargets, target_counts);
  write_tokens(kLabels, is_flagged(batch, row_number, column));
  if (uint8_t* mask = out.get<uint8_t>(kLossMask)) {
    const TokenRule targets = token_rule(kTargets, span, length);
    mask[index] = target_counts && i >= targets.first && i < targets.end();
  }
  if (int64_t* positions = out.get(kPositionIds)) positions[index] = span.position + i;
  if (int64_t* documents = out.get(kDocumentIds)) documents[index] = span.document;
  if (uint8_t* mask = out.get<uint8_t>(kAttentionMask)) mask[index] = span.source != kNoToken;
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, so that it is reported once
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// The caller has made `device` current in torch's runtime. Ours is linked statically, and follows.
void select_device(int device) {
  int current = -1;
  check(cudaGetDevice(&current));
  if (current != device) check(cudaSetDevice(device));
}

}  // namespace

void expand_cuda(const Batch& batch, const Outputs& out, int device, void* stream) {
  select_device(device);
  const int64_t threads = std::max(batch.num_rows * batch.width, batch.num_segments + 1);
  check(detail::launch(batch.token_bytes == 2 ? expand_kernel<uint16_t> : expand_kernel<uint32_t>,
                       threads, static_cast<cudaStream_t>(stream), batch, out));
}

void gather_rows_cuda(const void* tokens, int token_bytes, int64_t num_tokens,
                      const int64_t* starts, int64_t num_rows, int64_t length, int64_t* out,
                      int device, void* stream) {
  select_device(device);
  const cudaStream_t on = static_cast<cudaStream_t>(stream);
  check(token_bytes == 2 ? gather_cuda(static_cast<const uint16_t*>(tokens), num_tokens, starts,
                                       num_rows, length, out, on)
                         : gather_cuda(static_cast<const uint32_t*>(tokens), num_tokens, starts,
                                       num_rows, length, out, on));
}

int cuda_runtime_version() { return CUDART_VERSION; }

}  // namespace torchshards
