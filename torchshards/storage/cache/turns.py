"""Locks that only avoid duplicate work, such as fetching a piece twice, and so may be skipped.

The kernel frees the lock of a process that dies, but not of one that is stopped, by SIGSTOP or a
debugger. So a holder keeps touching the lock's file, and the others go on without the lock once
that has ceased.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from torchshards.storage.deadline import Stopwatch, notice, time_limit
from torchshards.storage.lock import lock_file, try_lock

_HEARTBEAT_SECONDS, _LONGEST_SILENCE = 0.2, 10.0
_stopped: dict[Path, int] = {}  # for each lock whose holder is stopped, its last heartbeat


class Turn(NamedTuple):
    """The result of waiting for such a lock."""

    descriptor: int | None  # of the lock's file; None if a stopped process has the lock
    waited: float  # seconds


@contextmanager
def take_turn(path: Path, work: str, on_wait: Callable[[], None] | None = None) -> Iterator[Turn]:
    """Waits while a running process holds the lock on `path`. `work` is what a holder is doing."""
    watch, last_beat, silence = Stopwatch(), None, 0.0
    while True:
        with lock_file(path) as descriptor:  # reopened, or NFS would show a stale time
            if try_lock(path, descriptor):
                _stopped.pop(path, None)
                with _heartbeat.beating(path):
                    yield Turn(descriptor, watch.total)
                return
            beat = os.fstat(descriptor).st_mtime_ns
        if _stopped.get(path) == beat:
            break
        if on_wait and last_beat is None:
            on_wait()
        seconds = watch.lap()
        silence, last_beat = silence + seconds if beat == last_beat else 0.0, beat
        if silence >= min(_LONGEST_SILENCE, time_limit() / 3):
            notice(
                f"{path}: after waiting {silence:.0f} seconds for another process that is {work} "
                "and seems to be stopped, this one goes on without it"
            )
            _stopped[path] = beat
            break
        time.sleep(min(0.05, 0.0005 + watch.total / 8))
    yield Turn(None, watch.total)


class _Heartbeat:
    """One thread touches all the locks that this process holds. It ends when there are none."""

    def __init__(self) -> None:
        self._guard, self._is_running = threading.Lock(), False
        self._paths: set[Path] = set()

    @contextmanager
    def beating(self, path: Path) -> Iterator[None]:
        try:
            with self._guard:
                self._paths.add(path)
                if not self._is_running:
                    threading.Thread(
                        target=self._beat, name="torchshards-beat", daemon=True
                    ).start()
                    self._is_running = True
            yield
        finally:
            with self._guard:
                self._paths.discard(path)

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._guard:
                if not (held := list(self._paths)):
                    self._is_running = False
                    return
            for path in held:
                with suppress(OSError):  # the user may have cleared the cache
                    os.utime(path)


def _restart_in_child() -> None:
    global _heartbeat
    _heartbeat = _Heartbeat()


_heartbeat = _Heartbeat()
os.register_at_fork(after_in_child=_restart_in_child)
