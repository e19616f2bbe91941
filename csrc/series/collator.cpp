#include "series/collator.h"

#include "base/simd.h"

namespace torchshards {
namespace {

constexpr uint16_t kBfloat16Nan = 0x7FC0;

// Rounds to the nearest value, and to the even one on a tie, as torch does.
void to_bfloat16(const float* __restrict from, uint64_t count, uint16_t* __restrict out) {
  for (uint64_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, from + i, sizeof bits);
    const auto rounded = static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    out[i] = (bits & 0x7FFFFFFF) > 0x7F800000 ? kBfloat16Nan : rounded;
  }
}

void mark_observed(const float* __restrict from, uint64_t count, uint8_t* __restrict out) {
  for (uint64_t i = 0; i < count; ++i) out[i] = from[i] == from[i];
}

// Arrow packs booleans into bits, which a column states as 0 bytes. A batch gives each a byte.
size_t item_bytes_in_batch(const SeriesColumn& column) { return std::max(1u, column.item_bytes); }

void replace_nans(float* values, uint64_t count, float missing) {
  for (uint64_t i = 0; i < count; ++i) values[i] = values[i] == values[i] ? values[i] : missing;
}

// Where a request's fields go, as numbers of its outputs.
struct SeriesOutputs {
  struct Column {
    size_t output;
    std::vector<size_t> places;  // among the columns of each source
    int64_t tick;                // 0 unless it holds times
  };

  // A window's history counts as its values.
  std::optional<size_t> values, observed, future, future_observed;
  std::optional<size_t> lengths, channels, offsets, series_numbers, row_ids, source_ids;
  std::optional<size_t> start, forecast_start;
  std::vector<Column> columns;
};

struct OwnField {
  const char *name, *name_in_windows;  // null where there is no such field
  std::optional<size_t> SeriesOutputs::* output;
};
constexpr OwnField kOwnFields[] = {
    {"values", "history", &SeriesOutputs::values},
    {"observed", "history_observed", &SeriesOutputs::observed},
    {nullptr, "future", &SeriesOutputs::future},
    {nullptr, "future_observed", &SeriesOutputs::future_observed},
    {"lengths", "lengths", &SeriesOutputs::lengths},
    {"channels", "channels", &SeriesOutputs::channels},
    {"offsets", "offsets", &SeriesOutputs::offsets},
    {nullptr, "series_numbers", &SeriesOutputs::series_numbers},
    {"row_ids", "row_ids", &SeriesOutputs::row_ids},
    {"source_ids", "source_ids", &SeriesOutputs::source_ids},
};

class SeriesCollator final : public Collator {
 public:
  SeriesCollator(std::vector<SeriesSource> sources, SeriesShape shape, SeriesOutputs outputs)
      : sources_(std::move(sources)),
        shape_(std::move(shape)),
        outputs_(std::move(outputs)),
        reader_(/*capacity_bits=*/10) {}

  void advise(const Draws& draws, const Advice& advice) override {
    reader_.set_advice(advice);
    reader_.refresh();
    SeriesRow row;
    for (size_t i = 0; i < draws.rows.size(); ++i) {
      const SeriesTable& table = *sources_.at(draws.sources[i]).table;
      const uint64_t series = series_of(draws[i]);
      const size_t number = interval_of(table.first_rows, series);
      const ArrowBatch& batch = table.batches.at(number);
      if (!batch.file) {
        advice.on_piece(table.decoded, number);
      } else if (batch.is_remote ? !advice.from_disk && !advise_if_small(batch)
                                 : advice.from_disk) {
        row.locate(reader_, table, series);
        const Range crop = crop_of(draws[i], series, row);
        row.advise(reader_, crop.start, crop.count + shape_.future);
      }
    }
  }

  void collate(const Draws& draws, Step& step) override {
    locate_rows(draws);
    const auto write_per_row = [&](std::optional<size_t> output, const auto& numbers, int filler) {
      if (output) step.write_per_row(*output, shape_.batch_size, numbers, filler);
    };
    write_per_row(outputs_.lengths, lengths_, 0);
    write_per_row(outputs_.channels, channels_, 0);
    write_per_row(outputs_.offsets, offsets_, 0);
    write_per_row(outputs_.series_numbers, series_numbers_, -1);
    write_per_row(outputs_.row_ids, draws.rows, -1);
    write_per_row(outputs_.source_ids, draws.sources, -1);
    if (shape_.compact) {
      write_compact(step);
    } else {
      write_padded(step, outputs_.values, outputs_.observed, /*is_future=*/false);
      write_padded(step, outputs_.future, outputs_.future_observed, /*is_future=*/true);
    }
    if (outputs_.start) write_step_times(step, *outputs_.start, /*is_future=*/false);
    if (outputs_.forecast_start) write_step_times(step, *outputs_.forecast_start, true);
    for (const SeriesOutputs::Column& column : outputs_.columns) write_column(draws, column, step);
    for (SeriesRow& row : rows_) row.release();
  }

