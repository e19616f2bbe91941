// Records and series whose values follow from their places, and a stand-in for Python's decoding.
#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "records/collator.h"
#include "records/record.h"
#include "series/collator.h"

namespace torchshards {

using Buffer = std::vector<uint8_t>;
using Buffers = std::vector<Buffer>;

inline int32_t value_at(uint64_t row, uint64_t channel, uint64_t step) {
  return static_cast<int32_t>(1 + row * 1000 + channel * 100 + step);
}
inline uint64_t channels_of(uint64_t row) { return 1 + row % 3; }
inline uint64_t length_of(uint64_t row) { return row * 7 % 19; }
inline std::string text_of(uint64_t row) { return "row " + std::to_string(row); }

template <class Value>
void append(Buffer& buffer, Value value) {
  buffer.resize(buffer.size() + sizeof value);
  std::memcpy(&buffer[buffer.size() - sizeof value], &value, sizeof value);
}

// An int32 field "x" of shape [length, channels], and a text "name".
inline Buffer make_record(uint64_t row, uint32_t codec) {
  const std::string name = text_of(row);
  const uint64_t length = length_of(row), channels = channels_of(row);
  Buffer values;
  for (uint64_t i = 0; i < length * channels; ++i) {
    append(values, value_at(row, i % channels, i / channels));
  }
  std::vector<RecordField> fields{
      {"x", "int32", Kind::kTensor, 4, {length, channels}, 0, values.size()},
      {"name", "uint8", Kind::kText, 1, {name.size()}, 0, name.size()}};
  Buffer record(lay_out_record(fields, nullptr));
  lay_out_record(fields, record.data());
  std::copy(values.begin(), values.end(), record.begin() + fields[0].offset);
  std::copy(name.begin(), name.end(), record.begin() + fields[1].offset);
  seal_record(record.data(), record.size(), row, record.size() - sizeof(RecordHeader), codec);
  return record;
}

inline Request request_records(RecordTable source, size_t batch_size, uint64_t decode_ahead_bytes) {
  using Content = RecordOutput::Content;
  return record_request(
      {batch_size}, {std::make_shared<RecordTable>(std::move(source))},
      {{"x", "int32", 4, 2, std::string("\1\0\0\x80", 4), {}}, {"name", "", 0, 0, "", {}}},
      {{"row_ids", Content::kRowIds, 0},
       {"source_ids", Content::kSourceIds, 0},
       {"keys", Content::kKeys, 0},
       {"lengths", Content::kLengths, 0},
       {"name", Content::kValues, 1},
       {"x", Content::kValues, 0}},
      decode_ahead_bytes);
}
constexpr int32_t kRecordPad = INT32_MIN + 1;

constexpr uint64_t kArrowBatchRows = 8;

// Even batches are nested lists of float32, and odd ones are flattened int64. Each has a column of
// text, and validity bits that are all set.
inline Buffers make_batch_buffers(uint64_t number) {
  Buffers buffers(ArrowBatch::kColumns + 3);
  Buffer &outer = buffers[ArrowBatch::kRows], &steps = buffers[ArrowBatch::kChannels];
  Buffer &values = buffers[ArrowBatch::kValues], &extents = buffers[ArrowBatch::kShapes];
  Buffer &text_offsets = buffers[ArrowBatch::kColumns + 1], &text = buffers.back();
  const bool is_flattened = number % 2;
  int64_t count = 0;
  for (Buffer* offsets : {&outer, &text_offsets}) append<int32_t>(*offsets, 0);
  append(steps, count);
  for (uint64_t row = number * kArrowBatchRows; row < (number + 1) * kArrowBatchRows; ++row) {
    for (uint64_t channel = 0; channel < channels_of(row); ++channel) {
      for (uint64_t step = 0; step < length_of(row); ++step, ++count) {
        const int32_t value = value_at(row, channel, step);
        is_flattened ? append<int64_t>(values, value) : append<float>(values, value);
      }
      if (!is_flattened || channel + 1 == channels_of(row)) append(steps, count);
    }
    if (is_flattened) {
      for (const uint64_t extent : {channels_of(row), length_of(row)}) append(extents, extent);
    }
    append<int32_t>(outer, is_flattened ? extents.size() / 8 : steps.size() / 8 - 1);
    for (const char letter : text_of(row)) append(text, letter);
    append<int32_t>(text_offsets, text.size());
  }
  buffers[ArrowBatch::kRowsValid] = buffers[ArrowBatch::kColumns] =
      Buffer(kArrowBatchRows / 8, 255);
  buffers[ArrowBatch::kChannelsValid] = Buffer((steps.size() / 8 + 6) / 8, 255);
  buffers[ArrowBatch::kValuesValid] = Buffer((count + 7) / 8, 255);
  return buffers;
}

// Its buffers lie end to end in a file, or with `is_compressed` come as a piece.
inline ArrowBatch make_batch(uint64_t number, const Buffers& buffers, bool is_compressed) {
  const uint32_t type = number % 2 ? ArrowBatch::kInt64 : ArrowBatch::kFloat32;
  ArrowBatch batch{"a batch", nullptr, {}, kArrowBatchRows, {4, 0}, {8, 0}, type, {0}};
  const auto bytes = std::make_shared<Buffer>();
  for (const Buffer& buffer : buffers) {
    batch.buffers.emplace_back(bytes->size(), buffer.size());
    bytes->insert(bytes->end(), buffer.begin(), buffer.end());
  }
  bytes->shrink_to_fit();
  if (!is_compressed) batch.file = make_memory_file("a file", bytes->data(), bytes->size(), bytes);
  return batch;
}

// Its fields are `large_fields`, which may be "values" and "observed", and all the others.
inline Request request_series(std::vector<ArrowBatch> batches, const Pieces& pieces, Keep keep,
                              SeriesShape shape, std::vector<std::string> large_fields,
                              uint64_t decode_ahead_bytes) {
  const std::vector<SeriesColumn> columns{{"name", "text", 4, true}};
  const auto source = std::make_shared<SeriesTable>(std::move(batches), columns, pieces);
  large_fields.insert(large_fields.end(),
                      {"row_ids", "source_ids", "lengths", "channels", "offsets", "name"});
  Request request = series_request({{source, keep}}, shape, large_fields);
  request.decoded_ahead = {decode_ahead_bytes, 64};
  return request;
}

inline Pieces new_pieces() {
  static uint64_t handles = 0;
  return {"", UINT64_MAX, 1000, 0, handles++};
}

// Each buffer is an allocation of its exact size, so that ASan sees any step outside it.
class SuppliedPiece {
 public:
  SuppliedPiece(PieceId job, const Buffers& buffers) : job(job) {
    std::vector<Bytes> places;
    for (const Buffer& buffer : buffers) {
      uint8_t* start = memory_.emplace_back(new uint8_t[buffer.size()]).get();
      places.push_back({start, std::copy(buffer.begin(), buffer.end(), start)});
    }
    pieces::supply(job, places);
  }

