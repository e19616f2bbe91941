"""What stands behind a `Series`: its opened files, and the reading of one row as a dict."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchshards.common.errors import DataError
from torchshards.series.columns import Column
from torchshards.series.files import SeriesFiles
from torchshards.series.other_columns import OtherColumns


class SeriesTable:
    def __init__(
        self, name: str, paths: list[Path], column: str, memory: int, expected: str | None = None
    ) -> None:
        """A copy in another process passes the fingerprint of the original as `expected`."""
        self.name, self.arguments = name, (name, paths, column, memory)
        self.files = SeriesFiles(paths, column, memory)
        self._other_columns = OtherColumns(column, memory)
        if not len(self):
            raise DataError(
                f"{name}: its files hold no series. Check that they were written in full."
            )
        if expected is not None:
            self.check_unchanged(expected)

    def check_unchanged(self, fingerprint: str) -> None:
        if self.files.fingerprint != fingerprint:
            raise DataError(f"{self.name}: changed after it was first opened. Open it again.")

    def __len__(self) -> int:
        return self.files.first_rows[-1]

    def row(self, number: int) -> dict[str, Any]:
        array, items = self.files.native.read(number)
        values, (batch, place) = torch.from_numpy(array), self.files.place_of(number)
        if batch.headers:
            others = self._other_columns.row(batch, place)
        else:
            others = {c.name: _item(c, i) for c, i in zip(self.files.columns, items, strict=True)}
        # `values` comes first, and wins over another column of that name.
        return {"values": values} | others | {"values": values}

    def __reduce__(self) -> tuple[Any, ...]:
        return SeriesTable, (*self.arguments, self.files.fingerprint)


def _item(column: Column, item: bytes | str | None) -> Any:
    if not isinstance(item, bytes):
        return item
    number = np.frombuffer(item, column.dtype, 1)
    return number.astype(column.time_type)[0] if column.time_type else number.item()
