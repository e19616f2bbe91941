"""The base class of a record cache's layouts, and the index of its keys in memory."""

import mmap
import os
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError, warn
from torchshards.records.codec import Record, TooLargeError
from torchshards.storage import signatures
from torchshards.storage.pieces.decoded import USUAL_DECODED_BYTES
from torchshards.storage.reading import AnyPath, read_bytes

Entries = NDArray[np.int64]  # [records, 4], with the fields of Entry
_MOST_RECENT = 4096


class Entry(NamedTuple):
    """Where a record lies in its data file."""

    key: int
    offset: int
    size: int
    checksum: int  # in an NPZ cache, whose index has none, the size again


class KeyIndex:
    """One shard's entries: a sorted array, and a dict of those added since it was last sorted.

    If a key was added more than once, its last entry counts.
    """

    def __init__(self) -> None:
        self._sorted: Entries = np.zeros((4, 0), np.int64)
        self._sorted_values = self._sorted.reshape(-1).data  # the keys come first
        self._recent: dict[int, Entry] = {}

    def add(self, entries: Entries) -> None:
        if len(self._recent) + len(entries) <= _MOST_RECENT:
            self._recent.update((entry[0], Entry(*entry)) for entry in entries.tolist())
        else:
            self._merge(entries)

    def find(self, key: int) -> Entry | None:
        if found := self._recent.get(key):
            return found
        # For a single key, bisecting plain integers is faster than a call into NumPy.
        values, count = self._sorted_values, self._sorted.shape[1]
        place = bisect_left(values, key, hi=count)
        return Entry(*values[place::count]) if place < count and values[place] == key else None

    def entries(self) -> Entries:
        """Returns all entries, sorted by key."""
        if self._recent:
            self._merge(np.zeros((0, 4), np.int64))
        return self._sorted.T

    def _merge(self, more: Entries) -> None:
        recent = np.array(list(self._recent.values()), np.int64).reshape(-1, 4)
        every = np.concatenate([self._sorted, recent.T, more.T], axis=1)
        every = every[:, np.argsort(every[0], kind="stable")]
        self._sorted = np.ascontiguousarray(
            every[:, np.append(every[0, 1:] != every[0, :-1], True)]
        )
        self._sorted_values, self._recent = self._sorted.reshape(-1).data, {}


class Layout(ABC):
    """Key k is in shard k mod num_shards. Calls of `index` and `find` must not overlap."""

    name: str
    all_packed: bool  # whether every record must be unpacked in Python for the native reader
    record_marker: bytes  # bytes that each record holds once, at its start or its end
    max_unpacked_bytes = USUAL_DECODED_BYTES

    def __init__(self, folder: AnyPath, num_shards: int) -> None:
        self.folder, self.num_shards = folder, num_shards

    @abstractmethod
    def data_path(self, shard: int) -> str: ...

    @abstractmethod
    def index(self, shard: int) -> KeyIndex:
        """Returns the shard's index, which includes every write that has finished by now."""

    def find(self, key: int) -> Entry | None:
        return self.index(key % self.num_shards).find(key)

    @abstractmethod
    def read(self, entry: Entry) -> Record: ...

    def download(self, entry: Entry) -> Any:
        """What `read_unpacked` would otherwise wait for, if the record is in object storage."""
        return None

    @abstractmethod
    def read_unpacked(self, entry: Entry, downloaded: Any = None) -> Any:
        """Returns the record's bytes as the append log stores them, without compression."""

    @abstractmethod
    def encode(self, key: int, record: Mapping[str, Any], level: int | None) -> bytes:
        """Refuses a record that this layout cannot hold exactly."""

    @abstractmethod
    def write(self, key: int, encoded: bytes, durable: bool) -> None: ...

    def data_size(self, shard: int) -> int:
        """Returns 0 if the file cannot be examined. Reading a record then reports the cause."""
        with suppress(OSError):
            return os.path.getsize(self.data_path(shard))
        return 0

    def warn_of_unlisted_records(self, shard: int, entries: Entries, data_size: int) -> None:
        """Warns if the data file holds several records after the last one that the index lists.

        That is the only sign of a truncated index. One such record is normal, since a writer may be
        at work or may have been killed. Measure `data_size` before reading the index.
        """
        end = int((entries[:, 1] + entries[:, 2]).max(initial=0))
        if not 0 <= end < data_size:
            return
        with (
            suppress(OSError, ValueError),
            open(self.data_path(shard), "rb") as file,
            mmap.mmap(file.fileno(), data_size, prot=mmap.PROT_READ) as data,
        ):
            first = data.find(self.record_marker, end)
            if first >= 0 and data.find(self.record_marker, first + 1) >= 0:
                warn(
                    f"{self.data_path(shard)}: has records after byte {end:,} that its index does "
                    "not list, so their keys read as missing. Restore the index, or put them again."
                )

    def damaged(self, entry: Entry, cause: object) -> DataError:
        path = self.data_path(entry.key % self.num_shards)
        record = f"{path}: the record of key {entry.key}, at byte {entry.offset:,},"
        if isinstance(cause, TooLargeError):
            return DataError(f"{record} {cause}.")
        if isinstance(cause, MemoryError):
            return DataError(f"{record} does not fit in memory. Free some, or put a smaller one.")
        return DataError(f"{record} cannot be read ({cause}). Restore the file, or put it again.")


def check_num_shards(stated_by: object, count: int, most: int) -> None:
    if not count:
        raise DataError(f"{stated_by}: has no shards. Restore it.")
    if count > most:
        raise DataError(
            f'{stated_by}: "num_shards" must be at most {most:,} but is {count:,}. Correct it.'
        )


def refuse_pointer(path: str | Path) -> None:
    """For a file that seems damaged: raises a clearer error if it is only a Git LFS pointer."""
    signatures.refuse_lfs_pointer(path, read_bytes(Path(path), signatures.HEAD_BYTES))
