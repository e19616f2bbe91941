"""The one lock: flock, which the kernel frees when its holder dies."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchshards import _C


@contextmanager
def exclusive(path: Path, on_wait: Callable[[], None] | None = None) -> Iterator[None]:
    """Holds the lock on `path`, which is created if need be and must never be deleted."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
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
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
    finally:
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
