"""What stands behind a `Series`: its opened files, and the reading of one row as a dict."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from torchshards.common.errors import DataError
from torchshards.series.columns import Column
from torchshards.series.files import SeriesFiles
from torchshards.series.other_columns import OtherColumns


class SeriesReader:
    def __init__(self, name: str, paths: list[Path], column: str, memory: int) -> None:
        self.name, self.arguments = name, (name, paths, column, memory)
        self.files = SeriesFiles(paths, column, memory)
        self._other_columns = OtherColumns(column, memory)
        if not len(self):
            raise DataError(
                f"{name}: its files hold no series. Check that they were written in full."
            )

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


class SeriesFront(Dataset[dict[str, Any]]):
    """The part of `Series` that holds its reader. Rows import only this, and not `Series`."""

    def __init__(self, reader: SeriesReader) -> None:
        self._reader = reader


def reader_of(series: SeriesFront) -> SeriesReader:
    return series._reader


def _item(column: Column, item: bytes | str | None) -> Any:
    if not isinstance(item, bytes):
        return item
    number = np.frombuffer(item, column.dtype, 1)
    return number.astype(column.time_type)[0] if column.time_type else number.item()
