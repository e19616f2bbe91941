"""Finds, from an Arrow schema, which buffers hold the series and which the other columns."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchshards.common.errors import DataError, warn
from torchshards.storage import arrow_ipc, json_files
from torchshards.storage.arrow_ipc import Array, Field
from torchshards.storage.reading import AnyPath
from torchshards.tokens.formats.base import WIDTHS

Buffers = list[tuple[int, int]]  # each one's offset in the file, and its size

# In the order of ValueType in csrc/series/series.h.
VALUE_TYPES = (
    *("float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
# GluonTS flattens each array of two dimensions or more, and adds a column with this ending.
SHAPE_ENDING = "._np_shape"
_FLOAT_BYTES = {"float16": 2, "float32": 4, "float64": 8}
_OFFSET_BYTES = {arrow_ipc.LIST: 4, arrow_ipc.LARGE_LIST: 8, arrow_ipc.FIXED_LIST: 0}
_TEXT_OFFSET_BYTES = {arrow_ipc.TEXT: 4, arrow_ipc.LARGE_TEXT: 8}
_ABSENT = (0, 0)  # stands for a buffer that is not needed
# Stands for a buffer that is needed but missing. It lies past the file's end, so reading it fails.
_UNREADABLE = (2**62, 1)


# The nanoseconds in each unit of time.
TICKS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
UNITS = {tick: unit for unit, tick in TICKS.items()}


class NotSeriesError(DataError):
    """The files are of another kind, or lack the column of values."""


class Level(NamedTuple):
    """How one level of lists says where its lists start. See ListLevel in csrc/series/series.h."""

    offset_bytes: int = 0
    fixed_size: int = 0


class Column(NamedTuple):
    """A column, other than the series itself, of a type that the Loader can put into batches."""

    name: str
    dtype: str  # torch's name, or "text"
    item_bytes: int
    time_type: str | None = None  # NumPy's name, for dates, timestamps and durations

    @property
    def is_text(self) -> bool:
        return self.dtype == "text"

    @property
    def tick(self) -> int:
        """The nanoseconds in its unit, or 0 if it holds no times."""
        return tick_of(self.time_type)

    @property
    def kind(self) -> tuple[str, str, int]:
        """Columns of one kind can share a batch. Times can, whatever their units."""
        if self.time_type:
            return self.name, self.time_type.partition("[")[0], 0
        return self.name, self.dtype, self.item_bytes


@dataclass(frozen=True)
class ValuesColumn:
    """How one file stores its series. See ArrowBatch in csrc/series/series.h."""

    number: int  # among the file's columns
    outer: Level
    steps: Level
    value_type: int
    is_nested: bool = False
    is_tensor: bool = False
    shapes_number: int | None = None

    def buffers(self, columns: list[Array]) -> Buffers:
        """Returns seven buffers: a `_pair` each for channels, steps and values, then the shapes."""
        array = columns[self.number]
        inner = array.children[0]
        if self.is_nested:
            return [*_pair(array), *_pair(inner), *_pair(inner.children[0]), _ABSENT]
        if self.is_tensor:
            return [*_pair(array), _ABSENT, _ABSENT, *_pair(inner), _ABSENT]
        if self.shapes_number is None:
            return [_ABSENT, _ABSENT, *_pair(array), *_pair(inner), _ABSENT]
        shapes = columns[self.shapes_number]
        extents = shapes.children[0].buffers[1]
        is_usable = extents[1] and not shapes.children[0].nulls
        return [*_pair(shapes), *_pair(array), *_pair(inner), extents if is_usable else _UNREADABLE]


@dataclass
class _TensorType:
    """The JSON metadata of Arrow's fixed_shape_tensor type."""

    shape: list[json_files.Uint32]
    permutation: list[int] | None = None


def values_name(path: AnyPath, names: Sequence[str], column: str) -> str:
    """GluonTS and Chronos call the values "target", which is taken in place of the default."""
    chosen = "target" if column == "values" and column not in names else column
    if chosen not in names or len(set(names)) < len(names):
        raise NotSeriesError(
            f"{path}: needs one column {column!r}, but has {', '.join(names)}. Choose with column=."
        )
    return chosen


