"""What the two layouts of a cache have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards.errors import DataError
from torchshards.records.codec import Record

Entries = NDArray[np.int64]  # [records, 4]: key, offset, size, and a mark of the content
_MOST_RECENT = 4096


class Entry(NamedTuple):
    key: int
    offset: int
    size: int
    mark: int


class KeyIndex:
    """One shard's keys: a sorted array, and a dict of the few since. The last one wins."""

    def __init__(self) -> None:
        self._sorted: Entries = np.zeros((4, 0), np.int64)
        self._recent: dict[int, Entry] = {}

    def add(self, entries: Entries) -> None:
        if len(self._recent) + len(entries) <= _MOST_RECENT:
            self._recent.update((entry[0], Entry(*entry)) for entry in entries.tolist())
        else:
            self._merge(entries)

    def find(self, key: int) -> Entry | None:
        if found := self._recent.get(key):
            return found
        keys = self._sorted[0]
        place = keys.searchsorted(key)
        return (
            Entry(*self._sorted[:, place].tolist())
            if place < len(keys) and keys[place] == key
            else None
        )

    def entries(self) -> Entries:
        """In order of their keys."""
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
        self._recent = {}


class Layout(ABC):
    """Key k is in shard k mod num_shards. Calls of `index` and `find` must not overlap."""

    name: str
    all_packed: bool  # whether the Loader needs Python for every record

    def __init__(self, folder: Path, num_shards: int) -> None:
        self.folder, self.num_shards = folder, num_shards

    @abstractmethod
    def data_path(self, shard: int) -> str: ...

    @abstractmethod
    def index(self, shard: int) -> KeyIndex:
        """With every write that has finished by now."""

    def find(self, key: int) -> Entry | None:
        return self.index(key % self.num_shards).find(key)

    @abstractmethod
    def read(self, entry: Entry) -> Record: ...

    @abstractmethod
    def read_unpacked(self, entry: Entry) -> Any:
        """Its bytes as our own layout has them, without compression."""

    @abstractmethod
    def write(
        self, key: int, record: Mapping[str, Any], level: int | None, durable: bool
    ) -> None: ...

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            name: {} for name in ("_known", "_kept")
        }  # they are read and opened again

    def damaged(self, entry: Entry, cause: object) -> DataError:
        return DataError(
            f"{self.data_path(entry.key % self.num_shards)}: the record of key {entry.key}, at "
            f"byte {entry.offset:,}, cannot be read ({cause}). Restore the file, or put it again."
        )
