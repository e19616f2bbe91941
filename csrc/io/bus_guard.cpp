#include "io/bus_guard.h"

#include <signal.h>

#include <utility>

namespace torchshards {
namespace {

thread_local sigjmp_buf* jump_target = nullptr;
std::atomic<const struct sigaction*> previous_handler{nullptr};

void on_bus_error(int, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;  // and not sent by kill() or raise()
  if (is_fault && jump_target) {
    // The jump does not unblock SIGBUS as a return would.
    pthread_sigmask(SIG_SETMASK, &static_cast<ucontext_t*>(context)->uc_sigmask, nullptr);
    siglongjmp(*std::exchange(jump_target, nullptr), 1);
  }

  // The signal is not from a guarded read, so the previous handler gets it. That handler is
  // restored only once, since it may chain back to this one.
  if (const struct sigaction* previous = previous_handler.exchange(nullptr)) {
    sigaction(SIGBUS, previous, nullptr);
  } else {
    signal(SIGBUS, SIG_DFL);
  }
  if (!is_fault) raise(SIGBUS);  // a fault repeats by itself on return
}

bool is_ours(const struct sigaction& action) {
  return (action.sa_flags & SA_SIGINFO) && action.sa_sigaction == on_bus_error;
}

}  // namespace

sigjmp_buf*& bus_jump_target() { return jump_target; }

void install_bus_handler() {
  struct sigaction current;
  sigaction(SIGBUS, nullptr, &current);
  if (is_ours(current)) return;

  struct sigaction ours = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO;
  sigemptyset(&ours.sa_mask);
  sigaction(SIGBUS, &ours, &current);
  if (!is_ours(current)) delete previous_handler.exchange(new struct sigaction(current));
}

}  // namespace torchshards
