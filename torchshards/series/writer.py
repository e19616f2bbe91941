"""Writing series as Arrow files that `open_series` reads."""

import os
import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from torchshards.common import arguments, extras
from torchshards.common.errors import DataError, warn
from torchshards.storage import arrow_ipc, paths
from torchshards.storage.atomic import remove_abandoned, write_atomically
from torchshards.storage.local import local_name
from torchshards.storage.lock import exclusive
from torchshards.storage.reading import exists


def write_series(
    folder: paths.PathLike,
    series: Iterable[Any],
    *,
    rows_per_file: int = 1024,
    compression: Literal["lz4", "zstd"] | None = None,
    dtype: Literal["float32", "float64"] = "float64",
) -> list[Path]:
    """Adds batch_NNNNNNNN.arrow files to a folder, after any that are there, and lists them.

    Each series is its values, [length] or [channels, length], or a dict of `values` and other
    columns. `length` and `num_channels` are filled in. So are `series_id`, `generator_type`,
    `frequency` and `start` where they are missing: its number, the folder's name, "D" and 1970.

    Args:
        rows_per_file: each file is one record batch of at most this many series.
        compression: "lz4" or "zstd". Files without it are read in place, which is faster.
        dtype: of the stored values.
    """
    pyarrow = extras.require("pyarrow", "Writing series")
    ipc = extras.require("pyarrow.ipc", "Writing series")
    folder = local_name(folder, "write_series")
    rows_per_file = arguments.integer("rows_per_file", rows_per_file, 1)
    if compression is not None:
        arguments.choice("compression", compression, ("lz4", "zstd"))
    arguments.choice("dtype", dtype, ("float32", "float64"))
    target, remaining = paths.absolute(folder), iter(series)
    written: list[Path] = []
    target.mkdir(parents=True, exist_ok=True)
    tally = _tally_of(target, os.getpid())
    while rows := [_as_row(item, dtype) for item in islice(remaining, rows_per_file)]:
        with exclusive(target / ".write.lock"):  # several generators may share a folder
            if not written and not tally.is_current():
                tally.recount()
            tally.catch_up()
            try:
                table = _as_table(pyarrow, rows, tally.rows, target.name)
            except DataError:
                raise
            except (ValueError, TypeError, OverflowError, pyarrow.ArrowException) as error:
                raise DataError(
                    f"{target}: a series has a column that cannot be stored ({error}). series_id "
                    "takes integers, and start takes times. The files before this one are written."
                ) from None
            sink = pyarrow.BufferOutputStream()
            options = ipc.IpcWriteOptions(compression=compression)
            with ipc.new_file(sink, table.schema, options=options) as writer:
                writer.write_table(table)
            written.append(tally.next_file())
            write_atomically(written[-1], sink.getvalue())
            tally.add(len(rows))
    return written


@dataclass
class _Tally:
    """How many series a folder holds, and its next file's number. The caller holds its lock.

    Listing the folder for each file would be quadratic. It is listed only if someone else changed
    it between calls. During a call, other writers' files are found by their numbers.
    """

    folder: Path
    rows: int = 0
    number: int = 0
    stamp: object = None

    def next_file(self) -> Path:
        return self._file(self.number)

    def is_current(self) -> bool:
        return self.stamp == self._stamp_now()

    def recount(self) -> None:
        every = (entry.name for entry in paths.entries(self.folder))
        names = [name for name in every if re.fullmatch(r"batch_[0-9]+\.arrow", name)]
        remove_abandoned(self.folder)
        self.rows = sum(_rows_in(self.folder / name) for name in names)
        self.number = max((int(name[6:-6]) for name in names), default=-1) + 1

    def catch_up(self) -> None:
        while exists(self.next_file()):
            self.add(_rows_in(self.next_file()))

    def add(self, rows: int) -> None:
        self.rows, self.number = self.rows + rows, self.number + 1
        self.stamp = self._stamp_now()

    def _file(self, number: int) -> Path:
        return self.folder / f"batch_{number:08}.arrow"

    def _stamp_now(self) -> object:
        """Covers the last file too, since a folder's modification time can miss a quick change."""
        found = map(paths.status, (self.folder, self._file(self.number - 1)))
        return [status and (status.st_ino, status.st_size, status.st_mtime_ns) for status in found]


