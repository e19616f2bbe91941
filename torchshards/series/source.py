"""Series as padded rows for a Loader."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from torchshards import _C
from torchshards.common.errors import warn
from torchshards.dataset import ORIGIN_FIELDS, ArrayCut, Collation, choose_fields
from torchshards.series.files import SeriesFiles
from torchshards.tokens.fields import Batch

KEEPS = ("start", "end", "random")  # in the order of Keep in csrc/series/collator.h
_OWN_FIELDS = ("values", "observed", "lengths", "channels", "offsets")
# Saved states hold this key, so it cannot be reworded.
_WINDOW_KEY = "the window that memory= allows"


class _Series(Protocol):
    _name: str
    _files: SeriesFiles

    def __getitem__(self, index: int) -> dict[str, Any]: ...


@dataclass(frozen=True, eq=False)
class SeriesSource(ArrayCut):
    series: _Series
    length: int
    keep: str
    channels: int
    dtype: str

    def __len__(self) -> int:
        return self.series._files.first_rows[-1]

    @property
    def name(self) -> str:
        return self.series._name

    @property
    def window(self) -> int | None:
        return self.series._files.window

    @property
    def blocks(self) -> _C.Blocks:
        return self.series._files.native.blocks()

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "series",
            "num_rows": len(self),
            "fingerprint": self.series._files.fingerprint,
            **({_WINDOW_KEY: self.window} if self.window else {}),
        }

    def item(self, row: int) -> dict[str, Any]:
        return self.series[row]

    def collation(self, cuts: Sequence[Any], fields: tuple[str, ...] | None) -> Collation:
        return _SeriesCollation(cuts, fields)


class _SeriesCollation(Collation):
    def __init__(self, cuts: Sequence[SeriesSource], wanted: tuple[str, ...] | None) -> None:
        self._cuts, self._first = cuts, cuts[0]
        if len({(cut.channels, cut.dtype) for cut in cuts}) > 1:
            raise ValueError("the series of a Mix need the same channels= and dtype=")
        column_sets = [set(cut.series._files.columns) for cut in cuts]
        shared = [
            column.name
            for column in self._first.series._files.columns
            if column.name not in (*_OWN_FIELDS, *ORIGIN_FIELDS)
            and all(column in columns for columns in column_sets)
        ]
        self._fields = choose_fields(wanted, [*_OWN_FIELDS, *shared], [])
        stored = [
            [*f.left_out, *(c.name for c in f.columns)] for f in (c.series._files for c in cuts)
        ]
        if wanted is None and (lost := {n for names in stored for n in names} - set(shared)):
            warn(
                f"{self._first.name}: batches leave out {', '.join(sorted(lost))}. They take plain "
                "numbers, times and strings that have one type in all files, and not the name of "
                "a field of the batch's own. Choose with fields=."
            )
        chosen = set(self._fields)
        self._columns = [name for name in shared if name in chosen]
        self._compact = False

    def request(self, for_device: bool) -> _C.ArrayRequest:
        first, files = self._first, [cut.series._files for cut in self._cuts]
        values, observed = "values" in self._fields, "observed" in self._fields
        self._compact = for_device and (values or observed)
        sources = []
        for cut, found in zip(self._cuts, files, strict=True):
            places = {column.name: place for place, column in enumerate(found.columns)}
            columns = [places[name] for name in self._columns]
            sources.append(_C.SeriesSource(found.native, KEEPS.index(cut.keep), columns))
        shape = _C.SeriesShape(
            first.length, first.channels, first.dtype == "bfloat16", values, observed, self._compact
        )
        packed = [found for found in files if found.ahead_bytes]
        ahead = min((found.ahead_bytes for found in packed), default=0)
        # Far enough to see a few more record batches come into the window.
        rows = max((8 * batch.rows for found in packed for batch in found.batches), default=0)
        return _C.series_request(sources, shape, ahead, min(rows, 1 << 16))

    def finish(self, found: Batch) -> Batch:
        if self._compact:
            values = _expand(found, self._first.length)
            found["values"], found["observed"] = (
                values.to(getattr(torch, self._first.dtype)),
                values == values,
            )
        return {name: found[name] for name in self._fields}


def _expand(found: Batch, length: int) -> torch.Tensor:
    """On the device, and without waiting for it. The last compact value is the NaN to pad with."""
    compact, lengths, channels = found["\0compact"], found["lengths"], found["channels"]
    sizes = lengths * channels
    channel = torch.arange(found["\0shape"].shape[1], device=compact.device)
    step = torch.arange(length, device=compact.device)
    starts = (sizes.cumsum(0) - sizes)[:, None] + channel * lengths[:, None]
    real = step < (lengths[:, None] * (channel < channels[:, None]))[..., None]
    padded: torch.Tensor = compact[torch.where(real, starts[..., None] + step, len(compact) - 1)]
    return padded
