// Step number -> the rows that one rank takes. Pure arithmetic, so resuming costs nothing.
#pragma once

#include <vector>

#include "errors.h"
#include "permute.h"

namespace torchshards {

// A place in the order. It counts rows, so it means the same for any batch size or world size.
struct Cursor {
  uint64_t epoch;
  uint64_t offset;
};

// What becomes of the rows at an epoch's end that do not make a whole step.
enum class Tail { kDrop, kFill, kCarryOver };

struct Draws {
  std::vector<uint64_t> rows;  // shorter than the batch when filler rows follow
  std::vector<uint64_t> keys;  // the key of each row's epoch, for seeded choices within the row
};

class Schedule {
 public:
  Schedule(Order order, uint64_t batch_size, uint64_t rank, uint64_t world_size, Tail tail,
           Cursor origin)
      : order_(order),
        batch_size_(batch_size),
        rank_(rank),
        step_rows_(batch_size * world_size),
        tail_(tail),
        origin_(origin) {
    require(batch_size > 0 && batch_size <= INT32_MAX, "batch size out of range");
    require(rank < world_size && world_size <= INT32_MAX, "rank or world size out of range");
    require(order.size > 0 && order.size <= INT64_MAX, "number of rows out of range");
    require(origin.offset <= order.size, "offset past the epoch's end");
    require(steps_in(order.size) > 0 || tail == Tail::kCarryOver, "fewer rows than one step");
  }

  uint64_t size() const { return order_.size; }
  uint64_t batch_size() const { return batch_size_; }

  // The cursor once `steps` steps have been handed out. It stays in the epoch of the last one.
  Cursor after(uint64_t steps) const {
    if (steps == 0) return origin_;
    if (tail_ == Tail::kCarryOver) return start_of(steps);
    const Cursor last = start_of(steps - 1);
    return {last.epoch, std::min(last.offset + step_rows_, size())};
  }

  void draw(uint64_t step, Draws& draws) const {
    Cursor at = start_of(step);
    at.offset += rank_ * batch_size_;
    uint64_t count = batch_size_;
    if (tail_ == Tail::kCarryOver) {
      at = {at.epoch + at.offset / size(), at.offset % size()};
    } else {
      count = std::min(count, size() - std::min(at.offset, size()));
    }
    draws.rows.resize(count);
    draws.keys.resize(count);
    for (uint64_t done = 0; done < count; at = {at.epoch + 1, 0}) {
      const uint64_t in_epoch = std::min(count - done, size() - at.offset);
      order_.fill(at.epoch, at.offset, in_epoch, &draws.rows[done]);
      std::fill_n(&draws.keys[done], in_epoch, order_.key(at.epoch));
      done += in_epoch;
    }
  }

  // How many steps `rows` rows of one epoch make, for a tail that is dropped or filled.
  uint64_t steps_in(uint64_t rows) const {
    return rows / step_rows_ + (tail_ == Tail::kFill && rows % step_rows_ != 0);
  }

 private:
  Cursor start_of(uint64_t step) const {
    if (tail_ == Tail::kCarryOver) {
      const uint128 position = uint128{step} * step_rows_ + origin_.offset;
      return {origin_.epoch + static_cast<uint64_t>(position / size()),
              static_cast<uint64_t>(position % size())};
    }
    const uint64_t in_first_epoch = steps_in(size() - origin_.offset);
    if (step < in_first_epoch) return {origin_.epoch, origin_.offset + step * step_rows_};
    const uint64_t later = step - in_first_epoch, per_epoch = steps_in(size());
    return {origin_.epoch + 1 + later / per_epoch, later % per_epoch * step_rows_};
  }

  Order order_;
  uint64_t batch_size_, rank_, step_rows_;
  Tail tail_;
  Cursor origin_;
};

}  // namespace torchshards
