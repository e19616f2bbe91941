"""Small reads, such as of headers, from local or remote files. Every failure is a DataError."""

import os
import stat
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage import paths, signatures
from torchshards.storage.pieces.compressed import Compressed
from torchshards.storage.remote.path import AnyPath as AnyPath
from torchshards.storage.remote.path import RemotePath

# Anything that `read_bytes` and `size_of` take.
Readable = Path | RemotePath | Compressed
Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS, _PATIENCE_SECONDS = 32, 0.002
_spare_threads = threading.Semaphore(2 * _THREADS)
_LFS_POINTER_BYTES = range(126, 145)  # the sizes that a Git LFS pointer can have


def beside(path: AnyPath, ending: str) -> AnyPath:
    return path.with_name(path.name + ending) if path.name else path / ending


def exists(path: AnyPath) -> bool:
    """Unlike pathlib, this, `is_file` and `is_folder` raise if the path cannot be examined."""
    return paths.status(path) is not None if isinstance(path, Path) else path.exists()


def is_file(path: AnyPath) -> bool:
    if isinstance(path, RemotePath):
        return path.is_file()
    return (status := paths.status(path)) is not None and stat.S_ISREG(status.st_mode)


def is_folder(path: AnyPath) -> bool:
    return paths.is_folder(path) if isinstance(path, Path) else path.is_dir()


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps `work` over `items`, in threads if it waits for object storage or a cold disk.

    Threads only slow down work that does not wait, so they start once some waiting has been seen.
    """
    results: list[Result] = []
    started, used = time.perf_counter(), time.thread_time()
    for item in items:
        busy = time.thread_time() - used
        if time.perf_counter() - started - busy > busy + _PATIENCE_SECONDS:
            return results + _in_threads(work, items[len(results) :])
        results.append(work(item))
    return results


def _in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Calls may be nested, and each thread may have a file open, so all share one allowance."""
    allowance = _spare_threads
    count = sum(allowance.acquire(blocking=False) for _ in range(min(_THREADS, len(items))))
    pool = ThreadPoolExecutor(max(1, count))
    try:
        size = max(1, len(items) // (8 * _THREADS))
        groups = [items[start : start + size] for start in range(0, len(items), size)]
        return [
            r for group in pool.map(lambda g: [work(item) for item in g], groups) for r in group
        ]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for _ in range(count):
            allowance.release()


def _renew_spare_threads() -> None:
    global _spare_threads
    _spare_threads = threading.Semaphore(2 * _THREADS)


os.register_at_fork(after_in_child=_renew_spare_threads)


def unreadable(path: Readable, error: OSError) -> DataError:
    return DataError(
        f"{path}: cannot be read ({error.strerror}). Check that the file is there and readable."
    )


def size_of(path: Readable) -> int:
    """A Git LFS pointer is refused here, so that it is not reported as a truncated file."""
    try:
        size = path.size if isinstance(path, Compressed) else path.stat().st_size
    except OSError as error:
        raise unreadable(path, error) from None
    if size in _LFS_POINTER_BYTES and not isinstance(path, Compressed):
        read_bytes(path, size)  # This raises if it is a pointer.
    return size


def read_bytes(path: Readable, count: int = -1, offset: int = 0) -> bytes:
    """Returns fewer than `count` bytes if the file ends first. A Git LFS pointer is refused."""
    try:
        if isinstance(path, RemotePath):
            data = path.read_bytes(count, offset)
        elif isinstance(path, Compressed):
            stop = path.size if count < 0 else min(path.size, offset + count)
            data = b"".join(path.fetch_parts(offset, stop))
        else:
            with path.open("rb") as file:
                file.seek(offset)
                data = file.read(count)
    except OSError as error:
        raise unreadable(path, error) from None
    if not offset:
        signatures.refuse_lfs_pointer(path, data)
    return data


def read_array(path: Readable, dtype: str, count: int, offset: int = 0) -> NDArray[Any]:
    size = count * np.dtype(dtype).itemsize
    if offset + size > size_of(path) or len(data := read_bytes(path, size, offset)) < size:
        raise DataError(
            f"{path}: has {size_of(path):,} bytes, but should reach byte {offset + size:,}. "
            "Restore the file."
        )
    return np.frombuffer(data, dtype)


def check_size(path: AnyPath, count: int, width: int, stated_by: AnyPath) -> None:
    size = size_of(path)
    if size != count * width:
        raise DataError(
            f"{path}: has {size:,} bytes, but {stated_by.name} describes {count:,} entries of "
            f"{width} bytes ({count * width:,}). One of them is cut short or out of date: "
            "restore it."
        )
