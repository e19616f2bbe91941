"""Opens Arrow files of series for the native reader. Only their headers are read at open."""

import hashlib
import os
import struct
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from torchshards import _C
from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.series.columns import (
    SHAPE_ENDING,
    Buffers,
    Column,
    column_buffers,
    column_of,
    find_values,
)
from torchshards.storage.pieces.decoded import MOST_RATIO, USUAL_DECODED_BYTES, DecodedPieces
from torchshards.storage.reading import in_parallel, unreadable
from torchshards.tokens.formats import arrow_ipc

_PROBES = 4  # samples of each file in the fingerprint; saved states depend on this number
_LZ4_MARK_BYTES = 12
# The flags of an LZ4 frame that checks itself: block checksums, a stated size or a total checksum.
_LZ4_OWN_CHECKS = 0x1C


@dataclass(frozen=True)
class RecordBatch:
    """A record batch. Its buffers are in the order of ArrowBatch in csrc/series/series.h."""

    path: Path
    identity: _C.FileIdentity
    number: int  # in its file
    rows: int
    codec: str | None
    buffers: Buffers
    size: int  # once decoded, if it is compressed
    # Set only if the file has columns that the native reader cannot read, and pyarrow must.
    headers: arrow_ipc.Batch | None


class _File(NamedTuple):
    path: Path
    identity: _C.FileIdentity
    fields: list[arrow_ipc.Field]
    batches: dict[int, arrow_ipc.Batch]  # those with rows, by number


class SeriesFiles:
    """The record batches of some Arrow files, as one table. `memory` limits decompressed data."""

    def __init__(self, files: list[Path], column: str, memory: int) -> None:
        found = [file for file in in_parallel(_read_file, files) if file.batches]
        self.columns = _shared_columns(found, column)
        every = {field.name for file in found for field in file.fields}
        in_batches = {column, column + SHAPE_ENDING, *(other.name for other in self.columns)}
        self.left_out = sorted(every - in_batches)
        self.batches: list[RecordBatch] = []
        native, digest = [], hashlib.sha256(column.encode())
        for file in found:
            digest.update(f"{file.identity.size} {file.identity.sample}\n".encode())
            native += self._add_batches(file, column)
        self.fingerprint = digest.hexdigest()[:32]
        self.first_rows = [0, *accumulate(batch.rows for batch in self.batches)]
        self._plan_decoding(memory)
        for batch in self.batches:
            check_decoded_size(batch, batch.size, batch.buffers, memory)
        self._pieces = self.largest and DecodedPieces(
            files[0].parent, partial(_decode, self.batches, memory), memory
        )
        columns = [_C.SeriesColumn(c.name, c.dtype, c.item_bytes, c.is_text) for c in self.columns]
        self.native = _C.SeriesTable(
            native, columns, self._pieces.handle if self._pieces else 0, self.largest
        )

    def _add_batches(self, file: _File, column: str) -> list[_C.ArrowBatch]:
        path, identity, fields, batches = file
        values = find_values(path, fields, column)
        places = {field.name: place for place, field in enumerate(fields)}
        mapped, native = _C.File(os.fsencode(path), identity, True), []
        for number, headers in batches.items():
            buffers = values.buffers(headers.columns)
            for other in self.columns:
                buffers += column_buffers(headers.columns[places[other.name]])
            size = decoded_size(path, buffers) if headers.codec else 0
            kept = headers if len(fields) > len(self.columns) + 1 else None
            self.batches.append(
                RecordBatch(
                    path, identity, number, headers.rows, headers.codec, buffers, size, kept
                )
            )
            native.append(
                _C.ArrowBatch(
                    os.fsencode(f"{path}, record batch {number}"),
                    None if headers.codec else mapped,
                    buffers,
                    headers.rows,
                    values.outer,
                    values.steps,
                    values.value_type,
                )
            )
        return native

    def _plan_decoding(self, memory: int) -> None:
        """Gives half of `memory` to the block shuffle's window, and a quarter to decoding ahead."""
        sizes = [(batch.size + 1, batch) for batch in self.batches if batch.codec]
        self.largest, batch = max(sizes, key=lambda pair: pair[0], default=(0, None))
        self.window: int | None = None
        self.ahead_bytes = memory // 4 + 1 if sizes else 0
        if batch and sum(size for size, _ in sizes) > memory:
            self.window = memory // 2 // self.largest
            if not self.window:
                raise DataError(
                    f"{batch.path}: a record batch takes {self.largest:,} bytes once decoded, "
                    f"which is over half of memory={memory:,}. Raise it, or write smaller ones."
                )

    def place_of(self, row: int) -> tuple[RecordBatch, int]:
        number = bisect_right(self.first_rows, row) - 1
        return self.batches[number], row - self.first_rows[number]


