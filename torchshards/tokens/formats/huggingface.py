"""Folders from Hugging Face's save_to_disk, and single Arrow files. Each row is a document."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage import arrow_ipc, signatures
from torchshards.storage.arrow_ipc import Array, Field
from torchshards.storage.listing import selection
from torchshards.storage.reading import AnyPath, in_parallel, read_array, read_bytes
from torchshards.tokens.formats import masks
from torchshards.tokens.formats.arrow_values import require_pyarrow, validate
from torchshards.tokens.formats.base import (
    WIDTHS,
    Columns,
    Description,
    Hints,
    LossMask,
    TokenFile,
    choose_column,
    file_of_documents,
    with_columns,
    with_loss_masks,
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
    fields, batches, _ = arrow_ipc.read_headers(path)
    lists = {f.name: n for n, f in enumerate(fields) if f.is_list and f.children[0].dtype in WIDTHS}
    name = choose_column(path, list(lists), [field.name for field in fields], hints.column)
    field, batches = fields[lists[name]], [batch for batch in batches if batch.rows]
    if any(batch.codec for batch in batches):
        raise DataError(
            f"{path}: is compressed, so it cannot be read in place. Convert it with "
            f"`torchshards prepare --tokenizer none --text-field {name}`."
        )
    lists_by_name = {
        each.name: _ListColumn(path, each, [batch.columns[number] for batch in batches])
        for number, each in enumerate(fields)
        if each.is_list
    }
    tokens = lists_by_name.pop(name)
    lengths = np.concatenate([np.zeros(0, np.int64), *map(np.diff, tokens.bounds)])
    offsets = [bit // 8 for bit in tokens.run_bits]
    file = file_of_documents(
        path, str(field.children[0].dtype), tokens.run_tokens, offsets, lengths, name
    )

    wanted = (
        [hints.loss_mask] if isinstance(hints.loss_mask, str) else masks.LOSS_MASKS + masks.LABELS
    )
    applied = {
        other: mask
        for other in (wanted if batches and hints.loss_mask is not False else ())
        if other in lists_by_name and (mask := _as_loss_mask(lists_by_name[other], tokens, hints))
    }
    if isinstance(hints.loss_mask, str) and batches and not applied:
        raise DataError(
            f"{path}: has no loss mask {hints.loss_mask!r}. Name a column of integers or booleans "
            f"with a value for each token (lists: {', '.join(lists_by_name) or 'no others'})."
        )
    unapplied = [other for other in lists_by_name if other not in applied] if batches else []
    if isinstance(hints.loss_mask, str):  # The user has chosen among the masks.
        unapplied = [other for other in unapplied if other == "attention_mask"]
    way_out = "Save it as integers or booleans."
    masks.check_columns(
        path, unapplied, name, lambda other: lists_by_name[other].sample(), hints, way_out
    )
    # Lists with a value for each token are not metadata.
    per_token = {name, "attention_mask", "position_ids", *masks.LOSS_MASKS, *masks.LABELS}
    others = [each.name for each in fields if not (each.is_list and each.name in per_token)]
    return with_columns(
        with_loss_masks(file, list(applied.values())), [_ArrowColumns(path, others)]
    )


@dataclass
class _ListColumn:
    """A column of lists, with an array for each record batch."""

    path: AnyPath
    field: Field
    arrays: list[Array]

    @property
    def item_bits(self) -> int | None:
        """None unless its items are integers or booleans."""
        item = self.field.children[0]
        return 1 if item.kind == arrow_ipc.BOOL else 8 * WIDTHS.get(str(item.dtype), 0) or None

    @cached_property
    def bounds(self) -> list[NDArray[np.int64]]:
        assert self.item_bits
        return [_bounds(self.path, self.field, array, self.item_bits) for array in self.arrays]

    @property
    def run_tokens(self) -> list[int]:
        return [int(bounds[-1] - bounds[0]) for bounds in self.bounds]

    @property
    def run_bits(self) -> list[int]:
        """Where each batch's first item is in the file."""
        assert self.item_bits
        return [
            8 * array.children[0].buffers[1][0] + int(bounds[0]) * self.item_bits
            for array, bounds in zip(self.arrays, self.bounds, strict=True)
        ]

    def sample(self) -> NDArray[Any] | None:
        """The first items of the first and the last batch, or None if they cannot be read."""
        ends = replace(self, arrays=self.arrays[:: max(1, len(self.arrays) - 1)])
        if not self.item_bits or any(a.nulls or a.children[0].nulls for a in ends.arrays):
            return None
        parts = []
        for bit, items in zip(ends.run_bits, ends.run_tokens, strict=True):
            count, (at, skipped) = min(items, _VALUES_TO_SAMPLE), divmod(bit, 8)
            if self.item_bits == 1:
                packed = read_array(self.path, "u1", (skipped + count + 7) // 8, at)
                parts.append(np.unpackbits(packed, bitorder="little")[skipped:][:count])
            else:
                parts.append(read_array(self.path, str(self.field.children[0].dtype), count, at))
        return np.concatenate(parts)


def _as_loss_mask(column: _ListColumn, tokens: _ListColumn, hints: Hints) -> LossMask | None:
    """None if it is of another type, or has labels that mask nothing and are for another task."""
    if not column.item_bits:
        return None
    values, ids = column.sample(), tokens.sample()
    assert ids is not None
    has_negatives = values is not None and bool((values < 0).any())
    is_signed = str(column.field.children[0].dtype).startswith("int")
    are_labels = masks.are_labels(column.field.name, ids[:0] if values is None else values)
    if values is None or any(a.nulls or a.children[0].nulls for a in column.arrays):
        fault: str | None = "holds nulls"
    elif not all(map(np.array_equal, map(np.diff, column.bounds), map(np.diff, tokens.bounds))):
        fault = "has rows of other lengths"
    else:
        fault = masks.misfit(values, ids, are_labels)
    if are_labels and (not is_signed or (fault and not has_negatives)):
        return None
    if fault:
        raise DataError(
            f"{column.path}: {column.field.name!r} is no loss mask for {tokens.field.name!r}: it "
            f"{fault}. Correct it, or name another column with loss_mask=. {masks.TURN_OFF}"
        )
    assert values is not None
    flags = values >= 0 if are_labels else values
    masks.suspect_if_nothing_counts(f"{column.path}: {column.field.name!r}", flags, hints)
    return LossMask(column.path, column.item_bits, column.run_tokens, column.run_bits, are_labels)


@dataclass(frozen=True)
class _ArrowColumns(Columns):
    path: AnyPath
    columns: Sequence[str]

    def names(self) -> Sequence[str]:
        return self.columns

    def read(self, name: str) -> Any:
        pyarrow, ipc, path = require_pyarrow(), require_pyarrow("ipc"), self.path
        opened = ipc.open_file if read_bytes(path, 6) == arrow_ipc.FILE_MAGIC else ipc.open_stream
        # A mapping lets pyarrow pass over the tokens. Values are copied out of it.
        mapped = isinstance(path, Path)
        try:
            with pyarrow.memory_map(str(path)) if mapped else path.open("rb") as file:
                reader = opened(file)
                count = getattr(reader, "num_record_batches", None)
                chunks = []
                for batch in reader if count is None else map(reader.get_batch, range(count)):
                    validate(batch.column(name))
                    chunks.append(pyarrow.concat_arrays([batch.column(name)]))
                return pyarrow.chunked_array(chunks, reader.schema.field(name).type)
        except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
            raise DataError(f"{path}: {name!r} cannot be read ({error}). Restore it.") from None


def _bounds(path: AnyPath, field: Field, column: Array, item_bits: int) -> NDArray[np.int64]:
    """Where each row starts among the batch's values, and where the last one ends."""
    values = column.children[0]
    if column.nulls or values.nulls:
        raise DataError(f"{path}: {field.name!r} holds nulls. Filter them out, and save again.")
    room = min(values.length, 8 * values.buffers[1][1] // item_bits)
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
