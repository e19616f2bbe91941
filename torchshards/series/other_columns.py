"""Reads the columns beside a series with pyarrow, for types that the native reader lacks."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.series.columns import SHAPE_ENDING
from torchshards.series.decoding import RecordBatch, check_decoded_size, decoded_size
from torchshards.storage.arrow_ipc import FILE_MAGIC, Array, Batch
from torchshards.storage.reading import AnyPath, read_bytes

_MOST_TABLES = 64
# Nulls and empty lists of a fixed size take no room in a file, but do as Python objects.
_MOST_ITEMS_WITHOUT_BYTES = 1 << 24
_PURPOSE = "Reading the other columns of series"


class OtherColumns:
    """Keeps the record batches that were read last, up to a quarter of `memory`."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._tables: dict[tuple[AnyPath, int], tuple[Any, int]] = {}  # each with its size

    def row(self, batch: RecordBatch, place: int) -> dict[str, Any]:
        table = self._table(batch)
        try:
            columns = zip(table.schema.names, table.columns, strict=True)
            row = {name: _plain(column[place]) for name, column in columns}
            for name in row:
                if row[name] is not None and (shape := row.get(name + SHAPE_ENDING)):
                    row[name] = _reshaped(row[name], shape)
        except (ValueError, TypeError, OverflowError, LookupError, MemoryError) as error:
            raise DataError(
                f"{batch.path}: row {place} cannot be read ({error!r}). Restore the file."
            ) from None
        return row

    def _table(self, batch: RecordBatch) -> Any:
        if (kept := self._tables.get((batch.path, batch.number))) is None:
            held = sum(size for _, size in list(self._tables.values()))
            if len(self._tables) >= _MOST_TABLES or held > self._memory // 4:
                self._tables = {}
            table = self._read(batch)
            kept = self._tables[batch.path, batch.number] = table, table.get_total_buffer_size()
        return kept[0]

    def _read(self, batch: RecordBatch) -> Any:
        pyarrow, ipc = extras.require("pyarrow", _PURPOSE), extras.require("pyarrow.ipc", _PURPOSE)
        batch.file.check_unchanged()
        is_file = read_bytes(batch.file.arrow_path, 6) == FILE_MAGIC
        open_reader = ipc.open_file if is_file else ipc.open_stream
        try:
            with batch.file.for_pyarrow(pyarrow) as file:
                names = open_reader(file).schema.names
                if not (others := [n for n in range(len(names)) if n != batch.values.number]):
                    return pyarrow.record_batch({})
                self._check_size(batch, batch.headers, others)
                file.seek(0)
                reader = open_reader(
                    file if is_file else _stream_of_one_batch(file, batch.headers),
                    options=ipc.IpcReadOptions(included_fields=others, use_threads=False),
                )
                table = reader.get_batch(batch.number) if is_file else reader.read_next_batch()
                table.validate(full=True)
                return table
        except DataError:
            raise
        except (OSError, ValueError, LookupError, StopIteration, pyarrow.ArrowException) as error:
            raise DataError(f"{batch.path}: cannot be read ({error}). Restore the file.") from None

    def _check_size(self, batch: RecordBatch, headers: Batch, others: list[int]) -> None:
        arrays = list(_with_descendants(headers.columns[number] for number in others))
        buffers = [buffer for array in arrays for buffer in array.buffers] if headers.codec else []
        buffers += [buffer for message in headers.preamble for buffer in message.compressed_buffers]
        size = decoded_size(batch.file, buffers)
        check_decoded_size(batch, size, buffers, self._memory)
        most_items = max(_MOST_ITEMS_WITHOUT_BYTES, 8 * (size + batch.file.arrow_bytes))
        if (items := max(array.length for array in arrays)) > most_items:
            raise DataError(
                f"{batch.path}: a column of record batch {batch.number} claims {items:,} items, "
                "which is more than the file has bits. Drop that column, or restore the file."
            )


def _with_descendants(arrays: Iterable[Array]) -> Iterator[Array]:
    for array in arrays:
        yield array
        yield from _with_descendants(array.children)


def _stream_of_one_batch(file: Any, headers: Batch) -> bytes:
    """Builds an Arrow stream of the schema, the dictionaries and this one record batch.

    pyarrow reads a stream only from its start, so reading every batch would take quadratic time.
    """
    own = headers.byte_range
    before = [m.byte_range for m in headers.preamble if m.byte_range.start < own.start]
    return b"".join(file.read_at(len(part), part.start) for part in (*before, own))


def _reshaped(values: Any, shape: Any) -> Any:
    if not values:  # a shape such as [n, 0] would make n lists out of nothing
        return values
    return np.array(values, object).reshape(shape).tolist()


def _plain(scalar: Any) -> Any:
    kind, _, unit = str(scalar.type).rstrip("]").partition(",")[0].partition("[")
    if scalar.is_valid and kind in ("timestamp", "date32", "date64", "duration"):
        make: Any = np.timedelta64 if kind == "duration" else np.datetime64  # keeps nanoseconds
        return make(scalar.value, "D" if unit == "day" else unit)
    return scalar.as_py()
