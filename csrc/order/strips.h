// Which parts of a corpus lie where in an epoch of shuffled documents. It takes no index.
// Saved runs depend on every bit computed here. docs/shuffling.md explains the constants.
//
// The corpus is cut into equal strips, from an offset that changes each epoch. Two strips from
// different regions of the corpus make a lane, and an epoch is its lanes end to end. All lanes have
// the same number of tokens, so finding one is a division. tokens/lanes.h shuffles within a lane.
#pragma once

#include <array>

#include "base/errors.h"
#include "base/intervals.h"
#include "order/permute.h"

namespace torchshards {

class Strips {
 public:
  // A strip has at least `least_tokens`.
  Strips(uint64_t tokens, uint32_t least_tokens) : tokens_(tokens), lane_tokens_(tokens) {
    require(tokens > 0 && tokens <= INT64_MAX, "number of tokens out of range");
    require(least_tokens > 0 && least_tokens <= 1 << 24, "strip size out of range");
    const uint64_t most_lanes = tokens / (2 * least_tokens);
    if (most_lanes < kFewestLanes) return;  // The whole corpus is one lane.
    // The number of lanes is odd. Tracks are a power of two, so they change lanes at other times.
    const uint64_t in_region = odd_at_least(most_lanes, kRegionPairs);
    blocks_in_region_ = odd_at_least(in_region, kMostStripsInBlock);
    strips_in_block_ = odd_at_most(in_region, blocks_in_region_);
    region_pairs_ = odd_at_most(most_lanes, blocks_in_region_ * strips_in_block_);
    paired_lanes_ = region_pairs_ * blocks_in_region_ * strips_in_block_;
    lane_tokens_ = tokens / (2 * paired_lanes_) * 2;
  }

  uint64_t lane_tokens() const { return lane_tokens_; }  // The last lane may have fewer.
  uint64_t num_lanes() const { return (tokens_ - 1) / lane_tokens_ + 1; }

  // An epoch starts this many tokens into its lanes, and wraps round. That moves every cut.
  uint64_t first_token(uint64_t key) const { return below(tokens_, derive_key(key, kFirstToken)); }

  // A lane's strips. One that reaches the corpus's end goes on at its start.
  std::array<Range, 2> of_lane(uint64_t key, uint64_t lane) const {
    const uint64_t offset = offset_of(key);
    if (lane >= paired_lanes_) {  // It has the tokens that equal strips leave over.
      const uint64_t start = lane * lane_tokens_;
      return {{{(offset + start) % tokens_, std::min(lane_tokens_, tokens_ - start)}, {0, 0}}};
    }
    const uint64_t in_region = blocks_in_region_ * strips_in_block_, place = lane % in_region;
    std::array<Range, 2> strips;
    for (uint64_t side = 0; side < 2; ++side) {
      const uint64_t region = permuted(region_order(key), lane / in_region * 2 + side);
      const uint64_t block = permuted(block_order(key, region), place / strips_in_block_);
      const uint64_t strip =
          region * in_region + block * strips_in_block_ + place % strips_in_block_;
      strips[side] = {(offset + strip * (lane_tokens_ / 2)) % tokens_, lane_tokens_ / 2};
    }
    return strips;
  }

  // The reverse: the lane that has a token of the corpus.
  uint64_t lane_of(uint64_t key, uint64_t position) const {
    const uint64_t rotated = (position + tokens_ - offset_of(key)) % tokens_;
    if (rotated / lane_tokens_ >= paired_lanes_) return rotated / lane_tokens_;
    const uint64_t strip = rotated / (lane_tokens_ / 2);
    const uint64_t in_region = blocks_in_region_ * strips_in_block_, region = strip / in_region;
    const uint64_t pair = region_order(key).position_of(region) / 2;
    const uint64_t block =
        block_order(key, region).position_of(strip % in_region / strips_in_block_);
    return pair * in_region + block * strips_in_block_ + strip % strips_in_block_;
  }

 private:
  // The corpus is divided into regions, which are paired at random. A pair's lanes are consecutive,
  // so evenly spaced tracks draw on all regions alike. Within a region, blocks of consecutive
  // strips are permuted and not single ones, so that whatever is fetched for a strip is soon used.
  static constexpr uint64_t kFewestLanes = 4, kRegionPairs = 63, kMostStripsInBlock = 31;
  static constexpr uint64_t kFirstToken = 1 << 8, kOffset = 2 << 8, kRegions = 3 << 8,
                            kBlocks = 4 << 8;

  // The quotient, rounded up or down to an odd number.
  static uint64_t odd_at_least(uint64_t a, uint64_t b) { return (a + b - 1) / b | 1; }
  static uint64_t odd_at_most(uint64_t a, uint64_t b) { return (a / b - 1) | 1; }

  uint64_t offset_of(uint64_t key) const {
    return paired_lanes_ ? below(tokens_, derive_key(key, kOffset)) : 0;
  }
  Feistel region_order(uint64_t key) const {
    return {2 * region_pairs_, derive_key(key, kRegions)};
  }
  Feistel block_order(uint64_t key, uint64_t region) const {
    return {blocks_in_region_, derive_key(derive_key(key, kBlocks), region)};
  }

  static uint64_t permuted(const Feistel& order, uint64_t position) {
    order.fill(position, 1, &position);
    return position;
  }

  uint64_t tokens_, lane_tokens_;
  uint64_t region_pairs_ = 0, blocks_in_region_ = 0, strips_in_block_ = 0, paired_lanes_ = 0;
};

}  // namespace torchshards
