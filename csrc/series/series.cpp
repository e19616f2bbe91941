#include "series/series.h"

#include <cmath>

#include "base/errors.h"
#include "base/intervals.h"
#include "base/simd.h"
#include "order/permute.h"

namespace torchshards {
namespace {

constexpr uint64_t kMostChannels = 1 << 24;
// Null and empty channels take little or no room in a file, so a small one could claim gigabytes.
constexpr uint64_t kMostEmptyChannels = 1 << 16, kMostValuesOfNullChannels = 1 << 24;

struct Float16 {
  uint16_t bits;

  operator float() const {
    // A float32's exponent bias is larger by 112. The highest exponent means infinity or NaN.
    const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    const uint32_t moved = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    float normal;
    std::memcpy(&normal, &moved, sizeof normal);
    const float size = exponent ? normal : static_cast<float>(fraction) * 0x1p-24f;
    return bits >> 15 ? -size : size;
  }
};

// Calls `use` with a value of that type.
template <class Use>
auto with_value_type(uint32_t type, Use&& use) {
  switch (type) {
    case ArrowBatch::kFloat16:
      return use(Float16{});
    case ArrowBatch::kFloat32:
      return use(float{});
    case ArrowBatch::kFloat64:
      return use(double{});
    case ArrowBatch::kInt8:
      return use(int8_t{});
    case ArrowBatch::kInt16:
      return use(int16_t{});
    case ArrowBatch::kInt32:
      return use(int32_t{});
    case ArrowBatch::kInt64:
      return use(int64_t{});
    case ArrowBatch::kUint8:
      return use(uint8_t{});
    case ArrowBatch::kUint16:
      return use(uint16_t{});
    case ArrowBatch::kUint32:
      return use(uint32_t{});
    default:
      return use(uint64_t{});
  }
}

template <class Stored, class Out>
void convert_values(const uint8_t* __restrict from, uint64_t count, Out* __restrict out) {
  for (uint64_t i = 0; i < count; ++i) {
    Stored value;
    std::memcpy(&value, from + i * sizeof value, sizeof value);
    out[i] = static_cast<Out>(value);
  }
}

}  // namespace

SeriesTable::SeriesTable(std::vector<ArrowBatch> all, std::vector<SeriesColumn> others,
                         Pieces pieces)
    : batches(std::move(all)), columns(std::move(others)), decoded(std::move(pieces)) {
  const auto is_offset_size = [](uint32_t bytes) { return bytes == 4 || bytes == 8; };
  for (const ArrowBatch& batch : batches) {
    require(batch.rows > 0 && batch.rows <= INT64_MAX - first_rows.back(), "rows out of range");
    require(batch.buffers.size() == ArrowBatch::kColumns + 3 * columns.size(), "wrong buffers");
    require(batch.value_type < ArrowBatch::kValueTypes, "no such type of values");
    for (const ListLevel level : {batch.channels, batch.steps, batch.times.list}) {
      require(!level.offset_bytes || is_offset_size(level.offset_bytes),
              "offsets are 4 or 8 bytes");
    }
    const auto is_tick = [](int64_t tick) { return tick >= 0 && tick <= kNanosecondsInDay; };
    require(batch.ticks.size() == columns.size() && is_tick(batch.times.list_tick) &&
                std::all_of(batch.ticks.begin(), batch.ticks.end(), is_tick),
            "each column needs its tick");
    const int start = batch.times.start_column, frequency = batch.times.frequency_column;
    require(
        (start < 0 || batch.ticks.at(start)) && (frequency < 0 || columns.at(frequency).is_text),
        "a start is a time, and a frequency is text");
    first_rows.push_back(first_rows.back() + batch.rows);
  }
  for (int number = 0; number < static_cast<int>(columns.size()); ++number) {
    const SeriesColumn& column = columns[number];
    require(column.is_text ? is_offset_size(column.item_bytes) : column.item_bytes <= 8,
            "bad column");
    if (column.dtype.find("int") == column.dtype.npos) continue;
    if (column.name == "length") length_column = number;
    if (column.name == "num_channels") channels_column = number;
  }
}

uint64_t SeriesRow::size_of(size_t buffer) const {
  if (!piece_) return batch_->buffers[buffer].second;
  const Bytes& bytes = piece_->at(buffer);
  return bytes.end - bytes.start;
}

template <class Use>
void SeriesRow::read(Reader& reader, size_t buffer, uint64_t first, uint64_t count,
                     uint64_t item_bytes, Use&& use) const {
  const uint64_t size = size_of(buffer);
  if (uint128{first} * item_bytes + uint128{count} * item_bytes > size) {
    refuse("runs past its buffers. Restore the file");
  }
  if (!piece_) {
    return reader.read(*batch_->file, batch_->buffers[buffer].first + first * item_bytes,
                       count * item_bytes, use);
  }
  if (count) use((*piece_)[buffer].start + first * item_bytes);
}

bool SeriesRow::bit(Reader& reader, size_t buffer, uint64_t index) const {
  bool is_set = false;
  read(reader, buffer, index / 8, 1, 1, [&](const uint8_t* at) { is_set = *at >> index % 8 & 1; });
  return is_set;
}

bool SeriesRow::is_valid(Reader& reader, size_t buffer, uint64_t index) const {
  return batch_->buffers[buffer].second == 0 || bit(reader, buffer, index);
}

void SeriesRow::find_bounds(Reader& reader, size_t buffer, ListLevel level, uint64_t first,
                            uint64_t count) const {
  bounds_.assign(count + 1, 0);
  if (!level.offset_bytes) {
    if ((uint128{first} + count) * level.fixed_size > INT64_MAX)
      refuse("is damaged. Restore the file");
    for (uint64_t i = 0; i <= count; ++i) bounds_[i] = (first + i) * level.fixed_size;
    return;
  }
  read(reader, buffer, first, count + 1, level.offset_bytes, [&](const uint8_t* offsets) {
    for (uint64_t i = 0; i <= count; ++i) {
      level.offset_bytes == 4 ? std::memcpy(&bounds_[i], offsets + 4 * i, 4)
                              : std::memcpy(&bounds_[i], offsets + 8 * i, 8);
    }
  });
  if (!std::is_sorted(bounds_.begin(), bounds_.end()) || bounds_.back() > INT64_MAX) {
    refuse("has offsets that are out of order. Restore the file");
  }
}

void SeriesRow::locate(Reader& reader, const SeriesTable& table, uint64_t row) {
  if (row >= table.first_rows.back()) throw std::out_of_range("row number out of range");
  const size_t number = interval_of(table.first_rows, row);
  table_ = &table;
  batch_ = &table.batches[number];
  piece_ = batch_->file ? nullptr : pieces::wait_for_decoded(table.decoded, number);
  row_ = row - table.first_rows[number];
  starts_.clear();
  length_ = 0;
  stored_bytes_ = with_value_type(batch_->value_type, [](auto value) { return sizeof value; });
  if (!(batch_->is_flattened() ? find_flattened_channels(reader) : find_nested_channels(reader))) {
    return;
  }
  check_shape(reader, table.length_column, length_);
  check_shape(reader, table.channels_column, channels());
}

bool SeriesRow::find_nested_channels(Reader& reader) {
  if (!is_valid(reader, ArrowBatch::kRowsValid, row_)) return false;
  find_bounds(reader, ArrowBatch::kRows, batch_->channels, row_, 1);
  const uint64_t first = bounds_[0], count = bounds_[1] - first;
  const uint64_t stored = size_of(ArrowBatch::kValues) / stored_bytes_;
  check_channel_count(count, stored);
  if (count) find_bounds(reader, ArrowBatch::kChannels, batch_->steps, first, count);
  uint64_t filled = 0;
  for (uint64_t i = 0; i < count; ++i) {
    starts_.push_back(is_valid(reader, ArrowBatch::kChannelsValid, first + i) ? bounds_[i] : kNull);
    if (starts_.back() == kNull) continue;
    if (filled++ && bounds_[i + 1] - bounds_[i] != length_) {
      refuse("has channels of different lengths. Fill them up with nulls");
    }
    length_ = bounds_[i + 1] - bounds_[i];
  }
  if (filled && bounds_.back() > stored) refuse("runs past its values. Restore the file");
  check_channel_count(count, filled * length_);
  if (count > 100 * filled && uint128{count - filled} * length_ > kMostValuesOfNullChannels) {
    refuse("has " + std::to_string(count - filled) + " null channels of " +
           std::to_string(length_) + " steps, which is too many to fill with NaN. Leave them out");
  }
  return filled;
}

bool SeriesRow::find_flattened_channels(Reader& reader) {
  if (!is_valid(reader, ArrowBatch::kChannelsValid, row_)) return false;
  find_bounds(reader, ArrowBatch::kChannels, batch_->steps, row_, 1);
  const uint64_t first = bounds_[0], values = bounds_[1] - first;
  if (bounds_[1] > size_of(ArrowBatch::kValues) / stored_bytes_) {
    refuse("runs past its values. Restore the file");
  }
  uint64_t shape[2] = {1, values};  // for a row that states no shape
  if (is_valid(reader, ArrowBatch::kRowsValid, row_)) {
    find_bounds(reader, ArrowBatch::kRows, batch_->channels, row_, 1);
    const uint64_t dimensions = bounds_[1] - bounds_[0];
    if (dimensions != 1 && dimensions != 2) {
      refuse("has " + std::to_string(dimensions) +
             " dimensions in its _np_shape. Write it as [length] or [channels, length]");
    }
    read(reader, ArrowBatch::kShapes, bounds_[0], dimensions, 8,
         [&](const uint8_t* at) { std::memcpy(shape + 2 - dimensions, at, 8 * dimensions); });
  }
  if (shape[1] > INT64_MAX || uint128{shape[0]} * shape[1] != values) {
    refuse("has " + std::to_string(values) + " values, which do not fit its _np_shape. Correct it");
  }
  check_channel_count(shape[0], values);
  length_ = shape[0] ? shape[1] : 0;
  for (uint64_t i = 0; i < shape[0]; ++i) starts_.push_back(first + i * length_);
  return shape[0];
}

void SeriesRow::check_channel_count(uint64_t count, uint64_t values) const {
  if (count > kMostChannels || count > values + kMostEmptyChannels) {
    refuse("has too many channels (" + std::to_string(count) +
           "), or too many that are empty. Restore the file");
  }
}

void SeriesRow::check_shape(Reader& reader, int column, uint64_t found) const {
  uint64_t stated = 0;
  if (column >= 0 && copy_item(reader, column, &stated) && stated != found) {
    refuse("says that its " + table_->columns[column].name + " is " + std::to_string(stated) +
           ", but its values make it " + std::to_string(found) + ". Correct or rename that column");
  }
}

template <class Out>
void SeriesRow::copy(Reader& reader, uint64_t channel, uint64_t first, uint64_t count,
                     Out* out) const {
  if (starts_[channel] == kNull) return void(std::fill_n(out, count, NAN));
  first += starts_[channel];
  read(reader, ArrowBatch::kValues, first, count, stored_bytes_, [&](const uint8_t* from) {
    with_simd([&] {
      with_value_type(batch_->value_type,
                      [&](auto value) { convert_values<decltype(value)>(from, count, out); });
    });
  });
  if (batch_->buffers[ArrowBatch::kValuesValid].second == 0 || count == 0) return;
  const uint64_t skipped = first % 8;
  read(reader, ArrowBatch::kValuesValid, first / 8, (skipped + count + 7) / 8, 1,
       [&](const uint8_t* bits) {
         for (uint64_t i = 0; i < count; ++i) {
           if (!(bits[(skipped + i) / 8] >> (skipped + i) % 8 & 1)) out[i] = NAN;
         }
       });
}

template void SeriesRow::copy(Reader&, uint64_t, uint64_t, uint64_t, float*) const;
template void SeriesRow::copy(Reader&, uint64_t, uint64_t, uint64_t, double*) const;

void SeriesRow::advise(Reader& reader, uint64_t first, uint64_t count) const {
  for (const uint64_t start : starts_) {
    if (piece_ || start == kNull) continue;
    reader.advise(*batch_->file,
                  batch_->buffers[ArrowBatch::kValues].first + (start + first) * stored_bytes_,
                  count * stored_bytes_);
  }
}

void SeriesRow::prefetch(Reader& reader, uint64_t channel, uint64_t first) const {
  if (starts_[channel] == kNull || first >= length_) return;
  const uint64_t offset = (starts_[channel] + first) * stored_bytes_;
  const uint8_t* values =
      piece_ ? (*piece_)[ArrowBatch::kValues].start + offset
             : reader.borrow(*batch_->file, batch_->buffers[ArrowBatch::kValues].first + offset, 1)
                   .bytes;
  const uint64_t size = std::min<uint64_t>(512, (length_ - first) * stored_bytes_);
  for (uint64_t at = 0; values && at < size; at += 64) torchshards::prefetch(values + at);
}

bool SeriesRow::copy_item(Reader& reader, size_t column, void* out) const {
  const size_t buffer = ArrowBatch::kColumns + 3 * column;
  const int64_t tick = batch_->ticks[column];
  const size_t size = tick ? bytes_of_time(tick) : table_->columns[column].item_bytes;
  if (!is_valid(reader, buffer, row_)) return false;
  if (size == 0) {
    *static_cast<bool*>(out) = bit(reader, buffer + 1, row_);
  } else {
    read(reader, buffer + 1, row_, 1, size, [&](const uint8_t* at) { std::memcpy(out, at, size); });
  }
  return true;
}

std::optional<std::string> SeriesRow::text(Reader& reader, size_t column) const {
  const size_t buffer = ArrowBatch::kColumns + 3 * column;
  if (!is_valid(reader, buffer, row_)) return std::nullopt;
  find_bounds(reader, buffer + 1, {table_->columns[column].item_bytes}, row_, 1);
  if (bounds_[1] > size_of(buffer + 2)) refuse("runs past its text. Restore the file");
  std::string text(bounds_[1] - bounds_[0], '\0');
  read(reader, buffer + 2, bounds_[0], text.size(), 1,
       [&](const uint8_t* at) { std::memcpy(text.data(), at, text.size()); });
  return text;
}

Nanoseconds SeriesRow::read_time(Reader& reader, size_t buffer, uint64_t index,
                                 int64_t tick) const {
  const auto read_as = [&](auto number) {
    read(reader, buffer, index, 1, sizeof number,
         [&](const uint8_t* at) { std::memcpy(&number, at, sizeof number); });
    return Nanoseconds{number} * tick;
  };
  return bytes_of_time(tick) == 4 ? read_as(int32_t{}) : read_as(int64_t{});
}

std::optional<Nanoseconds> SeriesRow::time(Reader& reader, size_t column) const {
  const size_t buffer = ArrowBatch::kColumns + 3 * column;
  if (!is_valid(reader, buffer, row_)) return std::nullopt;
  return read_time(reader, buffer + 1, row_, batch_->ticks[column]);
}

std::optional<int64_t> SeriesRow::time_of_step(Reader& reader, uint64_t step, int64_t tick) const {
  const StepTimes& times = batch_->times;
  if (times.list_tick) {
    find_bounds(reader, ArrowBatch::kTimes, times.list, row_, 1);
    const uint64_t first = bounds_[0], count = bounds_[1] - first;
    if (count != length_) {
      refuse("has " + std::to_string(count) + " timestamps for " + std::to_string(length_) +
             " steps. Correct them, or leave the starts out with fields=");
    }
    if (step >= count || !is_valid(reader, ArrowBatch::kTimesValid, first + step)) return {};
    return in_ticks_or_refuse(
        read_time(reader, ArrowBatch::kTimeValues, first + step, times.list_tick), tick);
  }
  require(times.start_column >= 0, "these series have no start");
  const std::optional<Nanoseconds> start = time(reader, times.start_column);
  if (!start) return std::nullopt;
  return in_ticks_or_refuse(frequency(reader, tick).after(*start, step), tick);
}

const Frequency& SeriesRow::frequency(Reader& reader, int64_t tick) const {
  const int column = batch_->times.frequency_column;
  const std::optional<std::string> own = column < 0 ? std::nullopt : text(reader, column);
  const std::string& name = own ? *own : batch_->times.frequency;
  if (!frequency_ || name != frequency_name_) frequency_ = Frequency::parse(frequency_name_ = name);
  if (!frequency_) {
    refuse("has the frequency '" + name.substr(0, 40) +
           "', which is not known. Pass frequency= to open_series, or leave the starts out with "
           "fields=");
  }
  if (batch_->times.has_time_zone && frequency_->follows_calendar()) {
    refuse("has a start in a time zone, whose calendar is not known here, and the frequency '" +
           name + "'. Store local times with no zone, or leave the starts out with fields=");
  }
  if (!frequency_->is_multiple_of(tick)) {
    refuse("has the frequency '" + name + "'. Pass a finer time_unit= to open_series");
  }
  return *frequency_;
}

int64_t SeriesRow::in_ticks_or_refuse(std::optional<Nanoseconds> time, int64_t tick) const {
  const std::optional<int64_t> ticks = time ? in_ticks(*time, tick) : std::nullopt;
  if (!ticks) {
    refuse("has a time that does not fit in int64. Pass time_unit=\"s\" to open_series");
  }
  return *ticks;
}

void SeriesRow::refuse(const std::string& fault) const {
  throw DataError(batch_->name + ": row " + std::to_string(row_) + " " + fault + ".");
}

}  // namespace torchshards
