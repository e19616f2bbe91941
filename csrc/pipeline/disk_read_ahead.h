// Decides which steps to announce to the kernel before they are read.
//
// Announcing costs a system call for each row, which is more than copying a cached row. So it is on
// only while reader threads are seen to wait for the disk or to start reads from it. mincore()
// cannot tell that: it reports everything as cached in files that the user may not write to.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "base/errors.h"
#include "io/mapped_file.h"

namespace torchshards {

class DiskReadAhead {
 public:
  // `distance` is how many steps to stay ahead of the one being read.
  explicit DiskReadAhead(uint64_t distance)
      : distance_(distance),
        steps_to_stay_on_(std::max<uint64_t>(64, 8 * distance)),
        on_until_(steps_to_stay_on_) {}

  // Calls announce(s) for the steps that are due. Any thread may call it, for steps in any order.
  template <class Announce>
  void before(uint64_t step, Announce&& announce) {
    if (step >= on_until_.load()) return;
    uint64_t next = announced_.load();
    // It announces only a few at a time, so that the first batch does not wait for the whole
    // distance.
    for (int turns = 0; turns < 3;) {
      const uint64_t due = std::max(next, step);
      if (due > step + distance_) return;
      if (!announced_.compare_exchange_weak(next, due + 1)) continue;
      try {
        announce(due);
      } catch (const DataError&) {
        return;  // the step that has the fault reports it, and not an earlier one
      }
      next = due + 1;
      ++turns;
    }
  }

  // Call this on the thread that has just read `step`. It checks whether that used the disk.
  void after(uint64_t step) {
    thread_local long disk_use_seen = 0, faults_seen = 0;
    thread_local unsigned calls = 0;
    rusage usage;
    if (++calls % 4 != 0) return;  // one system call is a measurable part of a cached step
    if (getrusage(RUSAGE_THREAD, &usage) != 0) return;
    const long disk_use = usage.ru_majflt + usage.ru_inblock;
    if (std::exchange(disk_use_seen, disk_use) != disk_use)
      on_until_.store(step + steps_to_stay_on_);
    const long faults = usage.ru_majflt + usage.ru_minflt;
    if (faults > faults_seen) note_page_faults(faults - faults_seen);
    faults_seen = faults;
  }

 private:
  const uint64_t distance_, steps_to_stay_on_;
  std::atomic<uint64_t> on_until_, announced_{0};
};

}  // namespace torchshards
