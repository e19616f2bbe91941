#include "series/times.h"

#include <algorithm>
#include <charconv>
#include <string>

namespace torchshards {
namespace {

constexpr int64_t kSecond = 1'000'000'000, kDay = kNanosecondsInDay;
// The calendar repeats after 400 years.
constexpr int64_t kMonthsInCycle = 4800, kDaysInCycle = 146'097;

template <class Number>
Number divide_down(Number number, int64_t divisor) {
  return number / divisor - (number % divisor < 0);
}

// Months count from January 1970, and days from its first.
int64_t first_day_of(int64_t month) {
  constexpr int kDaysBeforeMonth[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334};
  constexpr int64_t kLeapDaysBefore1970 = 477;
  const int64_t years = divide_down(month, 12), in_year = month - 12 * years;
  const int64_t year = 1969 + years + (in_year >= 2);  // the last whose February has passed
  const int64_t leap_days = divide_down(year, 4) - divide_down(year, 100) + divide_down(year, 400);
  return 365 * years + kDaysBeforeMonth[in_year] + leap_days - kLeapDaysBefore1970;
}

// The last day of a month stays the last. Any other stays as it is, if the month has it.
int64_t months_after(int64_t day, int64_t months) {
  int64_t month = divide_down(day * kMonthsInCycle, kDaysInCycle) - 1;
  while (first_day_of(month + 1) <= day) ++month;
  const int64_t last = first_day_of(month + months + 1) - 1;
  if (day + 1 == first_day_of(month + 1)) return last;
  return std::min(last, first_day_of(month + months) + day - first_day_of(month));
}

// A start on a weekend counts as the Monday after it.
int64_t weekdays_after(int64_t day, int64_t weekdays) {
  constexpr int64_t kAMonday = 4;
  const int64_t week = divide_down(day - kAMonday, 7);
  const int64_t reached = std::min<int64_t>(5, day - kAMonday - 7 * week) + weekdays;
  return kAMonday + 7 * (week + reached / 5) + reached % 5;
}

}  // namespace

std::optional<int64_t> in_ticks(Nanoseconds time, int64_t tick) {
  // Dividing 128 bits is slow, and most times fit in 64.
  if (time == static_cast<int64_t>(time)) return divide_down(static_cast<int64_t>(time), tick);
  const Nanoseconds ticks = divide_down(time, tick);
  if (ticks != static_cast<int64_t>(ticks)) return std::nullopt;
  return static_cast<int64_t>(ticks);
}

std::optional<Frequency> Frequency::parse(std::string_view name) {
  struct Known {
    std::string_view names;  // each between spaces
    Unit unit;
    int64_t count;
  };
  static constexpr Known kKnown[] = {
      {" ns N ", Unit::kNanoseconds, 1},
      {" us U ", Unit::kNanoseconds, 1000},
      {" ms L ", Unit::kNanoseconds, 1'000'000},
      {" s S ", Unit::kNanoseconds, kSecond},
      {" min T ", Unit::kNanoseconds, 60 * kSecond},
      {" h H ", Unit::kNanoseconds, 3600 * kSecond},
      {" D d ", Unit::kDays, 1},
      {" W w ", Unit::kDays, 7},
      {" B ", Unit::kWeekdays, 1},
      {" M ME MS ", Unit::kMonths, 1},
      {" Q QE QS ", Unit::kMonths, 3},
      {" Y YE YS A AS ", Unit::kMonths, 12},
  };
  uint32_t multiple = 1;
  const auto parsed = std::from_chars(name.data(), name.data() + name.size(), multiple);
  if (parsed.ec == std::errc::result_out_of_range || !multiple) return std::nullopt;
  name.remove_prefix(parsed.ptr - name.data());
  name = name.substr(0, name.find('-'));  // An anchor, as in W-SUN, follows from the start.
  const std::string spaced = " " + std::string(name) + " ";
  for (const Known& known : kKnown) {
    if (name.find(' ') == name.npos && known.names.find(spaced) != known.names.npos) {
      return Frequency(known.unit, Nanoseconds{known.count} * multiple);
    }
  }
  return std::nullopt;
}

std::optional<Nanoseconds> Frequency::after(Nanoseconds start, uint64_t steps) const {
  constexpr int64_t kMostDays = int64_t{1} << 40;
  if (steps > uint64_t{1} << 40) return std::nullopt;
  const Nanoseconds units = count_ * steps;
  if (unit_ == Unit::kNanoseconds) return start + units;
  if (unit_ == Unit::kDays) return start + units * kDay;
  const std::optional<int64_t> day = in_ticks(start, kDay);
  if (!day || *day > kMostDays || *day < -kMostDays || units > kMostDays) return std::nullopt;
  const auto count = static_cast<int64_t>(units);
  const int64_t later =
      unit_ == Unit::kMonths ? months_after(*day, count) : weekdays_after(*day, count);
  return start + Nanoseconds{later - *day} * kDay;
}

bool Frequency::is_multiple_of(int64_t tick) const {
  return unit_ != Unit::kNanoseconds || count_ % tick == 0;
}

}  // namespace torchshards