 private:
  // Finding a row in object storage waits for its offsets, so small batches are fetched whole.
  bool advise_if_small(const ArrowBatch& batch) {
    constexpr uint64_t kSmallBytes = 16 << 20;
    uint64_t first = UINT64_MAX, end = 0;
    for (const auto& [offset, size] : batch.buffers) {
      if (size) first = std::min(first, offset), end = std::max(end, offset + size);
    }
    if (end < first || end - first > kSmallBytes) return false;
    reader_.advise(*batch.file, first, end - first);
    return true;
  }

  uint64_t series_of(const Draw& draw) const {
    const auto& windows = sources_.at(draw.source).windows;
    return windows ? windows->series_of(draw.row) : draw.row;
  }

  void locate_rows(const Draws& draws) {
    reader_.refresh();
    rows_.resize(draws.rows.size());
    for (auto* numbers : {&series_numbers_, &lengths_, &channels_, &offsets_}) numbers->clear();
    most_channels_ = std::max<uint64_t>(1, shape_.channels);
    uint64_t largest_row = 0;
    for (size_t i = 0; i < rows_.size(); ++i) series_numbers_.push_back(series_of(draws[i]));
    for (size_t i = 0; i < rows_.size(); ++i) {
      SeriesRow& row = rows_[i];
      row.locate(reader_, *sources_[draws.sources[i]].table, series_numbers_[i]);
      if (shape_.channels && row.channels() > shape_.channels) {
        row.refuse("has " + std::to_string(row.channels()) + " channels. Raise channels=");
      }
      const Range crop = crop_of(draws[i], series_numbers_[i], row);
      lengths_.push_back(crop.count);
      channels_.push_back(row.channels());
      offsets_.push_back(crop.start);
      most_channels_ = std::max(most_channels_, row.channels());
      largest_row = std::max(largest_row, (crop.count + shape_.future) * row.channels());
    }
    const bool has_values =
        outputs_.values || outputs_.observed || outputs_.future || outputs_.future_observed;
    if (!shape_.channels && has_values) check_padding(largest_row);
  }

  // A short row with a vast number of channels would make a small file fill the memory.
  void check_padding(uint64_t largest_row) const {
    constexpr uint64_t kUsualChannels = 1024, kUsualValues = 1 << 26, kMostGrowth = 100;
    const uint64_t padded_row = most_channels_ * (shape_.length + shape_.future);
    if (most_channels_ <= kUsualChannels || padded_row <= kMostGrowth * largest_row ||
        uint128{padded_row} * shape_.batch_size <= kUsualValues) {
      return;
    }
    const auto widest = std::max_element(channels_.begin(), channels_.end()) - channels_.begin();
    rows_[widest].refuse("has " + std::to_string(most_channels_) + " channels of " +
                         std::to_string(rows_[widest].length()) +
                         " steps, so its batch would be over 256 MiB of padding. Write rows as "
                         "[channels, length], or pass channels= if this is meant");
  }

  // The steps of the row's values, or of its history.
  Range crop_of(const Draw& draw, uint64_t series, const SeriesRow& row) const {
    constexpr uint64_t kStream = 0x63726F70;  // "crop", so that it differs from the shuffle's keys
    const auto random = [&] { return derive_key(derive_key(draw.key, kStream), draw.row); };
    const SeriesSource& source = sources_[draw.source];
    if (const SeriesWindows* windows = source.windows.get()) {
      std::optional<uint64_t> split = windows->split(draw.row, series, row.length());
      if (!split) row.refuse("has another length than when it was opened. Restore the file");
      if (windows->rule().is_shifted) split = windows->rule().shifted(*split, random());
      const uint64_t count = std::min(*split, shape_.length);
      return {*split - count, count};
    }
    const uint64_t count = std::min(row.length(), shape_.length), spare = row.length() - count;
    if (source.keep != Keep::kRandom) return {source.keep == Keep::kEnd ? spare : 0, count};
    return {static_cast<uint64_t>(uint128{random()} * (spare + 1) >> 64), count};
  }

  Range steps_of(size_t row, bool is_future) const {
    const Range crop{offsets_[row], lengths_[row]};
    return is_future ? Range{crop.end(), shape_.future} : crop;
  }

