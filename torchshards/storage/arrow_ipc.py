"""Reads the headers of an Arrow IPC stream or file, to find the offsets of its buffers.

pyarrow cannot do this: it gives a buffer's content but not its offset, and it trusts lengths that a
damaged file gets wrong. The headers are FlatBuffers tables. The slot numbers here are the positions
of their fields in Arrow's Schema.fbs, Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from torchshards.common.errors import DataError
from torchshards.storage import signatures
from torchshards.storage.flatbuffers import Table
from torchshards.storage.reading import AnyPath, read_bytes, size_of

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"
ENDINGS = (".arrow", ".feather", ".ipc")
_SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3
_INT, _FLOAT, _UNION, _VIEWS = 2, 3, 14, (23, 24)
LIST, FIXED_LIST, LARGE_LIST = 12, 16, 21
TEXT, LARGE_TEXT, BOOL = 5, 20, 6
_DATE, _TIMESTAMP, _DURATION = 8, 10, 18
# How many buffers each type has. All other types have two: validity, and values or offsets.
_BUFFER_COUNTS = {1: 0, 22: 0, 13: 1, FIXED_LIST: 1, 4: 3, 5: 3, 19: 3, 20: 3, 25: 3, 26: 3}
# Fields can share names and children, so a small header could describe an endless schema.
_MOST_FIELDS, _MOST_NESTING, _MOST_SCHEMA_TEXT = 1 << 16, 64, 16 << 20
_MOST_HEADER_BYTES, _SHORT_TEXT = 256 << 20, 256


@dataclass(frozen=True)
class Field:
    name: str
    kind: int
    dtype: str | None  # of integers and floats
    list_size: int
    buffer_count: int
    children: tuple["Field", ...]
    time_type: str | None = None  # NumPy's name, for dates, timestamps and durations
    extension: tuple[str, str] | None = None  # the name and metadata of an extension type
    time_zone: str = ""  # of timestamps

    @property
    def is_list(self) -> bool:
        return self.kind in (LIST, FIXED_LIST, LARGE_LIST) and len(self.children) == 1


class Array(NamedTuple):
    length: int
    nulls: int
    buffers: list[tuple[int, int]]  # the offset in the file, and the size
    children: list["Array"]


class Message(NamedTuple):
    byte_range: range
    compressed_buffers: list[tuple[int, int]]


class Batch(NamedTuple):
    rows: int
    codec: str | None
    columns: list[Array]
    byte_range: range
    preamble: Sequence[Message]  # the file's dictionaries and a stream's schema, needed to decode


class Headers(NamedTuple):
    fields: list[Field]
    batches: list[Batch]
    metadata: dict[str, str]  # the short entries of the schema's


def read_headers(path: AnyPath, stream_bytes: int | None = None) -> Headers:
    """`stream_bytes` is where a stream must end, if the file goes on after it."""
    head = read_bytes(path, signatures.HEAD_BYTES)
    if not head.startswith((FILE_MAGIC, STREAM_MAGIC)):
        _refuse_other_format(path, head)
    try:
        return _read_file(path) if head.startswith(FILE_MAGIC) else _read_stream(path, stream_bytes)
    except DataError:
        raise
    except (struct.error, ValueError, LookupError, StopIteration) as error:
        raise DataError(
            f"{path}: this Arrow file is cut short or damaged ({error or 'too few buffers'}). "
            "Restore it."
        ) from None


def _refuse_other_format(path: AnyPath, head: bytes) -> None:
    if not head:
        raise DataError(f"{path}: is empty, so its writer did not finish. Restore or remove it.")
    signatures.refuse_lfs_pointer(path, head)
    found = signatures.identify(head)
    if found and found.kind in ("error reply", "html", "xml"):
        raise found.error(path)
    if found:
        raise DataError(
            f"{path}: is {found.what}, not an Arrow IPC file. "
            "Read it with the tool for that, and write it with pyarrow.feather.write_feather."
        )


def _read_stream(path: AnyPath, size: int | None) -> Headers:
    fields, metadata, batches, preamble, position = None, {}, [], [], 0
    while found := _message_at(path, position):
        message, body, end = found
        kind, byte_range, position = message.number(1, "B"), range(position, end), end
        if kind == _SCHEMA and fields is None:
            fields, metadata = _fields_of(path, message.table(2)), _metadata_of(message.table(2))
            preamble.append(Message(byte_range, []))
        elif kind == RECORD_BATCH and fields is not None:
            batches.append(_batch_of(message.table(2), fields, body, byte_range, preamble))
        elif kind == DICTIONARY:
            preamble.append(_dictionary_of(message.table(2), body, byte_range))
        else:
            raise ValueError(f"the message before byte {position:,} is out of place")
    if fields is None or position + 8 != (size or size_of(path)):
        raise ValueError(f"it stops at byte {position:,}")
    return Headers(fields, batches, metadata)


def _read_file(path: AnyPath) -> Headers:
    end = size_of(path) - 10
    length, magic = struct.unpack("<I6s", read_bytes(path, 10, max(0, end)))
    if magic != FILE_MAGIC or length > end:
        raise ValueError("it has no footer")
    footer = Table.root(_read_header(path, length, end - length))

    def listed(slot: int, kind: int) -> Iterator[tuple[Table, int, range]]:
        reached = 0
        for position, _, _ in footer.structs(slot, "<QI4xQ"):
            found = _message_at(path, position) if reached <= position < end else None
            if not found or found[0].number(1, "B") != kind:
                raise ValueError(f"there is no record batch or dictionary at byte {position:,}")
            message, body, reached = found
            yield message.table(2), body, range(position, reached)

    fields = _fields_of(path, footer.table(1))
    dictionaries = [_dictionary_of(*found) for found in listed(2, DICTIONARY)]
    batches = [
        _batch_of(batch, fields, body, byte_range, dictionaries)
        for batch, body, byte_range in listed(3, RECORD_BATCH)
    ]
    return Headers(fields, batches, _metadata_of(footer.table(1)))


def _read_header(path: AnyPath, length: int, position: int) -> bytes:
    if length > _MOST_HEADER_BYTES:
        raise _past_limit(path, f"a header of over {_MOST_HEADER_BYTES >> 20} MiB")
    return read_bytes(path, length, position)


def _past_limit(path: AnyPath, what: str) -> DataError:
    return DataError(f"{path}: has {what}. Write it with less, or restore it if it is damaged.")


def _message_at(path: AnyPath, position: int) -> tuple[Table, int, int] | None:
    """The message, and where its body starts and ends. None at the stream's end mark."""
    head = read_bytes(path, 1024, position)
    magic, length = struct.unpack_from("<4sI", head)
    if magic != STREAM_MAGIC or (body := position + 8 + length) > size_of(path):
        raise ValueError(f"there is no message at byte {position:,}")
    if not length:
        return None
    message = Table.root(
        head[8:] if 8 + length <= len(head) else _read_header(path, length, position + 8)
    )
    if (end := body + message.number(3, "Q")) > size_of(path):
        raise ValueError(f"the message at byte {position:,} runs past the end")
    return message, body, end


