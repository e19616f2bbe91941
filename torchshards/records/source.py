"""A cache's records as rows for a Loader."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from torchshards import _C
from torchshards.records import codec
from torchshards.records.collation import UNPACKED_BYTES, RecordCollation, record_outputs
from torchshards.records.layout import Entries, Entry, Layout
from torchshards.source import ArraySource, BatchOptions, Collation
from torchshards.storage.pieces.decoded import DecodedPieces

_MOST_EXAMPLES = 1000
_NO_BLOCKS = 'records have no shuffle="block". To follow tokens that have, use rows.attach(cache).'


@dataclass(frozen=True, eq=False)
class RecordSource(ArraySource):
    layout: Layout
    entries: Entries
    pad_values: dict[str, Any]
    pad_lengths: dict[str, Any]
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
        keys_and_checksums = self.entries[:, ::3]
        return hashlib.sha256(keys_and_checksums.tobytes()).hexdigest()[:32]

    @property
    def blocks(self) -> _C.Blocks:
        raise ValueError(_NO_BLOCKS)

    def check_block_shuffle(self) -> None:
        raise ValueError(_NO_BLOCKS)

    def item(self, row: int) -> codec.Record:
        return self.layout.read(Entry(*self.entries[row].tolist()))

    def collation(self, sources: Sequence[Any], options: BatchOptions) -> Collation:
        options.refuse_token_options()
        return RecordCollation(sources, record_outputs(self, options.fields))

    @cached_property
    def examples(self) -> dict[str, codec.Field]:
        """The first record's fields. An empty list has no type, so a later one stands for it."""
        fields = {name: codec.field_of(name, value) for name, value in self.item(0).items()}
        for row in range(1, min(len(self), _MOST_EXAMPLES)):
            lists = (name for name, field in fields.items() if field.kind == codec.Kind.LIST)
            if not (empty := [name for name in lists if not len(fields[name].data)]):
                break
            record = self.item(row)
            fields |= {name: codec.field_of(name, record[name]) for name in empty if name in record}
        return fields

    @cached_property
    def native(self) -> tuple[_C.RecordTable, DecodedPieces]:
        layout, (keys, offsets, sizes, checksums) = self.layout, self.entries.T
        download, unpack = (partial(each, layout, self.entries) for each in (_download, _unpack))
        pieces = DecodedPieces(self.name, download, unpack, UNPACKED_BYTES)
        paths = [os.fsencode(layout.data_path(shard)) for shard in range(layout.num_shards)]
        # As RecordTable::Entry in csrc/records/collator.h, where two of them share eight bytes.
        shards_and_checksums = keys % layout.num_shards | checksums << 32
        rows = np.column_stack([keys, shards_and_checksums, offsets, sizes]).view(np.uint64)
        typical = self._first_bytes
        return _C.RecordTable(paths, rows, pieces.handle, typical, self.is_packed), pieces

    @cached_property
    def is_packed(self) -> bool:
        """By the first record. That decides only how the rest are best read."""
        return self.layout.all_packed or bool(self._first_bytes != self.entries[0, 2])

    @cached_property
    def _first_bytes(self) -> int:
        """The size of the first record, once it is unpacked."""
        return len(_unpack(self.layout, self.entries, 0)[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordSource, (self.layout, self.entries, self.pad_values, self.pad_lengths)


def _download(layout: Layout, entries: Entries, row: int) -> Any:
    return layout.download(Entry(*entries[row].tolist()))


def _unpack(layout: Layout, entries: Entries, row: int, downloaded: Any = None) -> list[Any]:
    return [layout.read_unpacked(Entry(*entries[row].tolist()), downloaded)]
