#include "pipeline/pipeline.h"

namespace torchshards {

Pipeline::Pipeline(Request request, Schedule schedule, const std::vector<Staging>& stagings,
                   size_t threads)
    : request_(std::move(request)),
      schedule_(std::move(schedule)),
      workers_(make_workers(threads)),
      slots_(make_slots(stagings)),
      disk_read_ahead_({std::max<uint64_t>(1, request_.disk_ahead_rows / request_.batch_size),
                        (request_.chunk_ahead_rows + request_.batch_size - 1) / request_.batch_size,
                        request_.batch_size, request_.chunk_memory,
                        /*may_start_threads=*/threads > 0, &schedule_}),
      fetch_ahead_(make_fetch_ahead(request_.cached_ahead, /*for_decoded=*/false)),
      decode_ahead_(make_fetch_ahead(request_.decoded_ahead, /*for_decoded=*/true)),
      // With pieces, a consumer that helped could end up waiting for a later step's download while
      // its own step is ready.
      ring_(
          slots_.size(), threads, [this](uint64_t step, size_t worker) { fill(step, worker); },
          /*consumer_helps=*/!fetch_ahead_ && !decode_ahead_) {}

void Pipeline::stop() {
  disk_read_ahead_.stop();  // first, since the ring's threads may be waiting for its reads
  ring_.stop();
}

// Worker 0 is the consumer, which fills steps while it would otherwise wait.
std::vector<Pipeline::Worker> Pipeline::make_workers(size_t threads) const {
  require(request_.batch_size == schedule_.batch_size(), "the schedule has another batch size");
  require(request_.make_collator != nullptr, "the request is for no rows");
  require(threads < 1 << 16, "too many threads");
  std::vector<Worker> workers;
  while (workers.size() <= threads) workers.push_back({request_.make_collator()});
  return workers;
}

std::vector<Step> Pipeline::make_slots(const std::vector<Staging>& stagings) const {
  const Step::Pools pools = make_pools(request_.outputs.size(), workers_.size());
  std::vector<Step> slots;
  for (const Staging& staging : stagings) slots.emplace_back(request_.outputs, pools, staging);
  return slots;
}

std::unique_ptr<PieceFetchAhead> Pipeline::make_fetch_ahead(PiecesAhead ahead,
                                                            bool for_decoded) const {
  if (!ahead.bytes) return nullptr;
  const auto worker = std::make_shared<Worker>(Worker{request_.make_collator()});
  return std::make_unique<PieceFetchAhead>(
      schedule_, ahead.bytes, ahead.rows / request_.batch_size + 1,
      [this, worker, for_decoded](uint64_t step, const OnPiece& on_piece) {
        const OnPiece on_own_kind = [&](const Pieces& file, uint64_t number) {
          if (file.are_decoded() == for_decoded) on_piece(file, number);
        };
        draw(step, *worker);
        worker->collator->advise(worker->draws, Advice::for_pieces_only(on_own_kind));
      });
}

void Pipeline::draw(uint64_t step, Worker& worker) const {
  schedule_.draw(step, worker.draws,
                 [&](const Draws& all) { return worker.collator->costs_of(all); });
}

// Every rank counts the whole step for itself, so that none has to wait for another.
int64_t Pipeline::step_targets(uint64_t number, Worker& worker) const {
  const uint64_t step = schedule_.step_of(number), rows = schedule_.batch_size();
  if (worker.counted_step == step) return worker.step_targets;
  int64_t total = 0;
  for (uint64_t first = 0; first < schedule_.step_rows(); first += rows) {
    schedule_.draw_part(step, first, rows, worker.draws);
    total += worker.collator->count_targets(worker.draws);
  }
  worker.counted_step = step;
  return worker.step_targets = total;
}

void Pipeline::fill(uint64_t number, size_t worker_number) {
  Worker& worker = workers_[worker_number];
  if (fetch_ahead_) fetch_ahead_->before(number);
  if (decode_ahead_) decode_ahead_->before(number);
  disk_read_ahead_.before(number, [&](uint64_t ahead, const Advice& advice) {
    draw(ahead, worker);
    worker.collator->advise(worker.draws, advice);
  });
  draw(number, worker);
  step(number).begin(worker_number);
  worker.collator->collate(worker.draws, step(number));
  if (const auto output = request_.step_targets_output) {
    step(number).value(*output).number = step_targets(number, worker);
  }
  disk_read_ahead_.after(number);
}

}  // namespace torchshards