def _fields_of(path: AnyPath, schema: Table) -> list[Field]:
    if schema.number(0, "h"):
        raise ValueError("it is big-endian")
    field_count = text_bytes = 0

    def text_of(table: Table, slot: int) -> str:
        nonlocal text_bytes
        text = table.text(slot)
        text_bytes += len(text) + 64  # so that empty names count towards the limit too
        if text_bytes > _MOST_SCHEMA_TEXT:
            raise _past_limit(path, f"over {_MOST_SCHEMA_TEXT >> 20} MiB of names in its schema")
        return text

    def extension_of(table: Table) -> tuple[str, str] | None:
        pairs = {text_of(pair, 0): pair for pair in table.tables(6)}
        name, metadata = (pairs.get(f"ARROW:extension:{key}") for key in ("name", "metadata"))
        return (text_of(name, 1), text_of(metadata, 1) if metadata else "") if name else None

    def field_of(table: Table, depth: int) -> Field:
        nonlocal field_count
        if (field_count := field_count + 1) > _MOST_FIELDS:
            raise _past_limit(path, f"over {_MOST_FIELDS:,} fields")
        if depth > _MOST_NESTING:
            raise _past_limit(path, f"types that are nested over {_MOST_NESTING} deep")
        name, kind, details = text_of(table, 0), table.number(2, "B"), table.table(3)
        if table.has(4):  # only indexes into a dictionary are stored
            return Field(name, 0, None, 0, 2, ())
        dtype = None
        if kind == _INT and details.number(0, "i") in (8, 16, 32, 64):
            dtype = ("int" if details.number(1, "B") else "uint") + str(details.number(0, "i"))
        elif kind == _FLOAT:
            dtype = ("float16", "float32", "float64")[details.number(0, "H")]
        buffers = 1 + details.number(0, "B") if kind == _UNION else _BUFFER_COUNTS.get(kind, 2)
        list_size = details.number(0, "I") if kind == FIXED_LIST else 0
        children = tuple([field_of(child, depth + 1) for child in table.tables(5)])
        time_type = _time_type(kind, details)
        extension, zone = extension_of(table), text_of(details, 1) if kind == _TIMESTAMP else ""
        return Field(name, kind, dtype, list_size, buffers, children, time_type, extension, zone)

    return [field_of(table, 0) for table in schema.tables(1)]


