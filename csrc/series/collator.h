// Batches of series: each padded to one length, or cut into forecasting windows.
#pragma once

#include <cmath>
#include <map>

#include "pipeline/collator.h"
#include "series/series.h"
#include "series/windows.h"

namespace torchshards {

enum class Keep { kStart, kEnd, kRandom };  // which part of a series that is too long

struct SeriesSource {
  std::shared_ptr<const SeriesTable> table;
  Keep keep;
  std::shared_ptr<const SeriesWindows> windows = nullptr;  // null if each series is one row
};

struct SeriesShape {
  uint64_t batch_size;
  uint64_t length;    // of "values", or of a window's "history"
  uint64_t channels;  // 0 for as many as the batch's widest row has
  bool bfloat16;
  // For a device to pad: "values" then holds the float32 values end to end, followed by one NaN,
  // and Step::sizes holds the number of channels to pad to. There is no "observed".
  bool compact;
  uint64_t future = 0;  // its length, if the rows are windows
  float missing = NAN;  // stands wherever no value was observed
  // By field, the nanoseconds in a unit of its times. Those in days are int32.
  std::map<std::string, int64_t> ticks = {};
  bool moves_start = false;  // whether "start" is the time of the first step that the row has
};

// The fields that batches have besides their columns. Windows also have the times of two steps.
std::vector<std::string> series_fields(bool of_windows);

Request series_request(std::vector<SeriesSource> sources, SeriesShape shape,
                       const std::vector<std::string>& fields);

}  // namespace torchshards
