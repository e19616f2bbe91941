// Which rank gets which of a step's rows. Every rank works that out for itself, from all the rows
// of the step, so each comparison here ends with the rows' positions and leaves no tie.
#pragma once

#include <queue>
#include <tuple>

#include "order/mixture.h"

namespace torchshards {

enum class Assign { kPosition, kLocality, kCost };

// The rows of one step that one rank takes. A short last step fills the lowest ranks first.
struct Share {
  uint64_t rank, batch_size, step_rows;

  uint64_t first() const { return std::min(step_rows, rank * batch_size); }
  uint64_t count() const { return std::min(batch_size, step_rows - first()); }
};

// These give the places in the step of one rank's rows, in ascending order.

// The rows are sorted by where they lie, and each rank takes its part of that list. So consecutive
// ranks keep to the same part of the data from step to step, however many of them share a machine.
inline std::vector<uint32_t> assign_by_locality(const std::vector<Home>& homes, Share share) {
  std::vector<uint32_t> places(homes.size());
  std::iota(places.begin(), places.end(), 0);
  const auto comes_first = [&](uint32_t a, uint32_t b) {
    return std::tie(homes[a].source, homes[a].area, homes[a].offset, a) <
           std::tie(homes[b].source, homes[b].area, homes[b].offset, b);
  };
  const auto first = places.begin() + share.first(), end = first + share.count();
  std::nth_element(places.begin(), first, places.end(), comes_first);
  std::nth_element(first, end, places.end(), comes_first);
  std::sort(first, end);
  return {first, end};
}

// The costliest row goes first, each to the rank with the least work so far that still has room.
inline std::vector<uint32_t> assign_by_cost(const std::vector<uint64_t>& costs, Share share) {
  std::vector<uint32_t> places(costs.size()), own;
  std::iota(places.begin(), places.end(), 0);
  std::stable_sort(places.begin(), places.end(),
                   [&](uint32_t a, uint32_t b) { return costs[a] > costs[b]; });
  using Load = std::tuple<uint64_t, uint64_t, uint64_t>;  // a rank's work, number and room
  std::priority_queue<Load, std::vector<Load>, std::greater<>> ranks;
  for (Share each{0, share.batch_size, share.step_rows}; each.count() > 0; ++each.rank) {
    ranks.emplace(0, each.rank, each.count());
  }
  for (const uint32_t place : places) {
    const auto [work, rank, room] = ranks.top();
    ranks.pop();
    if (rank == share.rank) own.push_back(place);
    if (room > 1) ranks.emplace(work + costs[place], rank, room - 1);
  }
  std::sort(own.begin(), own.end());
  return own;
}

}  // namespace torchshards
