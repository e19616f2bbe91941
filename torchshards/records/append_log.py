"""Our own layout, version 1: an append-only data file and an index for each shard.

A record counts as written once its index entry is. Data that a killed writer left without an entry
is ignored.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.common.process import this_process
from torchshards.records import codec
from torchshards.records.layout import (
    Entries,
    Entry,
    KeyIndex,
    Layout,
    check_num_shards,
    refuse_pointer,
)
from torchshards.storage import json_files, signatures
from torchshards.storage.atomic import write_atomically
from torchshards.storage.lock import KeptFile
from torchshards.storage.reading import AnyPath, unreadable

META, FORMAT, VERSION = "records.json", "torchshards-records", 1
CREATE_LOCK = ".create.lock"  # It is held while the folder's JSON files are written.
MOST_SHARDS = 2**16
_ENTRY_BYTES = 32
_MOST_KEPT = 128  # files that stay open, in all caches together


def stem_of(shard: int) -> str:
    return f"records-{shard:05}"


@dataclass
class _Meta:
    num_shards: json_files.Count


class AppendLogLayout(Layout):
    name, all_packed = "torchshards", False
    record_marker = b"TSR1"

    def __init__(self, folder: AnyPath, num_shards: int) -> None:
        super().__init__(folder, num_shards)
        self._stems = [f"{folder}/{stem_of(shard)}" for shard in range(num_shards)]
        self._data_paths = [os.fsencode(self.data_path(shard)) for shard in range(num_shards)]
        # By shard: its index, how many bytes of the index file were read, and the last entry read.
        self._known: dict[int, tuple[KeyIndex, int, bytes]] = {}
        self._kept: dict[tuple[int, str, bool], KeptFile] = {}  # by shard, ending and writability

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads the indexes and opens the files for itself."""
        return vars(self) | {"_known": {}, "_kept": {}}

    @classmethod
    def load(cls, folder: AnyPath) -> AppendLogLayout:
        meta = json_files.load(folder / META)
        if (meta.content.get("format"), meta.content.get("version")) != (FORMAT, VERSION):
            raise DataError(
                f"{meta.path}: is not version {VERSION} of a record cache. Upgrade torchshards, or "
                "choose another folder."
            )
        num_shards = json_files.decode(meta.path, meta.content, _Meta).num_shards
        check_num_shards(meta.path, num_shards, MOST_SHARDS)
        return cls(folder, num_shards)

    def create(self) -> None:
        """Creates every file now, so that a lost one is noticed. The caller holds the lock."""
        files = [Path(stem + ending) for stem in self._stems for ending in (".data", ".index")]
        for path in files:
            path.touch()
        meta = {"format": FORMAT, "version": VERSION, "num_shards": self.num_shards}
        write_atomically(Path(f"{self.folder}/{META}"), json.dumps(meta).encode() + b"\n")

    def data_path(self, shard: int) -> str:
        return self._stems[shard] + ".data"

    def _file(self, shard: int, ending: str, writable: bool, reopen: bool) -> KeptFile:
        file = self._kept.get((shard, ending, writable))
        if reopen or file is None or file.pid != this_process.pid:
            self._kept.pop((shard, ending, writable), None)
            file = KeptFile(self._stems[shard] + ending, writable)
            if KeptFile.count <= _MOST_KEPT:
                self._kept[shard, ending, writable] = file
        return file

    def find(self, key: int) -> Entry | None:
        shard = key % self.num_shards
        if shard in self._known and (entry := self._read_new_entries(shard, False).find(key)):
            return entry
        return self.index(shard).find(key)

    def index(self, shard: int) -> KeyIndex:
        # Only reopening shows that a file was deleted or, on NFS, written by another machine.
        if shard in self._known:
            return self._read_new_entries(shard, reopen=True)
        data_size = self.data_size(shard)
        index = self._read_new_entries(shard, reopen=True)
        self._known.setdefault(shard, (index, 0, b""))
        self.warn_of_unlisted_records(shard, index.entries(), data_size)
        return index

    def _read_new_entries(self, shard: int, reopen: bool) -> KeyIndex:
        index, size, last = self._known.get(shard) or (KeyIndex(), 0, b"")
        try:
            file = self._file(shard, ".index", False, reopen)
            data = os.pread(file.descriptor, 256, size - len(last))
            if len(data) == 256:
                with open(file.descriptor, "rb", closefd=False) as stream:
                    stream.seek(size - len(last))
                    data = stream.read()
        except OSError as error:
            raise unreadable(Path(self._stems[shard] + ".index"), error) from None
        if data == last:
            return index
        path = self._stems[shard] + ".index"
        if not data.startswith(last):
            raise DataError(
                f"{path}: was cut short or replaced. Restore it, or open the cache again."
            )
        new = data[len(last) :]
        if len(entries := self.parse_entries(shard, new, size)):
            index.add(entries)
            end = len(entries) * _ENTRY_BYTES
            self._known[shard] = index, size + end, new[end - _ENTRY_BYTES : end]
        return index

    def parse_entries(self, shard: int, new: bytes, size: int) -> Entries:
        """The finished entries in `new`, which starts `size` bytes into the shard's index."""
        path, count = self._stems[shard] + ".index", _C.count_intact(new)
        # Part of an entry is an unfinished write, and so are zeros, which a power cut can leave.
        if new[count * _ENTRY_BYTES : len(new) - len(new) % _ENTRY_BYTES].strip(b"\0"):
            signatures.refuse_lfs_pointer(path, new)
            raise DataError(
                f"{path}: entry {size // _ENTRY_BYTES + count:,} fails its checksum. Restore the "
                f"file, or cut it to {size + count * _ENTRY_BYTES:,} bytes to keep what is before."
            )
        entries = np.frombuffer(new, "<i8", 4 * count).reshape(-1, 4).copy()
        if (entries[:, 0] % self.num_shards != shard).any() or (entries[:, 1:3] < 0).any():
            raise DataError(f"{path}: has entries of another shard. Restore it, and {META}.")
        entries[:, 3] &= 2**32 - 1
        return entries

    def read(self, entry: Entry) -> codec.Record:
        fields = self._read(entry, self.download(entry))[1]
        try:
            return codec.decode(fields)
        except KeyError as error:
            raise self.damaged(entry, f"this torch has no type {error}") from None
        except (ValueError, TypeError, RuntimeError, SyntaxError) as error:
            raise self.damaged(entry, error) from None

    def read_unpacked(self, entry: Entry, downloaded: Any = None) -> Any:
        return self._read(entry, self.download(entry) if downloaded is None else downloaded)[0]

    def _read(self, entry: Entry, downloaded: Any) -> tuple[NDArray[np.uint8], codec.Fields]:
        key, offset, size, checksum = entry
        path = self._data_paths[key % self.num_shards]
        try:
            data, found, fields = (
                _C.read_record(path, key, offset, size, codec.SHARED_TYPES)
                if downloaded is None
                else _C.check_record(path, key, offset, downloaded, codec.SHARED_TYPES)
            )
            # Another cache's data file can have a whole record of this key in the same place.
            if found != checksum:
                raise ValueError("it is not the one that the index lists")
            if fields is None:
                data = codec.unpack(data, self.max_unpacked_bytes)
                fields = _C.record_fields(path, key, offset, data, codec.SHARED_TYPES)
        except DataError:
            if downloaded is None:
                refuse_pointer(os.fsdecode(path))
            raise
        except (ValueError, MemoryError) as error:
            raise self.damaged(entry, error) from None
        return data, fields

    def encode(self, key: int, record: Mapping[str, Any], level: int | None) -> bytes:
        return codec.encode(key, record, level)

    def write(self, key: int, encoded: bytes, durable: bool) -> None:
        shard = key % self.num_shards
        for reopen in (False, True):  # reopen once, since a deleted file may have been restored
            index, data = (
                self._file(shard, ".index", True, reopen),
                self._file(shard, ".data", True, reopen),
            )
            with index:
                failure = _C.append_record(data.descriptor, index.descriptor, encoded, durable)
            if not failure:
                return
            if failure not in (errno.ENOENT, errno.ESTALE):
                break
        if failure == errno.EBADMSG:
            refuse_pointer(self._stems[shard] + ".index")
            raise DataError(f"{self._stems[shard]}.index: its last entry is damaged. Restore it.")
        raise OSError(failure, os.strerror(failure), self.data_path(shard))
