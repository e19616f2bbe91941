"""ts.open_series, and the Series that it gives."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset

from torchshards import _C, arguments, extras
from torchshards.arrays import ArrayRows
from torchshards.cuts import MAX_LENGTH
from torchshards.errors import DataError
from torchshards.formats.arrow_ipc import FILE_MAGIC
from torchshards.formats.reading import read_bytes
from torchshards.series.batches import KEEPS, SeriesCut
from torchshards.series.files import Block, Column, SeriesFiles
from torchshards.storage import paths
from torchshards.storage.remote import is_remote

_ENDINGS = (".arrow", ".feather", ".ipc")
_TABLES_KEPT = 64


class Series(Dataset[dict[str, Any]]):
    """Time series, from `open_series`.

    `series[i]` is a dict of `values`, a [channels, length] tensor with NaN for nulls, and the row's
    other columns. Timestamps are NumPy's.
    """

    def __init__(self, name: str, files: list[Path], column: str, memory: int) -> None:
        self._name, self._arguments = name, (name, files, column, memory)
        self._column = column
        self._files = SeriesFiles(files, column, memory)
        self._tables: dict[tuple[Path, int], Any] = {}
        if not len(self):
            raise DataError(
                f"{name}: its files hold no series. Check that they were written in full."
            )

    @property
    def fingerprint(self) -> str:
        """Identifies the content. Moving or copying the files does not change it."""
        return self._files.fingerprint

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
        cut = SeriesCut(
            self,
            arguments.integer("length", length, 1, MAX_LENGTH),
            arguments.choice("keep", keep, KEEPS),
            0 if channels is None else arguments.integer("channels", channels, 1, MAX_LENGTH),
            name,
        )
        return ArrayRows(cut)

    def __len__(self) -> int:
        return self._files.first_rows[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = arguments.index("series", index, len(self))
        array, items = self._files.native.read(row)
        values, (block, place) = torch.from_numpy(array), self._files.place_of(row)
        if not block.has_more_columns:
            columns = zip(self._files.columns, items, strict=True)
            return (
                {"values": values} | {c.name: _item(c, i) for c, i in columns} | {"values": values}
            )
        table = self._other_columns(block)
        try:
            others = {
                name: _plain(column[place])
                for name, column in zip(table.schema.names, table.columns, strict=True)
            }
        except (ValueError, OverflowError, LookupError) as error:
            raise DataError(
                f"{block.path}: row {place} cannot be read ({error}). Restore the file."
            ) from None
        return {"values": values} | others | {"values": values}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def _other_columns(self, block: Block) -> Any:
        if (table := self._tables.get((block.path, block.number))) is None:
            if len(self._tables) >= _TABLES_KEPT:
                self._tables = {}
            table = self._tables[block.path, block.number] = _read_others(block, self._column)
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._arguments, self.fingerprint)

    def __repr__(self) -> str:
        return f"<Series {self._name}: {len(self):,} series>"


def open_series(
    path: paths.PathLike | Iterable[paths.PathLike],
    *,
    column: str = "values",
    memory: int | str = "1GiB",
) -> Series:
    """Opens Arrow (Feather) files with a time series in each row: a folder, file, glob or list.

    Args:
        column: the one with the values, a list of floats or a list of such channels.
        memory: for compressed files, how much to keep decoded. If they take more, a Loader shuffles
            within a sliding window of record batches, so that each is decoded about once an epoch.
    """
    given = [os.fsdecode(p) for p in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not given or not all(given) or any(map(is_remote, given)):
        raise ValueError("open_series needs a path on a file system")
    sources = [
        str(paths.absolute(p)) if paths.absolute(p).exists() else paths.absolute_pattern(p)
        for p in given
    ]
    return Series(
        given[0],
        [file for source in sources for file in _list(source)],
        column,
        arguments.byte_count("memory", memory),
    )


def _list(source: str) -> list[Path]:
    files = []
    for match in [Path(source)] if os.path.exists(source) else paths.matches(source):
        found = (
            (p for p in match.glob("[!.]*") if p.suffix in _ENDINGS) if match.is_dir() else [match]
        )
        files += paths.in_natural_order(found)
    if not files:
        raise DataError(f"{source}: has no .arrow or .feather files. Check the path.")
    return files


def _read_others(block: Block, column: str) -> Any:
    pyarrow = extras.require("pyarrow", "Reading the other columns of series")
    ipc = extras.require("pyarrow.ipc", "Reading the other columns of series")
    _C.check_unchanged(os.fsencode(block.path), block.identity)
    is_file = read_bytes(block.path, 6) == FILE_MAGIC
    open_reader = ipc.open_file if is_file else ipc.open_stream
    try:
        with pyarrow.OSFile(str(block.path)) as file:
            others = [n for n, name in enumerate(open_reader(file).schema.names) if name != column]
            if not others:
                return pyarrow.record_batch({})
            file.seek(0)
            reader = open_reader(
                file, options=ipc.IpcReadOptions(included_fields=others, use_threads=False)
            )
            table = (
                reader.get_batch(block.number)
                if is_file
                else [reader.read_next_batch() for _ in range(block.number + 1)][-1]
            )
            table.validate(full=True)
            return table
    except (OSError, ValueError, StopIteration, pyarrow.ArrowException) as error:
        raise DataError(f"{block.path}: cannot be read ({error}). Restore the file.") from None


def _item(column: Column, item: bytes | str | None) -> Any:
    if not isinstance(item, bytes):
        return item
    number = np.frombuffer(item, column.dtype, 1)
    return number.astype(column.time_type)[0] if column.time_type else number.item()


def _plain(scalar: Any) -> Any:
    kind, _, unit = str(scalar.type).rstrip("]").partition(",")[0].partition("[")
    if scalar.is_valid and kind in ("timestamp", "date32", "date64", "duration"):
        make: Any = np.timedelta64 if kind == "duration" else np.datetime64  # with nanoseconds
        return make(scalar.value, "D" if unit == "day" else unit)
    return scalar.as_py()


def _restore(given: tuple[str, list[Path], str, int], fingerprint: str) -> Series:
    series = Series(*given)
    if series.fingerprint != fingerprint:
        raise DataError(f"{given[0]}: changed after it was first opened. Open it again.")
    return series
