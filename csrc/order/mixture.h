// Position -> (source, row) for a mixture, with exact proportions and no state.
// Saved runs depend on every bit computed here.
#pragma once

#include <string>
#include <vector>

#include "order/order.h"

namespace torchshards {

// The rows of one step, with a list for each member of Draw.
struct Draws {
  std::vector<uint64_t> rows;  // shorter than the batch when filler rows follow
  std::vector<uint64_t> keys;
  std::vector<uint32_t> sources;
  std::vector<const Tracks*> tracks;
  std::vector<uint64_t> block_areas = {};  // under the block shuffle, and else 0

  Draw operator[](size_t i) const { return {rows[i], keys[i], sources[i], tracks[i]}; }

  void resize(size_t count) {
    rows.resize(count);
    keys.resize(count);
    sources.resize(count);
    tracks.resize(count);
    block_areas.resize(count);
  }

  // Keeps only the rows at these places, which ascend.
  void keep(const std::vector<uint32_t>& places) {
    for (size_t i = 0; i < places.size(); ++i) {
      rows[i] = rows[places[i]];
      keys[i] = keys[places[i]];
      sources[i] = sources[places[i]];
      tracks[i] = tracks[places[i]];
      block_areas[i] = block_areas[places[i]];
    }
    resize(places.size());
  }
};

// Deals positions out in proportion to weights, by rounded division down a balanced tree.
// Any run of `total / gcd` positions holds each share exactly, and each level of the tree puts a
// running count at most half a position off.
class Interleave {
 public:
  explicit Interleave(const std::vector<uint64_t>& weights) : sums_{0} {
    require(!weights.empty(), "there must be a weight");
    for (const uint64_t weight : weights) {
      require(weight > 0 && weight <= INT64_MAX - sums_.back(), "weights out of range");
      sums_.push_back(sums_.back() + weight);
    }
  }

  size_t size() const { return sums_.size() - 1; }

  // For each position from `first` on: who gets it, and how many earlier positions they got.
  // All go down the tree together, a level at a time, so that their divisions overlap.
  void locate(uint64_t first, size_t count, uint32_t* members, uint64_t* earlier) const {
    constexpr size_t kLanes = 32;
    for (size_t done = 0; done < count; done += kLanes) {
      const size_t lanes = std::min(kLanes, count - done);
      uint32_t *low = members + done, high[kLanes];
      uint64_t* position = earlier + done;
      std::fill_n(low, lanes, 0);
      std::fill_n(high, lanes, static_cast<uint32_t>(size()));
      std::iota(position, position + lanes, first + done);
      for (size_t widest = size(); widest > 1; widest -= widest / 2) {
        for (size_t i = 0; i < lanes; ++i) {
          // At a leaf the left half is empty, and nothing changes.
          const uint32_t middle = (low[i] + high[i]) / 2;
          const Split split = split_at(position[i], low[i], middle, high[i]);
          // All ones or all zeros: a branch here would be mispredicted half the time.
          const uint64_t left = uint64_t{0} - split.next_goes_left;
          position[i] = (split.left & left) | ((position[i] - split.left) & ~left);
          high[i] = static_cast<uint32_t>((middle & left) | (high[i] & ~left));
          low[i] = static_cast<uint32_t>((low[i] & left) | (middle & ~left));
        }
      }
    }
  }

  // How many of the first `positions` each one gets.
  std::vector<uint64_t> counts(uint64_t positions) const {
    std::vector<uint64_t> out(size());
    count(positions, 0, size(), out);
    return out;
  }

  // The most positions, up to `most`, that give nobody more than their limit.
  uint64_t longest_within(const std::vector<uint64_t>& limits, uint64_t most) const {
    require(limits.size() == size(), "each weight needs a limit");
    return longest(limits, most, 0, size());
  }

 private:
  struct Split {
    uint64_t left;
    bool next_goes_left;
  };

  // Rounded to nearest: flooring would give the first position to the last source, however light.
  Split split_at(uint64_t positions, size_t low, size_t middle, size_t high) const {
    const uint64_t left = sums_[middle] - sums_[low], total = sums_[high] - sums_[low];
    const uint128 scaled = uint128{positions} * left + total / 2;
    const uint64_t count = scaled >> 64 ? static_cast<uint64_t>(scaled / total)
                                        : static_cast<uint64_t>(scaled) / total;
    const uint64_t remainder = static_cast<uint64_t>(scaled) - count * total;
    return {count, remainder + left >= total};
  }

