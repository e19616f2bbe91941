"""Reads the text, and any other fields that are wanted, from a Parquet or Arrow file."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.storage import arrow_ipc, unpacked_sizes
from torchshards.storage.parquet_footers import Footer
from torchshards.storage.reading import AnyPath, read_bytes
from torchshards.text.read.chunks import (
    MOST_NAMES,
    OR_CHAT,
    OVERSIZED,
    Chunk,
    Place,
    WithFields,
    find_field,
    in_chunks,
    no_such_field,
)
from torchshards.text.read.options import MAX_DOCUMENT_BYTES, MAX_RECORD_BYTES, TextOptions

_ROWS_AT_A_TIME = 256
_END_OF_STREAM = bytes(4)
# A page or batch is refused if it is both this large and this many times its stored size.
MAX_UNPACKED_BYTES, MAX_EXPANSION = 256 << 20, 100
_USUAL_EXPANSION = 10  # Prose compresses by a smaller factor than this.
_BYTES_PER_ID = 8


def read_columnar(
    path: AnyPath,
    kind: str,
    start: int,
    stop: int | None,
    options: TextOptions,
    on_bytes: Callable[[int], object],
) -> Iterator[Chunk]:
    """Reads a whole Arrow file, or the row groups of a Parquet file that start in [start, stop).

    A row group's start is estimated from its first row, as if all rows had the same size.
    """
    pyarrow = extras.require("pyarrow", f"Reading {path}")

    def rows() -> Iterator[tuple[int, Any]]:
        try:
            local = isinstance(path, Path)
            with (
                pyarrow.OSFile(str(path))
                if local
                else pyarrow.PythonFile(path.open("rb"), "r") as file
            ):
                if kind == "parquet":
                    yield from _parquet_rows(path, file, start, stop, options, on_bytes)
                else:
                    yield from _arrow_rows(path, file, options, on_bytes)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(
                f"{path}: this {kind} file is cut short or damaged ({error}). Copy it again."
            ) from None

    return in_chunks(Place(str(path), "row"), rows())


def _field_names(path: AnyPath, schema: Any, wanted: str) -> list[str]:
    """The path to the wanted field: a column's name, then the names of any nested struct fields."""
    pyarrow = extras.require("pyarrow", f"Reading {path}")
    fields, rest = list(schema), wanted
    above: list[str] = []
    while (position := find_field(names := [field.name for field in fields], rest)) is None:
        outer, dot, rest = rest.partition(".")
        position = find_field(names, outer) if dot else None
        if position is None or not pyarrow.types.is_struct(fields[position].type):
            found = [".".join([*above, name]) for name in names]
            raise DataError(f"{path}: {no_such_field(found, wanted)}{OR_CHAT}.")
        fields, above = list(fields[position].type), [*above, names[position]]
    return [*above, names[position]]


class _Wanted:
    """Where a table has the fields that the options name."""

    def __init__(self, path: AnyPath, schema: Any, options: TextOptions) -> None:
        self._path, self._has_others = path, bool(options.other_fields)
        self._text, self._others = _field_names(path, schema, options.text_field), {}
        for name in options.other_fields:
            with suppress(DataError):
                self._others[name] = _field_names(path, schema, name)
        flattened = (inner.name for field in schema for inner in field.flatten())
        self._names = list(islice(flattened, MOST_NAMES))
        self.dotted = list(
            dict.fromkeys(".".join(each) for each in (self._text, *self._others.values()))
        )

    def checked(self, batch: Any) -> Any:
        """pyarrow trusts the offsets in an Arrow file, and crashes on wrong ones."""
        for names in (self._text, *self._others.values()):
            batch.column(names[0]).validate()
            _check_offsets(_column(batch, names))
        return batch

    def values_in(self, batch: Any) -> Iterator[Any]:
        values = _values(_column(batch, self._text))
        if not self._has_others:
            return values
        columns = {name: _column(batch, at) for name, at in self._others.items()}
        types = {name: each.type for name, each in columns.items() if _is_plain(each.type)}
        try:
            others = {name: each.to_pylist() for name, each in columns.items()}
        except ValueError as error:  # invalid UTF-8, or times in nanoseconds
            raise DataError(
                f"{self._path}: a field that is to be kept cannot be read ({error}). Leave it out."
            ) from None
        return (
            value
            if value is OVERSIZED
            else WithFields(value, {n: each[row] for n, each in others.items()}, self._names, types)
            for row, value in enumerate(values)
        )


