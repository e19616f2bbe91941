// Reading a mapped file raises SIGBUS if the file has shrunk or its disk has failed. This turns the
// signal into a return value, so that the process survives.
#pragma once

#include <setjmp.h>

#include <atomic>

namespace torchshards {

// Call this before each batch of guarded reads, because DataLoader workers and faulthandler replace
// the handler with their own.
void install_bus_handler();

// Where the handler jumps to on this thread. It is null outside a guarded read.
sigjmp_buf*& bus_jump_target();

// Calls read(), and returns false if that hit SIGBUS. The handler leaves read() with a long jump,
// which runs no destructors. So read() must not own anything, and it must not throw.
template <class Read>
__attribute__((noinline)) bool run_guarded(Read&& read) {
  sigjmp_buf target;
  if (sigsetjmp(target, /*savemask=*/0)) return false;  // saving the mask is a system call
  sigjmp_buf*& active = bus_jump_target();
  active = &target;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  read();
  std::atomic_signal_fence(std::memory_order_seq_cst);
  active = nullptr;
  return true;
}

}  // namespace torchshards
