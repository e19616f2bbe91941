"""Caches of NPZ records, with a binary and a text index for each shard. See docs/formats.md."""

from __future__ import annotations

import io
import mmap
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.records import codec
from torchshards.records.layout import Entry, KeyIndex, Layout, check_num_shards, refuse_pointer
from torchshards.storage import json_files, paths
from torchshards.storage.atomic import write_atomically
from torchshards.storage.lock import exclusive
from torchshards.storage.reading import exists, read_array, read_bytes, size_of, unreadable

META = "shards.meta.json"
_MOST_SHARDS = 10**5  # file names have five digits
_ROW_BYTES = 24
_ZIP_END, _ZIP_END_BYTES = b"PK\5\6", 22
_LINE = re.compile(rb"(-?[0-9]{1,19})\t([0-9]{1,18})\t([0-9]{1,18})\r?")
_APPEND = os.O_RDWR | os.O_CREAT
_UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, struct.error, TokenError, SyntaxError, EOFError, OSError),
    *(ValueError, TypeError, RuntimeError, OverflowError, MemoryError),
)


@dataclass
class _Meta:
    version: json_files.Count
    num_shards: json_files.Count
    record_format: Any = "npz"


class _End(NamedTuple):
    """How far a shard has been read, so that appending to it does not mean reading it all again."""

    rows: int
    last_row: list[int]
    data_bytes: int  # where its last record ends


