"""Where the buffers of an Arrow IPC stream or file lie.

pyarrow gives a buffer's content but not its place, which is what reading in place needs, and it
trusts lengths that a damaged file gets wrong. The headers are FlatBuffers; slot numbers are those
of Arrow's Schema.fbs, Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchshards.errors import DataError
from torchshards.formats.base import integer_type
from torchshards.formats.reading import AnyPath, read_bytes, size_of

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"
_SCHEMA, _RECORD_BATCH = 1, 3
_INT, _FLOAT, _UNION, _VIEWS = 2, 3, 14, (23, 24)
LIST, FIXED_LIST, LARGE_LIST = 12, 16, 21
TEXT, LARGE_TEXT, BOOL = 5, 20, 6
_DATE, _TIMESTAMP, _DURATION = 8, 10, 18
# By type. All others have two: validity, and values or offsets.
_BUFFER_COUNTS = {1: 0, 22: 0, 13: 1, FIXED_LIST: 1, 4: 3, 5: 3, 19: 3, 20: 3, 25: 3, 26: 3}
_MOST_FIELDS = 1 << 16


@dataclass(frozen=True)
class Field:
    name: str
    kind: int
    dtype: str | None  # of integers and floats
    list_size: int
    buffer_count: int
    children: tuple["Field", ...]
    time_type: str | None = None  # NumPy's name, for dates, timestamps and durations

    @property
    def is_list(self) -> bool:
        return self.kind in (LIST, FIXED_LIST, LARGE_LIST) and len(self.children) == 1


class Array(NamedTuple):
    length: int
    nulls: int
    buffers: list[tuple[int, int]]  # the offset in the file, and the size
    children: list["Array"]


class Batch(NamedTuple):
    rows: int
    codec: str | None
    columns: list[Array]


def read_layout(path: AnyPath) -> tuple[list[Field], list[Batch]]:
    try:
        return _read_file(path) if read_bytes(path, 6) == FILE_MAGIC else _read_stream(path)
    except DataError:
        raise
    except (struct.error, ValueError, LookupError, StopIteration, RecursionError) as error:
        raise DataError(
            f"{path}: this Arrow file is cut short or damaged ({error or 'too few buffers'}). "
            "Restore it."
        ) from None


def _read_stream(path: AnyPath) -> tuple[list[Field], list[Batch]]:
    fields, batches, position = None, [], 0
    while found := _message_at(path, position):
        message, body, position = found
        if message.number(1, "B") == _SCHEMA and fields is None:
            fields = _fields_of(message.table(2))
        elif message.number(1, "B") == _RECORD_BATCH and fields is not None:
            batches.append(_batch_of(message.table(2), fields, body, position))
        elif message.number(1, "B") != 2:  # a dictionary
            raise ValueError(f"the message before byte {position:,} is out of place")
    if fields is None or position + 8 != size_of(path):
        raise ValueError(f"it stops at byte {position:,}")
    return fields, batches


def _read_file(path: AnyPath) -> tuple[list[Field], list[Batch]]:
    end = size_of(path) - 10
    length, magic = struct.unpack("<I6s", read_bytes(path, 10, max(0, end)))
    if magic != FILE_MAGIC or length > end:
        raise ValueError("it has no footer")
    footer = _Table.root(read_bytes(path, length, end - length))
    fields, batches, reached = _fields_of(footer.table(1)), [], 0
    for position, _, _ in footer.structs(3, "<QI4xQ"):
        found = _message_at(path, position) if reached <= position < end else None
        if not found or found[0].number(1, "B") != _RECORD_BATCH:
            raise ValueError(f"there is no record batch at byte {position:,}")
        message, body, reached = found
        batches.append(_batch_of(message.table(2), fields, body, reached))
    return fields, batches


def _message_at(path: AnyPath, position: int) -> tuple["_Table", int, int] | None:
    """The message, and where its body starts and ends. None at the stream's end mark."""
    head = read_bytes(path, 1024, position)
    magic, length = struct.unpack_from("<4sI", head)
    if magic != STREAM_MAGIC or (body := position + 8 + length) > size_of(path):
        raise ValueError(f"there is no message at byte {position:,}")
    if not length:
        return None
    message = _Table.root(
        head[8:] if 8 + length <= len(head) else read_bytes(path, length, position + 8)
    )
    if (end := body + message.number(3, "Q")) > size_of(path):
        raise ValueError(f"the message at byte {position:,} runs past the end")
    return message, body, end


