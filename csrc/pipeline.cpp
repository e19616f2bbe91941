#include "pipeline.h"

namespace torchshards {
namespace {

// A worker keeps many mappings at hand, since the shared cache takes a lock.
constexpr int kWorkerMappingBits = 10, kFetchMappingBits = 5;

// Enough rows in flight to fill a disk's queue, and few enough bytes to stay cached until used.
uint64_t read_ahead_steps(const Request& request) {
  constexpr uint64_t kRows = 512, kTokens = 16 << 20;
  return std::max<uint64_t>(1, std::min(kRows / request.batch_size, kTokens / request.elements()));
}

std::unique_ptr<LookAhead> make_look_ahead(const Request& request, const Schedule& schedule) {
  const uint64_t budget = request.fetch_ahead_bytes;
  if (!budget) return nullptr;
  return std::make_unique<LookAhead>(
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
    const size_t elements = is_per_token(field)   ? request.elements()
                            : field == kCuSeqlens ? request.max_spans() + 1
                                                  : request.batch_size;
    pools[field] = std::make_shared<BufferPool>(elements * element_bytes(field), workers);
  }
  return pools;
}

Request validated(Request request, const Schedule& schedule) {
  request.validate();
  require(request.batch_size == schedule.batch_size(), "the schedule has another batch size");
  return request;
}

}  // namespace

Pipeline::Pipeline(Request request, Schedule schedule, std::vector<Slot> slots, size_t threads)
    : request_(validated(std::move(request), schedule)),
      schedule_(schedule),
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
  Batch batch;
  if (out.staging) {
    batch = worker.stager.stage(worker.draws, out.staging);
    out.layout = worker.stager.append_tables(out.staging);
  } else {
    Outputs outputs = {};
    for (int field = 0; field < kFieldCount; ++field) {
      if (pools_[field]) out.fields[field] = pools_[field]->take(worker_number);
      outputs.fields[field] = out.fields[field].get();
    }
    worker.tokens.resize(request_.max_token_bytes() / sizeof(uint32_t) + 1);
    batch = worker.stager.stage(worker.draws, worker.tokens.data(), &outputs);
  }
  out.width = batch.width;
  out.num_segments = batch.num_segments;
  out.max_seqlen = request_.max_seqlen ? worker.stager.max_seqlen() : 0;
  read_ahead_.after(step);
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