@lru_cache(maxsize=256)
def _tally_of(folder: Path, process: int) -> _Tally:
    """Each process has its own tally, since a fork may copy one that a thread is updating."""
    return _Tally(folder)


def _rows_in(file: Path) -> int:
    return sum(batch.rows for batch in arrow_ipc.read_headers(file).batches)


def _as_row(item: Any, dtype: str) -> dict[str, Any]:
    row = dict(item) if isinstance(item, Mapping) else {"values": item}
    values = row.pop("values", None)
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values if values.is_complex() else values.double()
    try:
        is_complex = "complex" in str(getattr(values, "dtype", ""))  # a cast would lose data
        array: NDArray[Any] = np.ma.filled(
            np.ma.asarray(0 if is_complex else values, dtype), np.nan
        )
    except (ValueError, TypeError):
        array = np.zeros(())
    if array.ndim not in (1, 2):
        raise DataError(
            f"a series' values must be [length] or [channels, length] real numbers, not "
            f"{values!r:.60}. The files before this one are written."
        )
    # The arrays are copied, since a generator may reuse its buffers.
    array = np.atleast_2d(array).copy()
    row |= {n: deepcopy(v) for n, v in row.items() if isinstance(v, np.ndarray | list | dict)}
    shape = {"length": array.shape[1], "num_channels": len(array)}
    for name, found in shape.items():
        if isinstance(stated := row.get(name), int | np.integer) and stated != found:
            warn(
                f"a series has a {name} that disagrees with its values, so it is replaced. Check "
                "that the values are [channels, length], and not the other way round."
            )
    return row | {"values": array} | shape


def _as_table(pyarrow: Any, rows: list[dict[str, Any]], first_id: int, generator: str) -> Any:
    def offsets(sizes: Any) -> NDArray[np.int32]:
        if (total := sum(sizes)) >= 2**31:
            raise DataError(f"a file would hold {total:,} values. Lower rows_per_file.")
        return np.cumsum([0, *sizes]).astype(np.int32)

    arrays = [row["values"] for row in rows]
    steps = offsets([array.shape[1] for array in arrays for _ in array])
    channels = pyarrow.ListArray.from_arrays(
        steps, np.concatenate([array.ravel() for array in arrays])
    )
    starts = np.array([_in_nanoseconds(row.get("start", 0)) for row in rows], "datetime64[ns]")
    ids = [row.get("series_id", first_id + n) for n, row in enumerate(rows)]
    if any(isinstance(number, float | np.floating) and number % 1 for number in ids):
        raise ValueError("a series_id is not a whole number")  # pyarrow would round it down
    columns = {
        "series_id": pyarrow.array(ids, "int64"),
        "values": pyarrow.ListArray.from_arrays(offsets(list(map(len, arrays))), channels),
        "length": pyarrow.array([row["length"] for row in rows], "int32"),
        "num_channels": pyarrow.array([row["num_channels"] for row in rows], "int32"),
        "generator_type": [row.get("generator_type", generator) for row in rows],
        "start": pyarrow.array(starts),
        "frequency": [row.get("frequency", "D") for row in rows],
    }
    others = dict.fromkeys(name for row in rows for name in row if name not in columns)
    return pyarrow.table(columns | {name: [row.get(name) for row in rows] for name in others})


def _in_nanoseconds(start: Any) -> Any:
    """Refuses a time that int64 nanoseconds cannot hold, which NumPy would wrap around."""
    if isinstance(start, int | np.integer) or start is None:
        return start
    day = np.datetime64(start, "D")
    if day < np.datetime64("1677-09-23") or day > np.datetime64("2262-04-10"):
        raise DataError(f"the start {start} is outside 1678 to 2262. Keep it in another column.")
    return np.datetime64(start.to_datetime64() if hasattr(start, "to_datetime64") else start, "ns")