  void copy(size_t row, uint64_t channel, float* out, bool is_future = false) {
    const Range steps = steps_of(row, is_future);
    if (channel + 1 < channels_[row]) {
      rows_[row].prefetch(reader_, channel + 1, steps.start);
    } else if (row + 1 < rows_.size() && channels_[row + 1]) {
      rows_[row + 1].prefetch(reader_, 0, steps_of(row + 1, is_future).start);
    }
    rows_[row].copy(reader_, channel, steps.start, steps.count, out);
  }

  void write_compact(Step& step) {
    uint64_t count = 0;
    for (size_t row = 0; row < rows_.size(); ++row) count += lengths_[row] * channels_[row];
    auto* out = static_cast<float*>(step.allocate(*outputs_.values, {count + 1}));
    step.sizes = {most_channels_};
    for (size_t row = 0; row < rows_.size(); ++row) {
      for (uint64_t channel = 0; channel < channels_[row]; ++channel, out += lengths_[row]) {
        copy(row, channel, out);
      }
    }
    *out = NAN;
  }

  // A history is padded on the left, so that it ends where its future begins.
  void write_padded(Step& step, std::optional<size_t> values_output,
                    std::optional<size_t> observed_output, bool is_future) {
    if (!values_output && !observed_output) return;
    const uint64_t length = is_future ? shape_.future : shape_.length;
    const auto allocate = [&](std::optional<size_t> output) {
      return output ? step.allocate(*output, {shape_.batch_size, most_channels_, length}) : nullptr;
    };
    void* const values = allocate(values_output);
    auto* const observed = static_cast<uint8_t*>(allocate(observed_output));
    const bool is_direct = values && !shape_.bfloat16;
    const float missing = shape_.missing;
    uint16_t missing_bfloat16;
    to_bfloat16(&missing, 1, &missing_bfloat16);
    if (!is_direct) line_.resize(length);
    for (size_t row = 0, at = 0; row < shape_.batch_size; ++row) {
      for (uint64_t channel = 0; channel < most_channels_; ++channel, at += length) {
        const bool is_real = row < rows_.size() && channel < channels_[row];
        const uint64_t count = is_real ? steps_of(row, is_future).count : 0;
        const uint64_t first = shape_.future ? length - count : 0;
        const uint64_t first_pad = shape_.future ? at : at + count, pads = length - count;
        float* line = is_direct ? static_cast<float*>(values) + at + first : line_.data();
        if (count) copy(row, channel, line, is_future);
        with_simd([&] {
          if (observed) {
            mark_observed(line, count, observed + at + first);
            std::memset(observed + first_pad, 0, pads);
          }
          if (missing == missing) replace_nans(line, count, missing);
          if (is_direct) std::fill_n(static_cast<float*>(values) + first_pad, pads, missing);
          if (values && shape_.bfloat16) {
            to_bfloat16(line, count, static_cast<uint16_t*>(values) + at + first);
            std::fill_n(static_cast<uint16_t*>(values) + first_pad, pads, missing_bfloat16);
          }
        });
      }
    }
  }

  void write_step_times(Step& step, size_t output, bool is_future) {
    const int64_t tick = shape_.ticks.at("start");
    auto* out = static_cast<int64_t*>(step.allocate(output, {shape_.batch_size}));
    std::fill_n(out, shape_.batch_size, 0);
    for (size_t row = 0; row < rows_.size(); ++row) {
      out[row] = rows_[row].time_of_step(reader_, steps_of(row, is_future).start, tick).value_or(0);
    }
  }

  void write_column(const Draws& draws, const SeriesOutputs::Column& column, Step& step) {
    const auto place_in = [&](size_t row) { return column.places[draws.sources[row]]; };
    const SeriesColumn& type = sources_[0].table->columns[column.places[0]];
    if (type.is_text) {
      auto& texts = step.value(column.output).texts;
      texts.resize(shape_.batch_size);
      for (size_t row = 0; row < rows_.size(); ++row) {
        texts[row] = rows_[row].text(reader_, place_in(row));
      }
      return;
    }
    if (column.tick) {
      const size_t size = bytes_of_time(column.tick);
      auto* out = static_cast<uint8_t*>(step.allocate(column.output, {shape_.batch_size}));
      std::memset(out, 0, shape_.batch_size * size);
      for (size_t row = 0; row < rows_.size(); ++row) {
        const Nanoseconds time = rows_[row].time(reader_, place_in(row)).value_or(0);
        const int64_t ticks = rows_[row].in_ticks_or_refuse(time, column.tick);
        std::memcpy(out + row * size, &ticks, size);
      }
      return;
    }
    const size_t size = item_bytes_in_batch(type);
    const int null_byte = type.dtype.find("float") == 0 ? 0xFF : 0;  // NaN, or else 0
    auto* out = static_cast<uint8_t*>(step.allocate(column.output, {shape_.batch_size}));
    for (size_t row = 0; row < shape_.batch_size; ++row, out += size) {
      if (row >= rows_.size() || !rows_[row].copy_item(reader_, place_in(row), out)) {
        std::memset(out, null_byte, size);
      }
    }
  }

