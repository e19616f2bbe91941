#include "records/collator.h"

#include "records/record.h"

namespace torchshards {
namespace {

using Content = RecordOutput::Content;

// Copies an array into the corner of a larger one, and pads the rest.
class Padder {
 public:
  Padder(const std::vector<uint64_t>& padded, const std::string& pad)
      : padded_(padded), pad_(pad), strides_(padded.size() + 1, pad.size()) {
    for (size_t axis = padded.size(); axis-- > 0;)
      strides_[axis] = strides_[axis + 1] * padded[axis];
  }

  size_t bytes() const { return strides_[0]; }

  void fill(uint8_t* out, size_t size) const {
    if (pad_.find_first_not_of(pad_[0]) == pad_.npos) return void(std::memset(out, pad_[0], size));
    if (size) std::memcpy(out, pad_.data(), pad_.size());
    for (size_t done = pad_.size(); done < size; done *= 2) {
      std::memcpy(out + done, out, std::min(done, size - done));
    }
  }

  void copy(const uint8_t*& from, const std::vector<uint64_t>& shape, uint8_t* out,
            size_t axis = 0) const {
    if (strides_[axis] == 0) return;
    const size_t size = axis < shape.size() ? shape[axis] * strides_[axis + 1] : pad_.size();
    const size_t inner = std::min(axis + 1, shape.size());
    if (std::equal(shape.begin() + inner, shape.end(), padded_.begin() + inner)) {
      std::memcpy(out, from, size);
      from += size;
    } else {
      for (size_t at = 0; at < size; at += strides_[axis + 1])
        copy(from, shape, out + at, axis + 1);
    }
    fill(out + size, strides_[axis] - size);
  }

 private:
  const std::vector<uint64_t>& padded_;
  const std::string& pad_;
  std::vector<size_t> strides_;
};

class RecordCollator final : public Collator {
 public:
  RecordCollator(const Request& rows, std::vector<std::shared_ptr<const RecordTable>> sources,
                 std::vector<WantedField> fields, std::vector<RecordOutput> outputs)
      : rows_(rows.make_collator ? rows.make_collator() : nullptr),
        sources_(std::move(sources)),
        batch_size_(rows.batch_size),
        first_output_(rows.outputs.size()),
        wanted_(std::move(fields)),
        outputs_(std::move(outputs)) {}

  std::vector<uint64_t> costs_of(const Draws& draws) override {
    return rows_ ? rows_->costs_of(draws) : Collator::costs_of(draws);
  }

  int64_t count_targets(const Draws& draws) override {
    return rows_ ? rows_->count_targets(draws) : Collator::count_targets(draws);
  }

  void advise(const Draws& draws, const Advice& advice) override {
    if (rows_) rows_->advise(draws, advice);
    // Chunks of tokens are read much further ahead than records would stay in the page cache.
    if (advice.is_for_chunks) return;
    for (size_t i = 0; i < draws.rows.size(); ++i) {
      const RecordTable& source = *sources_.at(draws.sources[i]);
      const RecordTable::Entry& entry = source.rows.at(draws.rows[i]);
      if (source.all_packed) advice.on_piece(source.unpacked, draws.rows[i]);
      if (!advice.from_disk || source.all_packed) continue;
      advise_record({source.paths.at(entry.shard), entry.key, entry.offset, entry.size});
    }
  }

  void collate(const Draws& draws, Step& step) override {
    if (rows_) rows_->collate(draws, step);
    records_.resize(draws.rows.size());
    keys_.clear();
    for (size_t i = 0; i < records_.size(); ++i) {
      read(*sources_.at(draws.sources[i]), draws.rows[i], records_[i]);
    }
    for (size_t number = 0; number < outputs_.size(); ++number) {
      const size_t field = outputs_[number].field, output = first_output_ + number;
      switch (outputs_[number].content) {
        case Content::kValues:
          wanted_[field].dtype.empty() ? write_texts(field, step.value(output).texts)
                                       : write_padded(field, step, output);
          break;
        case Content::kLengths:
          step.write_per_row(output, batch_size_, lengths_of(field), 0);
          break;
        case Content::kShapes:
          write_shapes(field, step, output);
          break;
        case Content::kKeys:
          step.write_per_row(output, batch_size_, keys_, -1);
          break;
        case Content::kRowIds:
          step.write_per_row(output, batch_size_, draws.rows, -1);
          break;
        case Content::kSourceIds:
          step.write_per_row(output, batch_size_, draws.sources, -1);
          break;
      }
    }
    for (Record& record : records_) record.piece.reset();
  }

