// The one rule that turns narrow tokens and a table of spans into every field of a batch.
// The CPU applies it a span at a time and the GPU an element at a time.
#pragma once

#include <cstddef>

#include "tokens/fields.h"
#include "torchshards/gather.h"

namespace torchshards {

constexpr int64_t kIgnoreIndex = -100;
constexpr int64_t kNoToken = -1;

// Consecutive elements of one row that hold consecutive tokens of one document, or padding.
// Spans tile the flattened batch, so each ends where the next starts; a sentinel ends the table.
struct Span {
  int64_t source;    // index of its first token, or kNoToken for padding
  int64_t next;      // index of its last element's target, or kNoToken; for padding, the pad id
  int32_t start;     // in the flattened batch
  int32_t position;  // of its first element
  int32_t document;  // -1 for padding
  int32_t unscored;  // how many leading tokens are never predicted
};

// A sentinel ends this table too.
struct Row {
  int64_t id;
  int32_t source_id, length, prompt_length, first_span;
};

static_assert(sizeof(Span) == 32 && sizeof(Row) == 24);

struct Batch {
  const void* tokens;
  const Row* rows;
  const Span* spans;
  const int32_t* segment_starts;  // num_segments + 1 of them, where cu_seqlens is asked for
  int32_t token_bytes, num_rows, width, num_segments;
  // Null if no source has loss masks. Otherwise each row has a bit for each of its columns, and one
  // for the token after those, which is set if predicting that token counts in the loss.
  const uint64_t* flags = nullptr;
};

// There is a word to spare, so that 64 flags can be taken from any column.
TORCHSHARDS_HOST_DEVICE constexpr size_t flag_words_in_row(int32_t width) { return width / 64 + 2; }

TORCHSHARDS_HOST_DEVICE inline bool is_flagged(const Batch& batch, int32_t row, int32_t column) {
  return !batch.flags ||
         (batch.flags[row * flag_words_in_row(batch.width) + column / 64] >> column % 64 & 1);
}

// Where to write each field; null for those not asked for.
struct Outputs {
  void* fields[kFieldCount];

  template <class Element = int64_t>
  TORCHSHARDS_HOST_DEVICE Element* get(Field field) const {
    return static_cast<Element*>(fields[field]);
  }
};

// One token field over one span: `fill` below `first`, then tokens[source + i] below `last`,
// then tokens[beyond], the token after the span, or `fill` again if there is none.
struct TokenRule {
  int64_t source, beyond, fill;
  int32_t first, last;

  // The elements from `first` up to this one have tokens, and the others `fill`.
  TORCHSHARDS_HOST_DEVICE int32_t end() const { return last + (beyond != kNoToken); }

  template <class Token>
  TORCHSHARDS_HOST_DEVICE int64_t at(const Token* tokens, int32_t i) const {
    const int64_t index = i < first ? kNoToken : i < last ? source + i : beyond;
    return index == kNoToken ? fill : static_cast<int64_t>(tokens[index]);
  }
};

// `field` is kInputIds, kTargets or kLabels. The batch's flags are applied to the result.
TORCHSHARDS_HOST_DEVICE inline TokenRule token_rule(Field field, const Span& span, int32_t length) {
  if (span.source == kNoToken) {
    return {0, kNoToken, field == kInputIds ? span.next : kIgnoreIndex, length, length};
  }
  const int64_t fill = kIgnoreIndex;
  if (field == kInputIds) return {span.source, kNoToken, fill, 0, length};
  if (field == kLabels) return {span.source, kNoToken, fill, span.unscored, length};
  return {span.source + 1, span.next, fill, span.unscored > 0 ? span.unscored - 1 : 0, length - 1};
}

TORCHSHARDS_HOST_DEVICE inline void write_row_fields(const Batch& batch, const Outputs& out,
                                                     int32_t number) {
  const Row& row = batch.rows[number];
  if (int64_t* field = out.get(kLengths)) field[number] = row.length;
  if (int64_t* field = out.get(kRowIds)) field[number] = row.id;
  if (int64_t* field = out.get(kSourceIds)) field[number] = row.source_id;
  if (int64_t* field = out.get(kPromptLengths)) field[number] = row.prompt_length;
}

}  // namespace torchshards
