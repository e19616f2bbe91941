// What the tests of tokens share.
#pragma once

#include "tokens/collator.h"

namespace torchshards {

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
