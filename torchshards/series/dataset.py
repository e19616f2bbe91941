"""ts.open_series, and the Series that it gives."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import DataError
from torchshards.dataset import ArrayRows
from torchshards.series.collation import RowShape
from torchshards.series.files import SeriesOptions
from torchshards.series.listing import list_files
from torchshards.series.reader import SeriesFront, SeriesReader
from torchshards.series.source import KEEPS, SeriesSource
from torchshards.series.windows import SPLITS, WindowSource
from torchshards.storage import paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.reading import AnyPath
from torchshards.storage.remote.path import is_remote, locate
from torchshards.tokens.row_kinds import MAX_LENGTH

_MOST_STEPS = 2**60


class Series(SeriesFront):
    """Time series in files. Get one from `open_series`.

    `series[i]` is a dict of `values`, a [channels, length] tensor with NaN for nulls, and the row's
    other columns. Integer values come as float64, and timestamps are NumPy's.
    """

    def __init__(
        self,
        name: str,
        files: list[AnyPath],
        column: str,
        memory: int,
        options: SeriesOptions | None = None,
    ) -> None:
        options = options or SeriesOptions(Cache.of())  # Pickles of the first release have none.
        super().__init__(SeriesReader(name, files, column, memory, options))

    @property
    def fingerprint(self) -> str:
        """Identifies the content. Moving or copying the files does not change it."""
        return self._reader.files.fingerprint

    def lengths(self) -> NDArray[np.int64]:
        """How many steps each series has. No value is read."""
        return self._reader.files.lengths().copy()

    def padded(
        self,
        length: int,
        *,
        keep: Literal["start", "end", "random"] = "end",
        channels: int | None = None,
        dtype: torch.dtype = torch.float32,
        move_start: bool = False,
    ) -> ArrayRows:
        """Rows for a Loader, whose `values` are [batch, channels, length], with NaN on the right.

        Args:
            keep: which part of a longer series. "random" is drawn by (seed, epoch, row).
            channels: by default, as many as the batch's widest series has.
            dtype: torch.float32 or torch.bfloat16.
            move_start: make `start` the time of the first step that is kept, and not the series'.
        """
        length, moves = _steps("length", length), arguments.flag("move_start", move_start)
        shape = RowShape(length, 0, _channels(channels), _dtype_name(dtype), math.nan, moves)
        return ArrayRows(SeriesSource(self, length, shape, arguments.choice("keep", keep, KEEPS)))

    def windows(
        self,
        history: int,
        future: int,
        *,
        stride: int | None = None,
        random_shift: bool = False,
        min_history: int = 1,
        holdout: int = 0,
        split: Literal["train", "validation"] = "train",
        channels: int | None = None,
        dtype: torch.dtype = torch.float32,
        missing: float = math.nan,
    ) -> ArrayRows:
        """Rows for forecasting: some steps of a series, and the `future` steps that follow them.

        Batches have `history`, [batch, channels, history], padded on the left, and `future`, which
        never runs past a series' end. `history_observed` and `future_observed` are their masks.

        Args:
            stride: the steps between two windows of a series. The default is `future`.
            random_shift: move each window back by less than `stride`, by (seed, epoch, row).
            min_history: the fewest steps that a history may have.
            holdout: this many steps at the end of each series are in no training window.
            split: "validation" gives the windows whose futures lie in those steps.
            channels, dtype: as for `padded`.
            missing: the value of padding and of steps that were not observed.
        """
        history, future = _steps("history", history), _steps("future", future)
        shape = RowShape(
            history, future, _channels(channels), _dtype_name(dtype), float(missing), True
        )
        stride = future if stride is None else stride
        source = WindowSource(
            series=self,
            length=min(history + future, MAX_LENGTH),
            shape=shape,
            keep="end",  # of the steps before each split
            stride=arguments.integer("stride", stride, 1, _MOST_STEPS),
            min_history=arguments.integer("min_history", min_history, 0, _MOST_STEPS),
            holdout=arguments.integer("holdout", holdout, 0, _MOST_STEPS),
            split=arguments.choice("split", split, SPLITS),
            random_shift=arguments.flag("random_shift", random_shift),
        )
        if split == "validation" and (holdout < future or random_shift):
            raise ValueError(
                f'split="validation" needs a holdout= of at least {future:,}, the same as for '
                "training, and no random_shift=True"
            )
        source.check_sizes()
        return ArrayRows(source)

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._reader.row(arguments.index("series", index, len(self)))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._reader.arguments, self.fingerprint)

    def __repr__(self) -> str:
        return f"<Series {self._reader.name}: {len(self):,} series>"


def _steps(name: str, value: Any) -> int:
    return arguments.integer(name, value, 1, MAX_LENGTH)


def _channels(channels: int | None) -> int:
    return 0 if channels is None else _steps("channels", channels)


def _dtype_name(dtype: torch.dtype) -> str:
    return arguments.choice("dtype", str(dtype).removeprefix("torch."), ("float32", "bfloat16"))


def open_series(
    path: paths.PathLike | Iterable[paths.PathLike],
    *,
    column: str = "values",
    memory: int | str = "1GiB",
    frequency: str | None = None,
    time_unit: Literal["s", "ms", "us", "ns"] | None = None,
    growing: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: paths.PathLike | None = None,
    cache_size: int | str | None = None,
) -> Series:
    """Opens files with a time series in each row: a folder, file, glob or URL, or a list of those.

    Arrow (Feather) files are read in place. Parquet and GluonTS's JSON Lines are converted once,
    into the cache.

    Args:
        path: a folder's files are read in the order of their names.
        column: the one with the values, a list of numbers or a list of such channels. Files with
            no "values" may call it "target".
        memory: for compressed files, how much to keep decoded. If they take more, a Loader shuffles
            within a sliding window of record batches, so that each is decoded about once an epoch.
        frequency: of the steps, as pandas names it, such as "15min". It overrides the files'.
        time_unit: of the times in batches. By default, it is the finest that any file has.
        growing: a generator is still adding files. Unfinished ones at the end are left out, and
            the ranks of torch.distributed agree on the rest, so all of them must make this call.
        storage_options, cache_dir, cache_size: as in `ts.open`.
    """
    if frequency is not None and not (isinstance(frequency, str) and _C.is_frequency(frequency)):
        raise ValueError(
            f'frequency must be a name such as "15min", "D" or "MS", not {frequency!r}'
        )
    if time_unit is not None:
        arguments.choice("time_unit", time_unit, ("s", "ms", "us", "ns"))
    cache = Cache.of(cache_dir, cache_size)
    options = SeriesOptions(cache, frequency, time_unit, arguments.flag("growing", growing))
    given = [os.fsdecode(p) for p in ([path] if isinstance(path, str | os.PathLike) else path)]
    files = list_files(given, storage_options, cache)
    # A URL may hold credentials, which its path leaves out of messages.
    name = str(locate(given[0], storage_options, cache)) if is_remote(given[0]) else given[0]
    return Series(name, files, column, arguments.byte_count("memory", memory), options)


def _restore(given: tuple[Any, ...], fingerprint: str) -> Series:
    series = Series(*given)
    if series.fingerprint != fingerprint:
        raise DataError(f"{given[0]}: changed after it was first opened. Open it again.")
    return series
