#include "pipeline/array_pipeline.h"

namespace torchshards {

size_t Layout::add(std::string name, std::string dtype, size_t item_bytes,
                   std::vector<uint64_t> shape) {
  constexpr size_t kLargest = size_t{1} << 40, kAlignment = 64;
  size_t size = item_bytes;
  for (const uint64_t extent : shape) {
    if (extent > kLargest || __builtin_mul_overflow(size, extent, &size) || size > kLargest) {
      throw DataError("A padded batch of " + name +
                      " would take over a terabyte. Check its shapes.");
    }
  }
  arrays.push_back({std::move(name), std::move(dtype), std::move(shape), bytes, size});
  bytes += (size + kAlignment - 1) / kAlignment * kAlignment;
  return arrays.back().offset;
}

ArrayPipeline::ArrayPipeline(const ArrayRequest& request, Schedule schedule, size_t depth,
                             size_t threads)
    : schedule_(std::move(schedule)),
      slots_(depth),
      workers_(make_workers(request, threads + 1)),
      read_ahead_(std::max<uint64_t>(1, 256 / schedule_.batch_size())),
      look_ahead_(make_look_ahead(request)),
      ring_(
          depth, threads, [this](uint64_t step, size_t worker) { fill(step, worker); },
          /*consumer_helps=*/!look_ahead_) {}

std::vector<ArrayPipeline::Worker> ArrayPipeline::make_workers(const ArrayRequest& request,
                                                               size_t count) {
  require(count > 0 && count <= 1 << 16, "too many threads");
  std::vector<Worker> workers;
  while (workers.size() < count) workers.push_back({request.make_collator()});
  return workers;
}

std::unique_ptr<PieceFetchAhead> ArrayPipeline::make_look_ahead(const ArrayRequest& request) {
  if (!request.decode_ahead_bytes) return nullptr;
  const std::shared_ptr<Collator> collator = request.make_collator();
  return std::make_unique<PieceFetchAhead>(
      schedule_, request.decode_ahead_bytes, request.decode_ahead_rows / schedule_.batch_size() + 1,
      [collator](const Draws& draws, const Reader::OnPiece& on_piece) {
        collator->advise(draws, on_piece);
      });
}

void ArrayPipeline::fill(uint64_t step, size_t worker_number) {
  auto& [collator, draws, pool] = workers_[worker_number];
  if (look_ahead_) look_ahead_->before(step);
  read_ahead_.before(step, [&, &collator = collator, &draws = draws](uint64_t ahead) {
    schedule_.draw(ahead, draws);
    collator->advise(draws, nullptr);
  });
  schedule_.draw(step, draws);

  Slot& out = slot(step);
  Layout& layout = out.layout = {};
  const size_t count = schedule_.batch_size();
  const size_t row_ids = layout.add("row_ids", "int64", 8, {count});
  const size_t source_ids = layout.add("source_ids", "int64", 8, {count});
  collator->plan(draws, count, layout);
  uint8_t* memory = out.staging.room_for(layout.bytes, pool);
  write_per_row(draws.rows, count, -1, memory + row_ids);
  write_per_row(draws.sources, count, -1, memory + source_ids);
  collator->write(memory);
  read_ahead_.after(step);
}

}  // namespace torchshards
