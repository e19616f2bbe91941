"""A cache's records as rows for a Loader."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import warn
from torchshards.records import codec
from torchshards.records.layout import Entries, Entry, Layout
from torchshards.source import ORIGIN_FIELDS, ArraySource, BatchOptions, Collation, choose_fields
from torchshards.storage.pieces.decoded import DecodedPieces

_UNPACKED_BYTES = 128 << 20
_NO_BLOCKS = 'records have no shuffle="block". To follow a loader that has, use get_many(row_ids).'


@dataclass(frozen=True, eq=False)
class RecordSource(ArraySource):
    layout: Layout
    entries: Entries
    pad_values: dict[str, Any]
    pad_lengths: dict[str, int]
    length: int = 1

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def name(self) -> str:
        return str(self.layout.folder)

    def identity(self) -> dict[str, Any]:
        return {"kind": "records", "num_rows": len(self), "fingerprint": self._fingerprint}

    @cached_property
    def _fingerprint(self) -> str:
        return hashlib.sha256(self.entries[:, ::3].tobytes()).hexdigest()[:32]

    @property
    def blocks(self) -> _C.Blocks:
        raise ValueError(_NO_BLOCKS)

    def check_block_shuffle(self) -> None:
        raise ValueError(_NO_BLOCKS)

    def item(self, row: int) -> codec.Record:
        return self.layout.read(Entry(*self.entries[row].tolist()))

    def collation(self, sources: Sequence[Any], options: BatchOptions) -> Collation:
        options.refuse_token_options()
        return _RecordCollation(sources, options.fields)

    @cached_property
    def native(self) -> tuple[_C.RecordTable, DecodedPieces]:
        layout, (keys, offsets, sizes, marks) = self.layout, self.entries.T
        pieces = DecodedPieces(self.name, partial(_unpack, layout, self.entries), _UNPACKED_BYTES)
        paths = [os.fsencode(layout.data_path(shard)) for shard in range(layout.num_shards)]
        # As RecordTable::Entry in csrc/records/collator.h, where two of them share eight bytes.
        shards_and_marks = keys % layout.num_shards | marks << 32
        rows = np.column_stack([keys, shards_and_marks, offsets, sizes]).view(np.uint64)
        typical = len(_unpack(layout, self.entries, 0)[0])
        return _C.RecordTable(paths, rows, pieces.handle, typical, self.is_packed), pieces

    @cached_property
    def is_packed(self) -> bool:
        """By the first record. That decides only how the rest are best read."""
        first = _unpack(self.layout, self.entries, 0)[0]
        return self.layout.all_packed or bool(len(first) != self.entries[0, 2])

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordSource, (self.layout, self.entries, self.pad_values, self.pad_lengths)


def _unpack(layout: Layout, entries: Entries, row: int) -> list[Any]:
    return [layout.read_unpacked(Entry(*entries[row].tolist()))]


class _RecordCollation(Collation):
    """The first record says which fields there are, and of which types."""

    def __init__(self, sources: Sequence[RecordSource], wanted: tuple[str, ...] | None) -> None:
        self._sources, first = sources, sources[0]
        pads = first.pad_values, first.pad_lengths
        if any(repr((source.pad_values, source.pad_lengths)) != repr(pads) for source in sources):
            raise ValueError("the sources of a Mix need the same pad_values and pad_lengths")
        stored = {name: codec.field_of(name, value) for name, value in first.item(0).items()}
        fields = {
            name: field
            for name, field in stored.items()
            if isinstance(getattr(torch, field.dtype, None), torch.dtype)
        }
        if wanted is None and (lost := [name for name in stored if name not in fields]):
            warn(
                f"{first.name}: batches leave out {', '.join(lost)}, whose types torch lacks. "
                "Cast them, or choose with fields=."
            )
        tensors = [name for name, field in fields.items() if field.kind != codec.Kind.TEXT]
        sized = [name for name in tensors if fields[name].shape]
        for option, names in (("pad_values", tensors), ("pad_lengths", sized)):
            if unknown := [name for name in getattr(first, option) if name not in names]:
                raise ValueError(
                    f"{option} names {unknown[0]!r}, but can name only {', '.join(names)}"
                )
        # What each name in a batch holds, and of which field. A record's own names win.
        kinds = _C.RecordContent
        contents: dict[str, tuple[_C.RecordContent, str | None]] = {"keys": (kinds.keys, None)}
        contents |= {f"{name}_lengths": (kinds.lengths, name) for name in sized}
        contents |= {name: (kinds.values, name) for name in fields}
        self.fields = choose_fields(wanted, [*fields, *contents])
        if clash := [name for name in ORIGIN_FIELDS if name in stored and name in self.fields]:
            raise ValueError(
                f"{first.name}: {clash[0]!r} is also a field of the Loader's own. Leave it out "
                "with fields=."
            )
        contents |= {"row_ids": (kinds.row_ids, None), "source_ids": (kinds.source_ids, None)}
        chosen = {name: contents[name] for name in self.fields}
        needed = {field for _, field in chosen.values()}
        read = [name for name in fields if name in needed]
        places: dict[str | None, int] = {name: place for place, name in enumerate(read)}
        self._read = [_wanted(first, name, fields[name]) for name in read]
        self._outputs = [
            _C.RecordOutput(_encoded(name), content, places.get(field, 0))
            for name, (content, field) in chosen.items()
        ]

    def request(self, batch_size: int) -> _C.Request:
        tables = [source.native[0] for source in self._sources]
        ahead_bytes = (
            _UNPACKED_BYTES // 4 if any(source.is_packed for source in self._sources) else 0
        )
        return _C.record_request(tables, batch_size, self._read, self._outputs, ahead_bytes)


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _wanted(source: RecordSource, name: str, field: codec.Field) -> _C.WantedField:
    label = _encoded(name)
    if field.kind == codec.Kind.TEXT:
        return _C.WantedField(label, "", 0, 0, b"", 0)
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
    length = (
        arguments.integer("a pad length", source.pad_lengths[name], 1)
        if name in source.pad_lengths
        else 0
    )
    return _C.WantedField(label, field.dtype, field.item_bytes, len(field.shape), pad, length)