 private:
  struct Record {
    std::vector<uint8_t> buffer;
    DecodedPiece piece;
    const std::string* path;
    const uint8_t* data;
    std::vector<RecordField> fields;
    std::vector<const RecordField*> wanted;
  };

  void read(const RecordTable& source, uint64_t row, Record& record) {
    const RecordTable::Entry& entry = source.rows.at(row);
    const RecordPlace place{source.paths.at(entry.shard), entry.key, entry.offset, entry.size};
    const auto make_buffer = [&] {
      if (record.buffer.size() < entry.size) record.buffer.resize(entry.size);
      return record.buffer.data();
    };
    record.path = &place.path;
    size_t size = entry.size;
    bool needs_unpacking = source.all_packed;
    if (!needs_unpacking) {
      const RecordHeader header = read_record(place, make_buffer);
      if (header.checksum != entry.checksum) {
        place.throw_damaged("is not the one that the index lists");
      }
      needs_unpacking = header.codec;
    }
    if (needs_unpacking) {
      record.piece = pieces::wait_for_decoded(source.unpacked, row);
      const Bytes bytes = record.piece->at(0);
      record.data = bytes.start;
      size = bytes.end - bytes.start;
    } else {
      record.data = record.buffer.data();
    }
    find_fields(place, record.data, size, record.fields);
    keys_.push_back(entry.key);
    record.wanted.clear();
    for (const WantedField& wanted : wanted_)
      record.wanted.push_back(&match(place, record, wanted));
  }

  static const RecordField& match(const RecordPlace& place, Record& record,
                                  const WantedField& wanted) {
    const auto refuse = [&](const std::string& fault) {
      return DataError(place.path + ": the record of key " + std::to_string(place.key) + " " +
                       fault);
    };
    for (RecordField& field : record.fields) {
      if (field.name != wanted.name) continue;
      if (field.kind == Kind::kList && !field.bytes && wanted.dimensions) {
        field.shape.resize(wanted.dimensions, 0);  // An empty list has no type or depth of its own.
        field.dtype = wanted.dtype, field.item_bytes = wanted.item_bytes;
        if (!std::count(field.shape.begin(), field.shape.end(), 0)) field.shape.back() = 0;
      }
      if (wanted.dtype.empty() ? field.kind != Kind::kText
                               : field.kind == Kind::kText || field.dtype != wanted.dtype ||
                                     field.item_bytes != wanted.item_bytes ||
                                     field.shape.size() != wanted.dimensions) {
        throw refuse(
            "has another type or number of dimensions in '" + wanted.name +
            "' than the first record. Put it with the same, or leave that field out with fields=.");
      }
      for (size_t axis = 0; axis < wanted.pad_shape.size(); ++axis) {
        if (wanted.pad_shape[axis] && field.shape[axis] > wanted.pad_shape[axis]) {
          throw refuse("has " + std::to_string(field.shape[axis]) + " entries in '" + wanted.name +
                       "', along dimension " + std::to_string(axis) + ". Raise its pad_lengths=.");
        }
      }
      return field;
    }
    throw refuse("has no field '" + wanted.name + "'. Leave that field out with fields=.");
  }

  // Along the first dimension that is padded to a fixed size, or else along the very first.
  std::vector<uint64_t> lengths_of(size_t field) const {
    const std::vector<uint64_t>& sizes = wanted_[field].pad_shape;
    const auto fixed = std::find_if(sizes.begin(), sizes.end(), [](uint64_t size) { return size; });
    const size_t axis = fixed == sizes.end() ? 0 : fixed - sizes.begin();
    std::vector<uint64_t> lengths;
    for (const Record& record : records_) lengths.push_back(record.wanted[field]->shape[axis]);
    return lengths;
  }

  void write_shapes(size_t field, Step& step, size_t output) const {
    const size_t dimensions = wanted_[field].dimensions;
    auto* out = static_cast<int64_t*>(step.allocate(output, {batch_size_, dimensions}));
    std::fill_n(out, batch_size_ * dimensions, 0);
    for (const Record& record : records_) {
      out = std::copy_n(record.wanted[field]->shape.begin(), dimensions, out);
    }
  }

  void write_texts(size_t field, std::vector<std::optional<std::string>>& texts) const {
    for (const Record& record : records_) {
      const RecordField& found = *record.wanted[field];
      texts.emplace_back(std::in_place, reinterpret_cast<const char*>(record.data) + found.offset,
                         found.bytes);
    }
    texts.resize(batch_size_);
  }

