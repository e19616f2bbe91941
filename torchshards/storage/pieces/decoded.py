"""Pieces that Python threads decode into memory for native readers, within a budget."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torchshards import _C
from torchshards.common import machine
from torchshards.common.errors import DataError
from torchshards.storage.pieces import fetching

USUAL_DECODED_BYTES, _MOST_RATIO = 256 << 20, 100

# Each piece's size and buffers, by its number, oldest first.
_DecodedByNumber = dict[int, tuple[int, Sequence[Any]]]
# The handle, number and buffers of pieces that a reader was still using when their owner died.
_still_being_read: deque[tuple[int, int, object]] = deque()


def most_decoded(stored: int, allowed: int = USUAL_DECODED_BYTES) -> int:
    """What `stored` bytes may decode to. More is taken for a decompression bomb."""
    return max(allowed, _MOST_RATIO * stored)


class DecodedPieces:
    """Keeps up to `budget` bytes of decoded pieces. `origin` names the data in error messages.

    The oldest pieces are dropped first. Under the block shuffle, those are no longer needed.
    `decode` is given a piece's number, and what `download` gave for it. Only a few threads decode
    at once, while any number may download.
    """

    def __init__(
        self,
        origin: object,
        download: Callable[[int], Any],
        decode: Callable[[int, Any], Sequence[Any]],
        budget: int,
    ) -> None:
        self.origin, self._download, self._decode, self._budget = origin, download, decode, budget
        self._decoded: _DecodedByNumber = {}
        self._bytes = 0
        # Each process has its own lock, because a forked child could inherit one that is held.
        self._locks: dict[int, threading.Lock] = {}
        self.handle = fetching.register(self)
        weakref.finalize(self, _withdraw_all, self.handle, self._decoded).atexit = False

    def fetch(self, number: int) -> None:
        kept = self._decoded.get(number)
        downloaded = None if kept else self._download(number)
        with _turns.take(self.origin):
            _, buffers = kept or self._decoded.get(number) or (0, self._decode(number, downloaded))
        size = sum(memoryview(buffer).nbytes for buffer in buffers)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if number not in self._decoded:
                self._make_room(self._budget - size)
                self._decoded[number] = size, buffers
                self._bytes += size
            _C.supply_piece(self.handle, number, self._decoded[number][1])

    def _make_room(self, most: int) -> None:
        gone = []
        for number, (size, _) in self._decoded.items():
            if self._bytes <= most:
                break
            if _C.withdraw_piece(self.handle, number):
                gone.append(number)
                self._bytes -= size
        for number in gone:
            del self._decoded[number]


class _DecodingTurns:
    """Limits how many threads decode at once.

    Decoding more at once than there are CPUs would only delay the piece that is needed first. And
    none may decode as Python exits: a daemon thread that is then inside pyarrow or torch crashes
    the process.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._running, self._most, self._is_exiting = 0, 0, False

    @contextmanager
    def take(self, origin: object) -> Iterator[None]:
        with self._changed:
            self._most = self._most or machine.rank_cpus()
            self._changed.wait_for(lambda: self._is_exiting or self._running < self._most)
            if self._is_exiting:
                raise DataError(f"{origin}: is not decoded once Python has begun to exit.")
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def end(self) -> None:
        """Gives no more turns, and waits for those that are running."""
        with self._changed:
            self._is_exiting = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)


_turns = _DecodingTurns()
atexit.register(_turns.end)
os.register_at_fork(after_in_child=_turns.reset)


def _withdraw_all(handle: int, decoded: _DecodedByNumber) -> None:
    """Takes pieces back from the native side, and keeps those that are being read for later.

    The garbage collector can call this on any thread, even while it is already running. So it takes
    no lock, and pops one entry at a time.
    """
    _still_being_read.extend([(handle, *item) for item in decoded.items()])
    with suppress(IndexError):
        for _ in range(len(_still_being_read)):
            entry = _still_being_read.popleft()
            if not _C.withdraw_piece(entry[0], entry[1]):
                _still_being_read.append(entry)