def _is_plain(arrow_type: Any) -> bool:
    """Whether a corpus can keep this type. pyarrow cannot join or select from all the others."""
    return not re.search(r"_view|(dictionary|extension|encoded|union)<", str(arrow_type))


def _column(batch: Any, names: list[str]) -> Any:
    column = batch.column(names[0])
    for name in names[1:]:
        # Unlike field(), flatten() gives null where the struct itself is null.
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def _check_offsets(column: Any) -> None:
    """Validates all but the UTF-8 of a column of texts, which is checked for each document."""
    pyarrow = extras.require("pyarrow", "Reading a table")
    if pyarrow.types.is_dictionary(column.type):
        values = _as_bytes(column.dictionary)
        column = pyarrow.DictionaryArray.from_arrays(column.indices, values, safe=False)
    if not pyarrow.types.is_primitive(column.type):
        _as_bytes(column).validate(full=True)


def _as_bytes(column: Any) -> Any:
    pyarrow, name = extras.require("pyarrow", "Reading a table"), str(column.type)
    if name not in ("string", "large_string", "string_view"):
        return column
    return column.view(pyarrow.type_for_alias(name.replace("string", "binary")))


def _check_expansion(path: AnyPath, what: str, stored: float, unpacked: float) -> None:
    if unpacked > max(MAX_UNPACKED_BYTES, MAX_EXPANSION * stored):
        raise DataError(
            f"{path}: {what} of {stored:,.0f} bytes unpacks to {unpacked:,.0f}, which is over the "
            f"limit of {MAX_UNPACKED_BYTES >> 20} MiB. If the data is sound, write it again with "
            "fewer rows at a time, or without compression."
        )