def _fields_of(schema: "_Table") -> list[Field]:
    if schema.number(0, "h"):
        raise ValueError("it is big-endian")
    allowed = iter(range(_MOST_FIELDS))  # damaged tables can share children without end

    def field_of(table: _Table) -> Field:
        next(allowed)
        name, kind, details = table.text(0), table.number(2, "B"), table.table(3)
        if table.has(4):  # only indexes into a dictionary are stored
            return Field(name, 0, None, 0, 2, ())
        dtype = None
        if kind == _INT and details.number(0, "i") in (8, 16, 32, 64):
            dtype = integer_type(details.number(0, "i") // 8, bool(details.number(1, "B")))
        elif kind == _FLOAT:
            dtype = ("float16", "float32", "float64")[details.number(0, "H")]
        buffers = 1 + details.number(0, "B") if kind == _UNION else _BUFFER_COUNTS.get(kind, 2)
        list_size = details.number(0, "I") if kind == FIXED_LIST else 0
        children = tuple([field_of(child) for child in table.tables(5)])
        return Field(name, kind, dtype, list_size, buffers, children, _time_type(kind, details))

    return [field_of(table) for table in schema.tables(1)]


def _time_type(kind: int, details: "_Table") -> str | None:
    if kind not in (_DATE, _TIMESTAMP, _DURATION):
        return None
    unit = details.number(0, "H") if details.has(0) else int(kind != _TIMESTAMP)
    name = (("D", "ms") if kind == _DATE else ("s", "ms", "us", "ns"))[unit]
    return f"{'timedelta' if kind == _DURATION else 'datetime'}64[{name}]"


def _batch_of(batch: "_Table", fields: list[Field], body: int, end: int) -> Batch:
    nodes, buffers = batch.structs(1, "<QQ"), batch.structs(2, "<QQ")
    extra_buffers = batch.structs(4, "<Q")

    def array_of(field: Field) -> Array:
        length, nulls = next(nodes)
        count = field.buffer_count + (next(extra_buffers)[0] if field.kind in _VIEWS else 0)
        places = [(body + at, size) for at, size in [next(buffers) for _ in range(count)]]
        if any(at + size > end for at, size in places):
            raise ValueError(f"a buffer of {field.name!r} runs past its batch")
        return Array(length, nulls, places, [array_of(child) for child in field.children])

    rows, columns = batch.number(0, "Q"), [array_of(field) for field in fields]
    if next(nodes, None) or next(buffers, None) or any(c.length != rows for c in columns):
        raise ValueError(f"the batch at byte {body:,} does not fit the schema")
    return Batch(
        rows, ("lz4", "zstd")[batch.table(3).number(0, "B")] if batch.has(3) else None, columns
    )


class _Table:
    """A FlatBuffers table. A place outside the data raises struct.error or ValueError."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at
        self._slots = at - self._read("i", at)
        self._slot_count = self._read("H", self._slots) // 2 - 2

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def _read(self, code: str, at: int) -> int:
        if at < 0:
            raise ValueError("an offset is negative")
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def _place(self, slot: int) -> int:
        offset = self._read("H", self._slots + 4 + 2 * slot) if slot < self._slot_count else 0
        return offset and self._at + offset

    def _follow(self, at: int) -> int:
        return at + self._read("I", at)

    def _vector(self, slot: int, item_bytes: int) -> range:
        if not self.has(slot):
            return range(0)
        start = self._follow(self._place(slot)) + 4
        stop = start + self._read("I", start - 4) * item_bytes
        if stop > len(self._data):
            raise ValueError("a list runs past its header")
        return range(start, stop, item_bytes)

    def has(self, slot: int) -> bool:
        return bool(self._place(slot))

    def number(self, slot: int, code: str) -> int:
        return self._read(code, self._place(slot)) if self.has(slot) else 0

    def table(self, slot: int) -> "_Table":
        if not self.has(slot):
            raise ValueError("a header lacks a part")
        return _Table(self._data, self._follow(self._place(slot)))

    def tables(self, slot: int) -> list["_Table"]:
        return [_Table(self._data, self._follow(at)) for at in self._vector(slot, 4)]

    def structs(self, slot: int, layout: str) -> Iterator[Any]:
        places = self._vector(slot, struct.calcsize(layout))
        return struct.iter_unpack(layout, self._data[places.start : places.stop])

    def text(self, slot: int) -> str:
        places = self._vector(slot, 1)
        return self._data[places.start : places.stop].decode(errors="replace")
