"""Parquet and JSON Lines cannot be read in place, so each such file becomes Arrow in the cache."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from torchshards.common import extras, progress
from torchshards.common.errors import DataError
from torchshards.series.columns import NotSeriesError, values_name
from torchshards.storage.cache import built
from torchshards.storage.cache.folder import Cache
from torchshards.storage.parquet_footers import Footer
from torchshards.storage.pieces.decoded import USUAL_DECODED_BYTES, most_decoded
from torchshards.storage.reading import AnyPath, size_of

PARQUET_MAGIC = b"PAR1"
_VERSION = 2  # of what a file is converted to
_PURPOSE = "Reading series from Parquet or JSON Lines"
_BATCH_BYTES, _BYTES_TO_ANNOUNCE = 16 << 20, 64 << 20
_UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError, OSError, EOFError, zlib.error)
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
# JSON has no such numbers, so GluonTS writes them as strings.
_SPELLED_NUMBERS = ("NaN", "Nan", "nan", "Infinity", "-Infinity")


def as_arrow(
    path: AnyPath, version: str, is_parquet: bool, column: str, frequency: str, cache: Cache
) -> built.Table:
    """An uncompressed Arrow stream of the file's rows. `version` changes with the file.

    JSON Lines need their `frequency`, if one is known, to tell when a fiscal period begins.
    """
    pyarrow, ipc = extras.require("pyarrow", _PURPOSE), extras.require("pyarrow.ipc", _PURPOSE)

    def build(write: built.Write) -> None:
        if size_of(path) > _BYTES_TO_ANNOUNCE:
            progress.notice(f"{path}: converting it to Arrow in {cache.root}, once")
        batches = (
            _parquet_batches(pyarrow, path, column, cache.limit)
            if is_parquet
            else _json_batches(pyarrow, path, column, frequency)
        )
        schema = next(batches)
        with ipc.new_stream(_Sink(write), schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    key = f"series {_VERSION} {'' if is_parquet else (column, frequency)} {version}"
    try:
        return built.stored(cache, f"the series of {path}", key, build, may_map=True)
    except OSError as error:
        raise DataError(
            f"{cache.root}: cannot hold the series of {path} ({error.strerror or error}). Choose "
            "another folder with cache_dir= (or TORCHSHARDS_CACHE)."
        ) from None


class _Sink:
    """As much of a file as pyarrow needs to write to."""

    closed = False

    def __init__(self, write: built.Write) -> None:
        self.write = write


def _parquet_batches(pyarrow: Any, path: AnyPath, column: str, limit: int) -> Iterator[Any]:
    """Yields the schema, and then the record batches."""
    parquet = extras.require("pyarrow.parquet", _PURPOSE)
    try:
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream, buffer_size=1 << 20)
            values_name(path, file.schema_arrow.names, column)
            footer = Footer(file.metadata, size_of(path))
            groups = [footer.row_group(n) for n in range(file.num_row_groups)]
            size = sum(8 * g.column(n).num_values for g in groups for n in range(g.num_columns))
            if size > limit:
                raise DataError(
                    f"{path}: would take about {size:,} bytes as Arrow, but the cache holds "
                    f"{limit:,}. Raise cache_size= (or TORCHSHARDS_CACHE_SIZE)."
                )
            yield file.schema_arrow
            rows = _BATCH_BYTES * file.metadata.num_rows // max(1, size)
            yield from file.iter_batches(min(max(1, rows), 1 << 20), use_threads=False)
    except DataError:
        raise
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise DataError(
            f"{path}: this Parquet file is cut short or damaged ({error}). Restore it."
        ) from None


def _json_batches(pyarrow: Any, path: AnyPath, column: str, frequency: str) -> Iterator[Any]:
    """The whole file is read first, since any line may add a column or widen its type."""
    tables = []
    try:
        for rows in _in_batches(_json_rows(path, column, frequency)):
            names = dict.fromkeys(name for row in rows for name in row)
            tables.append(pyarrow.table({name: [row.get(name) for row in rows] for name in names}))
        if not tables:
            raise DataError(
                f"{path}: is empty, so its writer did not finish. Restore or remove it."
            )
        table = pyarrow.concat_tables(tables, promote_options="permissive")
    except DataError:
        raise
    except (ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise DataError(
            f"{path}: a field differs in type from line to line ({error}). Correct it."
        ) from None
    yield table.schema
    yield from table.to_batches()


def _in_batches(lines: Iterator[tuple[dict[str, Any], int]]) -> Iterator[list[dict[str, Any]]]:
    rows, size = [], 0
    for row, line_bytes in lines:
        rows.append(row)
        if (size := size + line_bytes) >= _BATCH_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _json_rows(path: AnyPath, column: str, frequency: str) -> Iterator[tuple[dict[str, Any], int]]:
    """Each line as a row for pyarrow, with the line's length."""
    allowed, number, has_rows = most_decoded(size_of(path)), 0, False
    is_packed = path.name.lower().endswith(".gz")
    try:
        with path.open("rb") as stream:
            unpacked: Any = gzip.open(stream) if is_packed else stream  # noqa: SIM115
            lines = io.TextIOWrapper(unpacked, "utf-8-sig")
            for number in count(1):  # noqa: B007
                if not (line := lines.readline(USUAL_DECODED_BYTES)):
                    return
                if (allowed := allowed - len(line)) < 0 or len(line) == USUAL_DECODED_BYTES:
                    raise ValueError(
                        "it is over 256 MiB, or the file unpacks to 100 times its size"
                    )
                if not line.isspace():
                    yield _as_row(path, json.loads(line), column, frequency), len(line)
                    has_rows = True
    except DataError as error:
        if not has_rows:
            raise
        raise DataError(str(error).replace(f"{path}:", f"{path}: line {number:,}", 1)) from None
    except _UNREADABLE as error:
        raise (DataError if has_rows else NotSeriesError)(
            f"{path}: line {number:,} cannot be read ({error}). Write a JSON object on each line, "
            "in UTF-8, as GluonTS does."
        ) from None


