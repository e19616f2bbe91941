"""The RecordCache."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import starmap
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from torchshards.common import arguments
from torchshards.common.errors import DataError
from torchshards.common.process import this_process
from torchshards.dataset import ArrayRows, RecordsFront
from torchshards.records import append_log, origin
from torchshards.records.attached import attach
from torchshards.records.codec import Record, encode, split_batch
from torchshards.records.layout import Entries, Entry, Layout
from torchshards.records.opening import open_layout
from torchshards.records.source import RecordSource
from torchshards.source import PadLengths, RowSource
from torchshards.storage import paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.local import locate_data
from torchshards.storage.lock import exclusive_byte
from torchshards.storage.pieces.decoded import USUAL_DECODED_BYTES
from torchshards.storage.reading import AnyPath, in_parallel

_ZSTD_LEVEL = 3


class RecordCache(RecordsFront):
    """Dicts of tensors, arrays, lists, scalars and strings under int64 keys, for many processes.

    The last `put` of a key wins, and every reader sees it from then on. As a Dataset, `cache[i]` is
    the record with the i-th smallest key; look-ups by key are `get` and `in`.

    Args:
        path: a folder, in which a cache is created if there is none. Or the URL of a cache in
            object storage, which can only be read.
        num_shards: of a new cache (16). Writers of different shards never wait for each other.
        compression: "zstd" compresses the records that this object writes.
        durable: a finished `put` always survives its process. With this, it survives a power cut.
        readonly: create nothing, and refuse to write.
        max_unpacked_bytes: a compressed record is refused if it would unpack to more than this,
            and to more than 100 times its size.
        storage_options: for fsspec, as in `ts.open`.
    """

    def __init__(
        self,
        path: paths.PathLike,
        *,
        num_shards: int | None = None,
        compression: Literal["zstd"] | None = None,
        durable: bool = False,
        readonly: bool = False,
        max_unpacked_bytes: int | str = "256MiB",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.path = locate_data(path, "RecordCache", storage_options, Cache.of())
        most_bytes = arguments.byte_count("max_unpacked_bytes", max_unpacked_bytes)
        if num_shards is not None:
            num_shards = arguments.integer("num_shards", num_shards, 1, append_log.MOST_SHARDS)
        if compression is not None:
            arguments.choice("compression", compression, ("zstd",))
        # These are pickled. The pickle is hashed for a `filter` of prepare that uses a cache, so
        # a later option is left out at its default: else a repeated append would not be recognised.
        self._options: dict[str, Any] = {
            "compression": compression,
            "durable": durable,
            "readonly": readonly,
        }
        if most_bytes != USUAL_DECODED_BYTES:
            self._options["max_unpacked_bytes"] = most_bytes
        self._level = _ZSTD_LEVEL if compression else None
        self._layout = open_layout(self.path, num_shards, readonly)
        self._layout.max_unpacked_bytes = most_bytes
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may find one taken
        self._counted: list[Entries] = []
        self._listed: Entries | None = None
        if num_shards not in (None, self.num_shards):
            raise DataError(
                f"{self.path}: has {self.num_shards} shards, not {num_shards}. Drop num_shards=."
            )

    @property
    def num_shards(self) -> int:
        """How many data files the keys are spread over."""
        return self._layout.num_shards

    def put(self, key: int, record: Mapping[str, Any]) -> None:
        """Stores a copy of `record` under `key`. What could not be read back exactly is refused."""
        self._writable_folder()
        key = _key(key)
        self._write(key, self._layout.encode(key, record, self._level))

    def put_many(
        self, keys: Iterable[int], records: Iterable[Mapping[str, Any]] | Mapping[str, Any]
    ) -> None:
        """Stores a record for each of `keys`. If any is refused, none is stored.

        Args:
            records: a list of dicts, or one dict whose values have the batch's dimension first.
        """
        self._writable_folder()
        listed = _keys(keys).tolist()
        pairs = zip(listed, split_batch(records, len(listed)), strict=True)
        encoded = [(key, self._layout.encode(key, record, self._level)) for key, record in pairs]
        for key, data in encoded:
            self._write(key, data)

    def _write(self, key: int, encoded: bytes) -> None:
        try:
            self._layout.write(key, encoded, bool(self._options["durable"]))
        except FileNotFoundError as error:
            raise DataError(f"{error.filename}: is missing. Restore it.") from None

    def get(self, key: int) -> Record | None:
        """The record under `key`, or None if there is none. A damaged one raises DataError."""
        entry = self._find(_key(key))
        return None if entry is None else self._layout.read(entry)

    def get_many(self, keys: Iterable[int]) -> list[Record | None]:
        """Like `get`, for each of `keys`. That may be a tensor, such as a batch's row_ids."""
        listed = list(keys.tolist() if hasattr(keys, "tolist") else keys)
        is_local = isinstance(self.path, Path)
        return list(map(self.get, listed)) if is_local else in_parallel(self.get, listed)

    def get_or_compute(self, key: int, compute: Callable[[], Mapping[str, Any]]) -> Record:
        """Of all the processes that ask for a missing key at once, one calls `compute`.

        Every one gets the record as it is stored, so on the CPU.
        """
        if (record := self.get(key)) is None:
            with exclusive_byte(self._writable_folder() / ".compute.lock", _key(key) % 2**63):
                if key not in self:
                    self.put(key, compute())
            record = self.get(key)
        assert record is not None
        return record

    def keys(self) -> list[int]:
        """All keys, in ascending order."""
        keys: list[int] = self._list()[:, 0].tolist()
        return keys

    def rows(
        self,
        keys: ArrayLike | Iterable[int] | None = None,
        *,
        pad_values: Mapping[str, Any] | None = None,
        pad_lengths: PadLengths | None = None,
    ) -> ArrayRows:
        """The records as they are now, for a Loader. Row i has `keys[i]`, or the i-th smallest key.

        Args:
            pad_values: by field, what to pad with. The default is 0.
            pad_lengths: by field, a size for the first dimension, or a size or None for each, as
                in (None, 512, None). By default, each takes the batch's largest.
        """
        entries = self._list()
        if keys is not None:
            wanted = _keys(keys)
            places = entries[:, 0].searchsorted(wanted)
            absent = np.append(entries[:, 0], 0)[places] != wanted
            if (absent := absent | (places == len(entries))).any():
                raise DataError(
                    f"{self.path}: has no record of key {wanted[absent][0]}, nor of "
                    f"{absent.sum() - 1:,} more of these. Put them first."
                )
            entries = entries[places]
        if not len(entries):
            raise DataError(
                f"{self.path}: there are no records to load. Check the path and the keys."
            )
        return ArrayRows(
            RecordSource(self._layout, entries, dict(pad_values or {}), dict(pad_lengths or {}))
        )

    def convert(self, path: paths.PathLike, **options: Any) -> "RecordCache":
        """Copies every record to a cache of our own layout at `path`, and opens that.

        Run again, it adds what differs. `options` are arguments of the new RecordCache.
        """
        target = RecordCache(path, **options)
        folder = target._writable_folder()
        is_same = isinstance(self.path, Path) and folder.samefile(self.path)
        if is_same or target._layout.name != append_log.AppendLogLayout.name:
            raise ValueError(f"{folder}: convert into a new folder")
        if (made_from := origin.load(self.path)) or origin.load(folder):
            origin.claim(folder, made_from, lambda: len(target))
        for entry in starmap(Entry, self._list().tolist()):
            record, there = self._layout.read(entry), target.get(entry.key)
            if there is None or encode(0, there) != encode(0, record):
                target.put(entry.key, record)
        return target

    def _attached_to(self, rows: RowSource, **options: Any) -> RowSource:
        return attach(rows, self._layout, self._list(), **options)

    def __contains__(self, key: object) -> bool:
        return self._find(_key(key)) is not None

    def __len__(self) -> int:
        with self._lock():
            self._counted = [self._layout.index(n).entries() for n in range(self.num_shards)]
        self._listed = None
        return sum(map(len, self._counted))

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Record:
        """Among the keys that `len` last counted, so that writers cannot shift an epoch's rows."""
        if self._listed is None:
            self._listed = _in_order(self._counted) if self._counted else self._list()
        if not -len(self._listed) <= operator.index(index) < len(self._listed):
            self._listed = self._list()
        key = int(self._listed[arguments.index("record", index, len(self._listed)), 0])
        record = self.get(key)
        assert record is not None
        return record

    def __iter__(self) -> Iterator[Record]:
        return (self._layout.read(Entry(*entry.tolist())) for entry in self._list())

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self._options)

    def __repr__(self) -> str:
        return f"<RecordCache {self.path}>"

    def _lock(self) -> threading.Lock:
        pid = this_process.pid
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.Lock())

    def _find(self, key: int) -> Entry | None:
        with self._lock():
            return self._layout.find(key)

    def _list(self) -> Entries:
        with self._lock():
            shards = [self._layout.index(n).entries() for n in range(self.num_shards)]
        return _in_order(shards)

    def _writable_folder(self) -> Path:
        if not isinstance(self.path, Path):
            raise ValueError(
                f"{self.path}: is in object storage, so it can only be read. Write to a folder, "
                "and upload that."
            )
        if self._options["readonly"]:
            raise ValueError(f"{self.path}: was opened with readonly=True")
        return self.path


