"""Forecasting windows as rows for a Loader. csrc/series/windows.h says where series are split."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from torchshards import _C
from torchshards.common.errors import DataError, warn
from torchshards.series.columns import UNITS
from torchshards.series.source import SeriesSource
from torchshards.source import RowSource

# A state holds these arguments of `Series.windows`. The history's length is not among them: it
# moves no split, so a run may resume with another.
KIND, STORED_OPTIONS = "series_windows", ("future", "stride", "min_history", "holdout", "split")
SPLITS = ("train", "validation")
_SHORT_SHARE_TO_WARN_OF = 0.01


@dataclass(frozen=True, eq=False)
class WindowSource(SeriesSource):
    stride: int
    min_history: int
    holdout: int
    split: str
    random_shift: bool

    @cached_property
    def native_windows(self) -> _C.SeriesWindows:
        rule = _C.WindowRule(
            future=self.shape.future,
            stride=self.stride,
            min_history=self.min_history,
            holdout=self.holdout,
            is_validation=self.split == "validation",
            is_shifted=self.random_shift,
        )
        return _C.SeriesWindows(rule, self.files.lengths())

    def rows_before(self, series: int) -> int:
        return self.native_windows.first_row(series)

    def stored_options(self) -> dict[str, Any]:
        return {"kind": KIND} | {name: getattr(self, name) for name in STORED_OPTIONS}

    @property
    def future(self) -> int:
        return self.shape.future

    def check_sizes(self) -> None:
        """Raises if there are no windows, and warns if many series are too short for one."""
        lengths = self.files.lengths()
        needed = self.min_history + self.shape.future + self.holdout * (self.split == "train")
        way_out = "Lower future, min_history= or holdout=."
        if not len(self):
            raise DataError(
                f"{self.name}: no series gives a window, which takes {needed:,} steps. The longest "
                f"has {lengths.max():,}. {way_out}"
            )
        if (short := int((lengths < needed).sum())) > _SHORT_SHARE_TO_WARN_OF * len(lengths):
            warn(
                f"{self.name}: {short:,} of {len(lengths):,} series give no window, since they "
                f"have fewer than {needed:,} steps. {way_out}"
            )

    def check_mixing(self, sources: Mapping[str, RowSource]) -> None:
        if others := [name for name, each in sources.items() if not isinstance(each, WindowSource)]:
            raise TypeError(
                f"windows of series mix only with their like, which {others[0]!r} is not"
            )

    def item(self, row: int) -> dict[str, Any]:
        """The window at its unshifted place, without padding."""
        number, files = self.native_windows.series_of(row), self.files
        columns = dict(self.series[number])
        values = columns.pop("values")
        if (split := self.native_windows.split(row, number, values.shape[-1])) is None:
            raise DataError(f"{self.name}: series {number:,} changed after it was opened.")
        first = max(0, split - self.shape.length)
        window = {
            "history": values[..., first:split].clone(),
            "future": values[..., split : split + self.shape.future].clone(),
            "offsets": first,
            "series_numbers": number,
        }
        columns.pop("start", None)
        if files.has_step_times:
            for name, step in (("start", first), ("forecast_start", split)):
                time = files.native.time_of_step(number, step, files.step_tick)
                unit: Any = UNITS[files.step_tick]
                window[name] = None if time is None else np.datetime64(time, unit)
        return window | columns | window

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "native_windows"}
