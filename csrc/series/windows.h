// Forecasting windows: where each series is split into a history and a future.
// Saved runs depend on how windows are numbered.
#pragma once

#include <algorithm>
#include <optional>

#include "base/errors.h"
#include "base/intervals.h"
#include "order/permute.h"

namespace torchshards {

// A window is known by its split, which is the first step of its future.
struct WindowRule {
  uint64_t future, stride, min_history;
  uint64_t holdout;    // steps at the end of each series, which no training window touches
  bool is_validation;  // whether the futures lie within those steps instead
  bool is_shifted;     // whether each split is moved back by a random part of the stride

  void validate() const {
    require(future && stride && future <= 1 << 24 &&
                std::max({stride, min_history, holdout}) <= uint64_t{1} << 61,
            "a window's sizes are out of range");
  }

  // The first and the last split of a series. There is none if the first is larger.
  // Training windows are counted back from the last, so that the newest steps are always used.
  // Validation windows are counted on from the start of the held-out steps.
  std::pair<int64_t, int64_t> splits(uint64_t length) const {
    const int64_t held_from = int64_t(length) - int64_t(holdout), least = min_history;
    const int64_t step = stride, last = (is_validation ? int64_t(length) : held_from) - future;
    if (!is_validation) return {last < least ? least : least + (last - least) % step, last};
    return {held_from + (std::max<int64_t>(0, least - held_from) + step - 1) / step * step, last};
  }

  uint64_t count(uint64_t length) const {
    const auto [first, last] = splits(length);
    return first > last ? 0 : (last - first) / stride + 1;
  }

  uint64_t split(uint64_t length, uint64_t number) const {
    return splits(length).first + number * stride;
  }

  // Over the epochs, every split from `min_history` on comes up.
  uint64_t shifted(uint64_t split, uint64_t random) const {
    return split - below(std::min(stride, split - min_history + 1), random);
  }
};

// The windows of a table's series, numbered series by series and in the order of time.
class SeriesWindows {
 public:
  SeriesWindows(WindowRule rule, const std::vector<uint64_t>& lengths) : rule_(rule) {
    rule.validate();
    first_rows_.reserve(lengths.size() + 1);
    for (const uint64_t length : lengths) {
      require(length <= uint64_t{1} << 61 && rule.count(length) <= INT64_MAX - first_rows_.back(),
              "too many windows");
      first_rows_.push_back(first_rows_.back() + rule.count(length));
    }
  }

  const WindowRule& rule() const { return rule_; }
  // How many windows the series before this one have. It may be the number of series.
  uint64_t first_row(uint64_t series) const { return first_rows_.at(series); }

  uint64_t series_of(uint64_t row) const {
    if (row >= first_rows_.back()) throw std::out_of_range("row number out of range");
    return interval_of(first_rows_, row);
  }

  // The split of a row of that series, or nothing if the series has since got another length.
  std::optional<uint64_t> split(uint64_t row, uint64_t series, uint64_t length) const {
    const uint64_t first = first_row(series);
    if (length > uint64_t{1} << 61 || rule_.count(length) != first_row(series + 1) - first)
      return {};
    return rule_.split(length, row - first);
  }

 private:
  const WindowRule rule_;
  std::vector<uint64_t> first_rows_{0};
};

}  // namespace torchshards
