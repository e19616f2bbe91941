// Records and series: their pipeline for ThreadSanitizer and ASan, and their parsers on damaged
// bytes for ASan and UBSan. Takes a scratch folder.
#include <fcntl.h>
#include <unistd.h>

#include <cmath>
#include <random>

#include "array_data.h"
#include "base/crc32c.h"
#include "base/simd.h"
#include "steps.h"

using namespace torchshards;

namespace {

constexpr uint64_t kArrowBatches = 12, kRows = kArrowBatches * kArrowBatchRows, kBatch = 5,
                   kLength = 9;

using Check = void (*)(const NamedStep&);

void check_records(const NamedStep& step) {
  const std::vector<uint64_t>& shape = step.value("x").shape;
  const int32_t* found = step.items<int32_t>("x");
  for (uint64_t i = 0; i < kBatch; ++i) {
    const uint64_t row = step.items("row_ids")[i];
    CHECK(step.value("name").texts[i] == text_of(row));
    CHECK(step.items("keys")[i] == int64_t(row) && step.items("source_ids")[i] == 0);
    CHECK(step.items("lengths")[i] == int64_t(length_of(row)));
    for (uint64_t at = 0; at < shape[1]; ++at) {
      for (uint64_t channel = 0; channel < shape[2]; ++channel) {
        const bool is_real = at < length_of(row) && channel < channels_of(row);
        CHECK(*found++ == (is_real ? value_at(row, channel, at) : kRecordPad));
      }
    }
  }
}

void check_series(const NamedStep& step) {
  const float* found = step.items<float>("values");
  const uint8_t* observed = step.items<uint8_t>("observed");
  for (uint64_t i = 0; i < kBatch; ++i) {
    const uint64_t row = step.items("row_ids")[i];
    const uint64_t offset = step.items("offsets")[i];
    CHECK(step.value("name").texts[i] == text_of(row));
    CHECK(step.items("channels")[i] == int64_t(channels_of(row)));
    CHECK(step.items("lengths")[i] == int64_t(std::min(kLength, length_of(row))));
    for (uint64_t channel = 0; channel < step.value("values").shape[1]; ++channel) {
      for (uint64_t at = offset; at < offset + kLength; ++at, ++found) {
        const bool is_real = at < length_of(row) && channel < channels_of(row);
        CHECK(is_real ? *found == value_at(row, channel, at) : std::isnan(*found));
        CHECK(*observed++ == is_real);
      }
    }
  }
}

// It ends with steps under way, as closing a Loader does. With an odd seed, slots get staging
// memory as on a GPU.
void read_and_check(const Request& request, Check check, uint64_t seed) {
  constexpr size_t kDepth = 6;
  ExactMemory memory[kDepth];
  const Order order{kRows, Shuffle::kFeistel, seed};
  Pipeline pipeline(request, {order, {kRows, kBatch, Remainder::kCarryOver, {}}, 0, 1},
                    std::vector<Staging>(kDepth), seed % 4);
  for (int turn = 0; turn < 60; ++turn, pipeline.ring().release()) {
    const uint64_t number = take(pipeline.ring());
    Step& step = pipeline.step(number);
    if (seed % 2) stage(step, memory[pipeline.slot_of(number)]);
    check({request, step});
  }
}

void loaders_share_a_source(const Request& request, Check check) {
  for (const uint64_t seed : {0, 2}) {
    std::thread other([&] { read_and_check(request, check, seed + 1); });
    read_and_check(request, check, seed);
    other.join();
  }
}

// Every third record counts as compressed.
RecordTable write_records(const std::string& folder) {
  RecordTable source{{}, std::vector<RecordTable::Entry>(kRows), {}, false};
  for (uint32_t shard = 0; shard < 2; ++shard) {
    const std::string& path = source.paths.emplace_back(folder + "/" + std::to_string(shard));
    const int data = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600);
    const int index = open((path + ".index").c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600);
    for (uint64_t row = shard; row < kRows; row += 2) {
      const Buffer record = make_record(row, row % 3 == 0);
      CHECK(append_record(data, index, record.data(), record.size(), false) == 0);
      IndexEntry entry;
      CHECK(read(index, &entry, sizeof entry) == sizeof entry && entry.is_intact());
      source.rows[row] = {entry.key, shard, entry.record_checksum, entry.offset, entry.size};
    }
    CHECK(close(data) == 0 && close(index) == 0);
  }
  return source;
}

