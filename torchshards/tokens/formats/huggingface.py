"""Folders from Hugging Face's save_to_disk, and single Arrow files. Each row is a document."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage import signatures
from torchshards.storage.listing import selection
from torchshards.storage.reading import AnyPath, in_parallel, read_array
from torchshards.tokens.formats import arrow_ipc, masks
from torchshards.tokens.formats.arrow_ipc import Array, Field
from torchshards.tokens.formats.base import (
    WIDTHS,
    Description,
    Hints,
    TokenFile,
    choose_column,
    file_of_documents,
)

_VALUES_TO_SAMPLE = 1 << 16


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if splits := hints.side_json(path, "dataset_dict.json", "splits"):
        raise DataError(
            f"{splits.path.parent}: holds the splits {splits.content.get('splits')}. Open one "
            f"of its folders, such as {splits.path.parent / 'train'}."
        )
    saved = selection.saved_files(hints.side_json(path, "state.json", "_data_files"))
    if saved is not None:
        files = saved
    elif _is_arrow(path, hints.head(path)):
        files = [path]
    else:
        return None
    return Description("Hugging Face", in_parallel(lambda file: _token_file(file, hints), files))


def _is_arrow(path: AnyPath, head: bytes) -> bool:
    if not head.startswith((arrow_ipc.FILE_MAGIC, arrow_ipc.STREAM_MAGIC)):
        return False
    if path.suffix == ".arrow":  # even with a damaged header, so that reading reports the damage
        return True
    found = signatures.identify(head)
    return found is not None and found.kind == "arrow"


def _token_file(path: AnyPath, hints: Hints) -> TokenFile:
    fields, batches = arrow_ipc.read_headers(path)
    lists = {f.name: n for n, f in enumerate(fields) if f.is_list and f.children[0].dtype in WIDTHS}
    name = choose_column(path, list(lists), [field.name for field in fields], hints.column)
    field, batches = fields[lists[name]], [batch for batch in batches if batch.rows]
    if any(batch.codec for batch in batches):
        raise DataError(
            f"{path}: is compressed, so it cannot be read in place. Convert it with "
            f"`torchshards prepare --tokenizer none --text-field {name}`."
        )
    dtype = str(field.children[0].dtype)
    offsets, counts, lengths = [], [], [np.zeros(0, np.int64)]
    for batch in batches:
        column = batch.columns[lists[name]]
        bounds = _bounds(path, field, column)
        offsets.append(column.children[0].buffers[1][0] + int(bounds[0]) * WIDTHS[dtype])
        counts.append(int(bounds[-1] - bounds[0]))
        lengths.append(np.diff(bounds))
    arrays = {field.name: number for number, field in enumerate(fields) if field.is_list}

    def sample(other: str) -> NDArray[Any] | None:
        ends = batches[:: max(1, len(batches) - 1)]
        return _first_values(path, fields[arrays[other]], [b.columns[arrays[other]] for b in ends])

    masks.check_columns(path, arrays if batches else (), name, sample, hints)
    return file_of_documents(path, dtype, counts, offsets, np.concatenate(lengths), name)


def _first_values(path: AnyPath, field: Field, columns: list[Array]) -> NDArray[Any] | None:
    if (dtype := field.children[0].dtype) not in WIDTHS:
        return None
    parts = []
    for values in (column.children[0] for column in columns):
        at, size = values.buffers[1]
        count = min(values.length, size // WIDTHS[dtype], _VALUES_TO_SAMPLE)
        parts.append(read_array(path, dtype, count, at))
    return np.concatenate(parts)


def _bounds(path: AnyPath, field: Field, column: Array) -> NDArray[np.int64]:
    """Where each row starts among the batch's values, and where the last one ends."""
    values = column.children[0]
    if column.nulls or values.nulls:
        raise DataError(f"{path}: {field.name!r} holds nulls. Filter them out, and save again.")
    room = min(values.length, values.buffers[1][1] // WIDTHS[str(field.children[0].dtype)])
    if field.kind == arrow_ipc.FIXED_LIST:
        if 0 < column.length * field.list_size <= room:
            return np.arange(column.length + 1) * field.list_size
    else:
        (at, size), width = column.buffers[1], 8 if field.kind == arrow_ipc.LARGE_LIST else 4
        if (column.length + 1) * width <= size:
            bounds = read_array(path, f"<i{width}", column.length + 1, at).astype(np.int64)
            if bounds[0] >= 0 and bounds[-1] <= room and (bounds[1:] >= bounds[:-1]).all():
                return bounds
    raise DataError(
        f"{path}: the rows of {field.name!r} disagree with its values. Restore the file."
    )