  const std::vector<SeriesSource> sources_;
  const SeriesShape shape_;
  const SeriesOutputs outputs_;
  Reader reader_;
  std::vector<SeriesRow> rows_;
  std::vector<uint64_t> series_numbers_, lengths_, channels_, offsets_;
  std::vector<float> line_;
  uint64_t most_channels_ = 0;
};

// Finds a column in every source, and adds it to `outputs`.
Output add_column(const std::vector<SeriesSource>& sources, const std::string& name, int64_t tick,
                  size_t output, SeriesOutputs& outputs) {
  std::vector<size_t> places;
  const SeriesColumn* first = nullptr;
  for (const SeriesSource& source : sources) {
    const std::vector<SeriesColumn>& columns = source.table->columns;
    const auto found = std::find_if(columns.rbegin(), columns.rend(),
                                    [&](const SeriesColumn& each) { return each.name == name; });
    require(found != columns.rend(), "a source has no such column");
    if (!first) first = &*found;
    require(found->is_text == first->is_text &&
                (found->is_text || tick || found->item_bytes == first->item_bytes),
            "a column must have one type in all sources");
    places.push_back(columns.rend() - found - 1);
    for (const ArrowBatch& batch : source.table->batches) {
      require(!batch.ticks[places.back()] == !tick, "only times have a tick, and they need one");
    }
  }
  outputs.columns.push_back({output, places, tick});
  if (first->is_text) return {name, Output::Kind::kTexts};
  if (tick)
    return {name, Output::Kind::kArray, bytes_of_time(tick) == 4 ? "int32" : "int64",
            bytes_of_time(tick)};
  return {name, Output::Kind::kArray, first->dtype, item_bytes_in_batch(*first)};
}

// Where the output of a field that is no column is noted, or null for a column.
std::optional<size_t>* own_output(const std::string& name, const SeriesShape& shape,
                                  SeriesOutputs& outputs) {
  if (shape.moves_start && name == "start") return &outputs.start;
  if (shape.moves_start && shape.future && name == "forecast_start") return &outputs.forecast_start;
  for (const OwnField& field : kOwnFields) {
    const char* own = shape.future ? field.name_in_windows : field.name;
    if (own && own == name) return &(outputs.*field.output);
  }
  return nullptr;
}

void validate(const std::vector<SeriesSource>& sources, const SeriesShape& shape) {
  require(!sources.empty() && shape.length > 0 && shape.length <= 1 << 24, "no rows, or no length");
  for (const auto& [table, keep, windows] : sources) {
    require(table != nullptr, "a source is missing");
    require(shape.future == (windows ? windows->rule().future : 0), "windows of another length");
  }
  for (const auto& [name, tick] : shape.ticks) require(tick > 0, "a tick must be positive");
  require(!shape.moves_start || shape.ticks.count("start"), "starts need a tick");
}

}  // namespace

std::vector<std::string> series_fields(bool of_windows) {
  std::vector<std::string> names;
  for (const OwnField& field : kOwnFields) {
    if (const char* name = of_windows ? field.name_in_windows : field.name) names.push_back(name);
  }
  return names;
}

Request series_request(std::vector<SeriesSource> sources, SeriesShape shape,
                       const std::vector<std::string>& fields) {
  validate(sources, shape);
  Request request{shape.batch_size};
  SeriesOutputs outputs;
  for (const std::string& name : fields) {
    const size_t output = request.outputs.size();
    if (std::optional<size_t>* own = own_output(name, shape, outputs)) {
      require(!*own, "a field is named twice");
      *own = output;
      request.outputs.push_back({name});
    } else {
      const int64_t tick = shape.ticks.count(name) ? shape.ticks.at(name) : 0;
      request.outputs.push_back(add_column(sources, name, tick, output, outputs));
    }
  }
  require(!shape.compact || (outputs.values && !outputs.observed && !shape.future),
          "only values can be compact");
  const auto set_type = [&](std::optional<size_t> output, const char* dtype, size_t item_bytes) {
    if (output)
      request.outputs[*output] = {fields[*output], Output::Kind::kArray, dtype, item_bytes};
  };
  for (const auto output : {outputs.values, outputs.future}) {
    shape.bfloat16 && !shape.compact ? set_type(output, "bfloat16", 2)
                                     : set_type(output, "float32", 4);
  }
  for (const auto output : {outputs.observed, outputs.future_observed}) set_type(output, "bool", 1);

  request.make_collator = [=] { return std::make_unique<SeriesCollator>(sources, shape, outputs); };
  return request;
}

}  // namespace torchshards
