#include "series.h"

#include <cmath>

#include "simd.h"

namespace torchshards {
namespace {

constexpr uint64_t kMostChannels = 1 << 24;

template <class Stored, class Out>
void convert_floats(const uint8_t* __restrict from, uint64_t count, Out* __restrict out) {
  for (uint64_t i = 0; i < count; ++i) {
    Stored value;
    std::memcpy(&value, from + i * sizeof value, sizeof value);
    out[i] = static_cast<Out>(value);
  }
}

}  // namespace

SeriesSource::SeriesSource(std::vector<SeriesBlock> all, std::vector<SeriesColumn> others,
                           Pieces pieces)
    : blocks(std::move(all)), columns(std::move(others)), decoded(std::move(pieces)) {
  const auto is_offset_size = [](uint32_t bytes) { return bytes == 4 || bytes == 8; };
  for (const SeriesBlock& block : blocks) {
    require(block.rows > 0 && block.rows <= INT64_MAX - first_rows.back(), "rows out of range");
    require(block.buffers.size() == SeriesBlock::kColumns + 3 * columns.size(), "wrong buffers");
    require(is_offset_size(block.value_bytes), "values are float32 or float64");
    for (const ListLevel level : {block.channels, block.steps}) {
      require(!level.offset_bytes || is_offset_size(level.offset_bytes),
              "offsets are 4 or 8 bytes");
    }
    first_rows.push_back(first_rows.back() + block.rows);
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
  if (!piece_) return block_->buffers[buffer].second;
  const Bytes& bytes = buffers_of(piece_).at(buffer);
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
    return reader.read(*block_->file, block_->buffers[buffer].first + first * item_bytes,
                       count * item_bytes, use);
  }
  if (count) use(buffers_of(piece_)[buffer].start + first * item_bytes);
}

bool SeriesRow::bit(Reader& reader, size_t buffer, uint64_t index) const {
  bool is_set = false;
  read(reader, buffer, index / 8, 1, 1, [&](const uint8_t* at) { is_set = *at >> index % 8 & 1; });
  return is_set;
}

bool SeriesRow::is_valid(Reader& reader, size_t buffer, uint64_t index) const {
  return block_->buffers[buffer].second == 0 || bit(reader, buffer, index);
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

void SeriesRow::locate(Reader& reader, const SeriesSource& source, uint64_t row) {
  if (row >= source.first_rows.back()) throw std::out_of_range("row number out of range");
  const size_t number = interval_of(source.first_rows, row);
  source_ = &source;
  block_ = &source.blocks[number];
  piece_ = block_->file ? nullptr : pieces::wait_for(source.decoded, number);
  row_ = row - source.first_rows[number];
  starts_.clear();
  length_ = 0;
  if (!is_valid(reader, SeriesBlock::kRowsValid, row_)) return;

  find_bounds(reader, SeriesBlock::kRows, block_->channels, row_, 1);
  const uint64_t first = bounds_[0], count = bounds_[1] - first;
  if (count > kMostChannels) refuse("has too many channels. Restore the file");
  if (count) find_bounds(reader, SeriesBlock::kChannels, block_->steps, first, count);
  bool has_length = false;
  for (uint64_t i = 0; i < count; ++i) {
    starts_.push_back(is_valid(reader, SeriesBlock::kChannelsValid, first + i) ? bounds_[i]
                                                                               : kNull);
    if (starts_.back() == kNull) continue;
    if (has_length && bounds_[i + 1] - bounds_[i] != length_) {
      refuse("has channels of different lengths. Fill them up with nulls");
    }
    has_length = true;
    length_ = bounds_[i + 1] - bounds_[i];
  }
  if (!has_length) return;
  if (bounds_.back() > size_of(SeriesBlock::kValues) / block_->value_bytes) {
    refuse("runs past its values. Restore the file");
  }
  check_shape(reader, source.length_column, length_);
  check_shape(reader, source.channels_column, count);
}

void SeriesRow::check_shape(Reader& reader, int column, uint64_t found) const {
  uint64_t stated = 0;
  if (column >= 0 && copy_item(reader, column, &stated) && stated != found) {
    refuse("says that its " + source_->columns[column].name + " is " + std::to_string(stated) +
           ", but its values make it " + std::to_string(found) + ". Correct or rename that column");
  }
}

template <class Out>
void SeriesRow::copy(Reader& reader, uint64_t channel, uint64_t first, uint64_t count,
                     Out* out) const {
  if (starts_[channel] == kNull) return void(std::fill_n(out, count, NAN));
  first += starts_[channel];
  read(reader, SeriesBlock::kValues, first, count, value_bytes(), [&](const uint8_t* from) {
    with_simd([&] {
      value_bytes() == 4 ? convert_floats<float>(from, count, out)
                         : convert_floats<double>(from, count, out);
    });
  });
  if (block_->buffers[SeriesBlock::kValuesValid].second == 0 || count == 0) return;
  const uint64_t skipped = first % 8;
  read(reader, SeriesBlock::kValuesValid, first / 8, (skipped + count + 7) / 8, 1,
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
    reader.advise(*block_->file,
                  block_->buffers[SeriesBlock::kValues].first + (start + first) * value_bytes(),
                  count * value_bytes());
  }
}

void SeriesRow::prefetch(Reader& reader, uint64_t channel, uint64_t first) const {
  if (starts_[channel] == kNull || first >= length_) return;
  const uint64_t offset = (starts_[channel] + first) * value_bytes();
  const uint8_t* values =
      piece_ ? buffers_of(piece_)[SeriesBlock::kValues].start + offset
             : reader.pin(*block_->file, block_->buffers[SeriesBlock::kValues].first + offset, 1)
                   .bytes;
  const uint64_t size = std::min<uint64_t>(512, (length_ - first) * value_bytes());
  for (uint64_t at = 0; values && at < size; at += 64) torchshards::prefetch(values + at);
}

bool SeriesRow::copy_item(Reader& reader, size_t column, void* out) const {
  const size_t buffer = SeriesBlock::kColumns + 3 * column,
               size = source_->columns[column].item_bytes;
  if (!is_valid(reader, buffer, row_)) return false;
  if (size == 0) {
    *static_cast<bool*>(out) = bit(reader, buffer + 1, row_);
  } else {
    read(reader, buffer + 1, row_, 1, size, [&](const uint8_t* at) { std::memcpy(out, at, size); });
  }
  return true;
}

std::optional<std::string> SeriesRow::text(Reader& reader, size_t column) const {
  const size_t buffer = SeriesBlock::kColumns + 3 * column;
  if (!is_valid(reader, buffer, row_)) return std::nullopt;
  find_bounds(reader, buffer + 1, {source_->columns[column].item_bytes}, row_, 1);
  if (bounds_[1] > size_of(buffer + 2)) refuse("runs past its text. Restore the file");
  std::string text(bounds_[1] - bounds_[0], '\0');
  read(reader, buffer + 2, bounds_[0], text.size(), 1,
       [&](const uint8_t* at) { std::memcpy(text.data(), at, text.size()); });
  return text;
}

void SeriesRow::refuse(const std::string& fault) const {
  throw DataError(block_->name + ": row " + std::to_string(row_) + " " + fault + ".");
}

}  // namespace torchshards
