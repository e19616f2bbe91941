// The ring and the whole pipeline, for ThreadSanitizer and ASan. Takes a scratch folder.
#include <unistd.h>

#include <deque>
#include <fstream>
#include <random>

#include "io/mapped_file.h"
#include "steps.h"
#include "tokens/collator.h"

using namespace torchshards;
using namespace std::chrono_literals;

namespace {

void steps_arrive_in_order_and_taken_slots_are_left_alone() {
  std::mt19937 random(0);
  for (const size_t threads : {0, 1, 2, 7}) {
    for (const size_t depth : {1, 2, 5, 16}) {
      std::vector<uint64_t> slots(depth);  // not atomic: the ring alone must order the accesses
      Ring ring(depth, threads, [&](uint64_t step, size_t) {
        if (splitmix64(step) % 64 == 0) std::this_thread::sleep_for(100us);
        slots[step % depth] = step;
      });
      std::deque<uint64_t> held;
      for (uint64_t step = 0; step < 1500; ++step) {
        CHECK(take(ring) == step);
        held.push_back(step);
        while (!held.empty() && (held.size() == depth || random() % 2)) {
          CHECK(slots[held.front() % depth] == held.front());
          held.pop_front();
          ring.release();
        }
      }
    }
  }
}

void a_consumer_that_does_not_help_is_never_left_waiting() {
  Ring ring(8, 1, [](uint64_t, size_t) {}, /*consumer_helps=*/false);
  for (int step = 0; step < 2; ++step) take(ring);
  std::this_thread::sleep_for(20ms);  // the ring fills, and its thread goes to sleep
  ring.release();                     // too little work to wake it for
  for (uint64_t step = 2; step < 9; ++step) CHECK(ring.wait(10s) && ring.take() == step);
}

void an_error_arrives_at_its_own_step_and_stays() {
  Ring ring(4, 3, [](uint64_t step, size_t) {
    if (step == 9) throw DataError("bad step");
  });
  for (uint64_t step = 0; step < 9; ++step) {
    CHECK(take(ring) == step);
    ring.release();
  }
  CHECK(throws<DataError>([&] { take(ring); }));
  CHECK(throws<DataError>([&] { take(ring); }));
}

void stopping_wakes_a_consumer_on_another_thread() {
  for (int round = 0; round < 100; ++round) {
    Ring ring(3, 2, [](uint64_t, size_t) { std::this_thread::sleep_for(50us); });
    std::thread closer([&] {
      std::this_thread::sleep_for(round * 5us);
      ring.stop();
    });
    CHECK(throws<std::invalid_argument>([&] {
      for (;; ring.release()) take(ring);
    }));
    closer.join();
  }
}

constexpr uint32_t kFiles = 90, kFileTokens = 4096, kLength = 64, kBatch = 16;

std::string path_of(const std::string& folder, uint32_t file) {
  return folder + "/" + std::to_string(file) + ".bin";
}

// Tokens that count upwards through all files. Every tenth file is unmapped, and the others
// take the two other ways of reading by turns.
std::vector<Shard> counting_shards(const std::string& folder) {
  std::vector<Shard> shards;
  for (uint32_t file = 0; file < kFiles; ++file) {
    std::vector<uint32_t> tokens(kFileTokens);
    std::iota(tokens.begin(), tokens.end(), file * kFileTokens);
    const std::string path = path_of(folder, file);
    std::ofstream(path).write(reinterpret_cast<const char*>(tokens.data()), 4 * kFileTokens);
    const auto known = file % 3 ? std::make_shared<KnownFile>(path, OpenFile(path).identify(3))
                                : std::make_shared<KnownFile>(path, uint64_t{4} * kFileTokens);
    const auto opened = file % 10 ? make_mapped_file(known, Access::kScattered,
                                                     file % 2 ? Reads::kHinted : Reads::kExplicit)
                                  : make_unmapped_file(known);
    shards.push_back({opened, {4}, {0}, {kFileTokens}, nullptr});
  }
  return shards;
}

std::shared_ptr<Rows> counting_rows(const std::string& folder) {
  const auto corpus = std::make_shared<Corpus>(counting_shards(folder), std::nullopt);
  return make_windows(corpus, {kLength}, false);
}

void read_and_check(const std::shared_ptr<Rows>& rows, uint64_t seed, int steps) {
  const Request request =
      token_request({std::make_shared<Sources>(Sources({rows})), kBatch}, {"input_ids", "row_ids"});
  const Order order{rows->size(), Shuffle::kFeistel, seed};
  Pipeline pipeline(request, {order, {rows->size(), kBatch, Remainder::kCarryOver, {}}, 0, 1},
                    std::vector<Staging>(6), 3);
  for (int turn = 0; turn < steps; ++turn) {
    // As on the host, the batch keeps its buffers while the slot is filled again.
    Step& step = pipeline.step(take(pipeline.ring()));
    const BufferPool::Buffer buffers[] = {std::move(step.value(0).buffer),
                                          std::move(step.value(1).buffer)};
    pipeline.ring().release();
    const auto* tokens = static_cast<const int64_t*>(buffers[0].get());
    const auto* ids = static_cast<const int64_t*>(buffers[1].get());
    for (uint32_t i = 0; i < kBatch * kLength; ++i) {
      CHECK(tokens[i] == ids[i / kLength] * kLength + i % kLength);
    }
  }
}

void pipelines_share_a_small_mapping_budget(const std::string& folder) {
  set_mapping_budget(5);
  const auto rows = counting_rows(folder);
  std::thread other([&] { read_and_check(rows, 1, 150); });
  read_and_check(rows, 2, 150);
  other.join();
}

// Stands for a file on a slow server. Its tokens are 0 until their chunk has been loaded.
class SlowFile final : public File {
 public:
  static constexpr uint64_t kChunks = 6, kChunkBytes = BackgroundReads::kChunkBytes;