class NpzLayout(Layout):
    name, all_packed = "npz", True
    record_marker = _ZIP_END
    folder: Path

    def __init__(self, folder: Path) -> None:
        path = folder / META
        meta = json_files.decode(path, json_files.load(path).content, _Meta)
        if meta.version != 1 or meta.record_format != "npz":
            raise DataError(f"{path}: is not version 1 with npz records. Restore it.")
        check_num_shards(path, meta.num_shards, _MOST_SHARDS)
        super().__init__(folder, meta.num_shards)
        # By shard: its index, the `_stamp` of its files when they were read, and how far that was.
        self._known: dict[int, tuple[KeyIndex, object, _End | None]] = {}
        self._write_ends: dict[int, _End | None] = {}  # used by `write`, under each shard's lock

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads the indexes for itself."""
        return vars(self) | {"_known": {}, "_write_ends": {}}

    def _path(self, shard: int, ending: str) -> Path:
        return self.folder / f"data-{shard:05}{ending}"

    def data_path(self, shard: int) -> str:
        return str(self._path(shard, ".bin"))

    def index(self, shard: int) -> KeyIndex:
        stamp = [_stamp(self._path(shard, ending)) for ending in (".idx.bin", ".idx", ".bin")]
        index, known_stamp, end = self._known.get(shard) or (KeyIndex(), None, None)
        if known_stamp == stamp or not (known_stamp or any(stamp)):  # A shard may have no files.
            return index
        rows, is_whole, end = self._rows_since(shard, end)
        if stamp[2] and stamp[2][0] and not any(stamp[:2]) and self._has_lost_index(shard):
            raise DataError(f"{self.data_path(shard)}: has no index beside it. Restore that.")
        entries = np.column_stack([rows, rows[:, 2]])
        if known_stamp is None and stamp[2]:
            self.warn_of_unlisted_records(shard, entries, stamp[2][0])
        index = KeyIndex() if is_whole else index
        index.add(entries)
        self._known[shard] = index, stamp, end
        return index

    def _rows_since(
        self, shard: int, end: _End | None
    ) -> tuple[NDArray[np.int64], bool, _End | None]:
        """Reads the index rows after `end`, or all rows if the index was not simply appended to.

        Returns the rows, whether they are all of them, and the new end.
        """
        if end and (rows := self._appended_rows(shard, end)) is not None:
            if len(rows):
                end = _End(end.rows + len(rows), rows[-1].tolist(), int(rows[-1, 1:].sum()))
            return rows, False, end
        rows = self._rows(shard)
        data_bytes = int(rows[:, 1:].sum(axis=1).max(initial=0))
        return rows, True, _End(len(rows), rows[-1].tolist(), data_bytes) if len(rows) else None

    def _appended_rows(self, shard: int, end: _End) -> NDArray[np.int64] | None:
        """Returns the rows after `end`, if they account for every byte the data file has gained.

        Every put adds bytes to the data file, so in that case no put has rewritten an earlier row.
        """
        path = self._path(shard, ".idx.bin")
        data = read_bytes(path, offset=(end.rows - 1) * _ROW_BYTES) if exists(path) else b""
        rows = _binary_rows(data)
        if not len(rows) or rows[0].tolist() != end.last_row:
            return None
        keys, offsets, sizes = rows[1:].T
        bounds = np.cumsum([end.data_bytes, *sizes])
        is_appended = (
            (keys > rows[:-1, 0]).all()
            and (keys % self.num_shards == shard).all()
            and (sizes > 0).all()
            and (offsets == bounds[:-1]).all()
            and bounds[-1] == self.data_size(shard)
        )
        return rows[1:] if is_appended else None

    def _has_lost_index(self, shard: int) -> bool:
        """Whether a data file without an index is damage, and not a first write in progress.

        Other tools create the index only after they have written a shard's first record.
        """
        path = self._path(shard, ".bin")
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                has_two = data.find(_ZIP_END, data.find(_ZIP_END) + 1) > 0
        except OSError as error:
            raise unreadable(path, error) from None
        has_writer = exists(self._path(shard, ".idx.lock"))
        return (has_two or not has_writer) and not exists(self._path(shard, ".idx"))

    def _rows(self, shard: int) -> NDArray[np.int64]:
        path = self._path(shard, ".idx.bin")
        # Some readers leave a binary index of one byte behind, which counts as empty.
        rows = _binary_rows(read_bytes(path) if exists(path) else b"")
        # A record does not hold its key, so only the rows themselves can show a damaged one.
        ascends = (rows[1:, 0] > rows[:-1, 0]).all()
        if not len(rows) and exists(path := self._path(shard, ".idx")):
            rows = _parse(path)
        if not ascends or (rows[:, 0] % self.num_shards != shard).any() or _overlap(rows):
            refuse_pointer(path)
            raise DataError(
                f"{path}: has rows of another shard, or is damaged. Restore it, and {META}."
            )
        return rows

    def read(self, entry: Entry) -> codec.Record:
        path = self._path(entry.key % self.num_shards, ".bin")
        try:
            return self._parse_record(read_array(path, "u1", entry.size, entry.offset))
        except _UNREADABLE as error:
            refuse_pointer(path)
            raise (error if isinstance(error, DataError) else self.damaged(entry, error)) from None

    def _parse_record(self, data: NDArray[np.uint8]) -> codec.Record:
        with zipfile.ZipFile(io.BytesIO(data.data)) as archive:
            members = archive.infolist()
            # A damaged row may cover several records, of which zipfile would read only the last.
            starts = [member.header_offset for member in members]
            if min([*starts, len(data) - _ZIP_END_BYTES]):
                raise ValueError("it does not start where the index says")
            if len(members) != struct.unpack_from("<H", data.data, len(data) - 12)[0]:
                raise ValueError("its list of fields is damaged")
            size = sum(member.file_size for member in members)
            if codec.is_too_large(len(data), size, self.max_unpacked_bytes):
                raise codec.TooLargeError(len(data), size)
            return {m.filename.removesuffix(".npy"): _read_member(archive, m) for m in members}

    def read_unpacked(self, entry: Entry, downloaded: Any = None) -> Any:
        return codec.encode(entry.key, self.read(entry))

    def encode(self, key: int, record: Mapping[str, Any], level: int | None) -> bytes:
        return _as_npz(record, compressed=level is not None)

    def write(self, key: int, encoded: bytes, durable: bool) -> None:
        shard = key % self.num_shards
        with exclusive(self._path(shard, ".idx.lock")):
            binary = self._path(shard, ".idx.bin")
            end = self._write_ends[shard] = self._rows_since(shard, self._write_ends.get(shard))[2]
            count = size_of(binary) // _ROW_BYTES if exists(binary) else 0
            if not end:
                self.index(shard)  # refuses records that have lost their index
                self._path(shard, ".idx").touch()
            with _opened(self.data_path(shard), os.O_RDWR if end else _APPEND) as file:
                # Even in a truncated file, write past every listed record, so that no old row
                # points at the new one.
                offset = max(os.lseek(file, 0, os.SEEK_END), end.data_bytes if end else 0)
                row = np.array([[key, offset, _write_at(file, encoded, offset, durable)]], "<i8")
            is_in_order = count and end and key > end.last_row[0]
            every = row if is_in_order else np.concatenate([self._rows(shard), row])
            with _opened(self._path(shard, ".idx"), _APPEND) as file:
                line = "{}\t{}\t{}\n".format(*row[0]).encode()
                _write_at(file, line, _drop_unfinished_line(file), durable)
            if is_in_order:
                with _opened(binary, os.O_RDWR) as file:
                    _write_at(file, row.tobytes(), count * _ROW_BYTES, durable)
                return
            # Other readers search the binary index, so it has to be whole and stay in order.
            index = KeyIndex()
            index.add(np.column_stack([every, every[:, 2]]))
            write_atomically(binary, index.entries()[:, :3].tobytes())


def _binary_rows(data: bytes) -> NDArray[np.int64]:
    """A part of a row at the end is an unfinished write."""
    return np.frombuffer(data, "<i8", len(data) // _ROW_BYTES * 3).reshape(-1, 3)


def _overlap(rows: NDArray[np.int64]) -> bool:
    """Whether any bytes are given to two keys, or lie before the file's start."""
    keys, offsets, sizes = rows[np.argsort(rows[:, 1], kind="stable")].T
    shared = (np.diff(offsets) < sizes[:-1]) & (keys[1:] != keys[:-1])
    return bool(shared.any() or (rows[:, 1:] < 0).any())


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    # For any other method, and for a read with no size, zipfile unpacks without a limit.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is neither stored nor deflated")
    with archive.open(member) as stream:
        data = stream.read(member.file_size + 1)  # to its end, so that its CRC is checked
    try:
        return _from_numpy(np.lib.format.read_array(io.BytesIO(data), allow_pickle=False))
    except ValueError as error:
        if "allow_pickle" in str(error):  # NumPy's words would suggest turning that on.
            raise ValueError("it holds pickled Python objects, which are never read") from None
        raise


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """A value that changes whenever the file does. None if it is missing."""
    status = paths.status(path)
    return None if status is None else (status.st_size, status.st_ino, status.st_mtime_ns)


