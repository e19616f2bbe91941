"""How series become batches: which fields those have, and in which units their times are."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torchshards import _C
from torchshards.common.errors import DataError, warn
from torchshards.series.columns import TICKS, shared_columns
from torchshards.series.files import SeriesFiles
from torchshards.source import (
    ORIGIN_FIELDS,
    Batch,
    Collation,
    CompactBatches,
    Target,
    choose_fields,
    copy_to_out,
)

_MOST_FETCHED_AHEAD = 256 << 20


class RowShape(NamedTuple):
    """What all the sources of a batch must agree on."""

    length: int  # of the values, or of a window's history
    future: int  # 0 unless the rows are windows
    channels: int  # 0 for as many as the batch's widest row has
    dtype: str
    missing: float
    moves_start: bool


class SeriesRows(Protocol):
    """What a collation needs to know of a `SeriesSource`."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> RowShape: ...
    @property
    def keep(self) -> str: ...
    @property
    def files(self) -> SeriesFiles: ...
    @property
    def native_windows(self) -> _C.SeriesWindows | None: ...
    @property
    def block_rows(self) -> Any: ...


class SeriesCollation(Collation):
    def __init__(self, sources: Sequence[SeriesRows], wanted: tuple[str, ...] | None) -> None:
        self._sources, self._shape = sources, sources[0].shape
        if len({repr(source.shape) for source in sources}) > 1:
            others = "history, future and missing=" if self._shape.future else "move_start="
            raise ValueError(
                f"the series of a Mix need the same channels= and dtype=, and {others}"
            )
        files = [source.files for source in sources]
        own = [n for n in _C.series_fields(bool(self._shape.future)) if n not in ORIGIN_FIELDS]
        starts: tuple[str, ...] = ()
        if self._shape.moves_start:
            starts = ("start", "forecast_start") if self._shape.future else ("start",)
        shared = [
            column
            for column in shared_columns([found.columns for found in files])
            if column.name not in (*own, *starts, *ORIGIN_FIELDS)
        ]
        # A unit that the user chose for any source holds for all.
        chosen = min((TICKS[unit] for f in files if (unit := f.options.time_unit)), default=None)
        self._ticks = {column.name: chosen or column.tick for column in shared if column.tick}
        stored = {
            name for found in files for name in (*found.left_out, *(c.name for c in found.columns))
        }
        if starts:
            self._ticks["start"] = chosen or min(found.step_tick for found in files)
            starts = starts if self._can_move_starts(wanted, starts, "start" in stored) else ()
            stored -= {"start", "timestamp"}
        self.fields = choose_fields(wanted, [*own, *starts, *(column.name for column in shared)])
        if wanted is None and (lost := stored - {column.name for column in shared}):
            warn(
                f"{sources[0].name}: batches leave out {', '.join(sorted(lost))}. They take plain "
                "numbers, times and strings that have one type in all files, and not the name of "
                "a field of the batch's own. Choose with fields=."
            )

    def _can_move_starts(
        self, wanted: tuple[str, ...] | None, starts: Sequence[str], is_stored: bool
    ) -> bool:
        """Raises if it cannot but is asked to. `is_stored` is for a column called start."""
        is_asked = not self._shape.future if wanted is None else bool({*wanted} & {*starts})
        for source in self._sources:
            if source.files.has_step_times:
                continue
            message = (
                f"{source.name}: its files state no frequency, so a start cannot be moved with "
                "its crop. Pass frequency= to open_series, or leave starts out with fields=."
                if source.files.has_starts
                else f"{source.name}: has no start or timestamp that holds times. Cast it."
            )
            if is_asked:
                raise DataError(message)
            if wanted is None and (
                is_stored or any(each.files.has_starts for each in self._sources)
            ):
                warn(f"{message} Batches have no start.")
            return False
        return True

    def request(self, batch_size: int) -> _C.Request:
        return self._request(self.fields, batch_size, compact=False)

    def compact(self, batch_size: int, target: Target) -> CompactBatches | None:
        """Padded values travel without their padding, which can be most of a batch."""
        if self._shape.future or not {"values", "observed"} & {*self.fields}:
            return None
        sent = dict.fromkeys(["values", "lengths", "channels", *self.fields])
        sent.pop("observed", None)
        length, dtype = self._shape.length, getattr(torch, self._shape.dtype)

        def expand(uploaded: Batch, sizes: tuple[int, ...], stream: Any) -> Batch:
            values = _pad(uploaded, sizes[0], length)
            uploaded["values"], uploaded["observed"] = values.to(dtype), values == values
            return copy_to_out({name: uploaded[name] for name in self.fields}, target.out)

        return CompactBatches(self._request(list(sent), batch_size, compact=True), expand)

    def _request(self, fields: Sequence[str], batch_size: int, *, compact: bool) -> _C.Request:
        shape, sources = self._shape, self._sources
        native_shape = _C.SeriesShape(
            batch_size=batch_size,
            length=shape.length,
            channels=shape.channels,
            bfloat16=shape.dtype == "bfloat16",
            compact=compact,
            future=shape.future,
            missing=shape.missing,
            ticks=self._ticks,
            moves_start=shape.moves_start,
        )
        fetched = [
            min(_MOST_FETCHED_AHEAD, source.files.options.cache.limit // 4 + 1)
            for source in sources
            if source.files.fetched_bytes
        ]
        # Only a source that does not fit in its memory can lose what was decoded too far ahead.
        decoded = [source.files.ahead_bytes for source in sources if source.files.window]
        distant = (each for each in sources if each.files.fetched_bytes or each.files.ahead_bytes)
        # Far enough to see a few more record batches come into the window.
        rows = max((8 * int(source.block_rows.max()) for source in distant), default=0)
        return _C.series_request(
            [(source.files.native, source.keep, source.native_windows) for source in sources],
            native_shape,
            fields,
            min(fetched, default=0),
            min(decoded, default=max(source.files.ahead_bytes for source in sources)),
            min(rows, 1 << 16),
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
