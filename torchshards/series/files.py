"""The record batches of some files of series, as one table. Only headers are read at open."""

import copy
import hashlib
import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.series import columns
from torchshards.series.columns import SHAPE_ENDING, TICKS, Column
from torchshards.series.decoding import Decoder, RecordBatch, check_decoded_size, decoded_size
from torchshards.series.lengths import lengths_in
from torchshards.series.opened_file import OpenedFile, frequency_beside
from torchshards.storage.cache.folder import Cache
from torchshards.storage.pieces.decoded import DecodedPieces
from torchshards.storage.reading import AnyPath, in_parallel

_UTC = ("", "UTC", "Etc/UTC", "+00:00", "Z")


@dataclass(frozen=True)
class SeriesOptions:
    """The arguments of `open_series` about times, the cache and growth."""

    cache: Cache
    frequency: str | None = None
    time_unit: str | None = None
    growing: bool = False


class _StepTimes(NamedTuple):
    """How one file tells the time of each step."""

    native: _C.StepTimes
    tick: int  # of its starts or timestamps, or 0 if it has neither
    frequency: str | None  # None if each row has its own, and empty if none is known


class SeriesFiles:
    """`memory` limits how much of the compressed record batches is kept decoded."""

    def __init__(
        self, opened: Sequence[OpenedFile], column: str, memory: int, options: SeriesOptions
    ) -> None:
        self.options = options
        self.opened = [file for file in opened if any(b.rows for b in file.headers.batches)]
        names = [[field.name for field in file.headers.fields] for file in self.opened]
        values = [
            columns.values_name(file.path, each, column)
            for file, each in zip(self.opened, names, strict=True)
        ]
        self.column = values[0] if values else column
        self.columns = columns.shared_columns(list(map(_other_columns, self.opened, values)))
        in_batches = {*values, *(name + SHAPE_ENDING for name in values)}
        in_batches |= {other.name for other in self.columns}
        self.left_out = sorted({name for each in names for name in each} - in_batches)

        by_file = in_parallel(lambda file: self._batches_of(file, column), self.opened)
        self.batches = [batch for batches in by_file for batch in batches]
        self.first_rows = [0, *accumulate(batch.rows for batch in self.batches)]
        # By the fingerprint of the first few files, how many series those have.
        self.beginnings: dict[str, int] = {}
        digest, rows = hashlib.sha256(self.column.encode()), 0
        for file, batches in zip(self.opened, by_file, strict=True):
            digest.update(f"{file.stamp}\n".encode())
            rows = self.beginnings[digest.hexdigest()[:32]] = rows + sum(b.rows for b in batches)
        self.fingerprint = digest.hexdigest()[:32]

        in_place = {batch.file for batch in self.batches if not batch.codec}
        self.fetched_bytes = sum(file.arrow_bytes for file in in_place if file.is_remote)
        beside = cache(frequency_beside)
        self._times = {file: self._step_times(file, beside) for file in self.opened}
        ticks = [times.tick for times in self._times.values()]
        self.has_starts = all(ticks)
        # Those that files state. None stands for each row's own, and "" for an unknown one.
        self.frequencies = {times.frequency for times in self._times.values()}
        self.has_step_times = self.has_starts and "" not in self.frequencies
        # The nanoseconds in the unit of the times of steps, which is seconds or finer.
        finest = min([TICKS["s"], *filter(None, ticks)])
        self.step_tick = TICKS[options.time_unit] if options.time_unit else finest
        self._native_batches = list(map(self._native_batch, self.batches))
        self._lengths: list[NDArray[np.int64]] = []  # holds them once they are read
        self._keep_decoded(memory)
        for batch in self.batches:
            check_decoded_size(batch, batch.size, batch.buffers, memory)

    def _batches_of(self, file: OpenedFile, column: str) -> list[RecordBatch]:
        fields, found = file.headers.fields, []
        values, timestamps = (
            columns.find_values(file.path, fields, column),
            columns.find_timestamps(fields),
        )
        numbers = {field.name: number for number, field in enumerate(fields)}
        places = [numbers[other.name] for other in self.columns]
        others = [own for place in places if (own := columns.column_of(fields[place]))]
        for number, headers in enumerate(file.headers.batches):
            if not headers.rows:
                continue
            buffers = values.buffers(headers.columns) + timestamps.buffers(headers.columns)
            for place in places:
                buffers += columns.column_buffers(headers.columns[place])
            size = decoded_size(file, buffers) if headers.codec else 0
            found.append(RecordBatch(file, number, values, others, buffers, size))
        return found

    def _step_times(self, file: OpenedFile, beside: Callable[[AnyPath], str]) -> _StepTimes:
        def place_of(name: str, kind: str) -> int:
            return next((n for n, c in enumerate(self.columns) if c.kind[:2] == (name, kind)), -1)

        if (timestamps := columns.find_timestamps(file.headers.fields)).tick:
            native = _C.StepTimes(
                -1, -1, "", _C.ListLevel(*timestamps.level), timestamps.tick, False
            )
            return _StepTimes(native, timestamps.tick, None)
        start, given = place_of("start", "datetime64"), self.options.frequency
        by_row = -1 if given else max(place_of("freq", "text"), place_of("frequency", "text"))
        frequency = given or file.headers.metadata.get("freq", "")
        if start >= 0 and by_row < 0:
            frequency = frequency or beside(file.path.parent)
        is_zoned = any(f.name == "start" and f.time_zone not in _UTC for f in file.headers.fields)
        native = _C.StepTimes(
            start, by_row, ascii(frequency)[1:-1], _C.ListLevel(0, 0), 0, is_zoned
        )
        tick = self.columns[start].tick if start >= 0 else 0
        return _StepTimes(native, tick, None if by_row >= 0 else frequency)

    def _native_batch(self, batch: RecordBatch) -> _C.ArrowBatch:
        return _C.ArrowBatch(
            os.fsencode(f"{batch.path}, record batch {batch.number}"),
            None if batch.codec else batch.file.native,
            batch.buffers,
            batch.rows,
            _C.ListLevel(*batch.values.outer),
            _C.ListLevel(*batch.values.steps),
            batch.values.value_type,
            [other.tick for other in batch.columns],
            self._times[batch.file].native,
            batch.file.is_remote,
        )

    def _keep_decoded(self, memory: int) -> None:
        """Gives half of `memory` to the block shuffle's window, and a quarter to decoding ahead."""
        sizes = [(batch.size + 1, batch) for batch in self.batches if batch.codec]
        largest, batch = max(sizes, key=lambda pair: pair[0], default=(0, None))
        self.memory, self.decoded_bytes = memory, sum(size for size, _ in sizes)
        self.window: int | None = None
        self.ahead_bytes = memory // 4 + 1 if sizes else 0
        if batch and self.decoded_bytes > memory:
            self.window = memory // 2 // largest
            if not self.window:
                raise DataError(
                    f"{batch.path}: a record batch takes {largest:,} bytes once decoded, which is "
                    f"over half of the {memory:,} that memory= gives it. Raise that, or write "
                    "smaller ones."
                )
        self._decoder = decoder = Decoder(self.batches, memory)
        self._pieces = batch and DecodedPieces(
            batch.path.parent, decoder.download, decoder.decode, memory
        )
        others = [_C.SeriesColumn(c.name, c.dtype, c.item_bytes, c.is_text) for c in self.columns]
        handle = self._pieces.handle if self._pieces else 0
        self.native = _C.SeriesTable(self._native_batches, others, handle, largest)

    def with_memory(self, memory: int) -> "SeriesFiles":
        other = copy.copy(self)
        other._keep_decoded(memory)
        return other

    def memory_for(self, rows: int, window: int | None) -> int:
        """The least memory in which an order of the first `rows` series decodes each about once."""
        sizes = [
            b.size + 1 for b in self.batches[: bisect_right(self.first_rows, rows) - 1] if b.codec
        ]
        return min(sum(sizes), window * max(sizes) * 4 // 3) if window and sizes else sum(sizes)

    def lengths(self) -> NDArray[np.int64]:
        if not self._lengths:
            found = in_parallel(lambda batch: lengths_in(batch, self._decoder), self.batches)
            self._lengths.append(np.concatenate(found))
        return self._lengths[0]

    def place_of(self, row: int) -> tuple[RecordBatch, int]:
        number = bisect_right(self.first_rows, row) - 1
        return self.batches[number], row - self.first_rows[number]


def _other_columns(file: OpenedFile, values: str) -> list[Column]:
    found = (columns.column_of(field) for field in file.headers.fields if field.name != values)
    return [column for column in found if column]
