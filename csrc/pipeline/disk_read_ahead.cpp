#include "pipeline/disk_read_ahead.h"

#include <sys/resource.h>

#include <utility>

#include "base/errors.h"
#include "io/mapped_file.h"

namespace torchshards {
namespace {

// Only a few steps are announced at a time, so that the first batch does not wait for all of them.
constexpr int kStepsAtOnce = 3;
// One system call is a measurable part of a cached step.
constexpr unsigned kStepsBetweenChecks = 4;

// How many pages and reads this thread has not found in the page cache since the last call.
uint64_t count_new_misses() {
  thread_local std::optional<uint64_t> misses_seen;
  thread_local long faults_seen = 0;
  rusage usage;
  if (getrusage(RUSAGE_THREAD, &usage) != 0) return 0;
  const long faults = usage.ru_majflt + usage.ru_minflt;
  if (faults > faults_seen) note_page_faults(faults - faults_seen);
  faults_seen = faults;
  constexpr long kBlocksInPage = 8;
  const uint64_t misses = usage.ru_majflt + usage.ru_inblock / kBlocksInPage + uncached_reads();
  return misses - std::exchange(misses_seen, misses).value_or(misses);
}

}  // namespace

DiskReadAhead::DiskReadAhead(Settings settings)
    : background_(settings.may_start_threads
                      ? std::make_unique<BackgroundReads>(settings.chunk_memory)
                      : nullptr),
      schedule_(settings.schedule),
      rows_{settings.row_steps, std::max<uint64_t>(64, 8 * settings.row_steps)},
      chunks_{settings.chunk_steps,
              background_ && settings.chunk_steps ? 64 + 2 * settings.chunk_steps : 0},
      // Where chunks are read, a few misses are an index's. Many mean that chunks are evicted
      // before they are used up, and then rows are read by themselves as well.
      misses_to_read_rows_(chunks_.steps_to_stay_on ? settings.batch_size / 4 + 1 : 1) {
  rows_.keep_on(0);
}

std::optional<uint64_t> DiskReadAhead::Horizon::claim(uint64_t first, uint64_t last) {
  for (uint64_t seen = next.load();;) {
    const uint64_t due = std::max(seen, first);
    if (due > last) return std::nullopt;
    if (next.compare_exchange_weak(seen, due + 1)) return due;
  }
}

void DiskReadAhead::announce_due(uint64_t step, const Announce& announce) {
  try {
    uint64_t last_of_rows = step + rows_.distance;
    if (chunks_.is_on(step)) last_of_rows = std::min(last_of_rows, announce_chunks(step, announce));
    for (int turn = 0; turn < kStepsAtOnce && rows_.is_on(step); ++turn) {
      if (const auto due = rows_.claim(step, last_of_rows)) announce(*due, advice_for_rows(*due));
    }
  } catch (const DataError&) {
    // The step that has the fault reports it, and not an earlier one.
  }
}

// Gives the last step whose rows may be announced. One that came before its chunk would be read
// twice.
uint64_t DiskReadAhead::announce_chunks(uint64_t step, const Announce& announce) {
  for (int turn = 0; turn < kStepsAtOnce; ++turn) {
    if (const uint64_t next = std::max(step, chunks_.next.load());
        schedule_->may_end_before(next, step)) {
      if (next <= step + rows_.distance) rows_.keep_on(step);  // Rows bridge the gap.
      return UINT64_MAX;
    }
    const auto due =
        chunks_.claim(step, step + (background_->has_backlog() ? 0 : chunks_.distance));
    if (due) announce(*due, advice_for_chunks(*due));
  }
  return chunks_.next.load() - 1;
}

Advice DiskReadAhead::advice_for_chunks(uint64_t step) {
  Advice advice = Advice::for_disk_only();
  advice.is_for_chunks = true;
  advice.take_over = [this, step](const File& file, uint64_t offset, uint64_t size) {
    background_->request_chunks(file, {offset, size}, step);
    return true;
  };
  return advice;
}

Advice DiskReadAhead::advice_for_rows(uint64_t step) {
  Advice advice = Advice::for_disk_only();
  if (!background_) return advice;
  advice.take_over = [this, step](const File& file, uint64_t offset, uint64_t size) {
    if (background_->is_in_unread_chunk(file, offset)) return true;
    if (file.reads() == Reads::kHinted) return false;
    background_->request_row(file, {offset, size}, step);
    return true;
  };
  return advice;
}

void DiskReadAhead::after(uint64_t step) {
  thread_local unsigned calls = 0;
  const uint64_t misses = calls++ % kStepsBetweenChecks == 0 ? count_new_misses() : 0;
  const bool rows_waited = background_ && background_->has_waited_for_rows();
  const bool chunks_waited = background_ && background_->has_waited_for_chunks();
  if (rows_waited || misses >= misses_to_read_rows_) rows_.keep_on(step);
  if (chunks_.steps_to_stay_on && (rows_waited || chunks_waited || misses)) chunks_.keep_on(step);
}

}  // namespace torchshards
