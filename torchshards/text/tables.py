"""One column of a table: CSV, TSV, Parquet or Arrow."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from torchshards import extras
from torchshards.errors import DataError
from torchshards.formats.reading import AnyPath, read_bytes
from torchshards.text.chunks import (
    Chunk,
    Malformed,
    Place,
    find_field,
    in_chunks,
    no_such_field,
    too_large,
)
from torchshards.text.options import MAX_DOCUMENT_BYTES, TextOptions

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_TO_SEARCH_FOR_HEADER = 30
_ROWS_AT_A_TIME = 256
_NO_QUOTING = "if quotes are just text in this file, pass quoting=False (--no-quoting)"
_END_OF_STREAM = bytes(4)


def read_delimited(
    name: str, kind: str, blocks: Iterable[bytes], options: TextOptions
) -> Iterator[Chunk]:
    """`blocks` end at line ends."""
    # Only ever raised: the limit is shared by the whole process.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    lines = (
        line.decode(errors="surrogateescape")
        for block in blocks
        for line in block.splitlines(keepends=True)
    )
    top = list(islice(lines, _LINES_TO_SEARCH_FOR_HEADER))
    titles, delimiter, header = _find_header(
        name, top, options.delimiter or _DELIMITERS[kind], options
    )
    rows = _rows(
        Place(name), chain(top[titles + 1 :], lines), titles + 1, delimiter, header, options
    )
    return in_chunks(Place(name), rows)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _are_titles(lines: list[str], delimiter: str, width: int) -> bool:
    """Else the line below them is a row with a cell that happens to say "text"."""
    if width == 1:
        return not lines or not lines[-1].strip() or lines[-1].startswith(("#", "sep="))
    rows = (_cells(line, delimiter) for line in lines)
    return not any(len(cells) == width and "".join(cells[1:]).strip() for cells in rows)


def _find_header(
    name: str, lines: list[str], delimiters: str, options: TextOptions
) -> tuple[int, str, list[str]]:
    """The first line that names the text's column. Lines above it are titles."""
    seen: list[str] = []
    for number, line in enumerate(lines):
        readings = [(d, _cells(line, d)) for d in delimiters]
        for delimiter, cells in sorted(readings, key=lambda reading: -len(reading[1])):
            if find_field(cells, options.text_field) is not None:
                if not _are_titles(lines[:number], delimiter, len(cells)):
                    raise DataError(
                        f"{name}: {no_such_field(seen, options.text_field)}. If line {number + 1} "
                        "is the header, remove the lines above it: they look like data."
                    )
                return number, delimiter, cells
            seen = max(seen, cells, key=lambda found: sum(map(bool, found)))
    raise DataError(f"{name}: {no_such_field(seen, options.text_field)}.")


def _rows(
    place: Place,
    lines: Iterator[str],
    lines_before: int,
    delimiter: str,
    header: list[str],
    options: TextOptions,
) -> Iterator[tuple[int, Any]]:
    column = find_field(header, options.text_field)
    assert column is not None
    quoting: Any = csv.QUOTE_NONE if options.quoting is False else csv.QUOTE_MINIMAL
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # as "id, text"
    reader = csv.reader(
        lines, delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=spaced
    )
    names = [cell.strip() for cell in header]
    while True:
        number = lines_before + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(place.at(number), "Look for a quote that is never closed") from None
            if lines_before + reader.line_num > number:  # skipping it would lose the lines it took
                raise DataError(
                    f"{place.at(number)}: a quote opens here and is not properly closed ({error}). "
                    f"Repair the row, or copy the file again if it was cut short; {_NO_QUOTING}."
                ) from None
            yield number, Malformed(f"is not valid CSV ({error}); {_NO_QUOTING}")
            continue
        if len(header) > 1 and [cell.lstrip("\ufeff").strip() for cell in cells] == names:
            continue  # the header again, where files were joined
        if not any(map(str.strip, cells)) and (len(header) > 1 or cells != [""]):
            continue  # a blank row
        spans_lines = lines_before + reader.line_num > number
        if (
            spans_lines
            and delimiter == "\t"
            and options.quoting is None
            and any("\t" in cell.partition("\n")[2] for cell in cells)
        ):
            raise DataError(
                f"{place.at(number)}: a quoted cell here takes in what looks like later rows. If "
                f"that is meant, pass quoting=True (--quoting); {_NO_QUOTING}."
            )
        if len(cells) <= column or any(map(str.strip, cells[len(header) :])):
            counts = f"has {len(cells)} cells where the header has {len(header)}"
            yield number, Malformed(f"{counts}, with {delimiter!r} as the delimiter (delimiter=)")
        else:
            yield number, cells[column].encode(errors="surrogateescape")


def read_columnar(
    path: AnyPath,
    kind: str,
    start: int,
    stop: int | None,
    options: TextOptions,
    on_bytes: Callable[[int], object],
) -> Iterator[Chunk]:
    """Of a Parquet file, the row groups whose share of its bytes starts in [start, stop)."""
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
        except (pyarrow.ArrowException, OSError) as error:
            raise DataError(
                f"{path}: this {kind} file is cut short or damaged ({error}). Copy it again."
            ) from None

    return in_chunks(Place(str(path), "row"), rows())


def _column_name(path: AnyPath, names: list[str], options: TextOptions) -> str:
    if (position := find_field(names, options.text_field)) is None:
        raise DataError(f"{path}: {no_such_field(names, options.text_field)}.")
    return names[position]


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
    name = _column_name(path, table.schema_arrow.names, options)
    size, total, first = file.size(), max(1, table.metadata.num_rows), 0
    for group in range(table.num_row_groups):
        count = table.metadata.row_group(group).num_rows
        if start <= first * size // total < (stop or size):
            batches = table.iter_batches(_ROWS_AT_A_TIME, [group], [name], use_threads=False)
            values = (value for batch in batches for value in _values(batch.column(name)))
            yield from enumerate(values, first + 1)
            on_bytes(count * size // total)
        first += count


def _arrow_rows(
    path: AnyPath, file: Any, options: TextOptions, on_bytes: Callable[[int], object]
) -> Iterator[tuple[int, Any]]:
    ipc = extras.require("pyarrow.ipc", f"Reading {path}")
    if read_bytes(path, 6) == b"ARROW1":
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        if read_bytes(path, 4, max(0, file.size() - 4)) != _END_OF_STREAM:
            raise OSError("it has no end-of-stream marker")
        batches = reader = ipc.open_stream(file)
    name = _column_name(path, reader.schema.names, options)
    slices = (
        batch.column(name).slice(first, _ROWS_AT_A_TIME)
        for batch in batches
        for first in range(0, len(batch), _ROWS_AT_A_TIME)
    )
    yield from enumerate((value for column in slices for value in _values(column)), 1)
    on_bytes(file.size())


def _values(column: Any) -> list[Any]:
    pyarrow = extras.require("pyarrow", "Reading a table")
    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (pyarrow.string(), pyarrow.large_string()):
        column = column.cast(pyarrow.large_binary())  # to_pylist raises on invalid UTF-8
    elif hasattr(column.type, "value_type") and pyarrow.types.is_integer(column.type.value_type):
        ids = column.flatten()
        if not column.null_count and not ids.null_count:
            lengths = extras.require("pyarrow.compute", "Reading ids").list_value_length(column)
            return np.split(ids.to_numpy(), np.cumsum(lengths.to_numpy()))[:-1]
    return list(column.to_pylist())
