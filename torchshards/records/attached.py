"""Rows of tokens with records attached. The record under key n belongs to row n."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from torchshards import _C
from torchshards.common.errors import DataError, warn
from torchshards.records import origin
from torchshards.records.collation import (
    Output,
    RecordCollation,
    field_outputs,
    warn_of_lost_fields,
)
from torchshards.records.layout import Entries, Layout
from torchshards.records.source import RecordSource
from torchshards.source import (
    Batch,
    BatchOptions,
    Collation,
    CompactBatches,
    PadLengths,
    RowReader,
    RowSource,
    Target,
    choose_fields,
    copy_to_out,
)
from torchshards.tokens.fields import FIELDS
from torchshards.tokens.source import TokenSource, differences_between


class Attachment(NamedTuple):
    records: RecordSource
    new_names: dict[str, str]  # by the stored names of the fields that are renamed

    @property
    def names(self) -> list[str]:
        return [self.new_names.get(name, name) for name in self.records.examples]

    def item(self, row: int) -> dict[str, Any]:
        record = self.records.item(row)
        return {self.new_names.get(name, name): value for name, value in record.items()}


@dataclass(frozen=True, eq=False)
class AttachedSource(TokenSource):
    """Its identity is that of its tokens, so a run can gain or lose records when it resumes."""

    attachments: tuple[Attachment, ...] = ()

    def check_mixing(self, sources: Mapping[str, RowSource]) -> None:
        first_users: dict[str, tuple[str, AttachedSource]] = {}
        for name, source in sources.items():
            if not isinstance(source, AttachedSource) or _names_in(source) != _names_in(self):
                raise ValueError(
                    f"the sources of a Mix need the same records, but {name!r} has "
                    f"{_names_in(source) or 'none'} where another has {_names_in(self)}. Attach a "
                    "cache of its own to each source, with the same fields and rename=."
                )
            for each in source.attachments:
                first_name, first = first_users.setdefault(each.records.name, (name, source))
                if first is not source and differences_between(first.identity(), source.identity()):
                    raise ValueError(
                        f"{each.records.name}: is attached to both {first_name!r} and {name!r}, "
                        "which have different rows. Give each source a cache of its own."
                    )

    def collation(self, sources: Sequence[Any], options: BatchOptions) -> Collation:
        taken = {*FIELDS, *(name for attachment in self.attachments for name in attachment.names)}
        offered = [
            {n: out for n, out in field_outputs(*each).items() if n in each.names or n not in taken}
            for each in self.attachments
        ]
        named = options.fields
        if named is not None:
            choose_fields(named, FIELDS, [name for outputs in offered for name in outputs])
        of_tokens = tuple(name for name in named or () if name in FIELDS)
        collation = super().collation(sources, replace(options, fields=of_tokens or None))
        are_named = any(name not in FIELDS for name in named or ())
        for number, outputs in enumerate(offered):
            records = [source.attachments[number].records for source in sources]
            if not are_named:
                warn_of_lost_fields(records[0])
            if chosen := _chosen(outputs, named if are_named else None):
                collation = _AttachedCollation(collation, RecordCollation(records, chosen))
        return collation

    def row_reader(self, sources: Sequence[Any]) -> RowReader:
        read_tokens = super().row_reader(sources)

        def read(numbers: list[int], rows: list[int], keys: list[int]) -> list[Any]:
            items = [{"input_ids": tokens} for tokens in read_tokens(numbers, rows, keys)]
            for item, number, row in zip(items, numbers, rows, strict=True):
                for attachment in sources[number].attachments:
                    item.update(attachment.item(row))
            return items

        return read

    def __reduce__(self) -> tuple[Any, ...]:
        return AttachedSource, (*_token_arguments(self), self.attachments)


def attach(
    rows: RowSource,
    layout: Layout,
    entries: Entries,
    rename: Mapping[str, str],
    pad_values: Mapping[str, Any],
    pad_lengths: PadLengths,
) -> AttachedSource:
    """`entries` are all those of the cache, in the order of their keys."""
    assert isinstance(rows, TokenSource)
    wanted = origin.origin_of(rows)
    if noted := origin.load(layout.folder):
        origin.check_same(layout.folder, noted, wanted)
    own = _entries_of_rows(rows, layout, entries, noted is not None)
    new = Attachment(RecordSource(layout, own, dict(pad_values), dict(pad_lengths)), dict(rename))
    earlier = rows.attachments if isinstance(rows, AttachedSource) else ()
    _check_names(new, [*FIELDS, *(name for each in earlier for name in each.names)])
    return AttachedSource(*_token_arguments(rows), attachments=(*earlier, new))  # type: ignore[misc]


def _token_arguments(rows: TokenSource) -> list[Any]:
    return [getattr(rows, field.name) for field in fields(TokenSource)]


def _names_in(source: RowSource) -> list[dict[str, str]]:
    attachments = source.attachments if isinstance(source, AttachedSource) else ()
    return [dict(zip(each.records.examples, each.names, strict=True)) for each in attachments]


def _entries_of_rows(
    rows: RowSource, layout: Layout, entries: Entries, was_filled: bool
) -> Entries:
    first, end = entries[:, 0].searchsorted([0, len(rows)])
    own = entries[first:end]
    if len(own) < len(rows):
        row = int(np.append(own[:, 0] != np.arange(len(own)), True).argmax())
        can_fill = was_filled or not len(entries)
        way_out = "Run ts.fill_cache to its end" if can_fill else "Put each under its row's number"
        raise DataError(
            f"{layout.folder}: has no record for row {row} of {rows.name}. Of its {len(rows):,} "
            f"rows, {len(rows) - len(own):,} lack one. {way_out}."
        )
    if others := len(entries) - len(own):
        warn(
            f"{layout.folder}: has {others:,} records whose keys are not among the {len(rows):,} "
            f"rows of {rows.name}. Check that it was made from these rows."
        )
    return own


def _check_names(new: Attachment, taken: list[str]) -> None:
    stored = list(new.records.examples)
    if unknown := [name for name in new.new_names if name not in stored]:
        raise ValueError(f"rename names {unknown[0]!r}, but the records have {', '.join(stored)}")
    for stored_name, name in zip(stored, new.names, strict=True):
        if name in taken:
            raise ValueError(
                f"{new.records.name}: its field {name!r} clashes with another field of the "
                f"batches. Give it another name, as in rename={ {stored_name: 'teacher_' + name} }."
            )
        taken.append(name)


def _chosen(offered: dict[str, Output], named: tuple[str, ...] | None) -> dict[str, Output]:
    if named is None:
        return {
            name: out for name, out in offered.items() if out.content == _C.RecordContent.values
        }
    return {name: offered[name] for name in named if name in offered}


class _AttachedCollation(Collation):
    """Leaves all that is not about the records to the collation of the rows."""

    def __init__(self, rows: Collation, records: RecordCollation) -> None:
        self._rows, self._records = rows, records
        self.fields = (*rows.fields, *records.fields)

    def request(self, batch_size: int) -> _C.Request:
        return self._records.added_to(self._rows.request(batch_size))

    def compact(self, batch_size: int, target: Target) -> CompactBatches | None:
        """Tokens travel narrow, in the same slot of pinned memory as their padded records."""
        names = self._records.fields
        out = {name: tensor for name, tensor in target.out.items() if name in names}
        if (rows := self._rows.compact(batch_size, target)) is None:
            return None

        def expand(uploaded: Batch, sizes: tuple[int, ...], stream: Any) -> Batch:
            records = copy_to_out({name: uploaded[name] for name in names}, out)
            return rows.expand(uploaded, sizes, stream) | records

        return CompactBatches(self._records.added_to(rows.request), expand)

    def at_length(self, length: int) -> Collation:
        return _AttachedCollation(self._rows.at_length(length), self._records)

    def excluding(self, documents: Sequence[Any]) -> Collation:
        return _AttachedCollation(self._rows.excluding(documents), self._records)

    def check_batch_size(self, batch_size: int) -> None:
        self._rows.check_batch_size(batch_size)

    def shape_for_out(self, field: str, batch_size: int) -> tuple[int, ...] | None:
        is_of_rows = field in self._rows.fields
        return self._rows.shape_for_out(field, batch_size) if is_of_rows else None
