"""ts.open_series, and the Series that it gives."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from torchshards.common import arguments
from torchshards.common.errors import DataError
from torchshards.dataset import ArrayRows
from torchshards.series.listing import list_files
from torchshards.series.reader import SeriesFront, SeriesReader
from torchshards.series.source import KEEPS, SeriesSource
from torchshards.storage import paths
from torchshards.tokens.row_kinds import MAX_LENGTH


class Series(SeriesFront):
    """Time series, from `open_series`.

    `series[i]` is a dict of `values`, a [channels, length] tensor with NaN for nulls, and the row's
    other columns. Integer values come as float64, and timestamps are NumPy's.
    """

    def __init__(self, name: str, files: list[Path], column: str, memory: int) -> None:
        super().__init__(SeriesReader(name, files, column, memory))

    @property
    def fingerprint(self) -> str:
        """Identifies the content. Moving or copying the files does not change it."""
        return self._reader.files.fingerprint

    def padded(
        self,
        length: int,
        *,
        keep: Literal["start", "end", "random"] = "end",
        channels: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> ArrayRows:
        """Rows for a Loader, whose `values` are [batch, channels, length], with NaN on the right.

        Args:
            keep: which part of a longer series. "random" is drawn by (seed, epoch, row).
            channels: by default, as many as the batch's widest series has.
            dtype: torch.float32 or torch.bfloat16.
        """
        name = arguments.choice("dtype", str(dtype).removeprefix("torch."), ("float32", "bfloat16"))
        source = SeriesSource(
            self,
            arguments.integer("length", length, 1, MAX_LENGTH),
            arguments.choice("keep", keep, KEEPS),
            0 if channels is None else arguments.integer("channels", channels, 1, MAX_LENGTH),
            name,
        )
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


def open_series(
    path: paths.PathLike | Iterable[paths.PathLike],
    *,
    column: str = "values",
    memory: int | str = "1GiB",
) -> Series:
    """Opens Arrow (Feather) files with a time series in each row: a folder, file, glob or list.

    Args:
        column: the one with the values, a list of numbers or a list of such channels.
        memory: for compressed files, how much to keep decoded. If they take more, a Loader shuffles
            within a sliding window of record batches, so that each is decoded about once an epoch.
    """
    given = [os.fsdecode(p) for p in ([path] if isinstance(path, str | os.PathLike) else path)]
    files = list_files(given)
    return Series(given[0], files, column, arguments.byte_count("memory", memory))


def _restore(given: tuple[str, list[Path], str, int], fingerprint: str) -> Series:
    series = Series(*given)
    if series.fingerprint != fingerprint:
        raise DataError(f"{given[0]}: changed after it was first opened. Open it again.")
    return series