def _parquet_rows(
    path: AnyPath,
    file: Any,
    start: int,
    stop: int | None,
    options: TextOptions,
    on_bytes: Callable[[int], object],
) -> Iterator[tuple[int, Any]]:
    parquet = extras.require("pyarrow.parquet", f"Reading {path}")
    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    if not table.metadata.num_rows and not table.schema_arrow.names:
        return
    wanted = _Wanted(path, table.schema_arrow, options)
    leaves = [
        number
        for number in range(table.metadata.num_columns)
        if f"{table.schema.column(number).path}.".startswith(
            tuple(f"{name}." for name in wanted.dotted)
        )
    ]
    size, total, first = file.size(), max(1, table.metadata.num_rows), 0
    footer = Footer(table.metadata, size)
    for group in range(table.num_row_groups):
        count = table.metadata.row_group(group).num_rows
        if count and start <= first * size // total < (stop or size):
            metadata = footer.row_group(group, wanted.dotted)
            row_bytes = sum(_row_bytes(path, file, metadata.column(n), count) for n in leaves)
            rows = min(max(1, int(MAX_DOCUMENT_BYTES // (row_bytes + 1))), _ROWS_AT_A_TIME)
            batches = table.iter_batches(rows, [group], wanted.dotted, use_threads=False)
            values = (value for batch in batches for value in wanted.values_in(batch))
            yield from enumerate(values, first + 1)
            on_bytes(count * size // total)
        first += count


def _row_bytes(path: AnyPath, file: Any, column: Any, rows: int) -> float:
    """How much memory to allow for each row of a row group's column."""
    stored = column.total_compressed_size
    unpacked = max(column.total_uncompressed_size, _BYTES_PER_ID * column.num_values)
    _check_expansion(path, "a row", stored / rows, unpacked / rows)
    allowance: float = unpacked / rows
    if unpacked <= MAX_DOCUMENT_BYTES // _ROWS_AT_A_TIME:
        return allowance
    pages = unpacked_sizes.parquet_pages(file, column)
    if unpacked <= max(MAX_DOCUMENT_BYTES, _USUAL_EXPANSION * stored):
        # Only the dictionary page is a risk here, since every row may repeat its largest value.
        pages = islice(pages, 1)
    for page in pages:
        page_bytes = max(page.unpacked_bytes, _BYTES_PER_ID * page.values)
        _check_expansion(path, "a page", page.stored_bytes, page_bytes)
        # A page that compressed unusually well may hold one huge value among many small ones.
        is_usual = page.unpacked_bytes <= _USUAL_EXPANSION * page.stored_bytes
        allowance = max(allowance, page.unpacked_bytes / (max(1, page.values) if is_usual else 1))
    return allowance


def _arrow_rows(
    path: AnyPath, file: Any, options: TextOptions, on_bytes: Callable[[int], object]
) -> Iterator[tuple[int, Any]]:
    ipc = extras.require("pyarrow.ipc", f"Reading {path}")
    is_stream = read_bytes(path, 6) != arrow_ipc.FILE_MAGIC
    if is_stream and read_bytes(path, 4, max(0, file.size() - 4)) != _END_OF_STREAM:
        raise OSError("it has no end-of-stream marker")
    reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
    wanted = _Wanted(path, reader.schema, options)
    for stored, unpacked in unpacked_sizes.arrow_batches(file):
        _check_expansion(path, "a record batch", stored, unpacked)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    slices = (
        batch.slice(first, _ROWS_AT_A_TIME)
        for batch in map(wanted.checked, batches)
        for first in range(0, len(batch), _ROWS_AT_A_TIME)
    )
    yield from enumerate((value for rows in slices for value in wanted.values_in(rows)), 1)
    if is_stream and file.tell() < file.size():
        raise OSError("more follows its end-of-stream marker; Arrow files cannot be joined")
    on_bytes(file.size())


def _values(column: Any) -> Iterator[Any]:
    """The column as Python values. Long ones are converted one at a time, to bound memory."""
    types = extras.require("pyarrow.types", "Reading a table")
    is_coded = types.is_dictionary(column.type)
    # pyarrow cannot decode a dictionary of string views, which is how Polars writes a Categorical.
    if is_coded and (
        column.dictionary.nbytes * len(column) > MAX_DOCUMENT_BYTES
        or str(column.type.value_type) == "string_view"
    ):
        for index in column.indices.to_pylist():
            yield from [None] if index is None else _values(column.dictionary.slice(index, 1))
    elif is_coded:
        yield from _values(column.dictionary_decode())
    elif column.nbytes <= MAX_RECORD_BYTES:
        yield from _as_python(column)
    elif len(column) > 1:
        for row in range(len(column)):
            yield from _values(column.slice(row, 1))
    elif str(column.type) in ("string", "large_string", "binary", "large_binary"):
        yield OVERSIZED
    else:
        yield from _as_python(column)


def _as_python(column: Any) -> list[Any]:
    pyarrow = extras.require("pyarrow", "Reading a table")
    if column.type in (pyarrow.string(), pyarrow.large_string()):
        column = column.cast(pyarrow.large_binary())  # to_pylist raises on invalid UTF-8.
    elif hasattr(column.type, "value_type") and pyarrow.types.is_integer(column.type.value_type):
        ids = column.flatten()
        if not column.null_count and not ids.null_count:
            lengths = extras.require("pyarrow.compute", "Reading ids").list_value_length(column)
            return np.split(ids.to_numpy(), np.cumsum(lengths.to_numpy()))[:-1]
    return list(column.to_pylist())
