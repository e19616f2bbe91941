"""Arrow files -> the native source of series. Only their headers are read here."""

import hashlib
import mmap
import os
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from torchshards import _C, extras
from torchshards.errors import DataError
from torchshards.formats import arrow_ipc
from torchshards.formats.arrow_ipc import Array, Field
from torchshards.formats.base import WIDTHS
from torchshards.formats.reading import in_parallel, unreadable
from torchshards.storage.decoded import DecodedPieces

_FLOAT_BYTES = {"float16": 2, "float32": 4, "float64": 8}
_OFFSET_BYTES = {arrow_ipc.LIST: 4, arrow_ipc.LARGE_LIST: 8, arrow_ipc.FIXED_LIST: 0}
_TEXT_OFFSET_BYTES = {arrow_ipc.TEXT: 4, arrow_ipc.LARGE_TEXT: 8}
_PROBES = 4
_ABSENT = (0, 0)


class Column(NamedTuple):
    """One that can go into batches."""

    name: str
    dtype: str  # torch's name, or "text"
    item_bytes: int
    time_type: str | None = None


@dataclass(frozen=True)
class Block:
    """A record batch. Its buffers are in the order of SeriesBlock in csrc/series.h."""

    path: Path
    identity: _C.FileIdentity
    number: int  # in its file
    rows: int
    codec: str | None
    buffers: list[tuple[int, int]]
    size: int  # once decoded, if it is compressed
    has_more_columns: bool  # than go into batches


class SeriesFiles:
    def __init__(self, files: list[Path], column: str, memory: int) -> None:
        found = [file for file in in_parallel(partial(_read_file, column=column), files) if file[2]]
        # Those that every file has, with one type.
        others = [[_column_of(f) for f in fields if f.name != column] for _, fields, _ in found]
        self.columns = [
            c for c in (others[0] if others else []) if c and all(c in o for o in others)
        ]
        every = (field.name for _, fields, _ in found for field in fields)
        self.left_out = sorted(set(every) - {column, *(other.name for other in self.columns)})
        self.blocks: list[Block] = []
        native, digest = [], hashlib.sha256(column.encode())
        for (path, identity), fields, batches in found:
            digest.update(f"{identity.size} {identity.sample}\n".encode())
            names = [field.name for field in fields]
            *levels, values = _levels(path, fields[names.index(column)])
            shape = [
                _C.ListLevel(_OFFSET_BYTES[f.kind], f.list_size) if f else _C.ListLevel(0, 1)
                for f in levels
            ]
            width = _FLOAT_BYTES[str(values and values.dtype)]
            file = _C.File(os.fsencode(path), identity, True)
            for number, batch in batches:
                buffers = _value_buffers(batch.columns[names.index(column)], nested=bool(levels[0]))
                for other in self.columns:
                    array = batch.columns[names.index(other.name)]
                    buffers += [_validity(array), *[*array.buffers[1:], _ABSENT][:2]]
                block = Block(
                    path,
                    identity,
                    number,
                    batch.rows,
                    batch.codec,
                    buffers,
                    _decoded_size(path, buffers) if batch.codec else 0,
                    len(names) > len(self.columns) + 1,
                )
                self.blocks.append(block)
                name = os.fsencode(f"{path}, record batch {number}")
                native.append(
                    _C.SeriesBlock(
                        name,
                        None if block.codec else file,
                        buffers,
                        block.rows,
                        shape[0],
                        shape[1],
                        width,
                    )
                )
        self.fingerprint = digest.hexdigest()[:32]
        self.first_rows = [0, *accumulate(block.rows for block in self.blocks)]
        self._plan_decoding(memory)
        self._pieces = self.largest and DecodedPieces(
            files[0].parent, partial(_decode, self.blocks, memory), memory
        )
        columns = [
            _C.SeriesColumn(c.name, c.dtype, c.item_bytes, c.dtype == "text") for c in self.columns
        ]
        self.native = _C.SeriesSource(
            native, columns, self._pieces.handle if self._pieces else 0, self.largest
        )

    def _plan_decoding(self, memory: int) -> None:
        """Half the memory is for the shuffle's window, and a quarter for decoding ahead."""
        sizes = [(block.size + 1, block) for block in self.blocks if block.codec]
        self.largest, block = max(sizes, key=lambda pair: pair[0], default=(0, None))
        self.window: int | None = None
        self.ahead_bytes = memory // 4 + 1 if sizes else 0
        if block and sum(size for size, _ in sizes) > memory:
            self.window = memory // 2 // self.largest
            if not self.window:
                raise DataError(
                    f"{block.path}: a record batch takes {self.largest:,} bytes once decoded, "
                    f"which is over half of memory={memory:,}. Raise it, or write smaller ones."
                )

    def place_of(self, row: int) -> tuple[Block, int]:
        number = bisect_right(self.first_rows, row) - 1
        return self.blocks[number], row - self.first_rows[number]


