// Which tokens of an epoch of shuffled documents each row takes, through any changes of length.
// Saved runs depend on every bit computed here.
//
// The epoch's tokens are cut into rows, and the rows are divided into tracks of consecutive ones.
// The tracks then give a row each, by turns. So a step draws on all parts of the epoch, while
// what is left of the epoch stays in a few long stretches. When the length changes, those
// stretches are laid end to end, and the same rule cuts them again.
#pragma once

#include "base/errors.h"
#include "base/intervals.h"

namespace torchshards {

// How many rows an epoch gave at one length, before the length changed.
struct ServedRows {
  uint32_t length;
  uint64_t rows;
};

class Tracks {
 public:
  static constexpr uint32_t kMostBits = 10;

  // There are 2^`bits` tracks.
  Tracks(uint64_t tokens, uint32_t bits, uint32_t length,
         const std::vector<ServedRows>& earlier = {})
      : tokens_(tokens), bits_(bits), length_(length) {
    require(tokens <= INT64_MAX && bits <= kMostBits && length > 0, "tracks out of range");
    uint64_t left = tokens;
    for (const ServedRows& served : earlier) {
      require(served.length > 0 && served.rows <= left / served.length, "too many rows served");
      earlier_.push_back({served.length, left / served.length, served.rows});
      left -= served.rows * served.length;
    }
    rows_ = left / length;
    first_row_ = tokens / length - rows_;
  }

  uint64_t tokens() const { return tokens_; }
  uint32_t length() const { return length_; }
  // Rows are numbered in the order of their turns. The last has the same number in every epoch, so
  // an epoch that began at another length starts above 0.
  uint64_t first_row() const { return first_row_; }
  uint64_t end_row() const { return first_row_ + rows_; }
  uint32_t track_of(uint64_t row) const { return (row - first_row_) & ((1u << bits_) - 1); }
  // Rows that are close in this number are close in the epoch's tokens.
  uint64_t place_of(uint64_t row) const { return place_of_turn(row - first_row_); }

  // Calls visit(range, is_last) for the row's ranges of the epoch's tokens. There is only one,
  // unless the length has changed in this epoch.
  template <class Visit>
  void for_each_range(uint64_t row, Visit&& visit) const {
    require(row >= first_row_ && row < end_row(), "this row is not left in the epoch");
    const uint64_t start = place_of_turn(row - first_row_) * length_;
    Range joined = in_whole_epoch({start, length_});
    for (uint64_t done = joined.count; done < length_;) {
      const Range next = in_whole_epoch({start + done, length_ - done});
      if (next.start != joined.end()) {
        visit(joined, false);
        joined = {next.start, 0};
      }
      joined.count += next.count;
      done += next.count;
    }
    visit(joined, true);
  }

  // The reverse: appends the rows that have any of a range of the epoch's tokens.
  void find_rows_holding(Range range, std::vector<uint64_t>& rows) const {
    const uint64_t first = tokens_left_before(range.start), end = tokens_left_before(range.end());
    for (uint64_t place = first / length_; first < end && place * length_ < end; ++place) {
      rows.push_back(first_row_ + turn_of_place(place));
    }
  }

 private:
  struct Earlier {
    uint64_t length, rows, served;
  };

  // Even turns go to the first half of the rows and odd turns to the second, and likewise within
  // each half. So any consecutive turns are spread evenly over the epoch.
  uint64_t place_of_turn(uint64_t turn) const {
    uint64_t first = 0, rows = rows_;
    for (uint32_t level = 0; level < bits_; ++level, turn /= 2) {
      const uint64_t is_odd = turn % 2;
      first += is_odd * ((rows + 1) / 2);
      rows = (rows + 1 - is_odd) / 2;
    }
    return first + turn;
  }

  uint64_t turn_of_place(uint64_t place) const {
    uint64_t turn = 0, rows = rows_;
    for (uint32_t level = 0; level < bits_; ++level) {
      const uint64_t is_odd = place >= (rows + 1) / 2;
      place -= is_odd * ((rows + 1) / 2);
      rows = (rows + 1 - is_odd) / 2;
      turn |= is_odd << level;
    }
    return turn + (place << bits_);
  }

  // How many of the tokens in this length's rows lie before a position of the whole epoch.
  uint64_t tokens_left_before(uint64_t position) const {
    uint64_t low = 0, high = rows_ * length_;
    while (low < high) {
      const uint64_t middle = low + (high - low) / 2;
      in_whole_epoch({middle, 1}).start < position ? low = middle + 1 : high = middle;
    }
    return low;
  }

  // Takes a range of the tokens that are left. Gives where it starts in the whole epoch, and how
  // much of it is in one piece there.
  Range in_whole_epoch(Range range) const {
    for (auto earlier = earlier_.rbegin(); earlier != earlier_.rend(); ++earlier) {
      range = before_serving(*earlier, range);
    }
    return range;
  }

  // The same for one length, by halving the rows as place_of_turn() does.
  Range before_serving(const Earlier& earlier, Range range) const {
    uint64_t rows = earlier.rows, served = earlier.served, wanted = range.start / earlier.length;
    uint64_t start = range.start;
    // The last tokens of all were too few for a row, and belong to no track.
    if (wanted >= rows - served) return {start + served * earlier.length, range.count};
    for (uint32_t level = 0; level < bits_; ++level) {
      const uint64_t first_rows = (rows + 1) / 2, first_served = (served + 1) / 2;
      if (wanted < first_rows - first_served) {
        rows = first_rows, served = first_served;
      } else {
        wanted -= first_rows - first_served;
        start += first_served * earlier.length;
        rows -= first_rows, served -= first_served;
      }
    }
    const uint64_t to_end =
        (rows - served - wanted) * earlier.length - range.start % earlier.length;
    return {start + served * earlier.length, std::min(range.count, to_end)};
  }

  uint64_t tokens_, rows_, first_row_;
  uint32_t bits_, length_;
  std::vector<Earlier> earlier_;
};

}  // namespace torchshards