  void count(uint64_t positions, size_t low, size_t high, std::vector<uint64_t>& out) const {
    if (high - low == 1) {
      out[low] = positions;
      return;
    }
    const size_t middle = (low + high) / 2;
    const uint64_t left = split_at(positions, low, middle, high).left;
    count(left, low, middle, out);
    count(positions - left, middle, high, out);
  }

  // Solves the rounded division of split_at for the most positions that each half can take.
  uint64_t longest(const std::vector<uint64_t>& limits, uint64_t most, size_t low,
                   size_t high) const {
    if (high - low == 1) return std::min(limits[low], most);
    const size_t middle = (low + high) / 2;
    const uint64_t left = sums_[middle] - sums_[low], total = sums_[high] - sums_[low];
    const uint128 left_limit = longest(limits, most, low, middle);
    const uint128 right_limit = longest(limits, most, middle, high);
    const uint128 fits_left = ((left_limit + 1) * total - total / 2 - 1) / left;
    const uint128 fits_right = (right_limit * total + total / 2) / (total - left);
    return static_cast<uint64_t>(std::min({fits_left, fits_right, uint128{most}}));
  }

  std::vector<uint64_t> sums_;
};

// Consecutive positions with fixed weights. Member i is source `sources[i]`, which had given
// `drawn[i]` rows before `start`: carrying that over is why a change of weights repeats nothing.
struct MixtureInterval {
  uint64_t start, stop;
  Interleave interleave;
  std::vector<uint32_t> sources;
  std::vector<uint64_t> drawn;
  std::string refusal;  // why it cannot be read, if one of its sources is not at hand
};

class Mixture {
 public:
  // Positions outside the intervals have no row.
  Mixture(std::vector<Order> orders, std::vector<MixtureInterval> intervals)
      : orders_(std::move(orders)), intervals_(std::move(intervals)) {
    for (const MixtureInterval& interval : intervals_) {
      require(starts_.empty() || starts_.back() < interval.start, "intervals must ascend");
      require(interval.sources.size() == interval.interleave.size() &&
                  interval.drawn.size() == interval.interleave.size(),
              "each weight needs a source and a count");
      for (const uint32_t source : interval.sources) {
        require(source < orders_.size(), "no such source");
        require(orders_[source].size > 0 || !interval.refusal.empty(), "a source is empty");
      }
      starts_.push_back(interval.start);
    }
  }

  const Order& order_of(uint32_t source) const { return orders_[source]; }

  void draw(uint64_t first, uint64_t count, Draws& draws) const {
    draws.resize(count);
    for (size_t i = 0; i < count;) {
      const MixtureInterval* found =
          starts_.empty() ? nullptr : &intervals_[interval_of(starts_, first + i)];
      if (!found || first + i < found->start || first + i >= found->stop) {
        draws.resize(i);
        break;
      }
      const MixtureInterval& interval = *found;
      if (!interval.refusal.empty()) throw DataError(interval.refusal);
      const size_t end = std::min(count, interval.stop - first);
      interval.interleave.locate(first + i - interval.start, end - i, &draws.sources[i],
                                 &draws.rows[i]);
      for (; i < end; ++i) {
        draws.rows[i] += interval.drawn[draws.sources[i]];
        draws.sources[i] = interval.sources[draws.sources[i]];
      }
    }
    for (size_t i = 0; i < draws.rows.size(); ++i) {
      const Order& order = orders_[draws.sources[i]];
      const auto [epoch, position] = order.place_after(draws.rows[i]);
      draws.keys[i] = order.key(epoch);
      draws.tracks[i] = order.tracks(epoch);
      draws.block_areas[i] = 0;
      order.fill(epoch, position, 1, &draws.rows[i], &draws.block_areas[i]);
    }
  }

 private:
  std::vector<Order> orders_;
  std::vector<MixtureInterval> intervals_;
  std::vector<uint64_t> starts_;
};

}  // namespace torchshards
