"""Series as rows for a Loader, one row for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.series.collation import RowShape, SeriesCollation
from torchshards.series.files import SeriesFiles
from torchshards.series.opened_file import PIECE_BYTES
from torchshards.series.reader import SeriesFront, reader_of, with_memory
from torchshards.source import WINDOW_KEY, ArraySource, BatchOptions, CacheUse, Collation

KEEPS = ("start", "end", "random")


@dataclass(frozen=True, eq=False)
class SeriesSource(ArraySource):
    series: SeriesFront
    length: int
    shape: RowShape
    keep: str

    @property
    def files(self) -> SeriesFiles:
        return reader_of(self.series).files

    @property
    def native_windows(self) -> _C.SeriesWindows | None:
        return None

    def rows_before(self, series: int) -> int:
        return series

    def __len__(self) -> int:
        return self.rows_before(self.files.first_rows[-1])

    @property
    def name(self) -> str:
        return reader_of(self.series).name

    @property
    def window(self) -> int | None:
        return self.files.window

    @property
    def block_rows(self) -> NDArray[np.int64]:
        """How many rows each record batch gives."""
        return np.diff([self.rows_before(series) for series in self.files.first_rows])

    @property
    def blocks(self) -> _C.Blocks:
        return _C.Blocks(self.block_rows)

    def blocks_between(self, first: int, stop: int) -> _C.Blocks:
        return _C.Blocks(np.diff(np.clip(self.block_rows.cumsum(), first, stop), prepend=first))

    @property
    def cache_use(self) -> CacheUse | None:
        files = self.files
        if not files.fetched_bytes:
            return None
        return CacheUse(files, files.fetched_bytes, files.options.cache.limit, PIECE_BYTES)

    def stored_options(self) -> dict[str, Any]:
        """What decides which steps a row number stands for, under the names that states have."""
        return {"kind": "series"}

    def identity(self) -> dict[str, Any]:
        return self._identity(self.files.fingerprint, self.window)

    def _identity(self, fingerprint: str, window: int | None) -> dict[str, Any]:
        """That of the first few files, which have this fingerprint."""
        rows = self.rows_before(self.files.beginnings[fingerprint])
        identity = self.stored_options() | {"num_rows": rows, "fingerprint": fingerprint}
        return identity | ({WINDOW_KEY: window} if window else {})

    def extends(self, saved: Mapping[str, Any]) -> bool:
        files, fingerprint, window = self.files, saved["fingerprint"], saved.get(WINDOW_KEY)
        if fingerprint not in files.beginnings or saved != self._identity(fingerprint, window):
            return False
        # The epoch ends with its own window. In too little memory, each row would decode a batch.
        if (needed := files.memory_for(files.beginnings[fingerprint], window)) > files.memory:
            raise DataError(
                f"{self.name}: the state's epoch needs {needed:,} bytes of it decoded, but "
                f"memory= gives it {files.memory:,}. Raise that."
            )
        return True

    def sharing_memory(self, sources: Sequence[SeriesSource], memory: int) -> list[SeriesSource]:
        """Shares are equal, except that what a small source does not need goes to the others."""
        distinct = {source.files: source.series for source in sources}
        compressed = sorted((f for f in distinct if f.decoded_bytes), key=lambda f: f.decoded_bytes)
        for left, files in zip(range(len(compressed), 0, -1), compressed, strict=True):
            share = min(files.decoded_bytes, memory // left)
            distinct[files], memory = with_memory(distinct[files], share), memory - share
        return [replace(source, series=distinct[source.files]) for source in sources]

    def item(self, row: int) -> dict[str, Any]:
        return self.series[row]  # A subclass may have a `__getitem__` of its own.

    def collation(self, sources: Sequence[Any], options: BatchOptions) -> Collation:
        options.refuse_token_options()
        return SeriesCollation(sources, options.fields)
