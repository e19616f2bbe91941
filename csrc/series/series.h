// Time series in Arrow record batches: a row is a list of channels, each a list of numbers.
// Every offset is checked as it is used.
#pragma once

#include <optional>

#include "io/reader.h"
#include "series/times.h"

namespace torchshards {

// How one level of lists says where its lists start.
struct ListLevel {
  uint32_t offset_bytes = 0;  // 4 or 8; 0 if they are all `fixed_size` long
  uint64_t fixed_size = 0;
};

// A column other than the values. `item_bytes` is the size of an item, or for text, of an offset.
// For times it counts for nothing, since each record batch has its own unit.
struct SeriesColumn {
  std::string name, dtype;
  uint32_t item_bytes;  // 0 for bools, which are bits
  bool is_text;
};

// How a record batch tells the time of each step. Columns are -1 where there is none.
struct StepTimes {
  int start_column = -1;
  int frequency_column = -1;
  std::string frequency = {};  // for rows that have none in a column
  // Instead of those, a list may hold the time of each step, as in Chronos's files.
  ListLevel list = {};
  int64_t list_tick = 0;       // 0 if there is no such list
  bool has_time_zone = false;  // whether the starts have one other than UTC
};

// One record batch.
//
// Usually the outer level of lists holds each row's channels. In a flattened batch, a row is one
// list with its channels end to end, and the outer level holds each row's shape instead.
struct ArrowBatch {
  // Its buffers, in this order. Each other column then has three: validity, items and text.
  enum Buffer {
    kRowsValid,
    kRows,
    kChannelsValid,
    kChannels,
    kValuesValid,
    kValues,
    kShapes,  // the int64 numbers of the shapes, in a flattened batch only
    kTimes,   // the offsets of StepTimes::list,
    kTimesValid,
    kTimeValues,  // and its items
    kColumns
  };
  // In the order of VALUE_TYPES in torchshards/series/columns.py.
  enum ValueType {
    kFloat16,
    kFloat32,
    kFloat64,
    kInt8,
    kInt16,
    kInt32,
    kInt64,
    kUint8,
    kUint16,
    kUint32,
    kUint64,
    kValueTypes
  };

  bool is_flattened() const { return buffers[kShapes].second != 0; }

  std::string name;
  std::shared_ptr<const File> file;                    // null if Python has to decode it
  std::vector<std::pair<uint64_t, uint64_t>> buffers;  // offset and size, which is 0 if absent
  uint64_t rows;
  ListLevel channels, steps;  // a flat column has a fixed single channel
  uint32_t value_type;
  // For each column of times, the nanoseconds in its unit, and else 0.
  std::vector<int64_t> ticks = {};
  StepTimes times = {};
  bool is_remote = false;
};

struct SeriesTable {
  SeriesTable(std::vector<ArrowBatch> batches, std::vector<SeriesColumn> columns, Pieces decoded);

  std::vector<ArrowBatch> batches;
  std::vector<SeriesColumn> columns;
  Pieces decoded;  // piece n is batch n
  std::vector<uint64_t> first_rows{0};
  // The columns that state a row's shape, which must agree with its values, or -1 if there is none.
  int length_column = -1, channels_column = -1;
};

// One row that is being read. From locate() until release(), it keeps its decoded batch in memory.
class SeriesRow {
 public:
  void locate(Reader& reader, const SeriesTable& table, uint64_t row);
  void release() { piece_.reset(); }

  uint64_t channels() const { return starts_.size(); }
  uint64_t length() const { return length_; }
  // The size of the float type that suits its values: 8 for float64 and integers, otherwise 4.
  uint32_t value_bytes() const { return batch_->value_type <= ArrowBatch::kFloat32 ? 4 : 8; }

  // Copies steps [first, first + count) of a channel, with NaN for nulls. Out is float or double.
  template <class Out>
  void copy(Reader& reader, uint64_t channel, uint64_t first, uint64_t count, Out* out) const;
  // Starts reading these steps of every channel from disk.
  void advise(Reader& reader, uint64_t first, uint64_t count) const;
  // Starts loading a channel's values from step `first` on into the CPU's cache.
  void prefetch(Reader& reader, uint64_t channel, uint64_t first) const;

  // Copies the row's item in a fixed-width column. For a null, it returns false and writes nothing.
  bool copy_item(Reader& reader, size_t column, void* out) const;
  std::optional<std::string> text(Reader& reader, size_t column) const;
  std::optional<Nanoseconds> time(Reader& reader, size_t column) const;
  // The time of one of its steps, in units of `tick` nanoseconds. Nothing if its start is null.
  std::optional<int64_t> time_of_step(Reader& reader, uint64_t step, int64_t tick) const;
  int64_t in_ticks_or_refuse(std::optional<Nanoseconds> time, int64_t tick) const;
  // Throws a DataError that names this row.
  [[noreturn]] void refuse(const std::string& fault) const;

 private:
  static constexpr uint64_t kNull = UINT64_MAX;

  template <class Use>
  void read(Reader& reader, size_t buffer, uint64_t first, uint64_t count, uint64_t item_bytes,
            Use&& use) const;
  uint64_t size_of(size_t buffer) const;
  bool bit(Reader& reader, size_t buffer, uint64_t index) const;
  bool is_valid(Reader& reader, size_t buffer, uint64_t index) const;
  // Sets `bounds_` to the starts of lists [first, first + count].
  void find_bounds(Reader& reader, size_t buffer, ListLevel level, uint64_t first,
                   uint64_t count) const;
  Nanoseconds read_time(Reader& reader, size_t buffer, uint64_t index, int64_t tick) const;
  const Frequency& frequency(Reader& reader, int64_t tick) const;
  // Both set `starts_` and `length_`, and return whether any channel is not null.
  bool find_nested_channels(Reader& reader);
  bool find_flattened_channels(Reader& reader);
  void check_channel_count(uint64_t count, uint64_t values) const;
  void check_shape(Reader& reader, int column, uint64_t found) const;

  const SeriesTable* table_ = nullptr;
  const ArrowBatch* batch_ = nullptr;
  DecodedPiece piece_;  // null if the batch is read from its file
  uint64_t row_ = 0;    // counted from the start of the batch
  uint64_t length_ = 0;
  uint64_t stored_bytes_ = 0;     // the size of one value in the file
  std::vector<uint64_t> starts_;  // each channel's first value, or kNull
  mutable std::vector<uint64_t> bounds_;
  // The frequency that was parsed last, which the next row most likely has too.
  mutable std::string frequency_name_;
  mutable std::optional<Frequency> frequency_;
};

}  // namespace torchshards
