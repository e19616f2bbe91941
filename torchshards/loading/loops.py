"""The `for` loops over one Loader: when each ends, and which thread may take batches."""

import os
import threading

from torchshards.order.passes import Passes


class _ThisThread(threading.local):
    """Keeps the current thread, so that looking it up for every batch costs no call."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()


this_thread = _ThisThread()
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # The thread that held it may not exist in the child.


os.register_at_fork(after_in_child=_renew_lock)


class Loop:
    """One iterator. It stops when its pass ends, even if another iterator took the last batch."""

    def __init__(self, pass_number: int) -> None:
        self.pass_number = pass_number
        self.thread: threading.Thread | None = None  # its last user, or None once it is closed


class Loops:
    """Only the `current` loop takes batches.

    Another loop may take its place, unless it is still open and a different, live thread used it
    last. So an iterator may move between threads, but two threads cannot each have a loop.
    """

    def __init__(self) -> None:
        self.current: Loop | None = None
        self.unused_iterators = 0  # how many have been made since a loop last advanced
        self._passes_ended = 0

    def begin(self, passes: Passes) -> Loop:
        with _lock:
            if passes.has_given_last_batch():
                # Some trainers take len(loader) batches and never ask for the one that ends a pass.
                passes.move_to_next_batch()
                passes.refuse_if_run_is_over()  # A refusal leaves the earlier iterators open.
                self._end_pass()
            else:
                self._refuse_if_in_use(self.current)
                passes.refuse_if_run_is_over()
            self.unused_iterators += 1
            return Loop(self._passes_ended)

    def advance(self, loop: Loop, passes: Passes) -> bool:
        """Makes `loop` the current one, and moves past skipped steps. False ends the loop."""
        with _lock:
            self.unused_iterators = 0
            if loop.pass_number != self._passes_ended:
                return False
            loop.thread = this_thread.thread
            # `current` changes before the check. If the previous loop's thread comes for a batch
            # meanwhile, it then has to wait for the lock.
            previous, self.current = self.current, loop
            try:
                self._refuse_if_in_use(previous)
            except RuntimeError:
                self.current = previous
                raise
            if not (has_batch := passes.move_to_next_batch()):
                self._end_pass()
            return has_batch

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