void records_arrive_whole_while_pieces_are_freed(const std::string& folder) {
  RecordTable source = write_records(folder);
  const Decoders decoders([](uint64_t row) { return Buffers{make_record(row, 0)}; });
  source.unpacked = decoders.source;
  for (const bool all_packed : {false, true}) {
    source.all_packed = all_packed;
    loaders_share_a_source(request_records(source, kBatch, all_packed * 3000), check_records);
  }
  source.all_packed = false;
  CHECK(truncate(source.paths[1].c_str(), 1000) == 0);
  CHECK(throws<DataError>(
      [&] { read_and_check(request_records(source, kBatch, 0), check_records, 3); }));
}

void series_arrive_whole_while_pieces_are_freed() {
  const Decoders decoders(make_batch_buffers);
  for (const bool has_compressed : {false, true}) {
    std::vector<ArrowBatch> batches;
    for (uint64_t number = 0; number < kArrowBatches; ++number) {
      batches.push_back(
          make_batch(number, make_batch_buffers(number), has_compressed && number % 5));
    }
    const SeriesShape shape{kBatch, kLength, 0, false, false};
    loaders_share_a_source(request_series(batches, decoders.source, Keep::kRandom, shape,
                                          {"values", "observed"}, has_compressed * 3000),
                           check_series);
  }
}

#ifndef __SANITIZE_THREAD__  // the rest has one thread

std::mt19937_64 generator;
uint64_t below(uint64_t limit) { return limit ? generator() % limit : 0; }

// Only its first `within` bytes are overwritten: the values after them are not parsed.
void damage(Buffer& buffer, size_t within) {
  if (below(4) == 0) return buffer.resize(below(2) ? below(buffer.size()) : buffer.size() / 8 * 7);
  constexpr uint64_t kEdges[] = {0, 1, 1 << 7, 1 << 16, 1 << 24, 1u << 31, 1ull << 63, UINT64_MAX};
  const size_t width = size_t{1} << below(4);
  const size_t at = below(std::min(within, buffer.size())) / width * width;
  if (at + width > buffer.size()) return;
  uint64_t number = 0;
  std::memcpy(&number, &buffer[at], width);
  number = (below(2) ? number : kEdges[below(std::size(kEdges))]) + below(5) - 2;
  std::memcpy(&buffer[at], &number, width);
}

// Collates into buffers, and then into staging memory of the exact size, which must give the same
// bytes. It gives whether the rows were taken.
bool collate(const Request& request, uint64_t rows) {
  Draws draws;
  draws.resize(rows);
  std::iota(draws.rows.begin(), draws.rows.end(), 0);
  const std::unique_ptr<Collator> collator = request.make_collator();
  Step on_host = make_step(request, {});
  const bool was_refused = throws<DataError>([&] {
    collator->advise(draws, Advice::for_disk_only());
    collator->collate(draws, on_host);
  });
  if (was_refused) return false;
  const ExactMemory memory(on_host.bytes());
  Step staged = make_step(request, memory.staging());
  collator->collate(draws, staged);
  CHECK(staged.is_staged());
  for (size_t output = 0; output < request.outputs.size(); ++output) {
    const Step::Value &expected = on_host.value(output), &found = staged.value(output);
    CHECK(found.shape == expected.shape && found.texts == expected.texts);
    CHECK(!found.bytes || std::memcmp(staged.data(output), on_host.data(output), found.bytes) == 0);
  }
  return true;
}

// As a piece, which has no checksum to keep damage from the parser.
bool read_damaged_records() {
  const Pieces source = new_pieces();
  Buffer record = make_record(below(kRows), 0);
  for (uint64_t left = 1 + below(2); left > 0; --left) damage(record, 112);
  const SuppliedPiece first({source.handle, 0}, {make_record(below(kRows), 0)});
  const SuppliedPiece second({source.handle, 1}, {record});
  const bool was_taken =
      collate(request_records({{"a cache"}, {{}, {}}, source, true}, 2 + below(2), 0), 2);
  CHECK(pieces::withdraw(first.job) && pieces::withdraw(second.job));
  return was_taken;
}

