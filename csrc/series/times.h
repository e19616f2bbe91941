// Times, and the frequencies by which a series steps through them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace torchshards {

// Since 1970. It is wide enough for a time in any of Arrow's units.
__extension__ using Nanoseconds = __int128;
constexpr int64_t kNanosecondsInDay = 86'400'000'000'000;

// Arrow stores days as int32, and so does a batch.
constexpr size_t bytes_of_time(int64_t tick) { return tick == kNanosecondsInDay ? 4 : 8; }

// A time in ticks of that many nanoseconds, rounded down. Nothing if it does not fit.
std::optional<int64_t> in_ticks(Nanoseconds time, int64_t tick);

class Frequency {
 public:
  // Takes pandas' names, old and new, such as "15min", "H", "B", "W-SUN" and "QE".
  static std::optional<Frequency> parse(std::string_view name);

  // The time that many steps after `start`, or nothing if that is too far away to count.
  std::optional<Nanoseconds> after(Nanoseconds start, uint64_t steps) const;
  // Whether each step is a whole number of such ticks.
  bool is_multiple_of(int64_t tick) const;
  // Whether it counts days or more, whose ends depend on the time zone.
  bool follows_calendar() const { return unit_ != Unit::kNanoseconds; }

 private:
  enum class Unit { kNanoseconds, kDays, kWeekdays, kMonths };

  Frequency(Unit unit, Nanoseconds count) : unit_(unit), count_(count) {}

  Unit unit_;
  Nanoseconds count_;  // of units in a step
};

}  // namespace torchshards
