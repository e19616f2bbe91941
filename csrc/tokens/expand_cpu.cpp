// These loops are bound by their stores. AVX-512 measured no faster than AVX2, and streaming stores
// were a third slower with three fields, because the ring otherwise stays in the last-level cache.
#include "tokens/expand_cpu.h"

#include <algorithm>
#include <cstring>

#include "tokens/token_type.h"

namespace torchshards {
namespace {

// The flags that the elements of one field of a span go by.
struct SpanFlags {
  const uint64_t* words;  // of the row; null if every token counts
  uint32_t first;         // the flag of element 0

  // The flags of 64 elements from this one on. The row's spare word allows that.
  uint64_t from(int32_t element) const {
    const uint32_t flag = first + element;
    return words[flag / 64] >> flag % 64 | words[flag / 64 + 1] << 1 << (63 - flag % 64);
  }
};

SpanFlags flags_of(const Batch& batch, const Span& span, Field field) {
  if (!batch.flags || field == kInputIds || span.source == kNoToken) return {nullptr, 0};
  const uint32_t column = span.start % batch.width;
  return {batch.flags + span.start / batch.width * flag_words_in_row(batch.width),
          column + (field != kLabels)};
}

#ifdef __x86_64__
// The stores are the limit, so choosing each value on its way to them costs less than a second
// pass.
template <class Token>
__attribute__((target("avx2"))) void widen_flagged_avx2(const Token* tokens, SpanFlags flags,
                                                        int32_t first, int32_t last, int64_t* out,
                                                        CachePrefetcher& prefetcher) {
  const __m256d ignored = _mm256_castsi256_pd(_mm256_set1_epi64x(kIgnoreIndex));
  const __m256i to_sign_bits = _mm256_set_epi64x(60, 61, 62, 63);
  const auto write = [&](int32_t at, int32_t count) __attribute__((target("avx2"))) {
    __m256i bits = _mm256_set1_epi64x(static_cast<int64_t>(flags.from(at)));
#pragma GCC unroll 4
    for (int32_t i = at; i < at + count; i += 4) {
      const __m256i ids = load_four<Token>(reinterpret_cast<const uint8_t*>(tokens + i));
      const __m256d is_set = _mm256_castsi256_pd(_mm256_sllv_epi64(bits, to_sign_bits));
      _mm256_storeu_pd(reinterpret_cast<double*>(out + i),
                       _mm256_blendv_pd(ignored, _mm256_castsi256_pd(ids), is_set));
      bits = _mm256_srli_epi64(bits, 4);
    }
  };
  // As in widen_avx2, the first and the last four overlap the rest, whose stores are aligned.
  write(first, 4);
  int32_t done = first + -(reinterpret_cast<uintptr_t>(out + first) / 8) % 4;
  for (; done + 64 <= last; done += 64) {
    for (int line = 0; line < 4; ++line) prefetcher.step();
    write(done, 64);
  }
  write(done, (last - done) / 4 * 4);
  write(last - 4, 4);
}
#endif

template <class Token>
void widen_flagged(const Token* tokens, SpanFlags flags, int32_t first, int32_t last, int64_t* out,
                   [[maybe_unused]] CachePrefetcher& prefetcher) {
#ifdef __x86_64__
  if (last - first >= 4 && simd::chosen.load(std::memory_order_relaxed) == simd::kAvx2) {
    return widen_flagged_avx2(tokens, flags, first, last, out, prefetcher);
  }
#endif
  for (int32_t done = first; done < last; done += 64) {
    const uint64_t bits = flags.from(done);
    for (int32_t i = 0; i < std::min(64, last - done); ++i) {
      out[done + i] = bits >> i & 1 ? int64_t{tokens[done + i]} : kIgnoreIndex;
    }
  }
}

template <class Token>
void write_tokens(const TokenRule rule, const Token* tokens, SpanFlags flags, int32_t length,
                  int64_t* out, CachePrefetcher& prefetcher) {
  std::fill_n(out, rule.first, rule.fill);
  if (flags.words) {
    widen_flagged(tokens + rule.source, flags, rule.first, rule.last, out, prefetcher);
  } else if (rule.first < rule.last) {
    CachePrefetcher none;
    widen<Token>(reinterpret_cast<const uint8_t*>(tokens + rule.source + rule.first),
                 rule.last - rule.first, out + rule.first, none);
  }
  if (rule.last < length) {
    const bool counts = !flags.words || flags.from(rule.last) & 1;
    out[rule.last] = counts ? rule.at(tokens, rule.last) : kIgnoreIndex;
  }
}

void write_loss_mask(const TokenRule targets, SpanFlags flags, int32_t length, uint8_t* out) {
  const int32_t end = targets.end();
  std::memset(out, 0, length);
  if (!flags.words) {
    std::memset(out + targets.first, 1, end - targets.first);
    return;
  }
  int32_t i = targets.first;
  for (; i + 8 <= end; i += 8) {
    // This leaves bit n of the eight in byte n, and then moves it to that byte's lowest place.
    const uint64_t spread = (flags.from(i) & 0xFF) * 0x0101010101010101 & 0x8040201008040201;
    const uint64_t eight = (spread + 0x7F7F7F7F7F7F7F7F) >> 7 & 0x0101010101010101;
    std::memcpy(out + i, &eight, 8);
  }
  for (; i < end; ++i) out[i] = flags.from(i) & 1;
}

template <class Token>
void expand(const Batch& batch, const Outputs out, size_t first, size_t end,
            CachePrefetcher& shared) {
  CachePrefetcher prefetcher = shared;  // a local copy can stay in registers
  const Token* tokens = static_cast<const Token*>(batch.tokens);
  for (size_t number = first; number < end; ++number) {
    const Span span = batch.spans[number];
    const int32_t length = batch.spans[number + 1].start - span.start;
    for (const Field field : {kInputIds, kTargets, kLabels}) {
      if (int64_t* ids = out.get(field); ids && (field != kInputIds || span.source == kNoToken)) {
        write_tokens(token_rule(field, span, length), tokens, flags_of(batch, span, field), length,
                     ids + span.start, prefetcher);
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
      write_loss_mask(token_rule(kTargets, span, length), flags_of(batch, span, kTargets), length,
                      mask + span.start);
    }
  }
  shared = prefetcher;
}

}  // namespace

void expand_spans(const Batch& batch, const Outputs& out, size_t first, size_t end,
                  CachePrefetcher& prefetcher) {
  with_simd([&] {
    batch.token_bytes == 2 ? expand<uint16_t>(batch, out, first, end, prefetcher)
                           : expand<uint32_t>(batch, out, first, end, prefetcher);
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
