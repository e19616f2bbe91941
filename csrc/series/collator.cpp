#include "series/collator.h"

#include <cmath>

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

// Where a request's fields go, as numbers of its outputs.
struct SeriesOutputs {
  struct Column {
    size_t output;
    std::vector<size_t> places;  // among the columns of each source
  };

  std::optional<size_t> values, observed, lengths, channels, offsets, row_ids, source_ids;
  std::vector<Column> columns;
};

constexpr std::pair<const char*, std::optional<size_t> SeriesOutputs::*> kOwnFields[] = {
    {"values", &SeriesOutputs::values},         {"observed", &SeriesOutputs::observed},
    {"lengths", &SeriesOutputs::lengths},       {"channels", &SeriesOutputs::channels},
    {"offsets", &SeriesOutputs::offsets},       {"row_ids", &SeriesOutputs::row_ids},
    {"source_ids", &SeriesOutputs::source_ids},
};

class SeriesCollator final : public Collator {
 public:
  SeriesCollator(std::vector<SeriesSource> sources, SeriesShape shape, SeriesOutputs outputs)
      : sources_(std::move(sources)),
        shape_(shape),
        outputs_(std::move(outputs)),
        reader_(/*capacity_bits=*/10) {}

  void advise(const Draws& draws, const Advice& advice) override {
    reader_.set_advice(advice);
    reader_.refresh();
    SeriesRow row;
    for (size_t i = 0; i < draws.rows.size(); ++i) {
      const SeriesTable& source = *sources_.at(draws.sources[i]).table;
      const size_t batch = interval_of(source.first_rows, draws.rows[i]);
      if (!source.batches.at(batch).file) {
        advice.on_piece(source.decoded, batch);
      } else if (advice.from_disk) {
        row.locate(reader_, source, draws.rows[i]);
        row.advise(reader_, offset_of(draws, i, row), std::min(row.length(), shape_.length));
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
    write_per_row(outputs_.row_ids, draws.rows, -1);
    write_per_row(outputs_.source_ids, draws.sources, -1);
    if (shape_.compact) {
      write_compact(step);
    } else if (outputs_.values || outputs_.observed) {
      write_padded(step);
    }
    for (const SeriesOutputs::Column& column : outputs_.columns) write_column(draws, column, step);
    for (SeriesRow& row : rows_) row.release();
  }

 private:
  void locate_rows(const Draws& draws) {
    reader_.refresh();
    rows_.resize(draws.rows.size());
    for (auto* numbers : {&lengths_, &channels_, &offsets_}) numbers->clear();
    most_channels_ = std::max<uint64_t>(1, shape_.channels);
    uint64_t largest_row = 0;
    for (size_t i = 0; i < rows_.size(); ++i) {
      SeriesRow& row = rows_[i];
      row.locate(reader_, *sources_.at(draws.sources[i]).table, draws.rows[i]);
      if (shape_.channels && row.channels() > shape_.channels) {
        row.refuse("has " + std::to_string(row.channels()) + " channels. Raise channels=");
      }
      lengths_.push_back(std::min(row.length(), shape_.length));
      channels_.push_back(row.channels());
      offsets_.push_back(offset_of(draws, i, row));
      most_channels_ = std::max(most_channels_, row.channels());
      largest_row = std::max(largest_row, lengths_.back() * row.channels());
    }
    if (!shape_.channels && (outputs_.values || outputs_.observed)) check_padding(largest_row);
  }

  // A short row with a vast number of channels would make a small file fill the memory.
  void check_padding(uint64_t largest_row) const {
    constexpr uint64_t kUsualChannels = 1024, kUsualValues = 1 << 26, kMostGrowth = 100;
    const uint64_t padded_row = most_channels_ * shape_.length;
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

  uint64_t offset_of(const Draws& draws, size_t i, const SeriesRow& row) const {
    const uint64_t spare = row.length() - std::min(row.length(), shape_.length);
    const Keep keep = sources_[draws.sources[i]].keep;
    if (keep != Keep::kRandom) return keep == Keep::kEnd ? spare : 0;
    constexpr uint64_t kStream = 0x63726F70;  // "crop", so that it differs from the shuffle's keys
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

  void write_padded(Step& step) {
    const uint64_t length = shape_.length;
    const auto allocate = [&](std::optional<size_t> output) {
      return output ? step.allocate(*output, {shape_.batch_size, most_channels_, length}) : nullptr;
    };
    void* const values = allocate(outputs_.values);
    auto* const observed = static_cast<uint8_t*>(allocate(outputs_.observed));
    const bool is_direct = values && !shape_.bfloat16;
    if (!is_direct) line_.resize(length);
    for (size_t row = 0, at = 0; row < shape_.batch_size; ++row) {
      for (uint64_t channel = 0; channel < most_channels_; ++channel, at += length) {
        float* line = is_direct ? static_cast<float*>(values) + at : line_.data();
        const uint64_t count = row < rows_.size() && channel < channels_[row] ? lengths_[row] : 0;
        if (count) copy(row, channel, line);
        with_simd([&] {
          if (is_direct) std::fill(line + count, line + length, NAN);
          if (values && shape_.bfloat16) {
            uint16_t* out = static_cast<uint16_t*>(values) + at;
            to_bfloat16(line, count, out);
            std::fill(out + count, out + length, kBfloat16Nan);
          }
          if (observed) {
            mark_observed(line, count, observed + at);
            std::memset(observed + at + count, 0, length - count);
          }
        });
      }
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
  std::vector<uint64_t> lengths_, channels_, offsets_;
  std::vector<float> line_;
  uint64_t most_channels_ = 0;
};

// Finds a column in every source, and adds it to `outputs`.
Output add_column(const std::vector<SeriesSource>& sources, const std::string& name, size_t output,
                  SeriesOutputs& outputs) {
  std::vector<size_t> places;
  const SeriesColumn* first = nullptr;
  for (const SeriesSource& source : sources) {
    const std::vector<SeriesColumn>& columns = source.table->columns;
    const auto found = std::find_if(columns.rbegin(), columns.rend(),
                                    [&](const SeriesColumn& each) { return each.name == name; });
    require(found != columns.rend(), "a source has no such column");
    if (!first) first = &*found;
    require(found->is_text == first->is_text &&
                (found->is_text || found->item_bytes == first->item_bytes),
            "a column must have one type in all sources");
    places.push_back(columns.rend() - found - 1);
  }
  outputs.columns.push_back({output, places});
  if (first->is_text) return {name, Output::Kind::kTexts};
  return {name, Output::Kind::kArray, first->dtype, item_bytes_in_batch(*first)};
}

}  // namespace

std::vector<std::string> series_fields() {
  std::vector<std::string> names;
  for (const auto& field : kOwnFields) names.push_back(field.first);
  return names;
}

Request series_request(std::vector<SeriesSource> sources, SeriesShape shape,
                       const std::vector<std::string>& fields, uint64_t decode_ahead_bytes,
                       uint64_t decode_ahead_rows) {
  require(!sources.empty() && shape.length > 0 && shape.length <= 1 << 24, "no rows, or no length");
  for (const SeriesSource& source : sources)
    require(source.table != nullptr, "a source is missing");
  Request request{shape.batch_size};
  SeriesOutputs outputs;
  for (const std::string& name : fields) {
    const size_t output = request.outputs.size();
    const auto own = std::find_if(std::begin(kOwnFields), std::end(kOwnFields),
                                  [&](const auto& field) { return field.first == name; });
    if (own == std::end(kOwnFields)) {
      request.outputs.push_back(add_column(sources, name, output, outputs));
    } else {
      require(!(outputs.*own->second), "a field is named twice");
      outputs.*own->second = output;
      request.outputs.push_back({name});
    }
  }
  require(!shape.compact || (outputs.values && !outputs.observed), "only values can be compact");
  const auto set_type = [&](std::optional<size_t> output, const char* dtype, size_t item_bytes) {
    if (output)
      request.outputs[*output] = {fields[*output], Output::Kind::kArray, dtype, item_bytes};
  };
  shape.bfloat16 && !shape.compact ? set_type(outputs.values, "bfloat16", 2)
                                   : set_type(outputs.values, "float32", 4);
  set_type(outputs.observed, "bool", 1);

  request.make_collator = [=] { return std::make_unique<SeriesCollator>(sources, shape, outputs); };
  request.piece_ahead_bytes = decode_ahead_bytes;
  request.piece_ahead_rows = decode_ahead_rows;
  return request;
}

}  // namespace torchshards