  void write_padded(size_t field, Step& step, size_t output) const {
    const WantedField& wanted = wanted_[field];
    Step::Shape row_shape(wanted.dimensions, 0);
    for (const Record& record : records_) {
      for (size_t axis = 0; axis < row_shape.size(); ++axis) {
        row_shape[axis] = std::max(row_shape[axis], record.wanted[field]->shape[axis]);
      }
    }
    check_padding(field, row_shape);
    if (rows_ && records_.empty()) row_shape = wanted.usual_shape;
    for (size_t axis = 0; axis < wanted.pad_shape.size(); ++axis) {
      if (wanted.pad_shape[axis]) row_shape[axis] = wanted.pad_shape[axis];
    }
    Step::Shape shape{batch_size_};
    shape.insert(shape.end(), row_shape.begin(), row_shape.end());

    auto* out = static_cast<uint8_t*>(step.allocate(output, shape));
    const Padder padder(row_shape, wanted.pad);
    for (const Record& record : records_) {
      const uint8_t* from = record.data + record.wanted[field]->offset;
      padder.copy(from, record.wanted[field]->shape, out);
      out += padder.bytes();
    }
    padder.fill(out, (batch_size_ - records_.size()) * padder.bytes());
  }

  // Small arrays of shapes such as [1, n] and [n, 1], or [0, n], would pad to fill the memory.
  void check_padding(size_t number, const Step::Shape& shape) const {
    if (records_.empty()) return;
    constexpr double kUsualBytes = 1 << 28, kMostGrowth = 100;
    const std::vector<uint64_t>& fixed = wanted_[number].pad_shape;
    double padded = wanted_[number].item_bytes;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const bool is_padded_to_fixed_length = axis < fixed.size() && fixed[axis];
      padded *= std::max<uint64_t>(shape[axis], is_padded_to_fixed_length);
    }
    size_t largest = 0;
    for (const Record& record : records_) largest = std::max(largest, record.wanted[number]->bytes);
    if (padded * batch_size_ > kUsualBytes && padded > kMostGrowth * largest) {
      throw DataError(*records_[0].path + ": in the batch with key " + std::to_string(keys_[0]) +
                      ", the shapes of '" + wanted_[number].name +
                      "' differ so much that it would be over 256 MiB of padding. Check them, or "
                      "leave that field out with fields=.");
    }
  }

  const std::unique_ptr<Collator> rows_;  // of the rows that the records are attached to, if any
  const std::vector<std::shared_ptr<const RecordTable>> sources_;
  const size_t batch_size_, first_output_;
  const std::vector<WantedField> wanted_;
  const std::vector<RecordOutput> outputs_;
  std::vector<Record> records_;
  std::vector<int64_t> keys_;
};

Output output_of(const RecordOutput& output, const std::vector<WantedField>& fields) {
  require(output.content >= Content::kValues && output.content <= Content::kSourceIds,
          "records have no such content");
  if (output.content == Content::kLengths || output.content == Content::kShapes) {
    const WantedField& field = fields.at(output.field);
    require(field.dimensions && !field.dtype.empty(), "only an array has a length");
  }
  if (output.content != Content::kValues) return {output.name};
  const WantedField& field = fields.at(output.field);
  if (field.dtype.empty()) return {output.name, Output::Kind::kTexts};
  return {output.name, Output::Kind::kArray, field.dtype, field.item_bytes};
}

}  // namespace

Request record_request(Request rows, std::vector<std::shared_ptr<const RecordTable>> sources,
                       std::vector<WantedField> fields, std::vector<RecordOutput> outputs,
                       uint64_t decode_ahead_bytes) {
  for (const auto& source : sources) require(source != nullptr, "a source is missing");
  for (const WantedField& field : fields) {
    require(field.dtype.empty() || (field.item_bytes && field.pad.size() == field.item_bytes),
            "a pad is one item");
    require(field.pad_shape.size() <= field.dimensions, "a pad has too many sizes");
    require(!rows.make_collator || field.usual_shape.size() == field.dimensions, "wrong shape");
    require(!field.dtype.empty() || !field.dimensions, "a text has no dimensions");
  }
  Request request = rows;
  request.usual_step_bytes = 0;  // Only the records can tell.
  for (const RecordOutput& output : outputs) request.outputs.push_back(output_of(output, fields));
  request.make_collator = [=] {
    return std::make_unique<RecordCollator>(rows, sources, fields, outputs);
  };
  if (decode_ahead_bytes) request.decoded_ahead = {decode_ahead_bytes, 256};
  return request;
}

}  // namespace torchshards
