"""Writing series in the layout that `open_series` reads."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from torchshards import arguments, extras
from torchshards.errors import DataError
from torchshards.formats import arrow_ipc
from torchshards.storage import paths
from torchshards.storage.atomic import remove_abandoned, write_atomically
from torchshards.storage.lock import exclusive
from torchshards.storage.remote import is_remote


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
    """
    pyarrow = extras.require("pyarrow", "Writing series")
    ipc = extras.require("pyarrow.ipc", "Writing series")
    if is_remote(folder):
        raise ValueError("write_series needs a folder on a file system, not a URL")
    rows_per_file = arguments.integer("rows_per_file", rows_per_file, 1)
    if compression is not None:
        arguments.choice("compression", compression, ("lz4", "zstd"))
    arguments.choice("dtype", dtype, ("float32", "float64"))
    target, remaining, written = paths.absolute(folder), iter(series), []
    target.mkdir(parents=True, exist_ok=True)
    counted: dict[Path, int] = {}
    while rows := [_as_row(item, dtype) for item in islice(remaining, rows_per_file)]:
        with exclusive(target / ".write.lock"):  # several generators may share a folder
            remove_abandoned(target)
            files = [
                path for path in target.iterdir() if re.fullmatch(r"batch_[0-9]+\.arrow", path.name)
            ]
            for path in (path for path in files if path not in counted):
                counted[path] = sum(batch.rows for batch in arrow_ipc.read_layout(path)[1])
            table = _as_table(pyarrow, rows, sum(counted.values()), target.name)
            sink = pyarrow.BufferOutputStream()
            options = ipc.IpcWriteOptions(compression=compression)
            with ipc.new_file(sink, table.schema, options=options) as writer:
                writer.write_table(table)
            number = max((int(path.stem[6:]) for path in files), default=-1) + 1
            written.append(target / f"batch_{number:08}.arrow")
            write_atomically(written[-1], sink.getvalue())
    return written


def _as_row(item: Any, dtype: str) -> dict[str, Any]:
    row = dict(item) if isinstance(item, Mapping) else {"values": item}
    values = row.get("values")
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()  # type: ignore[union-attr]
    try:
        array: NDArray[Any] = np.ma.filled(np.ma.asarray(values, dtype), np.nan)
    except (ValueError, TypeError):
        array = np.zeros(())
    if array.ndim not in (1, 2):
        raise DataError(
            f"a series' values must be [length] or [channels, length] numbers, not {values!r:.60}. "
            "The files before this one are written."
        )
    array = np.atleast_2d(array).copy()  # a generator may use its buffer again
    return row | {"values": array, "length": array.shape[1], "num_channels": len(array)}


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
    columns = {
        "series_id": pyarrow.array(
            [row.get("series_id", first_id + n) for n, row in enumerate(rows)], "int64"
        ),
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
    """NumPy wraps a time that nanoseconds cannot reach."""
    if isinstance(start, int | np.integer) or start is None:
        return start
    day = np.datetime64(start, "D")
    if day < np.datetime64("1677-09-23") or day > np.datetime64("2262-04-10"):
        raise DataError(f"the start {start} is outside 1678 to 2262. Keep it in another column.")
    return np.datetime64(start.to_datetime64() if hasattr(start, "to_datetime64") else start, "ns")
