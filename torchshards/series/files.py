"""Opens Arrow files of series for the native reader. Only their headers are read at open."""

import hashlib
import os
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.series.columns import (
    SHAPE_ENDING,
    Column,
    column_buffers,
    column_of,
    find_values,
)
from torchshards.series.decoding import Decoder, RecordBatch, check_decoded_size, decoded_size
from torchshards.storage.file_systems import checked_reads, reads_for
from torchshards.storage.pieces.decoded import DecodedPieces
from torchshards.storage.reading import in_parallel
from torchshards.tokens.formats import arrow_ipc

_PROBES = 4  # samples of each file in the fingerprint; saved states depend on this number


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
            files[0].parent, Decoder(self.batches, memory).decode, memory
        )
        columns = [_C.SeriesColumn(c.name, c.dtype, c.item_bytes, c.is_text) for c in self.columns]
        self.native = _C.SeriesTable(
            native, columns, self._pieces.handle if self._pieces else 0, self.largest
        )

    def _add_batches(self, file: _File, column: str) -> list[_C.ArrowBatch]:
        path, identity, fields, batches = file
        values = find_values(path, fields, column)
        places = {field.name: place for place, field in enumerate(fields)}
        known, native = _C.KnownFile(os.fsencode(path), identity), []
        mapped = _C.File(known, True, reads_for(path, checked_reads(None)))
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
