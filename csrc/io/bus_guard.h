// Turns SIGBUS, which a mapped read gets when the file shrank or the disk failed, into a result.
#pragma once

#include <setjmp.h>

#include <atomic>

namespace torchshards {

// Call before a batch of guarded reads: DataLoader workers and faulthandler replace the handler.
void install_bus_handler();

// Where the handler jumps to on this thread; null outside a guarded read.
sigjmp_buf*& bus_landing();

// False if `read` hit SIGBUS. It is left by a jump, so it must not own anything or throw.
template <class Read>
__attribute__((noinline)) bool run_guarded(Read&& read) {
  sigjmp_buf landing;
  if (sigsetjmp(landing, /*savemask=*/0)) return false;  // saving the mask is a system call
  sigjmp_buf*& active = bus_landing();
  active = &landing;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  read();
  std::atomic_signal_fence(std::memory_order_seq_cst);
  active = nullptr;
  return true;
}

}  // namespace torchshards
