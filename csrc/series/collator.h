// Padded batches of series.
#pragma once

#include "pipeline/array_pipeline.h"
#include "series/series.h"

namespace torchshards {

enum class Keep { kStart, kEnd, kRandom };  // which part of a series that is too long

struct SeriesSource {
  std::shared_ptr<const SeriesTable> source;
  Keep keep;
  std::vector<size_t> columns;  // the same names and types in every source of a request
};

struct SeriesShape {
  uint64_t length, channels;  // 0 channels: the batch's most
  bool bfloat16, values, observed;
  // For a device to expand: "\0compact" has the float32 values end to end, with no padding.
  bool compact;
};

// Batches also have "lengths", "channels" and "offsets".
ArrayRequest series_request(std::vector<SeriesSource> sources, SeriesShape shape,
                            uint64_t decode_ahead_bytes, uint64_t decode_ahead_rows);

}  // namespace torchshards