def _read_file(
    path: Path, column: str
) -> tuple[tuple[Path, _C.FileIdentity], list[Field], list[tuple[int, arrow_ipc.Batch]]]:
    identity = _C.identify(os.fsencode(path), _PROBES)
    fields, batches = arrow_ipc.read_layout(path)
    filled = [(number, batch) for number, batch in enumerate(batches) if batch.rows]
    names = [field.name for field in fields]
    if filled and (column not in names or len(set(names)) < len(names)):
        raise DataError(
            f"{path}: needs one column {column!r}, but has {', '.join(names)}. Choose with column=."
        )
    if sum(batch.rows for batch in batches) > 2**40:
        raise DataError(f"{path}: claims an impossible number of rows. Restore it.")
    return (path, identity), fields, filled


def _levels(path: Path, field: Field) -> list[Field | None]:
    """The list of channels, or None; the list of steps; and the values."""
    chain = [field]
    while chain[-1].is_list:
        chain.append(chain[-1].children[0])
    if len(chain) not in (2, 3) or chain[-1].dtype not in ("float32", "float64"):
        raise DataError(
            f"{path}: {field.name!r} is not a list, or a list of lists, of float32 or float64. "
            "Cast it, or choose another with column=."
        )
    return [None, *chain][-3:]


def _validity(array: Array) -> tuple[int, int]:
    # One byte where nulls are claimed but their bits are missing: reading it is then refused.
    return (array.buffers[0] if array.buffers[0][1] else (2**62, 1)) if array.nulls else _ABSENT


def _value_buffers(array: Array, nested: bool) -> list[tuple[int, int]]:
    buffers = [] if nested else [_ABSENT, _ABSENT]
    while True:
        buffers += [_validity(array), [*array.buffers[1:], _ABSENT][0]]
        if not array.children:
            return buffers
        array = array.children[0]


def _decoded_size(path: Path, buffers: list[tuple[int, int]]) -> int:
    """Each compressed buffer starts with its size, or with -1 if it is stored as it is."""
    with path.open("rb", buffering=0) as file:
        stated = [os.pread(file.fileno(), min(8, size), offset) for offset, size in buffers]
    sizes = [int.from_bytes(data, "little", signed=True) for data in stated]
    return sum(
        stored if size < 0 else size for size, (_, stored) in zip(sizes, buffers, strict=True)
    )


def _column_of(field: Field) -> Column | None:
    if field.kind in _TEXT_OFFSET_BYTES:
        return Column(field.name, "text", _TEXT_OFFSET_BYTES[field.kind])
    if field.kind == arrow_ipc.BOOL:
        return Column(field.name, "bool", 0)
    dtype = field.dtype
    if field.time_type:
        dtype = "int32" if field.time_type.endswith("[D]") else "int64"
    return (
        Column(field.name, dtype, (WIDTHS | _FLOAT_BYTES)[dtype], field.time_type)
        if dtype
        else None
    )


def _decode(blocks: list[Block], most: int, number: int) -> list[Any]:
    pyarrow = extras.require("pyarrow", "Reading compressed Arrow files")
    block = blocks[number]
    codec, decoded = pyarrow.Codec(block.codec), []
    try:
        with block.path.open("rb") as file:
            _C.check_unchanged(os.fsencode(block.path), block.identity)
            data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    except OSError as error:
        raise unreadable(block.path, error) from None
    try:
        for offset, size in block.buffers:
            stated = int.from_bytes(data[offset : offset + min(8, size)], "little", signed=True)
            packed = data[offset + 8 : offset + size]
            if not -1 <= stated <= most:
                raise ValueError(f"a buffer claims {stated:,} bytes")
            # -1 marks a buffer that was not worth compressing.
            decoded.append(
                codec.decompress(packed, stated) if stated > 0 else bytes(packed[: -stated * size])
            )
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise DataError(
            f"{block.path}: record batch {block.number} cannot be decoded ({error}). Restore it."
        ) from None
    return decoded
