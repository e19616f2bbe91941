// Step number -> the rows that one rank takes. Pure arithmetic, so resuming costs nothing.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <variant>

#include "order/assignment.h"

namespace torchshards {

// A place in the order. It counts rows, so it means the same for any batch size or world size.
struct Cursor {
  uint64_t epoch;
  uint64_t offset;    // rows into that epoch
  uint64_t position;  // rows since the run began
};

// What becomes of the rows at an epoch's end that do not make a whole step.
enum class Remainder { kDrop, kFill, kCarryOver };

// Steps of a fixed size, counted from `origin`.
class Steps {
 public:
  Steps(uint64_t epoch_rows, uint64_t step_rows, Remainder remainder, Cursor origin)
      : epoch_rows_(epoch_rows), step_rows_(step_rows), remainder_(remainder), origin_(origin) {
    require(step_rows > 0 && step_rows <= INT64_MAX, "step size out of range");
    require(epoch_rows > 0 && epoch_rows <= INT64_MAX, "number of rows out of range");
    require(origin.offset <= epoch_rows, "offset past the epoch's end");
    require(steps_in(epoch_rows) > 0 || remainder == Remainder::kCarryOver,
            "fewer rows than one step");
  }

  uint64_t epoch_rows() const { return epoch_rows_; }
  uint64_t step_rows() const { return step_rows_; }
  Remainder remainder() const { return remainder_; }

  Cursor start_of(uint64_t step) const {
    if (remainder_ == Remainder::kCarryOver) {
      const uint128 rows = uint128{step} * step_rows_ + origin_.offset;
      return at(rows / epoch_rows_, static_cast<uint64_t>(rows % epoch_rows_));
    }
    const uint64_t in_first_epoch = steps_in(epoch_rows_ - origin_.offset);
    if (step < in_first_epoch) return at(0, origin_.offset + step * step_rows_);
    const uint64_t later = step - in_first_epoch, per_epoch = steps_in(epoch_rows_);
    return at(uint128{later / per_epoch} + 1, later % per_epoch * step_rows_);
  }

  // The cursor once `steps` steps have been handed out. It stays in the epoch of the last one.
  Cursor after(uint64_t steps) const {
    if (steps == 0) return origin_;
    if (remainder_ == Remainder::kCarryOver) return start_of(steps);
    const Cursor last = start_of(steps - 1);
    return at(last.epoch - origin_.epoch, std::min(last.offset + step_rows_, epoch_rows_));
  }

  // The step that has the row at `position`, or nothing if that row is dropped.
  std::optional<uint64_t> step_of(uint64_t position) const {
    require(position >= origin_.position && position <= INT64_MAX, "position out of range");
    const uint64_t passed = position - origin_.position, left = epoch_rows_ - origin_.offset;
    if (remainder_ == Remainder::kCarryOver) return passed / step_rows_;
    if (passed < left) {
      if (passed / step_rows_ >= steps_in(left)) return std::nullopt;
      return passed / step_rows_;
    }
    const uint64_t in_epoch = (passed - left) % epoch_rows_ / step_rows_;
    if (in_epoch >= steps_in(epoch_rows_)) return std::nullopt;
    return steps_in(left) + (passed - left) / epoch_rows_ * steps_in(epoch_rows_) + in_epoch;
  }

 private:
  uint64_t steps_in(uint64_t rows) const {
    return rows / step_rows_ + (remainder_ == Remainder::kFill && rows % step_rows_ != 0);
  }

  Cursor at(uint128 epochs_later, uint64_t offset) const {
    const uint128 position =
        epochs_later * epoch_rows_ + offset + origin_.position - origin_.offset;
    if (position > INT64_MAX) throw std::overflow_error("a run holds fewer than 2^63 rows");
    return {origin_.epoch + static_cast<uint64_t>(epochs_later), offset,
            static_cast<uint64_t>(position)};
  }

  uint64_t epoch_rows_, step_rows_;
  Remainder remainder_;
  Cursor origin_;
};

// How a rank's rows of each step are divided into micro-batches, for gradient accumulation.
struct Accumulation {
  uint64_t micro_batches = 1;
  uint64_t taken = 0;  // of the first step's, before the schedule begins
};

// Numbers one rank's batches from 0. Without accumulation, each is a step.
class Schedule {
 public:
  using Sequence = std::variant<Order, std::shared_ptr<Mixture>>;
  using CostsOf = std::function<std::vector<uint64_t>(const Draws&)>;

