"""Reads the text, and any other fields that are wanted, from a CSV or TSV file.

The delimiter is the one that makes the header name the wanted column. csv.Sniffer cannot do this
job: it guesses from the data, and finds false delimiters in prose.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from torchshards.common.errors import DataError, warn
from torchshards.text.read.chunks import (
    MOST_NAMES,
    Chunk,
    Malformed,
    Place,
    WithFields,
    find_field,
    in_chunks,
    no_such_field,
    oversized,
)
from torchshards.text.read.decoding import BUFFER_BYTES, as_file
from torchshards.text.read.options import (
    MAX_CSV_CELLS,
    MAX_DOCUMENT_BYTES,
    MAX_RECORD_BYTES,
    TextOptions,
)

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_TO_SEARCH_FOR_HEADER, _BYTES_TO_SEARCH_FOR_HEADER = 30, 1 << 20
_INSIDE_QUOTES = re.compile(rb'[^"]*(?:""[^"]*)*')
_PAST_A_LIMIT = "field larger than field limit"  # This is how csv.reader's error starts.
_NO_QUOTING = "if quotes are just text in this file, pass quoting=False (--no-quoting)"


def read_delimited(
    name: str, kind: str, buffers: Iterable[bytes], options: TextOptions
) -> Iterator[Chunk]:
    # The whole process shares this limit, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    file = as_file(buffers)
    top = file.read(_BYTES_TO_SEARCH_FOR_HEADER)
    if not top.strip():
        return iter(())
    top_lines = top.splitlines(keepends=True)[:_LINES_TO_SEARCH_FOR_HEADER]
    titles, delimiter, header = _find_header(
        name,
        [line.decode(errors="surrogateescape") for line in top_lines],
        options.delimiter or _DELIMITERS[kind],
        options,
    )
    below_header = top[sum(map(len, top_lines[: titles + 1])) :]
    rest = chain([below_header], iter(partial(file.read, BUFFER_BYTES), b""))
    lines = _Lines(as_file(rest), titles + 1, delimiter, options.quoting is not False)
    return in_chunks(Place(name), _rows(Place(name), lines, delimiter, header, options))


class _Lines:
    """Gives lines to csv.reader and limits the size of a row, since csv limits only cells."""

    def __init__(self, file: io.BufferedReader, number: int, delimiter: str, quoted: bool) -> None:
        self._file, self._delimiter, self._has_quotes = file, delimiter.encode(), quoted
        self.number = number  # The number of the last line that was read.
        self._at_line_end = True
        self.start_row()

    def start_row(self) -> None:
        self._bytes = self.cells = 0
        self._in_quotes = False

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self._in_quotes = bool(self._bytes)  # A row has more lines only inside a quote.
        if not (line := self._read_line(MAX_RECORD_BYTES + 1)):
            raise StopIteration
        self.number += 1
        self._bytes += len(line)
        if self._bytes > MAX_CSV_CELLS:
            for start in range(0, len(line), BUFFER_BYTES):
                self._count_cells(line[start : start + BUFFER_BYTES])
            self._at_line_end = line.endswith(b"\n")
            if self._bytes > MAX_RECORD_BYTES or self.cells > MAX_CSV_CELLS:
                raise csv.Error(_PAST_A_LIMIT)
        return line.decode(errors="surrogateescape")

    def _read_line(self, most_bytes: int) -> bytes:
        """Reads a line. Inside a long quoted cell it reads many, since there may be millions."""
        if not self._in_quotes or self._bytes <= MAX_CSV_CELLS:
            return self._file.readline(most_bytes)
        inside = _INSIDE_QUOTES.match(self._file.peek())
        whole_lines = self._file.read(inside[0].rfind(b"\n") + 1) if inside else b""
        rest = self._file.readline(most_bytes)
        self.number += whole_lines.count(b"\n")
        return whole_lines + rest

    def _count_cells(self, text: bytes) -> None:
        between_quotes = text.split(b'"') if self._has_quotes else [text]
        self.cells += b"".join(between_quotes[self._in_quotes :: 2]).count(self._delimiter)
        self._in_quotes ^= len(between_quotes) % 2 == 0

    def skip_row(self) -> bool:
        """Drops the rest of a row that is too large. Returns False if the file ends in a quote."""
        at_line_end = self._at_line_end
        while (self._in_quotes or not at_line_end) and (text := self._read_line(BUFFER_BYTES)):
            self.number += at_line_end
            self._count_cells(text)
            at_line_end = text.endswith(b"\n")
        return not self._in_quotes


def _past_a_limit(where: str, lines: _Lines, options: TextOptions) -> Malformed:
    way_out = "Look for a quote that is never closed"
    too_wide = Malformed(f"is a row over the limit of {MAX_CSV_CELLS:,} cells")
    if lines.cells > MAX_CSV_CELLS and options.on_error == "raise":
        raise DataError(f"{where}: {too_wide.cause}. {way_out}.")
    skipped = too_wide if lines.cells > MAX_CSV_CELLS else oversized(where, options, way_out)
    if not lines.skip_row():
        raise _unclosed_quote(where, "the file ends first")
    return skipped


def _unclosed_quote(where: str, cause: object) -> DataError:
    return DataError(
        f"{where}: a quote opens here and is not properly closed ({cause}). "
        f"Repair the row, or copy the file again if it was cut short; {_NO_QUOTING}."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _are_titles(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether `lines` look like titles above a header of `width` cells.

    If they look like data, the supposed header is just a row with a cell that says "text".
    """
    if width == 1:
        return not lines or not lines[-1].strip() or lines[-1].startswith(("#", "sep="))
    rows = (_cells(line, delimiter) for line in lines)
    return not any(len(cells) == width and "".join(cells[1:]).strip() for cells in rows)


