"""The one lock: flock, which the kernel frees when its holder dies."""

import errno
import fcntl
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchshards import _C

_CREATE = os.O_RDWR | os.O_CREAT
_held: set[int] = set()
_no_fork = threading.RLock()  # while a descriptor is open but not in `_held`


def _let_go_in_child() -> None:
    """Else a forked worker that outlived a killed holder would keep its lock."""
    global _no_fork
    _no_fork = threading.RLock()
    while _held:
        os.close(_held.pop())


os.register_at_fork(
    before=lambda: _no_fork.acquire(),
    after_in_parent=lambda: _no_fork.release(),
    after_in_child=_let_go_in_child,
)


@contextmanager
def exclusive(path: Path, on_wait: Callable[[], None] | None = None) -> Iterator[int]:
    """Holds the lock on `path`, which is created if need be, and gives its descriptor.

    The file must not be deleted while another process could be about to lock it.
    """
    descriptor = _open(path, _CREATE)
    try:
        _lock(path, descriptor, on_wait)
        yield descriptor
    finally:
        _close(descriptor)


class KeptFile:
    """A file that stays open, where opening it each time would cost more than the work.

    `with` holds its lock, against other threads too. It is of no use after a fork.
    """

    count = 0  # how many are open
    _is_exiting = staticmethod(sys.is_finalizing)  # by then, this module's names may be gone

    def __init__(self, path: str, writable: bool) -> None:
        self._path, self.pid, self._threads = path, 0, threading.Lock()
        self.descriptor = _open(path, os.O_RDWR if writable else os.O_RDONLY)
        self.pid = os.getpid()
        KeptFile.count += 1

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            _lock(self._path, self.descriptor, None)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        finally:
            self._threads.release()

    def __del__(self) -> None:
        if self.pid and not self._is_exiting():
            KeptFile.count -= 1
            if self.pid == os.getpid():
                _close(self.descriptor)


def _lock(path: Path | str, descriptor: int, on_wait: Callable[[], None] | None) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if on_wait:
            on_wait()
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise OSError(
            error.errno,
            f"{path}: this file system has no flock, so writers cannot be kept apart. "
            "Write to a local disk and copy the result, or mount it with locking on.",
        ) from None


@contextmanager
def exclusive_byte(path: Path, place: int) -> Iterator[None]:
    """The same for one byte, so that a single empty file holds a lock for every key."""
    descriptor = _open(path, _CREATE)
    try:
        fcntl.fcntl(
            descriptor, fcntl.F_OFD_SETLKW, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, place, 1, 0)
        )
        yield
    finally:
        _close(descriptor)


def _open(path: Path | str, flags: int) -> int:
    with _no_fork:
        descriptor = os.open(path, flags, 0o666)
        _held.add(descriptor)
    return descriptor


def _close(descriptor: int) -> None:
    with _no_fork:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def mark_in_use(path: Path) -> object | None:
    """A shared lock that lasts as long as the result and takes up no descriptor.

    None if the file is missing or cannot be locked: reading never depends on locks.
    """
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return _C.hold_open(file.fileno()) if path.exists() else None
    except OSError:
        return None


@contextmanager
def if_unused(path: Path) -> Iterator[bool]:
    """Whether nobody has marked `path` as in use. If so, nobody can until the block ends."""
    try:
        descriptor = os.open(path, os.O_RDWR)
    except OSError:
        yield False
        return
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            unused = True
        except OSError:
            unused = False
        yield unused
    finally:
        os.close(descriptor)