def find_values(path: AnyPath, fields: list[Field], column: str) -> ValuesColumn:
    names = [field.name for field in fields]
    column = values_name(path, names, column)
    number = names.index(column)
    chain = [fields[number]]
    while chain[-1].is_list:
        chain.append(chain[-1].children[0])
    if len(chain) not in (2, 3) or chain[-1].dtype not in VALUE_TYPES:
        raise NotSeriesError(
            f"{path}: {column!r} is not a list, or a list of lists, of floats or integers. "
            "Cast it, or choose another with column=."
        )
    steps, value_type = _level(chain[-2]), VALUE_TYPES.index(chain[-1].dtype)
    if len(chain) == 3:
        return ValuesColumn(number, _level(chain[0]), steps, value_type, is_nested=True)
    if shape := _tensor_shape(path, chain[0]):
        channels, length = (Level(0, extent) for extent in shape)
        return ValuesColumn(number, channels, length, value_type, is_tensor=True)
    if column + SHAPE_ENDING not in names:
        return ValuesColumn(number, Level(0, 1), steps, value_type)
    shapes = fields[shapes_number := names.index(column + SHAPE_ENDING)]
    if not shapes.is_list or shapes.children[0].dtype != "int64":
        raise DataError(f"{path}: {shapes.name!r} is not a list of int64. Cast it to that.")
    return ValuesColumn(number, _level(shapes), steps, value_type, shapes_number=shapes_number)


class TimestampsColumn(NamedTuple):
    """A list with the time of each step, as Chronos's datasets have."""

    number: int | None = None  # None if the file has none
    level: Level = Level()
    tick: int = 0

    def buffers(self, columns: list[Array]) -> Buffers:
        """Returns three buffers: the lists' offsets, and a `_pair` for their items."""
        if self.number is None:
            return [_ABSENT] * 3
        array = columns[self.number]
        return [_pair(array)[1], *_pair(array.children[0])]


def find_timestamps(fields: list[Field]) -> TimestampsColumn:
    for number, field in enumerate(fields):
        time_type = field.children[0].time_type if field.is_list else None
        if field.name == "timestamp" and time_type and time_type.startswith("datetime"):
            return TimestampsColumn(number, _level(field), tick_of(time_type))
    return TimestampsColumn()


def tick_of(time_type: str | None) -> int:
    return TICKS[time_type.rstrip("]").partition("[")[2]] if time_type else 0


def shared_columns(listed: Sequence[Sequence[Column]]) -> list[Column]:
    """The columns of a kind that every list has, in the first's order, and in the finest unit."""
    by_kind = [{column.kind: column for column in columns} for columns in listed]
    kinds = [kind for kind in by_kind[0] if all(kind in each for each in by_kind)] if listed else []
    return [min((each[kind] for each in by_kind), key=lambda c: c.tick) for kind in kinds]


def column_of(field: Field) -> Column | None:
    """Returns None for a column that cannot go into batches."""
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


def column_buffers(array: Array) -> Buffers:
    """Returns the three buffers of a `Column`: validity, values or offsets, and text."""
    return [_validity(array), *[*array.buffers[1:], _ABSENT][:2]]


def _level(field: Field) -> Level:
    return Level(_OFFSET_BYTES[field.kind], field.list_size)


def _tensor_shape(path: AnyPath, field: Field) -> tuple[int, int] | None:
    """The channels and length of Arrow's tensor type, which is stored as one flat list."""
    name, metadata = field.extension or ("", "")
    if name != "arrow.fixed_shape_tensor":
        if "tensor" in name:
            warn(
                f"{path.parent}: {field.name!r} has the type {name}, whose shapes are not read, so "
                "each row is one channel. If it has more, write it as a list of lists."
            )
        return None
    try:
        tensor = json_files.decode(path, json.loads(metadata), _TensorType)
        *outer, length = tensor.shape
        (channels,) = outer or [1]
        is_row_major = tensor.permutation in (None, [], [0], [0, 1])
        fills_list = field.kind == arrow_ipc.FIXED_LIST and channels * length == field.list_size
        if is_row_major and fills_list:
            return channels, length
    except (ValueError, RecursionError):  # the error below says more than these would
        pass
    raise DataError(
        f"{path}: {field.name!r} holds tensors of {metadata:.80}, not of [length] or "
        "[channels, length] in row-major order. Write it as a list of lists."
    )


def _pair(array: Array) -> Buffers:
    """Returns an array's validity buffer, and its buffer of offsets or values."""
    return [_validity(array), [*array.buffers[1:], _ABSENT][0]]


def _validity(array: Array) -> tuple[int, int]:
    if not array.nulls:
        return _ABSENT
    return array.buffers[0] if array.buffers[0][1] else _UNREADABLE
