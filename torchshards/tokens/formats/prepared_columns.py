"""What a prepared shard knows of each document: where it came from, and the fields that were kept.

docs/formats.md describes both files.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage.reading import AnyPath, read_bytes
from torchshards.tokens.formats.arrow_values import require_pyarrow, validate
from torchshards.tokens.formats.base import Columns

ORIGIN_COLUMNS = ("input_file", "input_record")
_RUN = np.dtype([("input", "<u4"), ("count", "<u4"), ("first_record", "<u8")])

Origin = tuple[str, int]  # an input's name, and the number of a record in it


def checked_bytes(path: AnyPath, sha256: str) -> bytes:
    data = read_bytes(path)
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DataError(
            f"{path}: its checksum is not the manifest's. Restore it, or prepare the corpus again "
            "with force=True."
        )
    return data


class OriginsWriter:
    """Documents from consecutive records of one input are stored as one run."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._pairs: list[NDArray[np.int64]] = []

    def add(self, origins: Iterable[Origin]) -> None:
        numbers = self._numbers
        pairs = [(numbers.setdefault(name, len(numbers)), record) for name, record in origins]
        self._pairs.append(np.array(pairs, np.int64).reshape(-1, 2))

    def to_bytes(self) -> bytes:
        inputs, records = np.concatenate(self._pairs).T
        starts = np.flatnonzero(np.append(True, (np.diff(inputs) != 0) | (np.diff(records) != 1)))
        runs = np.empty(len(starts), _RUN)
        runs["input"], runs["first_record"] = inputs[starts], records[starts]
        runs["count"] = np.diff(starts, append=len(inputs))
        return json.dumps(list(self._numbers)).encode() + b"\n" + runs.tobytes()


@dataclass(frozen=True)
class OriginColumns(Columns):
    path: AnyPath
    sha256: str
    num_documents: int
    records_before: int  # in the parts of the input that earlier tasks read

    def names(self) -> Sequence[str]:
        return ORIGIN_COLUMNS

    def read(self, name: str) -> Any:
        pyarrow, (names, inputs, records) = require_pyarrow(), self.arrays()
        if name == "input_record":
            return pyarrow.array(records)
        # A file's name may not be UTF-8.
        texts = [each.encode(errors="backslashreplace").decode() for each in names]
        return pyarrow.DictionaryArray.from_arrays(inputs, pyarrow.array(texts, "string"))

    def arrays(self) -> tuple[list[str], NDArray[np.int32], NDArray[np.int64]]:
        """The inputs' names, and each document's place among those and its record."""
        heading, _, data = checked_bytes(self.path, self.sha256).partition(b"\n")
        try:
            names, runs = [str(name) for name in json.loads(heading)], np.frombuffer(data, _RUN)
            if runs["count"].sum() != self.num_documents or runs["input"].max() >= len(names):
                raise ValueError
        except (ValueError, TypeError, RecursionError):
            raise DataError(f"{self.path}: does not fit its shard. Restore it.") from None
        counts = runs["count"].astype(np.int64)
        shifts = runs["first_record"].astype(np.int64) - (np.cumsum(counts) - counts)
        records = np.repeat(shifts + self.records_before, counts) + np.arange(self.num_documents)
        return names, np.repeat(runs["input"].astype(np.int32), counts), records


def metadata_bytes(columns: Mapping[str, Any]) -> bytes:
    pyarrow, ipc = require_pyarrow(), require_pyarrow("ipc")
    table, sink = pyarrow.table(dict(columns)), pyarrow.BufferOutputStream()
    options = ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=1 << 16)
    return bytes(sink.getvalue().to_pybytes())


@dataclass(frozen=True)
class KeptColumns(Columns):
    path: AnyPath
    sha256: str
    columns: Sequence[str]

    def names(self) -> Sequence[str]:
        return self.columns

    def read(self, name: str) -> Any:
        ipc, data = require_pyarrow("ipc"), checked_bytes(self.path, self.sha256)
        wanted = ipc.IpcReadOptions(included_fields=[self.columns.index(name)], use_threads=False)
        try:
            values = ipc.open_file(data, options=wanted).read_all().column(name)
            validate(values)
        except (require_pyarrow().ArrowException, OSError, KeyError, ValueError) as error:
            raise DataError(
                f"{self.path}: its column {name!r} cannot be read ({error}). Restore it and the "
                "manifest, or prepare the corpus again with force=True."
            ) from None
        return values