  SlowFile() : File("slow", kChunks * kChunkBytes, false, Reads::kUnmapped) {}

  void advise(uint64_t, uint64_t, Advice&) const override {}
  void load(uint64_t offset, uint64_t size) const override {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    chunk_reads.at(offset / kChunkBytes) += size == kChunkBytes;
  }
  View view(uint64_t offset, uint64_t size, const MakeBuffer* make_buffer) const override {
    if (!make_buffer) return {};
    uint8_t* buffer = (*make_buffer)();
    std::memset(buffer, chunk_reads.at(offset / kChunkBytes) > 0, size);
    return {buffer};
  }

  mutable std::array<std::atomic<int>, kChunks> chunk_reads = {};
};

void cold_chunks_are_read_once_each_and_before_their_rows() {
  const auto file = std::make_shared<SlowFile>();
  const auto corpus = std::make_shared<Corpus>(
      std::vector<Shard>{{file, {1}, {0}, {file->size()}, nullptr}}, std::nullopt);
  const auto rows = make_windows(corpus, {1024}, false);
  TokenSpec spec{std::make_shared<Sources>(Sources({rows})), 8};
  spec.in_chunks = {true};
  spec.chunk_memory = file->size();
  Pipeline pipeline(
      token_request(spec, {"input_ids"}),
      {Order{rows->size(), Shuffle::kNone, 0}, {rows->size(), 8, Remainder::kCarryOver, {}}, 0, 1},
      std::vector<Staging>(6), 3);
  for (uint64_t turn = 0; turn < rows->size() / 8; ++turn) {
    const auto* tokens = static_cast<const int64_t*>(pipeline.step(take(pipeline.ring())).data(0));
    CHECK(tokens[0] == 1 || turn < SlowFile::kChunkBytes / 8192);  // It starts by reading rows.
    pipeline.ring().release();
  }
  pipeline.stop();
  for (const auto& reads : file->chunk_reads) CHECK(reads == 1);
}

// With `most_bytes` too few for all lanes, some are made again for each row.
void threads_share_the_lanes_of_shuffled_documents(const std::string& folder, size_t most_bytes) {
  set_mapping_budget(1000);
  const auto corpus = std::make_shared<Corpus>(counting_shards(folder), Separator{7, false});
  const auto rows = make_shuffled_windows(corpus, {kLength}, /*strip_tokens=*/100);
  TokenSpec spec{std::make_shared<Sources>(Sources({rows})), kBatch};
  spec.lanes = std::make_shared<SharedLanes>(most_bytes);
  const Order order{rows->size(), Shuffle::kNone, 1};
  Pipeline pipeline(token_request(spec, {"input_ids"}),
                    {order, {rows->size(), kBatch, Remainder::kCarryOver, {}}, 0, 1},
                    std::vector<Staging>(6), 3);
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::vector<int> times_served(corpus->num_tokens());
    for (uint64_t turn = 0; turn < rows->size() / kBatch; ++turn) {
      const auto* tokens =
          static_cast<const int64_t*>(pipeline.step(take(pipeline.ring())).data(0));
      for (uint32_t i = 0; i < kBatch * kLength; ++i) CHECK(++times_served.at(tokens[i]) == 1);
      pipeline.ring().release();
    }
  }
}

void a_file_cut_while_in_use_is_an_error(const std::string& folder, uint32_t file) {
  set_mapping_budget(1000);
  const auto rows = counting_rows(folder);
  read_and_check(rows, 1, kFiles * kFileTokens / kLength / kBatch);
  CHECK(truncate(path_of(folder, file).c_str(), 100) == 0);
  CHECK(throws<DataError>([&] { read_and_check(rows, 1, 1000); }));
}

}  // namespace

int main(int, char** arguments) {
  steps_arrive_in_order_and_taken_slots_are_left_alone();
  a_consumer_that_does_not_help_is_never_left_waiting();
  an_error_arrives_at_its_own_step_and_stays();
  stopping_wakes_a_consumer_on_another_thread();
  pipelines_share_a_small_mapping_budget(arguments[1]);
  cold_chunks_are_read_once_each_and_before_their_rows();
  threads_share_the_lanes_of_shuffled_documents(arguments[1], 1 << 30);
  threads_share_the_lanes_of_shuffled_documents(arguments[1], 2000);
  a_file_cut_while_in_use_is_an_error(arguments[1], 17);
  a_file_cut_while_in_use_is_an_error(arguments[1], 20);
  std::puts("all passed");
}
