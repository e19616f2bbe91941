"""Our own layout, version 1: an append-only data file and an index for each shard.

A record exists once its index entry does. Whatever a killed writer left before that is ignored.
"""

import json
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.errors import DataError
from torchshards.formats.reading import Json, unreadable
from torchshards.records import codec
from torchshards.records.layout import Entry, KeyIndex, Layout, opened, write_at
from torchshards.storage.atomic import write_atomically
from torchshards.storage.compressed import zstd
from torchshards.storage.lock import exclusive

META, FORMAT, VERSION = "records.json", "torchshards-records", 1
MOST_SHARDS = 2**16
_ENTRY_BYTES = 32


class OwnLayout(Layout):
    name, all_packed = "torchshards", False

    def __init__(self, folder: Path, num_shards: int) -> None:
        super().__init__(folder, num_shards)
        self._stems = [f"{folder}/records-{shard:05}" for shard in range(num_shards)]
        self._known: dict[int, tuple[KeyIndex, int, bytes]] = {}  # with its size and last entry

    @classmethod
    def load(cls, folder: Path) -> "OwnLayout":
        meta = Json.load(folder / META)
        if (meta.raw.get("format"), meta.raw.get("version")) != (FORMAT, VERSION):
            raise DataError(
                f"{meta.path}: is not version {VERSION} of a record cache. Upgrade torchshards, or "
                "choose another folder."
            )
        if not (num_shards := meta.count("num_shards", MOST_SHARDS)):
            raise DataError(f"{meta.path}: has no shards. Restore it.")
        return cls(folder, num_shards)

    def create(self) -> None:
        """The caller holds the folder's lock. Since every file is made now, none can go missing."""
        files = [Path(stem + ending) for stem in self._stems for ending in (".data", ".index")]
        for path in files:
            path.touch()
        meta = {"format": FORMAT, "version": VERSION, "num_shards": self.num_shards}
        write_atomically(self.folder / META, json.dumps(meta).encode() + b"\n")

    def data_path(self, shard: int) -> str:
        return self._stems[shard] + ".data"

    def index(self, shard: int) -> KeyIndex:
        path = self._stems[shard] + ".index"
        index, size, last = self._known.get(shard) or (KeyIndex(), 0, b"")
        try:
            # Opened each time: on NFS, that is what shows another machine's writes.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, 4096, size - len(last))
                if len(data) == 4096:
                    with open(descriptor, "rb", closefd=False) as file:
                        file.seek(size - len(last))
                        data = file.read()
            finally:
                os.close(descriptor)
        except OSError as error:
            raise unreadable(Path(path), error) from None
        if data == last:
            return index
        if not data.startswith(last):
            raise DataError(
                f"{path}: was cut short or replaced. Restore it, or open the cache again."
            )
        new = data[len(last) :]
        count = _C.count_intact(new, _ENTRY_BYTES)
        # Part of an entry is an unfinished write, and so are zeros, which a power cut can leave.
        if new[count * _ENTRY_BYTES : len(new) - len(new) % _ENTRY_BYTES].strip(b"\0"):
            raise DataError(
                f"{path}: entry {size // _ENTRY_BYTES + count:,} fails its checksum. Restore the "
                f"file, or cut it to {size + count * _ENTRY_BYTES:,} bytes to keep what is before."
            )
        if count:
            entries = np.frombuffer(new, "<i8", 4 * count).reshape(-1, 4).copy()
            if (entries[:, 0] % self.num_shards != shard).any() or (entries[:, 1:3] < 0).any():
                raise DataError(f"{path}: has entries of another shard. Restore it, and {META}.")
            entries[:, 3] &= 2**32 - 1
            index.add(entries)
            end = count * _ENTRY_BYTES
            self._known[shard] = index, size + end, new[end - _ENTRY_BYTES : end]
        return index

    def read(self, entry: Entry) -> codec.Record:
        data, fields = self._read(entry)
        try:
            return codec.decode(data, fields)
        except KeyError as error:
            raise self.damaged(entry, f"this torch has no type {error}") from None
        except (ValueError, TypeError, RuntimeError, SyntaxError) as error:
            raise self.damaged(entry, error) from None

    def read_unpacked(self, entry: Entry) -> Any:
        return self._read(entry)[0]

    def _read(self, entry: Entry) -> tuple[NDArray[np.uint8], codec.Fields]:
        path = os.fsencode(self.data_path(entry.key % self.num_shards))
        data, fields = _C.read_record(path, entry.key, entry.offset, entry.size)
        if fields is not None:
            return data, fields
        try:
            data = codec.unpack(data)
        except (ValueError, zstd.ZstdError) as error:
            raise self.damaged(entry, error) from None
        return data, _C.record_fields(path, entry.key, entry.offset, data)

    def write(self, key: int, record: Mapping[str, Any], level: int | None, durable: bool) -> None:
        parts = codec.encode(key, record, level)
        stem = self._stems[key % self.num_shards]
        with (
            exclusive(stem + ".index", create=False) as index,
            opened(stem + ".data", os.O_WRONLY) as data,
        ):
            place, last = _end_of(index)
            # Past the last record even if the file has lost it, so that no entry ever lies.
            end = max(os.lseek(data, 0, os.SEEK_END), last)
            offset = end + -end % codec.ALIGNMENT
            size = write_at(data, parts, offset, durable)
            entry = struct.pack("<qQQ4s", key, offset, size, parts[0][4:8])
            write_at(index, [entry + struct.pack("<I", _C.crc32c([entry]))], place, durable)


def _end_of(index: int) -> tuple[int, int]:
    """Where the next entry goes, and where the last one's record ends."""
    place = os.lseek(index, 0, os.SEEK_END) // _ENTRY_BYTES * _ENTRY_BYTES
    while place:
        entry = os.pread(index, _ENTRY_BYTES, place - _ENTRY_BYTES)
        if any(entry):
            intact = _C.count_intact(entry, _ENTRY_BYTES)
            return place, sum(struct.unpack_from("<QQ", entry, 8)) * intact
        place -= _ENTRY_BYTES
    return 0, 0