def _find_header(
    name: str, lines: list[str], delimiters: str, options: TextOptions
) -> tuple[int, str, list[str]]:
    """Finds the first line that names the text's column. Any lines above it are titles.

    Returns the number of title lines, the delimiter and the header's cells.
    """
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
    lines: _Lines,
    delimiter: str,
    header: list[str],
    options: TextOptions,
) -> Iterator[tuple[int, Any]]:
    column = find_field(header, options.text_field)
    assert column is not None
    quoting: Any = csv.QUOTE_NONE if options.quoting is False else csv.QUOTE_MINIMAL
    # A header like "id, text" means that a space follows every delimiter.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(
        lines, delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=spaced
    )
    names = [cell.strip() for cell in header]
    others = {name: find_field(header, name) for name in options.other_fields}
    has_warned = False
    while True:
        number = lines.number + 1
        lines.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if str(error).startswith(_PAST_A_LIMIT):
                yield number, _past_a_limit(place.at(number), lines, options)
                continue
            if lines.number > number:  # Skipping this row would also lose the rows it ran into.
                raise _unclosed_quote(place.at(number), error) from None
            yield number, Malformed(f"is not valid CSV ({error}); {_NO_QUOTING}")
            continue
        if len(header) > 1 and [cell.lstrip("\ufeff").strip() for cell in cells] == names:
            continue  # The header repeats where files were joined.
        if not any(map(str.strip, cells)) and (len(header) > 1 or cells != [""]):
            continue  # The row is blank.
        is_multiline = lines.number > number
        if (
            is_multiline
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
            if any(names[len(cells) :]) and not has_warned:
                warn(
                    f"{place.at(number)}: has {len(cells)} cells where the header has "
                    f"{len(header)}, and is read as it is. A text with line breaks needs quotes "
                    "around it. If this is the last row, the file may be cut short."
                )
                has_warned = True
            value: Any = cells[column].encode(errors="surrogateescape")
            if options.other_fields:
                # An empty cell is how a CSV file leaves a value out.
                fields = {name: _cell(cells, at) for name, at in others.items() if at is not None}
                value = WithFields(value, fields, names[:MOST_NAMES])
            yield number, value


def _cell(cells: list[str], position: int) -> str | None:
    text = cells[position] if position < len(cells) else ""
    return text.encode(errors="surrogateescape").decode(errors="replace") or None
