"""Series as padded rows for a Loader."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchshards import _C
from torchshards.common.errors import warn
from torchshards.series.reader import SeriesFront, SeriesReader, reader_of
from torchshards.source import (
    ORIGIN_FIELDS,
    ArraySource,
    Batch,
    BatchOptions,
    Collation,
    CompactBatches,
    Target,
    choose_fields,
    copy_to_out,
)

KEEPS = ("start", "end", "random")
_OWN_FIELDS = [name for name in _C.series_fields() if name not in ORIGIN_FIELDS]
# Saved states hold this key, so it cannot be reworded.
_WINDOW_KEY = "the window that memory= allows"


@dataclass(frozen=True, eq=False)
class SeriesSource(ArraySource):
    series: SeriesFront
    length: int
    keep: str
    channels: int
    dtype: str

    @property
    def reader(self) -> SeriesReader:
        return reader_of(self.series)

    def __len__(self) -> int:
        return len(self.reader)

    @property
    def name(self) -> str:
        return self.reader.name

    @property
    def window(self) -> int | None:
        return self.reader.files.window

    @property
    def blocks(self) -> _C.Blocks:
        return self.reader.files.native.blocks()

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "series",
            "num_rows": len(self),
            "fingerprint": self.reader.files.fingerprint,
            **({_WINDOW_KEY: self.window} if self.window else {}),
        }

    def item(self, row: int) -> dict[str, Any]:
        return self.series[row]  # A subclass may have a `__getitem__` of its own.

    def collation(self, sources: Sequence[Any], options: BatchOptions) -> Collation:
        options.refuse_token_options()
        return _SeriesCollation(sources, options.fields)


class _SeriesCollation(Collation):
    def __init__(self, sources: Sequence[SeriesSource], wanted: tuple[str, ...] | None) -> None:
        self._sources, self._first = sources, sources[0]
        if len({(source.channels, source.dtype) for source in sources}) > 1:
            raise ValueError("the series of a Mix need the same channels= and dtype=")
        column_sets = [set(source.reader.files.columns) for source in sources]
        shared = [
            column.name
            for column in self._first.reader.files.columns
            if column.name not in (*_OWN_FIELDS, *ORIGIN_FIELDS)
            and all(column in columns for columns in column_sets)
        ]
        self.fields = choose_fields(wanted, [*_OWN_FIELDS, *shared])
        stored = {column.name for columns in column_sets for column in columns}
        stored.update(name for source in sources for name in source.reader.files.left_out)
        if wanted is None and (lost := stored - set(shared)):
            warn(
                f"{self._first.name}: batches leave out {', '.join(sorted(lost))}. They take plain "
                "numbers, times and strings that have one type in all files, and not the name of "
                "a field of the batch's own. Choose with fields=."
            )

    def request(self, batch_size: int) -> _C.Request:
        return self._request(self.fields, batch_size, compact=False)

    def compact(self, batch_size: int, target: Target) -> CompactBatches | None:
        """Values travel without their padding, which can be most of a batch."""
        if "values" not in self.fields and "observed" not in self.fields:
            return None
        sent = dict.fromkeys(["values", "lengths", "channels", *self.fields])
        sent.pop("observed", None)
        length, dtype = self._first.length, getattr(torch, self._first.dtype)

        def expand(uploaded: Batch, sizes: tuple[int, ...], stream: Any) -> Batch:
            values = _pad(uploaded, sizes[0], length)
            uploaded["values"], uploaded["observed"] = values.to(dtype), values == values
            return copy_to_out({name: uploaded[name] for name in self.fields}, target.out)

        return CompactBatches(self._request(list(sent), batch_size, compact=True), expand)

    def _request(self, fields: Sequence[str], batch_size: int, *, compact: bool) -> _C.Request:
        first, files = self._first, [source.reader.files for source in self._sources]
        packed = [found for found in files if found.ahead_bytes]
        # Far enough to see a few more record batches come into the window.
        rows = max((8 * batch.rows for found in packed for batch in found.batches), default=0)
        return _C.series_request(
            [(source.reader.files.native, source.keep) for source in self._sources],
            fields,
            batch_size,
            length=first.length,
            channels=first.channels,
            bfloat16=first.dtype == "bfloat16",
            compact=compact,
            ahead_bytes=min((found.ahead_bytes for found in packed), default=0),
            ahead_rows=min(rows, 1 << 16),
        )


def _pad(uploaded: Batch, most_channels: int, length: int) -> torch.Tensor:
    """On the device, and without waiting for it. The last compact value is the NaN to pad with."""
    compact, lengths, channels = uploaded["values"], uploaded["lengths"], uploaded["channels"]
    sizes = lengths * channels
    channel = torch.arange(most_channels, device=compact.device)
    step = torch.arange(length, device=compact.device)
    starts = (sizes.cumsum(0) - sizes)[:, None] + channel * lengths[:, None]
    real = step < (lengths[:, None] * (channel < channels[:, None]))[..., None]
    padded: torch.Tensor = compact[torch.where(real, starts[..., None] + step, len(compact) - 1)]
    return padded
