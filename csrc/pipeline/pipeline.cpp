#include "pipeline/pipeline.h"

namespace torchshards {
namespace {

// A worker keeps many mappings at hand, since the shared cache takes a lock.
constexpr int kWorkerMappingBits = 10, kFetchMappingBits = 5;

// Enough rows in flight to fill a disk's queue, and few enough bytes to stay cached until used.
uint64_t read_ahead_steps(const Request& request) {
  constexpr uint64_t kRows = 512, kTokens = 16 << 20;
  return std::max<uint64_t>(1, std::min(kRows / request.batch_size, kTokens / request.elements()));
}

std::unique_ptr<PieceFetchAhead> make_look_ahead(const Request& request, const Schedule& schedule) {
  const uint64_t budget = request.fetch_ahead_bytes;
  if (!budget) return nullptr;
  return std::make_unique<PieceFetchAhead>(
      schedule, budget, budget / (request.elements() * request.sources->token_bytes) + 1,
      [stager = Stager(request, kFetchMappingBits)](const Draws& draws,
                                                    const Reader::OnPiece& on_piece) mutable {
        stager.reader().divert_advice(on_piece, /*also_from_disk=*/false);
        stager.advise(draws);
      });
}

auto make_pools(const Request& request, size_t workers) {
  std::array<std::shared_ptr<BufferPool>, kFieldCount> pools;
  for (int number = 0; number < kFieldCount; ++number) {
    const auto field = static_cast<Field>(number);
    if (!request.fields[field]) continue;
    pools[field] = std::make_shared<BufferPool>(request.max_field_bytes(field), workers);
  }
  return pools;
}

Request validated(Request request, const Schedule& schedule) {
  request.validate();
  require(request.batch_size == schedule.batch_size(), "the schedule has another batch size");
  return request;
}

}  // namespace

std::array<size_t, kFieldCount + 1> staged_field_offsets(const Request& request) {
  constexpr size_t kLine = 64;
  std::array<size_t, kFieldCount + 1> offsets = {};
  for (int field = 0; field < kFieldCount; ++field) {
    const size_t bytes = request.fields[field] ? request.max_field_bytes(Field(field)) : 0;
    offsets[field + 1] = offsets[field] + (bytes + kLine - 1) / kLine * kLine;
  }
  return offsets;
}

size_t staging_bytes(const Request& request, Output output) {
  if (output == Output::kStagedNarrow) return request.usual_slot_bytes();
  return output == Output::kStagedFields ? staged_field_offsets(request).back() : 0;
}

Pipeline::Pipeline(Request request, Schedule schedule, Output output, std::vector<Slot> slots,
                   size_t threads)
    : request_(validated(std::move(request), schedule)),
      schedule_(schedule),
      output_(output),
      field_offsets_(staged_field_offsets(request_)),
      slots_(std::move(slots)),
      workers_(make_workers(threads + 1)),
      pools_(make_pools(request_, threads + 1)),
      read_ahead_(read_ahead_steps(request_)),
      look_ahead_(make_look_ahead(request_, schedule_)),
      // A consumer that waited for a later step's download would not hand out the one that is
      // ready.
      ring_(
          slots_.size(), threads, [this](uint64_t step, size_t worker) { fill(step, worker); },
          /*consumer_helps=*/!look_ahead_) {}

std::vector<Pipeline::Worker> Pipeline::make_workers(size_t count) const {
  require(count > 0, "too many threads");
  Worker worker{Stager(request_, kWorkerMappingBits)};
  // Fetching is left to the look-ahead, which keeps to a budget.
  worker.stager.reader().divert_advice([](const Pieces&, uint64_t) {}, /*also_from_disk=*/true);
  return std::vector<Worker>(count, worker);
}

void Pipeline::fill(uint64_t step, size_t worker_number) {
  Worker& worker = workers_[worker_number];
  if (look_ahead_) look_ahead_->before(step);
  read_ahead_.before(step, [&](uint64_t ahead) {
    schedule_.draw(ahead, worker.draws);
    worker.stager.advise(worker.draws);
  });
  schedule_.draw(step, worker.draws);

  Slot& out = slot(step);
  const Batch batch = output_ == Output::kStagedNarrow ? write_narrow(worker, out)
                                                       : write_fields(worker_number, out);
  out.width = batch.width;
  out.num_segments = batch.num_segments;
  out.max_seqlen = request_.max_seqlen ? worker.stager.max_seqlen() : 0;
  read_ahead_.after(step);
}

Batch Pipeline::write_narrow(Worker& worker, Slot& slot) {
  const Batch batch = worker.stager.stage(worker.draws, slot.staging.memory);
  slot.layout = worker.stager.slot_layout();
  uint8_t* memory = slot.staging.room_for(slot.layout.end, worker.overflow_pool);
  if (memory != slot.staging.memory) std::memcpy(memory, slot.staging.memory, slot.layout.rows);
  worker.stager.append_tables(memory);
  return batch;
}

Batch Pipeline::write_fields(size_t worker_number, Slot& slot) {
  Outputs outputs = {};
  for (int field = 0; field < kFieldCount; ++field) {
    if (!request_.fields[field]) continue;
    if (output_ == Output::kStagedFields) {
      outputs.fields[field] = slot.staging.memory + field_offsets_[field];
    } else {
      slot.fields[field] = pools_[field]->take(worker_number);
      outputs.fields[field] = slot.fields[field].get();
    }
  }
  Worker& worker = workers_[worker_number];
  worker.tokens.resize(request_.max_token_bytes() / sizeof(uint32_t) + 1);
  return worker.stager.stage(worker.draws, worker.tokens.data(), &outputs);
}

void Fetcher::fetch(const Draws& draws, int64_t* out) {
  if (draws.rows.empty()) return;
  require(draws.rows.size() <= INT32_MAX, "too many rows");
  Request request{sources_, static_cast<uint32_t>(draws.rows.size())};
  request.fields[kInputIds] = true;
  request.trim = false;
  request.validate();
  Stager stager(request, kFetchMappingBits);

  const uint64_t number = fetches_++;
  read_ahead_.before(number, [&](uint64_t) { stager.advise(draws); });
  const std::unique_ptr<uint32_t[]> tokens(new uint32_t[request.max_token_bytes() / 4 + 1]);
  Outputs outputs = {};
  outputs.fields[kInputIds] = out;
  stager.stage(draws, tokens.get(), &outputs);
  read_ahead_.after(number);
}

}  // namespace torchshards
