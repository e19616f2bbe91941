// These loops are bound by their stores. AVX-512 measured no faster than AVX2, and streaming stores
// were a third slower with three fields, because the ring otherwise stays in the last-level cache.
#include "tokens/expand_cpu.h"

#include <algorithm>
#include <cstring>

#include "tokens/token_type.h"

namespace torchshards {
namespace {

template <class Token>
void write_tokens(const TokenRule rule, const Token* tokens, int32_t length, int64_t* out) {
  std::fill_n(out, rule.first, rule.fill);
  if (rule.first < rule.last) {
    CachePrefetcher none;
    widen<Token>(reinterpret_cast<const uint8_t*>(tokens + rule.source + rule.first),
                 rule.last - rule.first, out + rule.first, none);
  }
  if (rule.last < length) out[rule.last] = rule.at(tokens, rule.last);
}

template <class Token>
void expand(const Batch& batch, const Outputs out, size_t first, size_t end) {
  const Token* tokens = static_cast<const Token*>(batch.tokens);
  for (size_t number = first; number < end; ++number) {
    const Span span = batch.spans[number];
    const int32_t length = batch.spans[number + 1].start - span.start;
    for (const Field field : {kInputIds, kTargets, kLabels}) {
      if (int64_t* ids = out.get(field); ids && (field != kInputIds || span.source == kNoToken)) {
        write_tokens(token_rule(field, span, length), tokens, length, ids + span.start);
      }
    }
    if (int64_t* positions = out.get(kPositionIds)) {
      for (int64_t i = 0; i < length; ++i) positions[span.start + i] = span.position + i;
    }
    if (int64_t* documents = out.get(kDocumentIds)) {
      std::fill_n(documents + span.start, length, int64_t{span.document});
    }
    if (uint8_t* mask = out.get<uint8_t>(kAttentionMask)) {
      std::memset(mask + span.start, span.source != kNoToken, length);
    }
    if (uint8_t* mask = out.get<uint8_t>(kLossMask)) {
      const TokenRule targets = token_rule(kTargets, span, length);
      std::memset(mask + span.start, 0, length);
      std::memset(mask + span.start + targets.first, 1, targets.end() - targets.first);
    }
  }
}

// Each of these takes up to 64 elements, and overwrites those whose bit is not set.
void mask_elements(uint64_t bits, int32_t count, int64_t* ids) {
  typedef int64_t Four __attribute__((vector_size(32)));
  Four rest = Four{} + static_cast<int64_t>(bits), four;
  int32_t i = 0;
  for (; i + 4 <= count; i += 4) {
    std::memcpy(&four, ids + i, sizeof four);
    four = (rest & Four{1, 2, 4, 8}) == 0 ? Four{} + kIgnoreIndex : four;
    std::memcpy(ids + i, &four, sizeof four);
    typedef uint64_t Unsigned __attribute__((vector_size(32)));
    rest = reinterpret_cast<Four>(reinterpret_cast<Unsigned>(rest) >> 4);
  }
  for (; i < count; ++i) ids[i] = bits >> i & 1 ? ids[i] : kIgnoreIndex;
}

void mask_elements(uint64_t bits, int32_t count, uint8_t* mask) {
  int32_t i = 0;
  for (; i + 8 <= count; i += 8) {
    // This leaves bit n of the eight in byte n, and then moves it to that byte's lowest place.
    const uint64_t spread = (bits >> i & 0xFF) * 0x0101010101010101 & 0x8040201008040201;
    uint64_t eight;
    std::memcpy(&eight, mask + i, 8);
    eight &= (spread + 0x7F7F7F7F7F7F7F7F) >> 7;
    std::memcpy(mask + i, &eight, 8);
  }
  for (; i < count; ++i) mask[i] &= bits >> i;
}

// Element j goes by the flag of column j + `shift`, which is 0 or 1.
template <class Element>
void mask_row(const Batch& batch, size_t row, int shift, Element* field) {
  if (!field) return;
  const uint64_t* flags = batch.flags + row * flag_words_in_row(batch.width);
  for (int32_t done = 0; done < batch.width; done += 64, ++flags) {
    const uint64_t bits = shift ? flags[0] >> 1 | flags[1] << 63 : flags[0];
    if (bits == UINT64_MAX) continue;
    Element* elements = field + row * batch.width + done;
    batch.width - done >= 64 ? mask_elements(bits, 64, elements)
                             : mask_elements(bits, batch.width - done, elements);
  }
}

}  // namespace

void expand_spans(const Batch& batch, const Outputs& out, size_t first, size_t end) {
  with_simd([&] {
    batch.token_bytes == 2 ? expand<uint16_t>(batch, out, first, end)
                           : expand<uint32_t>(batch, out, first, end);
  });
}

void apply_flags(const Batch& batch, const Outputs& out, size_t first_row, size_t end_row) {
  with_simd([&] {
    for (size_t row = first_row; row < end_row; ++row) {
      mask_row(batch, row, 1, out.get(kTargets));
      mask_row(batch, row, 0, out.get(kLabels));
      mask_row(batch, row, 1, out.get<uint8_t>(kLossMask));
    }
  });
}

void expand_rows(const Batch& batch, const Outputs& out) {
  bool has_row_fields = false;
  for (Field field = 0; field < kFieldCount; ++field) {
    has_row_fields |= kFields[field].per == Per::kRow && out.fields[field];
  }
  if (has_row_fields) {
    for (int32_t row = 0; row < batch.num_rows; ++row) write_row_fields(batch, out, row);
  }
  if (int32_t* cu_seqlens = out.get<int32_t>(kCuSeqlens)) {
    std::copy_n(batch.segment_starts, batch.num_segments + 1, cu_seqlens);
  }
}

int64_t gather_rows_cpu(const void* tokens, int token_bytes, int64_t num_tokens,
                        const int64_t* starts, int64_t num_rows, int64_t length, int64_t* out) {
  return with_simd([&] {
    return token_bytes == 2 ? gather_cpu(static_cast<const uint16_t*>(tokens), num_tokens, starts,
                                         num_rows, length, out)
                            : gather_cpu(static_cast<const uint32_t*>(tokens), num_tokens, starts,
                                         num_rows, length, out);
  });
}

}  // namespace torchshards
