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
  // The requests are renewed now and then. Otherwise the cache would evict pieces that are still
  // to come before those that have just been used for the last time.
  if (reached_bytes_ > budget_ / 4) {
    reached_bytes_ = 0;
    for (const Wanted& piece : wanted_) pieces::want(*piece.file, piece.number, this);
  }
  next_ = std::max(next_, current_);
  // Nothing else is requested during step 0, so that the first batch waits only for its own pieces.
  for (; next_ <= current_ + (current_ ? most_steps_ : 0) && wanted_bytes_ < budget_; ++next_) {
    if (next_ > current_ && schedule_.may_end_before(next_, current_)) break;
    try {
      advise_(next_, [this](const Pieces& file, uint64_t number) { note(file, number); });
    } catch (const DataError&) {
      ++next_;  // that step reports the error when it is read
      return;
    }
  }
  if (last_needed_.size() < prune_at_size_) return;
  for (auto entry = last_needed_.begin(); entry != last_needed_.end();) {
    entry = entry->second + most_steps_ < next_ ? last_needed_.erase(entry) : std::next(entry);
  }
  prune_at_size_ = 2 * last_needed_.size() + 1024;
}

void PieceFetchAhead::note(const Pieces& file, uint64_t number) {
  const auto [entry, is_new] = last_needed_.try_emplace({file.handle, number}, next_);
  const uint64_t last = std::exchange(entry->second, next_);
  if (!is_new && last >= current_) return;  // it was requested for a step that is still to come
  // A cached piece that was needed recently takes none of the budget. Otherwise a wide shuffle
  // window would leave none for new pieces. But a piece that is new to this loader counts even if
  // it is cached, or ranks that share a cache would each look further ahead than the other.
  const bool is_missing = pieces::want(file, number, this);
  if (!is_missing && !is_new && last + most_steps_ >= next_) return;
  wanted_.push_back({next_, file.end(number) - file.start(number), &file, number});
  wanted_bytes_ += wanted_.back().bytes;
}

}  // namespace torchshards
