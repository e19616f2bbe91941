#include "series/collator.h"

#include <cmath>

#include "base/simd.h"

namespace torchshards {
namespace {

constexpr uint16_t kBfloat16Nan = 0x7FC0;

// To the nearest, and to even on a tie, as torch does.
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

class SeriesCollator final : public Collator {
 public:
  SeriesCollator(std::vector<SeriesSource> sources, SeriesShape shape)
      : sources_(std::move(sources)), shape_(shape), reader_(/*capacity_bits=*/10) {}

  void advise(const Draws& draws, const Reader::OnPiece& on_piece) override {
    reader_.refresh();
    SeriesRow row;
    for (size_t i = 0; i < draws.rows.size(); ++i) {
      const SeriesTable& source = *sources_.at(draws.sources[i]).source;
      const size_t block = interval_of(source.first_rows, draws.rows[i]);
      if (!source.batches.at(block).file) {
        if (on_piece) on_piece(source.decoded, block);
      } else if (!on_piece) {
        row.locate(reader_, source, draws.rows[i]);
        row.advise(reader_, offset_of(draws, i, row), std::min(row.length(), shape_.length));
      }
    }
  }

  void plan(const Draws& draws, size_t batch_size, Layout& layout) override {
    reader_.refresh();
    batch_size_ = batch_size;
    rows_.resize(draws.rows.size());
    row_sources_ = draws.sources;
    for (auto* numbers : {&lengths_, &channels_, &offsets_}) numbers->clear();
    most_channels_ = std::max<uint64_t>(1, shape_.channels);
    uint64_t values = 0, largest_row = 0;
    for (size_t i = 0; i < rows_.size(); ++i) {
      SeriesRow& row = rows_[i];
      row.locate(reader_, *sources_.at(draws.sources[i]).source, draws.rows[i]);
      if (shape_.channels && row.channels() > shape_.channels) {
        row.refuse("has " + std::to_string(row.channels()) + " channels. Raise channels=");
      }
      lengths_.push_back(std::min(row.length(), shape_.length));
      channels_.push_back(row.channels());
      offsets_.push_back(offset_of(draws, i, row));
      most_channels_ = std::max(most_channels_, row.channels());
      values += lengths_.back() * row.channels();
      largest_row = std::max(largest_row, lengths_.back() * row.channels());
    }
    if (!shape_.channels && (shape_.values || shape_.observed)) check_padding(largest_row);
    lengths_at_ = layout.add("lengths", "int64", 8, {batch_size});
    channels_at_ = layout.add("channels", "int64", 8, {batch_size});
    offsets_at_ = layout.add("offsets", "int64", 8, {batch_size});
    const std::vector<uint64_t> padded{batch_size, most_channels_, shape_.length};
    if (shape_.compact) {
      // One more, so that there is a value to load for padding. The empty array gives the shape.
      values_at_ = layout.add(std::string("\0compact", 8), "float32", 4, {values + 1});
      layout.add(std::string("\0shape", 6), "uint8", 1, {0, most_channels_});
    } else {
      if (shape_.values) {
        values_at_ = shape_.bfloat16 ? layout.add("values", "bfloat16", 2, padded)
                                     : layout.add("values", "float32", 4, padded);
      }
      if (shape_.observed) observed_at_ = layout.add("observed", "bool", 1, padded);
    }
    plan_columns(layout);
  }

  void write(uint8_t* memory) override {
    write_per_row(lengths_, batch_size_, 0, memory + lengths_at_);
    write_per_row(channels_, batch_size_, 0, memory + channels_at_);
    write_per_row(offsets_, batch_size_, 0, memory + offsets_at_);
    if (shape_.compact) {
      write_compact(reinterpret_cast<float*>(memory + values_at_));
    } else if (shape_.values || shape_.observed) {
      write_padded(memory);
    }
    write_columns(memory);
    for (SeriesRow& row : rows_) row.release();
  }

 private:
  // A short row with a vast number of channels would make a small file fill the memory.
  void check_padding(uint64_t largest_row) const {
    constexpr uint64_t kUsualChannels = 1024, kUsualValues = 1 << 26, kMostGrowth = 100;
    const uint64_t padded_row = most_channels_ * shape_.length;
    if (most_channels_ <= kUsualChannels || padded_row <= kMostGrowth * largest_row ||
        uint128{padded_row} * batch_size_ <= kUsualValues) {
      return;
    }
    const auto widest = std::max_element(channels_.begin(), channels_.end()) - channels_.begin();
    rows_[widest].refuse("has " + std::to_string(most_channels_) + " channels of " +
                         std::to_string(rows_[widest].length()) +
                         " steps, so its batch would be over 256 MiB of padding. Write rows as "
                         "[channels, length], or pass channels= if this is meant");
  }

  uint64_t offset_of(const Draws& draws, size_t i, const SeriesRow& row) const {
    const uint64_t spare = row.length() - std::min(row.length(), shape_.length);
    const Keep keep = sources_[draws.sources[i]].keep;
    if (keep != Keep::kRandom) return keep == Keep::kEnd ? spare : 0;
    constexpr uint64_t kStream = 0x63726F70;  // "crop": apart from the shuffle's keys
    const uint64_t random = derive_key(derive_key(draws.keys[i], kStream), draws.rows[i]);
    return static_cast<uint64_t>(uint128{random} * (spare + 1) >> 64);
  }

