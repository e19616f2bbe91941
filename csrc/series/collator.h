// Padded batches of series.
#pragma once

#include "pipeline/collator.h"
#include "series/series.h"

namespace torchshards {

enum class Keep { kStart, kEnd, kRandom };  // which part of a series that is too long

struct SeriesSource {
  std::shared_ptr<const SeriesTable> table;
  Keep keep;
};

struct SeriesShape {
  uint64_t batch_size, length;
  uint64_t channels;  // 0 for as many as the batch's widest row has
  bool bfloat16;
  // For a device to pad: "values" then holds the float32 values end to end, followed by one NaN,
  // and Step::sizes holds the number of channels to pad to. There is no "observed".
  bool compact;
};

// The fields that every batch of series can have. Any other name is that of a column.
std::vector<std::string> series_fields();

Request series_request(std::vector<SeriesSource> sources, SeriesShape shape,
                       const std::vector<std::string>& fields, uint64_t decode_ahead_bytes,
                       uint64_t decode_ahead_rows);

}  // namespace torchshards
