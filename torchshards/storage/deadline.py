"""The one deadline for everything that waits on a server or on another process.

A library's own time-outs cannot give a deadline: each covers one socket call, a trickle of bytes
resets them, and retries multiply them. So each attempt runs in a thread of its own, while the
caller watches the clock. An attempt that is given up is left to end by itself. It changes nothing
afterwards, because it stores what it receives only inside `with progress(...)`, which raises once
the attempt has been given up.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

from torchshards.common.progress import notice as print_notice

Result = TypeVar("Result")
VARIABLE = "TORCHSHARDS_RETRY_SECONDS"
# This many received bytes add a second to the deadline, so only a slower transfer runs out of time.
SLOWEST_BYTES_PER_SECOND = 4096
_DEFAULT_SECONDS, _MOST_SECONDS = 30.0, 1e7
_FEWEST_SECONDS = 3.0  # a healthy server needs some time, even if retries are turned off
_NOTICE_SECONDS, _TICK_SECONDS = 5.0, 0.1
_last_notice = -_MOST_SECONDS


def retry_seconds() -> float:
    text = os.environ.get(VARIABLE) or _DEFAULT_SECONDS
    try:
        return min(_MOST_SECONDS, max(0.0, float(text)))
    except ValueError:
        raise ValueError(f"{VARIABLE} must be a number of seconds, not {text!r}") from None


def time_limit() -> float:
    """The deadline of one request with all its attempts, in seconds."""
    return max(retry_seconds(), _FEWEST_SECONDS)


def notice_seconds() -> float:
    """How long a wait may last before the user is told of it."""
    return min(_NOTICE_SECONDS, time_limit() / 6)


def notice(message: str) -> None:
    """Prints a notice unless one was just printed, since many threads wait for the same thing."""
    global _last_notice
    if (now := time.monotonic()) - _last_notice >= notice_seconds():
        _last_notice = now
        print_notice(message)


class Stopwatch:
    """Wall-clock time, less any time for which this process itself was stopped."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self.total = 0.0

    def lap(self) -> float:
        """Returns the seconds since the last call.

        Call it several times a second. A longer gap means that the process was stopped, and counts
        as one second.
        """
        before, self._last = self._last, time.monotonic()
        seconds = min(self._last - before, 1.0)
        self.total += seconds
        return seconds


class Deadline:
    """The time that is left for one request, with all its attempts.

    `grace` adds seconds for work that cannot report its progress, such as an upload.
    """

    def __init__(self, name: str, grace: float = 0.0) -> None:
        self._name, self._told = name, False
        self.limit = time_limit()
        # How long the first attempt may receive nothing before a new connection is tried.
        self.first_silence_limit = max(self.limit / 3, _FEWEST_SECONDS)
        self._most = self.left = self.limit + grace
        self._tell_below = self._most - notice_seconds() - grace / 32
        self.silence = 0.0  # seconds without a byte, at the end of the last attempt

    def run(self, work: Callable[[], Result], longest_silence: float = float("inf")) -> Result:
        """Raises TimeoutError if time runs out, or if nothing arrives for `longest_silence`."""
        attempt, watch, counted = _Attempt(work), Stopwatch(), 0
        self.silence = 0.0
        attempt.start()
        try:
            while True:
                attempt.join(_TICK_SECONDS)
                seconds, new = watch.lap(), attempt.received - counted
                counted += new
                self.silence = 0.0 if new else self.silence + seconds
                self.left = min(self._most, self.left - seconds + new / SLOWEST_BYTES_PER_SECOND)
                if not attempt.is_alive():
                    return attempt.outcome()
                # Even the last attempt gets a moment, or its time-out would hide the real fault.
                is_late = self.left <= 0 and watch.total >= _FEWEST_SECONDS / 3
                if is_late or self.silence >= longest_silence:
                    fault = (
                        "sends too slowly" if self.silence < 1 and counted else "does not answer"
                    )
                    raise TimeoutError(f"timed out: the server {fault}")
                self.tell_if_late()
        finally:
            attempt.abandon()

    def tell_if_late(self) -> None:
        if self.left <= self._tell_below and not self._told:
            self._told = True
            notice(
                f"{self._name}: waiting for the server, for up to {max(1, self.left):.0f} more "
                f"seconds ({VARIABLE})"
            )


class _Abandoned(Exception):
    """Ends an attempt that nobody waits for any more."""


class _Attempt(threading.Thread, Generic[Result]):
    def __init__(self, work: Callable[[], Result]) -> None:
        super().__init__(name="torchshards-request", daemon=True)
        self._work = work
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        self.guard, self.is_abandoned, self.received = threading.Lock(), False, 0

    def run(self) -> None:
        _running.set(self)
        try:
            self._results.append(self._work())
        except BaseException as error:
            if not self.is_abandoned:  # else its traceback would keep the connection open
                self._errors.append(error)

    def outcome(self) -> Result:
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def abandon(self) -> None:
        with self.guard:
            self.is_abandoned = True


# A context variable, since that follows a call into the event loop of an fsspec driver.
_running: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)  # type: ignore[type-arg]


@contextmanager
def progress(count: int) -> Iterator[None]:
    """Wraps the code that stores `count` received bytes. Raises if the attempt was given up."""
    if (attempt := _running.get()) is None:
        yield
        return
    with attempt.guard:
        if attempt.is_abandoned:
            raise _Abandoned
        yield
        attempt.received += count


def note_progress(count: int) -> None:
    with progress(count):
        pass