def _metadata_of(schema: Table) -> dict[str, str]:
    pairs = islice(schema.tables(2), _MOST_FIELDS)
    short = (pair for pair in pairs if pair.text_bytes(0) + pair.text_bytes(1) <= _SHORT_TEXT)
    return {pair.text(0): pair.text(1) for pair in short}


def _time_type(kind: int, details: Table) -> str | None:
    if kind not in (_DATE, _TIMESTAMP, _DURATION):
        return None
    unit = details.number(0, "H") if details.has(0) else int(kind != _TIMESTAMP)
    name = (("D", "ms") if kind == _DATE else ("s", "ms", "us", "ns"))[unit]
    return f"{'timedelta' if kind == _DURATION else 'datetime'}64[{name}]"


def _dictionary_of(dictionary: Table, body: int, byte_range: range) -> Message:
    batch = dictionary.table(1)
    places = [(body + at, size) for at, size in batch.structs(2, "<QQ")]
    if any(at + size > byte_range.stop for at, size in places):
        raise ValueError(f"a buffer runs past the dictionary at byte {byte_range.start:,}")
    return Message(byte_range, places if batch.has(3) else [])


def _batch_of(
    batch: Table, fields: list[Field], body: int, byte_range: range, preamble: Sequence[Message]
) -> Batch:
    nodes, buffers = batch.structs(1, "<QQ"), batch.structs(2, "<QQ")
    extra_buffers = batch.structs(4, "<Q")

    def array_of(field: Field) -> Array:
        length, nulls = next(nodes)
        count = field.buffer_count + (next(extra_buffers)[0] if field.kind in _VIEWS else 0)
        places = [(body + at, size) for at, size in [next(buffers) for _ in range(count)]]
        if any(at + size > byte_range.stop for at, size in places):
            raise ValueError(f"a buffer of {field.name!r} runs past its batch")
        return Array(length, nulls, places, [array_of(child) for child in field.children])

    rows, columns = batch.number(0, "Q"), [array_of(field) for field in fields]
    if next(nodes, None) or next(buffers, None) or any(c.length != rows for c in columns):
        raise ValueError(f"the batch at byte {body:,} does not fit the schema")
    codec = ("lz4", "zstd")[batch.table(3).number(0, "B")] if batch.has(3) else None
    return Batch(rows, codec, columns, byte_range, preamble)