  void copy(size_t row, uint64_t channel, float* out) {
    if (channel + 1 < channels_[row]) {
      rows_[row].prefetch(reader_, channel + 1, offsets_[row]);
    } else if (row + 1 < rows_.size() && channels_[row + 1]) {
      rows_[row + 1].prefetch(reader_, 0, offsets_[row + 1]);
    }
    rows_[row].copy(reader_, channel, offsets_[row], lengths_[row], out);
  }

  void write_compact(float* out) {
    for (size_t row = 0; row < rows_.size(); ++row) {
      for (uint64_t channel = 0; channel < channels_[row]; ++channel, out += lengths_[row]) {
        copy(row, channel, out);
      }
    }
    *out = NAN;
  }

  void write_padded(uint8_t* memory) {
    const uint64_t length = shape_.length;
    const bool is_direct = shape_.values && !shape_.bfloat16;
    if (!is_direct) line_.resize(length);
    for (size_t row = 0, at = 0; row < batch_size_; ++row) {
      for (uint64_t channel = 0; channel < most_channels_; ++channel, at += length) {
        float* line = is_direct ? reinterpret_cast<float*>(memory + values_at_) + at : line_.data();
        const uint64_t count = row < rows_.size() && channel < channels_[row] ? lengths_[row] : 0;
        if (count) copy(row, channel, line);
        with_simd([&] {
          if (is_direct) std::fill(line + count, line + length, NAN);
          if (shape_.values && shape_.bfloat16) {
            uint16_t* out = reinterpret_cast<uint16_t*>(memory + values_at_) + at;
            to_bfloat16(line, count, out);
            std::fill(out + count, out + length, kBfloat16Nan);
          }
          if (shape_.observed) {
            mark_observed(line, count, memory + observed_at_ + at);
            std::memset(memory + observed_at_ + at + count, 0, length - count);
          }
        });
      }
    }
  }

  const SeriesColumn& column(size_t number) const {
    return sources_[0].source->columns[sources_[0].columns[number]];
  }

  size_t column_in(size_t row, size_t number) const {
    return sources_[row_sources_[row]].columns[number];
  }

  void plan_columns(Layout& layout) {
    columns_at_.resize(sources_[0].columns.size());
    for (size_t number = 0; number < columns_at_.size(); ++number) {
      const auto& [name, dtype, item_bytes, is_text] = column(number);
      if (!is_text) {
        columns_at_[number] = layout.add(name, dtype, std::max(1u, item_bytes), {batch_size_});
        continue;
      }
      auto& texts = layout.texts.emplace_back(Layout::Texts{name, {}}).rows;
      texts.resize(batch_size_);
      for (size_t row = 0; row < rows_.size(); ++row) {
        texts[row] = rows_[row].text(reader_, column_in(row, number));
      }
    }
  }

  void write_columns(uint8_t* memory) {
    for (size_t number = 0; number < columns_at_.size(); ++number) {
      const auto& [name, dtype, item_bytes, is_text] = column(number);
      const size_t size = std::max(1u, item_bytes);
      const int null_byte = dtype.find("float") == 0 ? 0xFF : 0;  // NaN, or else 0
      for (size_t row = 0; row < batch_size_ && !is_text; ++row) {
        uint8_t* out = memory + columns_at_[number] + row * size;
        if (row >= rows_.size() || !rows_[row].copy_item(reader_, column_in(row, number), out)) {
          std::memset(out, null_byte, size);
        }
      }
    }
  }

  const std::vector<SeriesSource> sources_;
  const SeriesShape shape_;
  Reader reader_;
  std::vector<SeriesRow> rows_;
  std::vector<uint32_t> row_sources_;
  std::vector<uint64_t> lengths_, channels_, offsets_;
  std::vector<float> line_;
  std::vector<size_t> columns_at_;
  size_t batch_size_ = 0, lengths_at_ = 0, channels_at_ = 0, offsets_at_ = 0;
  size_t values_at_ = 0, observed_at_ = 0;
  uint64_t most_channels_ = 0;
};

}  // namespace

ArrayRequest series_request(std::vector<SeriesSource> sources, SeriesShape shape,
                            uint64_t decode_ahead_bytes, uint64_t decode_ahead_rows) {
  require(!sources.empty() && shape.length > 0 && shape.length <= 1 << 24, "no rows, or no length");
  for (const SeriesSource& cut : sources) {
    require(cut.source && cut.columns.size() == sources[0].columns.size(), "columns must agree");
    for (size_t i = 0; i < cut.columns.size(); ++i) {
      const SeriesColumn& column = cut.source->columns.at(cut.columns[i]);
      const SeriesColumn& first = sources[0].source->columns.at(sources[0].columns[i]);
      require(column.is_text == first.is_text &&
                  (column.is_text || column.item_bytes == first.item_bytes),
              "columns must agree");
    }
  }
  return {[=] { return std::make_unique<SeriesCollator>(sources, shape); }, decode_ahead_bytes,
          decode_ahead_rows};
}

}  // namespace torchshards