def _read_file(path: Path) -> _File:
    identity = _C.identify(os.fsencode(path), _PROBES)
    fields, batches = arrow_ipc.read_headers(path)
    if sum(batch.rows for batch in batches) > 2**40:
        raise DataError(f"{path}: claims an impossible number of rows. Restore it.")
    return _File(path, identity, fields, {n: b for n, b in enumerate(batches) if b.rows})


def _shared_columns(files: list[_File], column: str) -> list[Column]:
    """The other columns that every file has with the same type, in the first file's order."""
    others = [[column_of(f) for f in file.fields if f.name != column] for file in files]
    shared = set(others[0]).intersection(*others) if others else set()
    return [c for c in (others[0] if others else []) if c and c in shared]


def decoded_size(path: Path, buffers: Buffers) -> int:
    """Adds up the sizes that compressed buffers start with. -1 marks an uncompressed buffer."""
    try:
        with path.open("rb", buffering=0) as file:
            stated = [os.pread(file.fileno(), min(8, size), offset) for offset, size in buffers]
    except OSError as error:
        raise unreadable(path, error) from None
    sizes = [int.from_bytes(data, "little", signed=True) for data in stated]
    return sum(
        stored if size < 0 else size for size, (_, stored) in zip(sizes, buffers, strict=True)
    )


def check_decoded_size(batch: RecordBatch, size: int, buffers: Buffers, memory: int) -> None:
    """Refuses a decompression bomb before any of it is decoded."""
    stored = min(batch.identity.size, sum(stored for _, stored in buffers))
    if size > max(USUAL_DECODED_BYTES, memory // 4, MOST_RATIO * stored):
        raise DataError(
            f"{batch.path}: record batch {batch.number} would decode from {stored:,} bytes to "
            f"{size:,}. If that is right, pass memory={4 * size}, or write smaller record batches."
        )


def _decode(batches: list[RecordBatch], most: int, number: int) -> list[Any]:
    pyarrow = extras.require("pyarrow", "Reading compressed Arrow files")
    batch = batches[number]
    _C.check_unchanged(os.fsencode(batch.path), batch.identity)
    try:
        # The file is not mapped, since truncating it under pyarrow would then crash the process.
        with pyarrow.OSFile(os.fsencode(batch.path)) as file:
            return [
                _decode_buffer(pyarrow, file, place, str(batch.codec), min(most, batch.size))
                for place in batch.buffers
            ]
    except MemoryError:
        raise DataError(
            f"{batch.path}: there is no memory for the {batch.size:,} bytes of record batch "
            f"{batch.number}. Lower memory=, or write smaller record batches."
        ) from None
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise DataError(
            f"{batch.path}: record batch {batch.number} cannot be decoded ({error}). Restore it."
        ) from None


def _decode_buffer(pyarrow: Any, file: Any, place: tuple[int, int], codec: str, most: int) -> Any:
    offset, size = place
    if size < 8:
        return b""
    if offset + size > file.size():
        raise ValueError("it is cut short")
    file.seek(offset)
    stated = int.from_bytes(file.read(8), "little", signed=True)
    if not -1 <= stated <= most:
        raise ValueError(f"a buffer claims {stated:,} bytes")
    room = memoryview(pyarrow.allocate_buffer(size - 8 + _LZ4_MARK_BYTES)).cast("B")
    packed = room[: size - 8]
    if file.readinto(packed) < len(packed):
        raise ValueError("it is cut short")
    if stated <= 0:  # -1 marks a buffer that was not worth compressing
        return packed if stated else b""
    if codec == "zstd" or len(packed) < 11 or packed[4] & _LZ4_OWN_CHECKS:
        return pyarrow.decompress(packed, stated, codec)
    # decompress() does not notice an LZ4 frame that gives too few bytes, and leaves the rest as
    # whatever was in memory. A stream would notice, but is a third slower. So the frame gets one
    # more block, of random bytes stored as they are, which must come out in the right place.
    mark = os.urandom(8)
    room[len(packed) - 4 :] = struct.pack("<I8sI", 1 << 31 | len(mark), mark, 0)
    decoded = pyarrow.decompress(room, stated + len(mark), codec)
    if decoded[stated:].to_pybytes() != mark:
        raise ValueError(f"a buffer does not hold the {stated:,} bytes that it claims")
    return decoded[:stated]
