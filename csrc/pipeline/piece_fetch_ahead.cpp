#include "pipeline/piece_fetch_ahead.h"

#include <utility>

namespace torchshards {

void PieceFetchAhead::before(uint64_t step) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  current_ = std::max(current_, step);
  for (; !wanted_.empty() && wanted_.front().step <= current_; wanted_.pop_front()) {
    wanted_bytes_ -= wanted_.front().bytes;
    reached_bytes_ += wanted_.front().bytes;
  }
  // Else the cache would take those still to come for older than those just finished with.
  if (reached_bytes_ > budget_ / 4) {
    reached_bytes_ = 0;
    for (const Wanted& piece : wanted_) pieces::want(*piece.file, piece.number, this);
  }
  next_ = std::max(next_, current_);
  // Step 0 has the line to itself, so that the first batch waits for nothing but its own pieces.
  for (; next_ <= current_ + (current_ ? most_steps_ : 0) && wanted_bytes_ < budget_; ++next_) {
    // Another epoch may never be asked for, although the ring starts on it.
    constexpr uint64_t kBeyondRing = 32;
    if (next_ > current_ &&
        schedule_.may_end_between(current_ - std::min(current_, kBeyondRing), next_))
      break;
    try {
      schedule_.draw(next_, draws_);
      advise_(draws_, [this](const Pieces& file, uint64_t number) { note(file, number); });
    } catch (const DataError&) {
      ++next_;  // the step itself reports it
      return;
    }
  }
  if (last_needed_.size() < tidy_at_) return;
  for (auto entry = last_needed_.begin(); entry != last_needed_.end();) {
    entry = entry->second + most_steps_ < next_ ? last_needed_.erase(entry) : std::next(entry);
  }
  tidy_at_ = 2 * last_needed_.size() + 1024;
}

void PieceFetchAhead::note(const Pieces& file, uint64_t number) {
  const auto [entry, is_new] = last_needed_.try_emplace({file.handle, number}, next_);
  const uint64_t last = std::exchange(entry->second, next_);
  if (!is_new && last >= current_) return;  // a step still to come needs it, and has seen to it
  // The shuffle's window takes none of the budget, or a wide one would leave nothing for what is
  // new. But a piece that is new here counts even if it is cached, or ranks would leapfrog.
  const bool is_missing = pieces::want(file, number, this);
  if (!is_missing && !is_new && last + most_steps_ >= next_) return;
  wanted_.push_back({next_, file.end(number) - file.start(number), &file, number});
  wanted_bytes_ += wanted_.back().bytes;
}

}  // namespace torchshards