  PieceId job;

 private:
  std::vector<std::unique_ptr<uint8_t[]>> memory_;
};

// Does what torchshards/storage/pieces/decoded.py does, and frees pieces as early as it may.
class Decoders {
 public:
  explicit Decoders(std::function<Buffers(uint64_t)> decode) : decode_(std::move(decode)) {
    for (std::thread& thread : threads_) thread = std::thread([this] { work(); });
  }

  ~Decoders() {
    for (uint64_t i = 0; i < std::size(threads_); ++i) pieces::want(stop_, i, this);
    for (std::thread& thread : threads_) thread.join();
  }

  const Pieces source = new_pieces();

 private:
  static constexpr size_t kMostHeld = 4;

  void work() {
    for (bool is_stopped = false; !is_stopped;) {
      const PieceId job = pieces::next_request();
      if (job.handle == source.handle) supply(job, decode_(job.number));
      is_stopped = job.handle == stop_.handle;
      pieces::finish(job, "");
    }
  }

  void supply(PieceId job, const Buffers& buffers) {
    const std::lock_guard lock(mutex_);
    if (pieces::if_decoded(source, job.number)) return;
    for (auto piece = held_.begin(); piece != held_.end() && held_.size() >= kMostHeld;) {
      piece = pieces::withdraw(piece->job) ? held_.erase(piece) : std::next(piece);
    }
    held_.emplace_back(job, buffers);
  }

  const Pieces stop_ = new_pieces();
  const std::function<Buffers(uint64_t)> decode_;
  std::mutex mutex_;
  std::list<SuppliedPiece> held_;
  std::thread threads_[2];
};

}  // namespace torchshards