def _as_row(path: AnyPath, entry: Any, column: str, frequency: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError("it is not an object")
    name = values_name(path, list(entry), column)
    values = np.array(entry[name], np.float64)  # NumPy reads "NaN", and takes None for it.
    if values.ndim not in (1, 2):
        raise ValueError(f"its {name!r} is not [length] or [channels, length]")
    row = {key: _with_numbers(value) for key, value in entry.items() if key != name}
    if isinstance(start := row.get("start"), str):
        row["start"] = _start_of(start, str(row.get("freq") or row.get("frequency") or frequency))
    return {name: list(np.atleast_2d(values))} | row


def _with_numbers(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if any(isinstance(item, str) and item not in _SPELLED_NUMBERS for item in value):
        return value
    return [float(item) if isinstance(item, str) else _with_numbers(item) for item in value]


def _start_of(period: str, frequency: str) -> np.datetime64:
    """The first moment of a pandas Period, which may be a week or a quarter."""
    text = period
    if week := re.fullmatch(r"([0-9]{4}-[0-9]{2}-[0-9]{2})/[0-9]{4}-[0-9]{2}-[0-9]{2}", period):
        text = week[1]
    elif re.match(r"[0-9]{4}/[0-9]{2}/[0-9]{2}", period):  # With the year first, it is unambiguous.
        text = period.replace("/", "-", 2)
    if quarter := re.fullmatch(r"([0-9]{4})Q([1-4])", text):
        text = f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}"
    if not re.match(r"[0-9]{4}($|-)", text):  # NumPy would take 20200101 for a year.
        raise ValueError(f"its start {period!r} is not written as 2020-01-31 12:00")
    if (quarter or len(text) == 4) and (last_month := frequency[-3:].upper()) in _MONTHS:
        # A fiscal year is named after the year in which it ends.
        text = str(np.datetime64(text, "M") + _MONTHS.index(last_month) - 11)
    return np.datetime64(text, "us")