def _parse(path: Path) -> NDArray[np.int64]:
    *lines, _unfinished = read_bytes(path).split(b"\n")
    rows = np.zeros((len(lines), 3), np.int64)
    for number, line in enumerate(lines):
        found = _LINE.fullmatch(line)
        if not found or not -(2**63) <= int(found[1]) < 2**63:
            refuse_pointer(path)
            raise DataError(
                f"{path}: line {number + 1:,} is not a key, an offset and a size. Restore it."
            )
        rows[number] = [int(text) for text in found.groups()]
    return rows


def _drop_unfinished_line(file: int) -> int:
    size = os.lseek(file, 0, os.SEEK_END)
    tail = os.pread(file, 128, max(0, size - 128))
    end = size - len(tail.rpartition(b"\n")[2])
    if end < size:
        os.ftruncate(file, end)
    return end


def _from_numpy(array: NDArray[Any]) -> Any:
    codec.check_characters(array)
    if array.dtype.kind in "US" and not array.ndim:
        return array.item()
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        return array
    return torch.from_numpy(np.asarray(array, array.dtype.newbyteorder("="), order="C"))


def _as_npz(record: Mapping[str, Any], compressed: bool) -> bytes:
    """np.savez is not used, since it mistakes fields named `file` or `allow_pickle` for options."""
    codec.check_record(record)
    output = io.BytesIO()
    with zipfile.ZipFile(
        output, "w", zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    ) as archive:
        for name, value in record.items():
            field = codec.field_of(name, value)
            if isinstance(value, str | bytes):
                array = np.array(value)
                fits = array.item() == value  # NumPy drops NULs at the end
            elif fits := hasattr(np, field.dtype) or field.kind != codec.Kind.TENSOR:
                array = field.data.view(field.dtype).reshape(field.shape)
            if not fits:
                raise TypeError(
                    f"field {name!r}: an NPZ cache cannot hold this {type(value).__name__} "
                    f"({field.dtype}) exactly. Cast it, or convert() the cache."
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
        size = sum(member.file_size for member in archive.infolist())
    if codec.is_too_large(output.tell(), size):  # a reader would take it for a decompression bomb
        return _as_npz(record, compressed=False)
    return output.getvalue()


@contextmanager
def _opened(path: str | Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write_at(descriptor: int, data: bytes, offset: int, durable: bool) -> int:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)
    if durable:
        os.fdatasync(descriptor)
    return written