def writable_folder_of(cache: RecordCache) -> Path:
    return cache._writable_folder()


def layout_of(cache: RecordCache) -> Layout:
    return cache._layout


def entries_of(cache: RecordCache) -> Entries:
    """Where each record lies, in the order of the keys."""
    return cache._list()


def _in_order(shards: list[Entries]) -> Entries:
    entries = np.concatenate(shards)
    return entries[np.argsort(entries[:, 0], kind="stable")]


def _reopen(path: AnyPath, options: dict[str, Any]) -> RecordCache:
    open_layout(path, None, readonly=True)  # a copy must not make a new one
    if isinstance(path, Path):
        return RecordCache(path, **options)
    return RecordCache(path.store.url, storage_options=path.store.options, **options)


def _key(key: Any) -> int:
    if type(key) is int and -(2**63) <= key < 2**63:
        return key
    if isinstance(key, torch.Tensor) and key.dtype == torch.bool:  # it would pass for 0 or 1
        raise TypeError("a key must be an integer, not a bool. For a mask, use its nonzero().")
    return arguments.integer("a key", key, -(2**63))


def _keys(keys: Any) -> Entries:
    if isinstance(keys, range):
        return np.arange(keys.start, keys.stop, keys.step)
    if hasattr(keys, "shape"):
        array = np.asarray(keys.cpu() if hasattr(keys, "cpu") else keys)
        if array.dtype.kind == "i" and array.ndim == 1:
            return array.astype(np.int64)
    return np.array([_key(key) for key in keys], np.int64)