  Schedule(Sequence sequence, Steps steps, uint64_t rank, uint64_t world_size,
           Assign assign = Assign::kPosition, Accumulation accumulation = {})
      : sequence_(std::move(sequence)),
        steps_(steps),
        rank_(rank),
        assign_(world_size > 1 ? assign : Assign::kPosition),
        accumulation_(accumulation) {
    require(assign_ == Assign::kPosition || steps.step_rows() <= UINT32_MAX,
            "too many rows to assign");
    require(rank < world_size && steps.step_rows() % world_size == 0, "ranks must share equally");
    rank_rows_ = steps.step_rows() / world_size;
    require(accumulation.taken < accumulation.micro_batches &&
                rank_rows_ % accumulation.micro_batches == 0,
            "micro-batches must share equally");
    batch_size_ = rank_rows_ / accumulation.micro_batches;
    const Order* order = std::get_if<Order>(&sequence_);
    require(order ? order->size == steps.epoch_rows() : std::get<1>(sequence_) != nullptr,
            "the order and the steps must be of the same rows");
  }

  uint64_t batch_size() const { return batch_size_; }
  uint64_t step_rows() const { return steps_.step_rows(); }
  uint64_t step_of(uint64_t batch) const {
    return (batch + accumulation_.taken) / accumulation_.micro_batches;
  }

  // Whether the loop over the loader may end before `later`, when a thread is reading `batch`. What
  // is costly to fetch for the next epoch waits until the consumer must have entered it. The ring's
  // threads start on it earlier than that.
  bool may_end_before(uint64_t later, uint64_t batch) const {
    constexpr uint64_t kBeyondRing = 32;
    return steps_.remainder() != Remainder::kCarryOver &&
           steps_.start_of(step_of(batch - std::min(batch, kBeyondRing))).epoch !=
               steps_.start_of(step_of(later)).epoch;
  }

  // `costs_of` is needed only for Assign::kCost.
  void draw(uint64_t batch, Draws& draws, const CostsOf& costs_of = nullptr) const {
    const uint64_t step = step_of(batch);
    const uint64_t micro_batch = (batch + accumulation_.taken) % accumulation_.micro_batches;
    if (assign_ == Assign::kPosition) {
      return draw_part(step, rank_ * rank_rows_ + micro_batch * batch_size_, batch_size_, draws);
    }
    draw_part(step, 0, steps_.step_rows(), draws);
    const Share share{rank_, rank_rows_, draws.rows.size()};
    const std::vector<uint32_t> own = assign_ == Assign::kCost
                                          ? assign_by_cost(costs_of(draws), share)
                                          : assign_by_locality(homes_of(draws), share);
    const uint64_t first = std::min<uint64_t>(own.size(), micro_batch * batch_size_);
    const uint64_t end = std::min<uint64_t>(own.size(), first + batch_size_);
    draws.keep({own.begin() + first, own.begin() + end});
  }

  // Up to `count` consecutive rows of a step, after its first `skipped`, whichever rank has them.
  void draw_part(uint64_t step, uint64_t skipped, uint64_t count, Draws& draws) const {
    const Cursor start = steps_.start_of(step);
    const uint64_t size = steps_.epoch_rows();
    uint64_t offset = start.offset + skipped;
    if (steps_.remainder() != Remainder::kCarryOver)
      count = std::min(count, size - std::min(offset, size));

    const Order* order = std::get_if<Order>(&sequence_);
    if (!order) return std::get<1>(sequence_)->draw(start.position + skipped, count, draws);
    draws.resize(count);
    // Only the block shuffle writes these, and an epoch that has grown may use it for only a part.
    if (order->grown) std::fill(draws.block_areas.begin(), draws.block_areas.end(), 0);
    uint64_t epoch = start.epoch + offset / size;
    offset %= size;
    for (uint64_t done = 0; done < count; ++epoch, offset = 0) {
      const uint64_t in_epoch = std::min(count - done, size - offset);
      order->fill(epoch, offset, in_epoch, &draws.rows[done], &draws.block_areas[done]);
      std::fill_n(&draws.keys[done], in_epoch, order->key(epoch));
      std::fill_n(&draws.tracks[done], in_epoch, order->tracks(epoch));
      done += in_epoch;
    }
  }

 private:
  std::vector<Home> homes_of(const Draws& draws) const {
    const Order* only = std::get_if<Order>(&sequence_);
    std::vector<Home> homes(draws.rows.size());
    for (size_t i = 0; i < homes.size(); ++i) {
      const Order& order = only ? *only : std::get<1>(sequence_)->order_of(draws.sources[i]);
      homes[i] = order.home_of(draws[i], draws.block_areas[i]);
    }
    return homes;
  }

  Sequence sequence_;
  Steps steps_;
  uint64_t rank_, rank_rows_, batch_size_;
  Assign assign_;
  Accumulation accumulation_;
};

}  // namespace torchshards
