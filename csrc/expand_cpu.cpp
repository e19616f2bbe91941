#include "expand_cpu.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "line_writer.h"

namespace torchshards {
namespace {

// Below this a field stays in the cache until it is used, and streaming would only push it out.
constexpr int64_t kStreamFromElements = 8192;

// Calls write(writer, span, length) for every span, if the field was asked for.
template <class Lines, class Write>
void write_field(const Batch& batch, int64_t* field, Write&& write) {
  if (!field) return;
  LineWriter<Lines> writer(field);
  const Span* end = batch.spans + batch.rows[batch.num_rows].first_span;
  for (const Span* span = batch.spans; span != end; ++span) {
    write(writer, *span, span[1].start - span->start);
  }
  writer.finish();
}

template <class Lines, class Token>
void expand(const Batch& batch, const Outputs& out) {
  const Token* tokens = static_cast<const Token*>(batch.tokens);
  for (const Field field : {kInputIds, kTargets, kLabels}) {
    write_field<Lines>(batch, out.get(field), [&](auto& writer, const Span& span, int32_t length) {
      const TokenRule rule = token_rule(field, span, length, batch.pad_id);
      writer.ramp(rule.fill, 0, rule.first);
      writer.widen(tokens + rule.source + rule.first, rule.last - rule.first);
      if (rule.last < length) writer.ramp(rule.at(tokens, rule.last), 0, 1);
    });
  }
  write_field<Lines>(batch, out.get(kPositionIds),
                     [](auto& writer, const Span& span, int32_t length) {
                       writer.ramp(span.position, 1, length);
                     });
  write_field<Lines>(batch, out.get(kDocumentIds),
                     [](auto& writer, const Span& span, int32_t length) {
                       writer.ramp(span.document, 0, length);
                     });
}

template <class Lines>
void expand(const Batch& batch, const Outputs& out) {
  batch.token_bytes == 2 ? expand<Lines, uint16_t>(batch, out)
                         : expand<Lines, uint32_t>(batch, out);
}

void write_narrow_fields(const Batch& batch, const Outputs& out) {
  for (int32_t number = 0; number < batch.num_rows; ++number) {
    write_row_fields(batch, out, number);
    if (uint8_t* mask = out.get<uint8_t>(kAttentionMask)) {
      const int32_t length = batch.rows[number].length;
      mask += int64_t{number} * batch.width;
      std::memset(mask, 1, length);
      std::memset(mask + length, 0, batch.width - length);
    }
  }
  if (int32_t* cu_seqlens = out.get<int32_t>(kCuSeqlens)) {
    std::copy_n(batch.segment_starts, batch.num_segments + 1, cu_seqlens);
  }
}

// AVX-512 measured no faster than AVX2: the stores are the limit.
enum Level { kPortable, kAvx2 };
const char* const kLevelNames[] = {"portable", "avx2"};

Level best_level() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return kPortable;
}

std::atomic<Level> chosen{best_level()};

#ifdef __x86_64__
// `flatten` inlines all of `work`, so that it is compiled for AVX2 too.
template <class Work>
__attribute__((target("avx2"), flatten)) auto with_avx2(const Work& work) {
  return work();
}

bool worth_streaming(const Batch& batch, const Outputs& out) {
  const auto aligned = [](void* field) { return reinterpret_cast<uintptr_t>(field) % 64 == 0; };
  return int64_t{batch.num_rows} * batch.width >= kStreamFromElements &&
         std::all_of(out.fields, out.fields + kAttentionMask, aligned);
}
#endif

}  // namespace

void expand_cpu(const Batch& batch, const Outputs& out, [[maybe_unused]] Use use) {
  write_narrow_fields(batch, out);
#ifdef __x86_64__
  if (chosen == kAvx2 && use == Use::kLater && worth_streaming(batch, out)) {
    return with_avx2([&] { expand<Avx2Lines</*kStream=*/true>>(batch, out); });
  }
  if (chosen == kAvx2) return with_avx2([&] { expand<Avx2Lines<false>>(batch, out); });
#endif
  expand<PortableLines>(batch, out);
}

int64_t gather_rows_cpu(const void* tokens, int token_bytes, int64_t num_tokens,
                        const int64_t* starts, int64_t num_rows, int64_t length, int64_t* out) {
  const auto gather = [&] {
    return token_bytes == 2 ? gather_cpu(static_cast<const uint16_t*>(tokens), num_tokens, starts,
                                         num_rows, length, out)
                            : gather_cpu(static_cast<const uint32_t*>(tokens), num_tokens, starts,
                                         num_rows, length, out);
  };
#ifdef __x86_64__
  if (chosen == kAvx2) return with_avx2(gather);
#endif
  return gather();
}

std::vector<std::string> simd_levels() {
  std::vector<std::string> names;
  for (int level = best_level(); level >= kPortable; --level) names.push_back(kLevelNames[level]);
  return names;
}

std::string simd_level() { return kLevelNames[chosen]; }

void set_simd_level(const std::string& name) {
  for (int level = best_level(); level >= kPortable; --level) {
    if (name == kLevelNames[level]) return chosen.store(static_cast<Level>(level));
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

}  // namespace torchshards
