// The fields of a batch of tokens. This table is their only declaration: Python reads it too.
// expand.h has the rule that gives their values.
#pragma once

#include <cstddef>
#include <iterator>
#include <string_view>

namespace torchshards {

// What a field has one item for.
enum class Per {
  kToken,    // shape [rows, width]
  kRow,      // shape [rows]
  kSegment,  // shape [segments + 1]
  kBatch,    // a plain number, which the host computes
};

struct FieldInfo {
  std::string_view name, dtype;
  size_t item_bytes;
  Per per;
  bool needs_boundaries;  // of documents, which a corpus may not know
};

constexpr FieldInfo kFields[] = {
    {"input_ids", "int64", 8, Per::kToken, false},
    {"targets", "int64", 8, Per::kToken, false},
    {"labels", "int64", 8, Per::kToken, false},
    {"position_ids", "int64", 8, Per::kToken, true},
    {"document_ids", "int64", 8, Per::kToken, true},
    {"attention_mask", "bool", 1, Per::kToken, false},
    {"lengths", "int64", 8, Per::kRow, false},
    {"row_ids", "int64", 8, Per::kRow, false},
    {"source_ids", "int64", 8, Per::kRow, false},
    {"prompt_lengths", "int64", 8, Per::kRow, false},
    {"cu_seqlens", "int32", 4, Per::kSegment, true},
    {"max_seqlen", "int64", 8, Per::kBatch, true},
    {"loss_mask", "bool", 1, Per::kToken, false},
    {"num_targets", "int64", 8, Per::kBatch, false},
    {"step_targets", "int64", 8, Per::kBatch, false},
};

using Field = int;  // a place in kFields
constexpr Field kFieldCount = static_cast<Field>(std::size(kFields));

// Gives kFieldCount for an unknown name.
constexpr Field find_field(std::string_view name) {
  Field field = 0;
  while (field < kFieldCount && kFields[field].name != name) ++field;
  return field;
}

constexpr Field kInputIds = find_field("input_ids"), kTargets = find_field("targets"),
                kLabels = find_field("labels"), kPositionIds = find_field("position_ids"),
                kDocumentIds = find_field("document_ids"),
                kAttentionMask = find_field("attention_mask"), kLengths = find_field("lengths"),
                kRowIds = find_field("row_ids"), kSourceIds = find_field("source_ids"),
                kPromptLengths = find_field("prompt_lengths"),
                kCuSeqlens = find_field("cu_seqlens"), kMaxSeqlen = find_field("max_seqlen"),
                kLossMask = find_field("loss_mask"), kNumTargets = find_field("num_targets"),
                kStepTargets = find_field("step_targets");

}  // namespace torchshards
