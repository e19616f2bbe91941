"""The metadata of a view's documents. Each file's own columns are read when they are asked for."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.tokens.formats.arrow_values import field_of_json, joined, require_pyarrow
from torchshards.tokens.view import CorpusView


def column_names(view: CorpusView) -> list[str]:
    files = view.shards.columns
    return list(dict.fromkeys(name for file in files for each in file for name in each.names()))


def column(view: CorpusView, name: str) -> Any:
    """A value for each document of the view."""
    return values_of(view.whole, name, view.document_numbers() if view.subsets else None)


def values_of(whole: CorpusView, name: str, numbers: NDArray[np.int64] | None) -> Any:
    """The values of the documents with these numbers, or of all. Only their files are read."""
    pyarrow, names = require_pyarrow(), column_names(whole)
    if not (outer := [each for each in names if f"{name}.".startswith(f"{each}.")]):
        raise _no_such_column(whole, name, names)
    starts = np.array(whole.indexed.first_documents, np.int64)
    counts, files = np.diff(starts), np.arange(len(starts) - 1)
    if numbers is not None and len(numbers):
        file_of = np.searchsorted(starts, numbers, "right") - 1
        is_read = np.bincount(file_of, minlength=len(counts)) > 0
        passed_over = np.cumsum(counts * ~is_read)
        numbers, files = numbers - passed_over[file_of], np.flatnonzero(is_read)

    def read(file: int) -> Any:
        for columns in whole.shards.columns[file]:
            for stored in sorted(set(outer).intersection(columns.names()), key=len, reverse=True):
                values = columns.read(stored)
                if len(values) != counts[file]:
                    raise DataError(
                        f"{whole.shards.paths[file]}: has {counts[file]:,} documents, but "
                        f"{len(values):,} values of {stored!r}. Restore its files."
                    )
                names.extend(_nested_names(stored, values.type))
                if (found := _inside(values, name[len(stored) + 1 :])) is not None:
                    return found
        return None

    found = [read(file) for file in files.tolist()]
    # A field within a column may be in none of these files, and yet not be a mistyped one.
    is_unknown = name not in names and all(values is None for values in found)
    if is_unknown and all(
        read(file) is None for file in np.setdiff1d(range(len(counts)), files).tolist()
    ):
        raise _no_such_column(whole, name, names)
    in_files = zip(found, counts[files].tolist(), strict=True)
    values = joined([pyarrow.nulls(count) if each is None else each for each, count in in_files])
    return values if numbers is None else values.take(numbers)


def _inside(values: Any, path: str) -> Any:
    """The field at a dotted path, or None if there is none."""
    if not path:
        return values
    if (field := _field_of(values, path)) is not None:  # A name may have dots of its own.
        return field
    first, _, rest = path.partition(".")
    field = _field_of(values, first) if rest else None
    return None if field is None else _inside(field, rest)


def _field_of(values: Any, name: str) -> Any:
    if "string" in str(values.type).partition("<")[0]:
        # Objects are stored as JSON where their fields' types differ from record to record.
        return field_of_json(values, name)
    names = [field.name for field in values.type] if _is_struct(values.type) else []
    # Unlike field(), flatten() gives null where the struct itself is null.
    return values.flatten()[names.index(name)] if name in names else None


def _nested_names(name: str, arrow_type: Any) -> Iterator[str]:
    for field in arrow_type if _is_struct(arrow_type) else ():
        yield f"{name}.{field.name}"
        yield from _nested_names(f"{name}.{field.name}", field.type)


def _is_struct(arrow_type: Any) -> bool:
    return bool(require_pyarrow("types").is_struct(arrow_type))


def _no_such_column(view: CorpusView, name: str, names: Iterable[str]) -> DataError:
    listed = ", ".join(list(dict.fromkeys(names))[:60])
    way_out = "To store other fields, prepare it with keep=."
    if not listed and not view.has_index:
        way_out = "Columns go with the files' own index of documents, which is not in use."
    return DataError(f"{view.name}: has no column {name!r} (found: {listed or 'none'}). {way_out}")