bool read_damaged_series() {
  const Pieces source = new_pieces();
  const uint64_t number = below(kArrowBatches);
  Buffers buffers = make_batch_buffers(number);
  for (uint64_t left = 1 + below(2); left > 0; --left) damage(buffers[below(buffers.size())], 999);
  ArrowBatch batch = make_batch(number, buffers, below(4));
  if (below(4) == 0) batch.value_type = below(ArrowBatch::kValueTypes);
  ListLevel& level = below(2) ? batch.channels : batch.steps;
  if (below(8) == 0) level = {0, below(2) ? below(4) : UINT32_MAX};
  const SuppliedPiece piece({source.handle, 0}, buffers);
  const SeriesShape shape{kArrowBatchRows + below(2), 1 + below(20), below(2) * 3, below(2) == 0,
                          below(4) == 0};
  std::vector<std::string> fields;
  if (shape.compact || below(4) != 0) fields.push_back("values");
  if (!shape.compact && below(2) == 0) fields.push_back("observed");
  const Keep keep = static_cast<Keep>(below(3));
  const bool was_taken =
      collate(request_series({batch}, source, keep, shape, fields, 0), kArrowBatchRows);
  CHECK(pieces::withdraw(piece.job));
  return was_taken;
}

// Windows of series whose lengths are not those that were planned, with any times and frequency.
bool read_damaged_windows() {
  const uint64_t number = below(kArrowBatches);
  Buffers buffers = make_batch_buffers(number);
  for (const size_t times :
       {ArrowBatch::kTimeValues, ArrowBatch::Buffer(ArrowBatch::kColumns + 1)}) {
    buffers[times].resize(8 * kArrowBatchRows * 32);
    for (auto& byte : buffers[times]) byte = below(8) ? 0 : below(256);
  }
  const auto intact = std::make_shared<SeriesTable>(
      std::vector{make_batch(number, buffers, false)},
      std::vector<SeriesColumn>{{"start", "int64", 8, false}}, Pieces{});
  const WindowRule rule{1 + below(3), 1 + below(3), below(3), below(3), !below(4), false};
  std::vector<uint64_t> lengths;
  Reader reader;
  for (SeriesRow row; lengths.size() < kArrowBatchRows; lengths.push_back(row.length())) {
    row.locate(reader, *intact, lengths.size());
  }
  const auto windows = std::make_shared<SeriesWindows>(rule, lengths);

  buffers[ArrowBatch::kTimes] = buffers[ArrowBatch::kChannels];
  if (below(2)) damage(buffers[below(buffers.size())], 999);
  constexpr int64_t kTicks[] = {1, 1'000'000'000, kNanosecondsInDay};
  const char* const kFrequencies[] = {"h", "3B", "QE-DEC", "4294967295Y", "4294967295W", "-", "9"};
  ArrowBatch batch = make_batch(number, buffers, false);
  batch.ticks = {kTicks[below(3)]};
  batch.times = {0, -1, kFrequencies[below(7)], {8, 0}, below(4) ? 0 : kTicks[below(3)]};
  const auto table = std::make_shared<SeriesTable>(std::vector{batch}, intact->columns, Pieces{});
  const uint64_t rows = std::min<uint64_t>(windows->first_row(kArrowBatchRows), 9);
  const SeriesShape shape{rows + 1, 1 + below(9), 0, !below(2),
                          false,    rule.future,  0, {{"start", kTicks[below(2)]}},
                          true};
  return collate(
      series_request({{table, Keep::kEnd, windows}}, shape,
                     {"history", "future_observed", "future", "start", "forecast_start"}),
      rows);
}

void damage_gives_an_error_or_rows(bool (*read_damaged)()) {
  constexpr int kRounds = 4000;
  const std::vector<std::string> levels = simd_levels();
  int taken = 0;
  for (int round = 0; round < kRounds; ++round) {
    generator.seed(round);
    set_simd_level(levels[round % levels.size()]);
    taken += read_damaged();
  }
  CHECK(taken > kRounds / 10 && taken < kRounds * 9 / 10);  // refusing everything must not pass
}

void checksums_stay_inside_their_data() {
  for (size_t size = 0; size < 30000; size += 1 + size / 16) {
    const Buffer data(size, static_cast<uint8_t>(size));
    set_simd_level("portable");
    const uint32_t expected = crc32c(data.data(), size);
    set_simd_level(simd_levels()[0]);
    CHECK(crc32c(data.data(), size) == expected);
  }
}

#endif

}  // namespace

int main(int, char** arguments) {
  records_arrive_whole_while_pieces_are_freed(arguments[1]);
  series_arrive_whole_while_pieces_are_freed();
#ifndef __SANITIZE_THREAD__
  damage_gives_an_error_or_rows(read_damaged_records);
  damage_gives_an_error_or_rows(read_damaged_series);
  damage_gives_an_error_or_rows(read_damaged_windows);
  checksums_stay_inside_their_data();
#endif
  std::puts("all passed");
}
