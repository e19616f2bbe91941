"""How records become batches: which fields those have, and how each is padded."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import warn
from torchshards.records import codec
from torchshards.source import ORIGIN_FIELDS, Collation, choose_fields

UNPACKED_BYTES = 128 << 20  # how much of a cache is kept once it is decompressed or downloaded


class Records(Protocol):
    """What a collation needs to know of a `RecordSource`."""

    @property
    def name(self) -> str: ...
    @property
    def pad_values(self) -> dict[str, Any]: ...
    @property
    def pad_lengths(self) -> dict[str, Any]: ...
    @property
    def examples(self) -> dict[str, codec.Field]: ...
    @property
    def native(self) -> tuple[_C.RecordTable, Any]: ...
    @property
    def is_packed(self) -> bool: ...


class Output(NamedTuple):
    """What one entry of a batch holds."""

    content: _C.RecordContent
    field: str | None = None  # the stored name of the field whose values or sizes those are


def field_outputs(records: Records, names: Mapping[str, str]) -> dict[str, Output]:
    """The values, lengths and shapes that batches can have. `names` renames stored fields."""
    fields = _batched_fields(records)
    outputs: dict[str, Output] = {}
    for ending, content in (
        ("lengths", _C.RecordContent.lengths),
        ("shapes", _C.RecordContent.shapes),
    ):
        sized = (name for name, field in fields.items() if _is_sized(field))
        outputs |= {f"{names.get(name, name)}_{ending}": Output(content, name) for name in sized}
    values = {names.get(name, name): Output(_C.RecordContent.values, name) for name in fields}
    return values | outputs | values  # A record's own names come first, and win.


def record_outputs(records: Records, wanted: tuple[str, ...] | None) -> dict[str, Output]:
    """The entries of batches that hold records alone."""
    kinds, of_fields = _C.RecordContent, field_outputs(records, {})
    values = {name: each for name, each in of_fields.items() if each.content == kinds.values}
    offered = values | {"keys": Output(kinds.keys)} | of_fields
    if wanted is None:
        warn_of_lost_fields(records)
    usual = [name for name, output in offered.items() if output.content != kinds.shapes]
    fields = choose_fields(wanted, usual, offered)
    if clash := [name for name in ORIGIN_FIELDS if name in records.examples and name in fields]:
        raise ValueError(
            f"{records.name}: {clash[0]!r} is also a field of the Loader's own. Leave it out "
            "with fields=."
        )
    offered |= {"row_ids": Output(kinds.row_ids), "source_ids": Output(kinds.source_ids)}
    return {name: offered[name] for name in fields}


def warn_of_lost_fields(records: Records) -> None:
    batched = _batched_fields(records)
    if lost := [name for name in records.examples if name not in batched]:
        warn(
            f"{records.name}: batches leave out {', '.join(lost)}, whose types torch lacks. "
            "Cast them, or choose with fields=."
        )


class RecordCollation(Collation):
    """The first source's examples say which fields there are, and of which types."""

    def __init__(self, sources: Sequence[Records], outputs: Mapping[str, Output]) -> None:
        self.fields, self._sources, first = tuple(outputs), sources, sources[0]
        pads = first.pad_values, first.pad_lengths
        if any(repr((source.pad_values, source.pad_lengths)) != repr(pads) for source in sources):
            raise ValueError("the sources of a Mix need the same pad_values and pad_lengths")
        fields = _batched_fields(first)
        tensors = [name for name, field in fields.items() if field.kind != codec.Kind.TEXT]
        sized = [name for name, field in fields.items() if _is_sized(field)]
        for option, names in (("pad_values", tensors), ("pad_lengths", sized)):
            if unknown := [name for name in getattr(first, option) if name not in names]:
                raise ValueError(
                    f"{option} names {unknown[0]!r}, but can name only {', '.join(names)}"
                )
        needed = {output.field for output in outputs.values()}
        read = [name for name in fields if name in needed]
        places: dict[str | None, int] = {name: place for place, name in enumerate(read)}
        self._read = [_wanted(first, name, fields[name]) for name in read]
        self._outputs = [
            _C.RecordOutput(_encoded(name), content, places.get(field, 0))
            for name, (content, field) in outputs.items()
        ]

    def request(self, batch_size: int) -> _C.Request:
        return self.added_to(_C.Request(batch_size))

    def added_to(self, rows: _C.Request) -> _C.Request:
        """A request for the batches of `rows`, with the records of their row numbers."""
        tables = [source.native[0] for source in self._sources]
        is_packed = any(source.is_packed for source in self._sources)
        ahead_bytes = UNPACKED_BYTES // 4 if is_packed else 0
        return _C.record_request(rows, tables, self._read, self._outputs, ahead_bytes)


def _batched_fields(records: Records) -> dict[str, codec.Field]:
    return {
        name: field
        for name, field in records.examples.items()
        if isinstance(getattr(torch, field.dtype, None), torch.dtype)
    }


def _is_sized(field: codec.Field) -> bool:
    return field.kind != codec.Kind.TEXT and bool(field.shape)


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _wanted(source: Records, name: str, field: codec.Field) -> _C.WantedField:
    label = _encoded(name)
    if field.kind == codec.Kind.TEXT:
        return _C.WantedField(label, "", 0, 0, b"", [], [])
    pad = bytes(field.item_bytes)
    if name in source.pad_values:
        value, dtype = source.pad_values[name], getattr(torch, field.dtype)
        item = (
            torch.tensor([value], device="cpu").to(dtype)
            if isinstance(value, int)
            else torch.tensor([value], dtype=dtype, device="cpu")
        )
        if not (dtype.is_floating_point or dtype.is_complex) and item.item() != value:
            raise ValueError(f"pad_values has {value!r} for {name!r}, which holds {field.dtype}")
        pad = item.view(torch.uint8).numpy().tobytes()
    sizes = _pad_shape(name, source.pad_lengths[name], field) if name in source.pad_lengths else []
    return _C.WantedField(
        label, field.dtype, field.item_bytes, len(field.shape), pad, sizes, field.shape
    )


def _pad_shape(name: str, given: Any, field: codec.Field) -> list[int]:
    """A size of 0 stands for the batch's largest."""
    shape = list(field.shape)
    if not isinstance(given, Sequence):
        size = arguments.integer("a pad length", given, 1)
        if len(shape) > 2 and shape[0] == 1 < size:
            warn(
                f"pad_lengths pads the first dimension of {name!r}, whose first record has the "
                f"shape {shape}. For the second, give {(None, size, *[None] * (len(shape) - 2))}."
            )
        return [size]
    if len(given) != len(shape):
        raise ValueError(
            f"pad_lengths has {given!r} for {name!r}, whose first record has the shape {shape}. "
            "Give a size, or None, for each dimension."
        )
    return [0 if size is None else arguments.integer("a pad length", size, 1) for size in given]
