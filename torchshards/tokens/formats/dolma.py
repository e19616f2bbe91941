"""Dolma and OLMo: X.npy holds bare tokens, despite its name. X.csv.gz lists the documents."""

import array
import csv
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage import signatures
from torchshards.storage.reading import AnyPath, is_file, read_bytes, size_of
from torchshards.tokens.formats import bare
from torchshards.tokens.formats.arrow_values import array_of
from torchshards.tokens.formats.base import (
    Columns,
    Description,
    Hints,
    LoadEnds,
    SideIndex,
    TokenFile,
    width_from_index,
    with_columns,
)

_PARSING_COST = 8  # how much more a CSV index costs to check than a binary one of the same size
MAX_ROW_BYTES, _MOST_EMPTY_DOCUMENTS = 1 << 20, 100_000


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if path.name.endswith(".csv.gz"):
        path = path.with_name(path.name.removesuffix(".csv.gz") + ".npy")
    if path.suffix != ".npy" or not is_file(path):
        return None
    index = path.with_suffix(".csv.gz")
    if not is_file(index):
        return replace(bare.describe_headerless(path, hints), format="Dolma")

    # Only the index's last line gives the token width, and parsing the indexes of terabytes would
    # take hours. So once the first files agree on a width, it is assumed for the others, whose
    # indexes are parsed when their documents are first needed.
    seen: set[int] = hints.once(("Dolma widths", path.parent), set)
    if len(seen) == 1 and not hints.may_check(_PARSING_COST * size_of(index)):
        (width,) = seen
        if _looks_right(path, width, hints):
            return _description(path, index, width, partial(_checked_ends, path, index, width))
    ends = _ends(index, size_of(path))
    if not len(ends) and _is_blank(path, hints):
        empty = TokenFile(path, "uint16", [0], ends=SideIndex(index, load=lambda: ends))
        return Description("Dolma", [empty])
    width = width_from_index(path, index, int(ends[-1]) if len(ends) else 0)
    if size_of(path):
        seen.add(width)
    return _description(path, index, width, lambda: ends)


def _description(path: AnyPath, index: AnyPath, width: int, load: LoadEnds) -> Description:
    ends = SideIndex(index, load=load)
    file = TokenFile(path, f"uint{8 * width}", [size_of(path) // width], ends=ends)
    return Description("Dolma", [with_columns(file, [_IndexColumns(index)])])


@dataclass(frozen=True)
class _IndexColumns(Columns):
    """After its start and its end, a row has the document's id, its input file and its line."""

    index: AnyPath

    def names(self) -> Sequence[str]:
        return "id", "src", "loc"

    def read(self, name: str) -> Any:
        place = 2 + self.names().index(name)
        try:
            with self.index.open("rb") as file, gzip.open(file) as unpacked:
                rows = _rows(io.TextIOWrapper(unpacked, "utf-8", "replace", newline=""))
                cells = [row[place] if place < len(row) else None for row in rows]
            return array_of([int(c) if c else None for c in cells] if name == "loc" else cells)
        except (OSError, EOFError, zlib.error, csv.Error, ValueError) as error:
            raise DataError(
                f"{self.index}: {name!r} cannot be read ({error}). Restore it."
            ) from None


def _is_blank(path: AnyPath, hints: Hints) -> bool:
    """Dolma creates each file at full size, and leaves it all zeros if it writes nothing to it."""
    return not any(hints.head(path)) and not any(read_bytes(path, 64, max(0, size_of(path) - 64)))


def _looks_right(path: AnyPath, width: int, hints: Hints) -> bool:
    """Whether the ids fit `width`, and the file does not end in zeros as an unfinished one does."""
    return (
        size_of(path) % width == 0
        and not bare.likelier_dtype(hints.head(path), f"uint{8 * width}")
        and any(read_bytes(path, 64, max(0, size_of(path) - 64)))
    )


def _checked_ends(path: AnyPath, index: AnyPath, width: int) -> NDArray[np.uint64]:
    ends = _ends(index, size_of(path))
    if width_from_index(path, index, int(ends[-1]) if len(ends) else 0) != width:
        raise DataError(
            f"{path}: its tokens are not as wide as the other parts'. Open it by itself."
        )
    return ends


def _rows(text: io.TextIOWrapper) -> Iterator[list[str]]:
    """Parses CSV with a limit on each row, since with quotes one row can run over many lines."""
    left = MAX_ROW_BYTES

    def lines() -> Iterator[str]:
        nonlocal left
        while line := text.readline(left + 1):
            if (left := left - len(line)) < 0:
                raise ValueError(f"its row is over {MAX_ROW_BYTES >> 20} MiB")
            yield line

    for row in csv.reader(lines()):
        left = MAX_ROW_BYTES
        yield row


def _ends(index: AnyPath, data_bytes: int) -> NDArray[np.uint64]:
    ends, reached = array.array("Q"), 0
    try:
        with index.open("rb") as file, gzip.open(file) as unpacked:
            signatures.refuse_lfs_pointer(index, file.peek(64))
            for start, end, *_ in _rows(io.TextIOWrapper(unpacked, "latin-1", newline="")):
                if int(start) != reached or int(end) < reached:
                    raise ValueError(f"it runs from {start:.30} to {end:.30}, after {reached}")
                if len(ends) > data_bytes + _MOST_EMPTY_DOCUMENTS:
                    raise ValueError("it lists far more documents than there are tokens")
                ends.append(reached := int(end))
    except DataError:
        raise
    except (OSError, EOFError, zlib.error, csv.Error, ValueError, OverflowError) as error:
        raise DataError(
            f"{index}: cannot be read at document {len(ends):,} ({error}). Restore it, or move it "
            "away and pass dtype= and eos_id=."
        ) from None
    return np.array(ends, np.uint64)
