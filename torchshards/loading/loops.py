"""The `for` loops over one Loader: when each ends, and which thread may take batches."""

import os
import threading

from torchshards.order.passes import Passes


class _ThisThread(threading.local):
    """Reading `thread` costs no call, which matters because it is done for every batch."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()


this_thread = _ThisThread()
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it may not exist in the child


os.register_at_fork(after_in_child=_renew_lock)


class Loop:
    """One iterator. It ends with its pass, even if another iterator took the last batch."""

    def __init__(self, pass_number: int) -> None:
        self.pass_number = pass_number
        self.thread: threading.Thread | None = None  # the last to use it, until it is closed


class Loops:
    """Only the `current` loop takes batches.

    Another loop takes its place freely, unless it is open and a different, live thread used it
    last. So an iterator may move between threads, but two threads cannot each have a loop.
    """

    def __init__(self) -> None:
        self.current: Loop | None = None
        self._passes_ended = 0

    def begin(self, passes: Passes) -> Loop:
        with _lock:
            if not passes.ran_out():
                self._refuse_if_in_use(self.current)
            if passes.enter_loop():
                self._end_pass()
            return Loop(self._passes_ended)

    def next_stop(self, loop: Loop, passes: Passes) -> int | None:
        """Makes `loop` the current one and asks `passes` for the next stop. None ends the loop."""
        with _lock:
            if loop.pass_number != self._passes_ended:
                return None
            loop.thread = this_thread.thread
            # Replaced before the check, so that a thread that comes for a batch meanwhile waits.
            previous, self.current = self.current, loop
            try:
                self._refuse_if_in_use(previous)
            except RuntimeError:
                self.current = previous
                raise
            if (stop := passes.next_stop()) is None:
                self._end_pass()
            return stop

    def let_go(self) -> None:
        """If this thread has the current loop, any thread may now start another."""
        with _lock:
            if self.current and self.current.thread is this_thread.thread:
                self.current = None

    def _end_pass(self) -> None:
        self._passes_ended += 1
        self.current = None

    @staticmethod
    def _refuse_if_in_use(loop: Loop | None) -> None:
        user = loop.thread if loop else None
        if user and user is not this_thread.thread and user in threading.enumerate():
            raise RuntimeError(
                "a Loader cannot be iterated by two threads at once, and the thread "
                f"{user.name!r} is in a loop over this one. Give each thread its own Loader. To "
                "hand the loop over, pass on its iterator, or close() that iterator first."
            )
