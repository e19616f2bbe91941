// Decides which steps to announce to the kernel before they are read.
//
// Announcing costs a system call a row, more than copying a cached row does. So it is on only
// while reader threads are seen to wait for the disk or to start reads from it. mincore() cannot
// tell that: it reports everything as cached in files that the user may not write to.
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
      : distance_(distance), hold_(std::max<uint64_t>(64, 8 * distance)), on_until_(hold_) {}

  // Calls announce(s) for the steps that are due. Any thread may call it, for steps in any order.
  template <class Announce>
  void before(uint64_t step, Announce&& announce) {
    if (step >= on_until_.load()) return;
    uint64_t next = announced_.load();
    // A few at a time, so that the first batch does not wait for the whole distance.
    for (int turns = 0; turns < 3;) {
      const uint64_t due = std::max(next, step);
      if (due > step + distance_) return;
      if (!announced_.compare_exchange_weak(next, due + 1)) continue;
      try {
        announce(due);
      } catch (const DataError&) {
        return;  // a fault is reported by the step that has it, not by an earlier one
      }
      next = due + 1;
      ++turns;
    }
  }

  // Call on the thread that has just read `step`.
  void after(uint64_t step) {
    thread_local long seen = 0, faults_seen = 0;
    thread_local unsigned calls = 0;
    rusage usage;
    if (++calls % 4 != 0) return;  // even this system call shows in a cached step
    if (getrusage(RUSAGE_THREAD, &usage) != 0) return;
    const long disk_use = usage.ru_majflt + usage.ru_inblock;
    if (std::exchange(seen, disk_use) != disk_use) on_until_.store(step + hold_);
    const long faults = usage.ru_majflt + usage.ru_minflt;
    if (faults > faults_seen) note_page_faults(faults - faults_seen);
    faults_seen = faults;
  }

 private:
  const uint64_t distance_, hold_;
  std::atomic<uint64_t> on_until_, announced_{0};
};

}  // namespace torchshards
