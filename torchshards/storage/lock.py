"""File locks, which the kernel frees when their holder dies.

Each lock is two kernel locks on the same open file. An fcntl lock of the "open file description"
(OFD) kind reaches other machines on GPFS, where flock does not. The flock keeps out the first
release, which takes only that. If a file system supports only one of the two, it is used alone.
"""

import errno
import fcntl
import os
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from torchshards import _C

_CREATE = os.O_RDWR | os.O_CREAT
_NOT_SUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_BUSY = (errno.EAGAIN, errno.EACCES)
_FCNTL_TYPES = {
    fcntl.LOCK_EX: fcntl.F_WRLCK,
    fcntl.LOCK_SH: fcntl.F_RDLCK,
    fcntl.LOCK_UN: fcntl.F_UNLCK,
}
_FCNTL_REQUEST = struct.Struct("hhqqi4x")  # struct flock
_held: set[int] = set()
_no_fork = threading.RLock()  # held while a descriptor is open but not yet in `_held`


def _release_in_child() -> None:
    """Closes inherited lock files. Otherwise a forked worker would keep a killed parent's lock."""
    global _no_fork
    _no_fork = threading.RLock()
    while _held:
        os.close(_held.pop())


os.register_at_fork(
    before=lambda: _no_fork.acquire(),
    after_in_parent=lambda: _no_fork.release(),
    after_in_child=_release_in_child,
)


@contextmanager
def exclusive(path: Path, on_wait: Callable[[], None] | None = None) -> Iterator[int]:
    """Holds the lock on `path`, which is created if need be, and gives its descriptor.

    The file must not be deleted while another process could be about to lock it.
    """
    with lock_file(path) as descriptor:
        _lock(path, descriptor, on_wait)
        yield descriptor


@contextmanager
def lock_file(path: Path) -> Iterator[int]:
    """Opens a file for `try_lock`. Its lock ends with the `with`, and no fork inherits it."""
    descriptor = _open(path, _CREATE)
    try:
        yield descriptor
    finally:
        _close(descriptor)


def try_lock(path: Path | str, descriptor: int) -> bool:
    """Takes the exclusive lock if it is free. Otherwise it holds nothing, and returns False."""
    return _take_both(path, descriptor, fcntl.LOCK_EX, wait=False)


class KeptFile:
    """A file that stays open, for small reads and writes that cost less than opening it.

    `with` holds its lock, against other threads too. A forked child must open the file again.
    """

    count = 0  # how many are open
    _is_exiting = staticmethod(sys.is_finalizing)  # kept here, since `sys` may be gone at exit

    def __init__(self, path: str, writable: bool) -> None:
        self._path, self.pid, self._threads = path, 0, threading.Lock()
        self.descriptor = _open(path, os.O_RDWR if writable else os.O_RDONLY)
        self.pid = os.getpid()
        KeptFile.count += 1

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            _take_both(self._path, self.descriptor, fcntl.LOCK_EX, wait=True)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            _unlock(self.descriptor)
        finally:
            self._threads.release()

    def __del__(self) -> None:
        if self.pid and not self._is_exiting():
            KeptFile.count -= 1
            if self.pid == os.getpid():
                _close(self.descriptor)


def _lock(path: Path | str, descriptor: int, on_wait: Callable[[], None] | None) -> None:
    if not try_lock(path, descriptor):
        if on_wait:
            on_wait()
        _take_both(path, descriptor, fcntl.LOCK_EX, wait=True)


def _take_both(path: Path | str, descriptor: int, mode: int, wait: bool) -> bool:
    """Takes the flock and then the fcntl lock. The fixed order prevents a deadlock."""
    has_flock = True
    try:
        fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _BUSY and not wait:
            return False
        if error.errno not in _NOT_SUPPORTED:
            raise
        has_flock = False
    try:
        _fcntl_lock(descriptor, mode, wait=False)
    except OSError as error:
        if error.errno in _NOT_SUPPORTED:
            if has_flock:
                return True
            raise _no_locks(path, error) from None
        if error.errno not in _BUSY:
            raise
        if has_flock and _flock_blocks_fcntl(os.path.dirname(path)):
            return True
        if not wait:
            _unlock(descriptor)
            return False
        _fcntl_lock(descriptor, mode, wait=True)
    return True


def _fcntl_lock(descriptor: int, mode: int, wait: bool, start: int = 0, length: int = 0) -> None:
    """A length of 0 covers the whole file, however it grows."""
    request = _FCNTL_REQUEST.pack(_FCNTL_TYPES[mode], os.SEEK_SET, start, length, 0)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)


def _unlock(descriptor: int) -> None:
    try:
        _fcntl_lock(descriptor, fcntl.LOCK_UN, wait=False)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise
    try:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise


@cache
def _flock_blocks_fcntl(folder: str) -> bool:
    """Whether our own flock is what refuses our fcntl lock, so that waiting would never end.

    That happens where flock is carried out as a byte-range lock with another owner, as on SMB.
    There, flock does the work of both. The test uses a new file, which nobody else has locked.
    """
    with suppress(OSError), tempfile.TemporaryFile(dir=folder or ".", prefix=".") as file:
        fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            _fcntl_lock(file.fileno(), fcntl.LOCK_EX, wait=False)
        except OSError as error:
            return error.errno in _BUSY
    return False


def _no_locks(path: Path | str, error: OSError) -> OSError:
    return OSError(
        error.errno,
        f"{path}: this file system has no flock or fcntl locks, so writers cannot be kept apart. "
        "Write to a local disk and copy the result, or mount it with locking on.",
    )


@contextmanager
def exclusive_byte(path: Path, place: int) -> Iterator[None]:
    """An fcntl lock on one byte, so that a single empty file holds a lock for every key."""
    with lock_file(path) as descriptor:
        try:
            _fcntl_lock(descriptor, fcntl.LOCK_EX, wait=True, start=place, length=1)
        except OSError as error:
            if error.errno not in _NOT_SUPPORTED:
                raise
            raise _no_locks(path, error) from None
        yield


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
            _take_both(path, file.fileno(), fcntl.LOCK_SH, wait=True)
            return _C.hold_open(file.fileno()) if path.exists() else None
    except OSError:
        return None


@contextmanager
def if_unused(path: Path) -> Iterator[bool]:
    """Whether nobody has marked `path` as in use. If so, nobody can until the `with` ends."""
    try:
        descriptor = _open(path, os.O_RDWR)
    except OSError:
        yield False
        return
    try:
        try:
            unused = try_lock(path, descriptor)
        except OSError:
            unused = False
        yield unused
    finally:
        _close(descriptor)
