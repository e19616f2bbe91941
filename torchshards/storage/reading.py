"""Small reads, such as of headers, from local or remote files. Every failure is a DataError."""

import json
import re
import stat
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchshards.common.arguments import MAX_TOKEN_ID
from torchshards.common.errors import DataError
from torchshards.storage import paths, signatures
from torchshards.storage.pieces.compressed import Compressed
from torchshards.storage.remote.path import AnyPath as AnyPath
from torchshards.storage.remote.path import RemotePath

# Anything that `read_bytes` and `size_of` take.
Readable = Path | RemotePath | Compressed
Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS, _PATIENCE_SECONDS = 16, 0.002
MAX_JSON_BYTES, MAX_JSON_DEPTH = 256 << 20, 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_LFS_POINTER_BYTES = range(126, 145)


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
    pool = ThreadPoolExecutor(_THREADS)
    try:
        size = max(1, len(items) // (8 * _THREADS))
        groups = [items[start : start + size] for start in range(0, len(items), size)]
        return [
            r for group in pool.map(lambda g: [work(item) for item in g], groups) for r in group
        ]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
        read_bytes(path, size)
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


def find_manifest(path: AnyPath, format_name: str) -> "Json | None":
    """`path`, or the manifest.json in it, if that is JSON whose "format" is `format_name`."""
    candidate = path if is_file(path) else path / "manifest.json"
    if candidate.suffix != ".json" or not is_file(candidate):
        return None
    manifest = Json.load(candidate)
    return manifest if manifest.raw.get("format") == format_name else None


class NotJsonError(DataError):
    """The file can be read, but does not hold one JSON value within the limits."""


def read_json(path: AnyPath) -> Any:
    if (size := size_of(path)) > MAX_JSON_BYTES:
        raise NotJsonError(
            f"{path}: has {size:,} bytes, but a manifest may have at most {MAX_JSON_BYTES >> 20} "
            "MiB. Restore it, or open the data as several smaller parts."
        )
    try:
        data = read_bytes(path, size)
        if not _nests_too_deep(data):
            return json.loads(data)
        fault = f"nests more than {MAX_JSON_DEPTH} levels deep"
    except DataError:
        raise
    except MemoryError:
        fault = "holds more values than fit in memory"
    except ValueError as error:
        found = signatures.identify(data)
        if found and found.kind != "json":
            raise NotJsonError(str(found.error(path))) from None
        fault = f"is not valid JSON ({error})"
    raise NotJsonError(f"{path}: {fault}. Restore it.")


def _nests_too_deep(data: bytes) -> bool:
    """Found before parsing, since the parser's own limit is whatever the stack allows."""
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    depth = quotes = 0
    for start in range(0, len(marks), 1 << 20):
        part = marks[start : start + (1 << 20)]
        quotes_so_far = quotes + np.cumsum(part == ord('"'))
        depths = depth + np.cumsum(_DEPTH_STEPS[part] * (quotes_so_far % 2 == 0))
        if depths.max() > MAX_JSON_DEPTH:
            return True
        depth, quotes = depths[-1], quotes_so_far[-1]
    return False


class Json:
    """A JSON object from a file, whose look-ups raise DataError for a missing or bad value."""

    def __init__(self, path: AnyPath, value: Any) -> None:
        if not isinstance(value, dict):
            raise DataError(f"{path}: expected a JSON object, found {value!r:.60}. Restore it.")
        self.path = path
        self.raw: dict[str, Any] = value

    @classmethod
    def load(cls, path: AnyPath) -> "Json":
        return cls(path, read_json(path))

    @classmethod
    def load_if_any(cls, path: AnyPath, *marks: str) -> "Json | None":
        """None if it is missing or something else: such names are common, so it may be anyone's.

        A damaged one is an error if any of `marks` shows that it was ours.
        """
        try:
            value = read_json(path) if is_file(path) else None
        except NotJsonError:
            head = read_bytes(path, signatures.HEAD_BYTES)
            if any(mark.encode() in head for mark in marks):
                raise
            return None
        return cls(path, value) if isinstance(value, dict) else None

    def _get(self, key: str, expected: str, accept: Callable[[Any], bool]) -> Any:
        if key not in self.raw or not accept(self.raw[key]):
            found = f"is {self.raw[key]!r:.60}" if key in self.raw else "is missing"
            raise DataError(f'{self.path}: "{key}" must be {expected} but {found}. Correct it.')
        return self.raw[key]

    def count(self, key: str, most: int = 2**63 - 1) -> int:
        expected = f"an integer from 0 to {most}"
        return int(self._get(key, expected, lambda v: type(v) is int and 0 <= v <= most))

    def optional_id(self, key: str) -> int | None:
        return None if self.raw.get(key) is None else self.count(key, MAX_TOKEN_ID)

    def text(self, key: str) -> str:
        return str(self._get(key, "a string", lambda v: isinstance(v, str) and _is_name(v)))

    def texts(self, key: str) -> list[str]:
        return list(self._get(key, "a list of strings", _list_of(lambda v: isinstance(v, str))))

    def optional_counts(self, key: str) -> list[int | None]:
        accept = _list_of(lambda v: v is None or (type(v) is int and 0 <= v < 2**32))
        return list(self._get(key, "a list of sizes and nulls", accept))

    def file(self, key: str) -> AnyPath:
        """A file in this one's folder, or below it."""
        if not paths.stays_inside(name := self.text(key)):
            raise DataError(f"{self.path}: names {name}, which is outside its folder. Restore it.")
        return self.path.parent / name

    def dtype(self, key: str) -> str:
        expected = '"uint16" or "uint32"'
        return str(
            self._get(key, expected, lambda v: isinstance(v, str) and v in ("uint16", "uint32"))
        )

    def child(self, key: str) -> "Json":
        return Json(self.path, self._get(key, "an object", lambda v: isinstance(v, dict)))

    def children(self, key: str) -> list["Json"]:
        items = self._get(key, "a list", lambda v: isinstance(v, list))
        return [Json(self.path, item) for item in items]

    def check_total(self, key: str, parts: list["Json"]) -> int:
        total = sum(part.count(key) for part in parts)
        if self.count(key) != total:
            raise DataError(
                f'{self.path}: "{key}" is {self.count(key):,} but its shards add up to {total:,}. '
                "Restore the manifest."
            )
        return total


def _list_of(accept: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(accept, value))


def _is_name(text: str) -> bool:
    """JSON can hold what no file name does."""
    return not re.search("[\\0\\ud800-\\udc7f\\udd00-\\udfff]", text)
