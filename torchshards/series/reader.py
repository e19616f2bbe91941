"""What stands behind a `Series`: its opened files, and the reading of one row as a dict."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from torchshards.common.errors import DataError
from torchshards.series.columns import Column
from torchshards.series.files import SeriesFiles, SeriesOptions
from torchshards.series.growing import finished_files
from torchshards.series.opened_file import open_file
from torchshards.series.other_columns import OtherColumns
from torchshards.storage.reading import AnyPath, in_parallel


class SeriesReader:
    def __init__(
        self, name: str, paths: list[AnyPath], column: str, memory: int, options: SeriesOptions
    ) -> None:
        open_one = partial(
            open_file, column=column, frequency=options.frequency, cache=options.cache
        )
        opened = (
            finished_files(name, paths, open_one)
            if options.growing
            else in_parallel(open_one, paths)
        )
        self.name, self._paths, self._column = name, paths[: len(opened)], column
        self.files = SeriesFiles(opened, column, memory, replace(options, growing=False))
        self._other_columns = OtherColumns(memory)
        if not len(self):
            raise DataError(
                f"{name}: its files hold no series. Check that they were written in full."
            )

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those that open the same files again."""
        return self.name, self._paths, self._column, self.files.memory, self.files.options

    def with_memory(self, memory: int) -> "SeriesReader":
        other = copy.copy(self)
        other.files, other._other_columns = self.files.with_memory(memory), OtherColumns(memory)
        return other

    def __len__(self) -> int:
        return self.files.first_rows[-1]

    def row(self, number: int) -> dict[str, Any]:
        array, items = self.files.native.read(number)
        values, (batch, place) = torch.from_numpy(array), self.files.place_of(number)
        if len(batch.file.headers.fields) > len(batch.columns) + 1:  # The others need pyarrow.
            others = self._other_columns.row(batch, place)
        else:
            others = {c.name: _item(c, i) for c, i in zip(batch.columns, items, strict=True)}
        # `values` comes first, and wins over another column of that name.
        return {"values": values} | others | {"values": values}


class SeriesFront(Dataset[dict[str, Any]]):
    """The part of `Series` that holds its reader. Rows import only this, and not `Series`."""

    def __init__(self, reader: SeriesReader) -> None:
        self._reader = reader


def reader_of(series: SeriesFront) -> SeriesReader:
    return series._reader


def with_memory(series: SeriesFront, memory: int) -> SeriesFront:
    """The same series, of the same class, under another limit. No file is opened again."""
    other = object.__new__(type(series))
    vars(other).update(vars(series))
    other._reader = series._reader.with_memory(memory)
    return other


def _item(column: Column, item: bytes | str | None) -> Any:
    if not isinstance(item, bytes):
        return item
    number = np.frombuffer(item, column.dtype, 1)
    return number.astype(column.time_type)[0] if column.time_type else number.item()
