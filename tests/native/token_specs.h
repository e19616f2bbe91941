// What the tests of tokens share.
#pragma once

#include "tokens/collator.h"

namespace torchshards {

inline std::shared_ptr<Rows> plan_rows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                       RowRule::Overflow overflow, uint64_t min_length = 0,
                                       uint32_t pad_to_multiple = 1,
                                       uint32_t max_documents = UINT32_MAX) {
  const RowRule rule{shape.length, overflow, min_length, pad_to_multiple, max_documents};
  const auto plan = std::make_shared<std::string>();
  write_row_plan(
      *corpus, rule, [] {},
      [&](const void* bytes, size_t size) {
        if (size) plan->append(static_cast<const char*>(bytes), size);
      });
  return make_planned_rows(corpus, shape, rule,
                           make_memory_file("plan", plan->data(), plan->size(), plan));
}

inline RowRule::Overflow padded_overflow(bool split) {
  return split ? RowRule::Overflow::kSplit : RowRule::Overflow::kTruncate;
}

// The request for the fields that are marked in `spec`.
inline Request request_of(TokenSpec spec, bool narrow) {
  std::vector<std::string> names;
  for (Field field = 0; field < kFieldCount; ++field) {
    if (spec.fields[field]) names.emplace_back(kFields[field].name);
  }
  spec.fields = {};
  return narrow ? narrow_token_request(spec, names) : token_request(spec, names);
}

// The size of a field's array, which is 0 for a plain number.
inline size_t field_bytes(Field field, size_t rows, size_t width, size_t segments) {
  const Per per = kFields[field].per;
  const size_t items = per == Per::kToken     ? rows * width
                       : per == Per::kRow     ? rows
                       : per == Per::kSegment ? segments + 1
                                              : 0;
  return items * kFields[field].item_bytes;
}

}  // namespace torchshards
