"""The threads that fetch the pieces which native readers ask for. See csrc/io/pieces.h."""

import itertools
import os
import threading
import weakref
from dataclasses import dataclass, field
from typing import Protocol

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.storage.cache.folder import Cache
from torchshards.storage.pieces.checked import CheckedObject
from torchshards.storage.pieces.compressed import Compressed
from torchshards.storage.remote.path import RemotePath

_MOST_THREADS = 64
_handles = itertools.count()


@dataclass(eq=False)
class FetchedFile:
    """A remote or compressed file that is read through the cache, a piece at a time.

    Keep a reference to it for as long as `native` is read, or its pieces cannot be fetched.
    """

    origin: RemotePath | Compressed | CheckedObject
    size: int
    stride: int
    overlap: int
    cache: Cache
    native: _C.File = field(init=False)

    def __post_init__(self) -> None:
        self._prefix = self.cache.prefix(f"{self.origin.cache_key} {self.stride} {self.overlap}")
        names = os.fsencode(str(self.origin)), os.fsencode(self._prefix)
        self.native = _C.File.remote(*names, self.size, self.stride, self.overlap, register(self))

    def fetch(self, number: int) -> None:
        start = number * self.stride
        stop = min(self.size, start + self.stride + self.overlap)
        self.cache.fill_with_checksums(
            self._prefix, number, stop - start, lambda: self.origin.fetch_parts(start, stop)
        )


class Fetchable(Protocol):
    """Makes pieces available to native readers. `origin` names the data in error messages."""

    @property
    def origin(self) -> object: ...
    def fetch(self, number: int) -> None: ...


_files: weakref.WeakValueDictionary[int, Fetchable] = weakref.WeakValueDictionary()


def register(file: Fetchable) -> int:
    """Returns the handle by which native readers ask for pieces. It works while `file` lives."""
    handle = next(_handles)
    _files[handle] = file
    _pool.start()
    return handle


class _FetchPool:
    """Threads that serve native readers' requests. One is added only when all are busy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = self._idle = 0

    def start(self) -> None:
        with self._lock:
            if not self._threads:
                threading.Thread(target=_unmap_idle, name="torchshards-unmap", daemon=True).start()
                self._add_thread()

    def _add_thread(self) -> None:
        self._threads, self._idle = self._threads + 1, self._idle + 1
        threading.Thread(target=self._work, name="torchshards-fetch", daemon=True).start()

    def _work(self) -> None:
        while True:
            handle, number = _C.next_piece()
            with self._lock:
                self._idle -= 1
            error = self._fetch(handle, number)
            with self._lock:
                self._idle += 1
            _C.finish_piece(handle, number, error.encode(errors="backslashreplace"))

    def _fetch(self, handle: int, number: int) -> str:
        """Returns an error message for the reader, which is empty after a success."""
        if (file := _files.get(handle)) is None:
            return "the corpus is no longer open"
        try:
            with self._lock:
                if not self._idle and self._threads < _MOST_THREADS:
                    self._add_thread()
            file.fetch(number)
        except (DataError, ImportError) as error:
            return str(error)
        except Exception as error:  # a waiting reader would hang if this thread died
            return f"{file.origin}: cannot be fetched ({error!r}). Try again."
        return ""


def _unmap_idle() -> None:
    while True:
        _C.unmap_idle_pieces(True)


def _restart_in_child() -> None:
    global _pool
    _pool = _FetchPool()
    if _files:
        _pool.start()


_pool = _FetchPool()
os.register_at_fork(after_in_child=_restart_in_child)
