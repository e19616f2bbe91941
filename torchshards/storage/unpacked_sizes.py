"""How large the compressed parts of Parquet and Arrow files become, read from their headers.

pyarrow unpacks a whole page or record batch at once. It has no memory limit, and it does not show
these sizes, so a file of a few kilobytes could take all the memory of the machine.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchshards.common.errors import DataError
from torchshards.storage.arrow_ipc import DICTIONARY, FILE_MAGIC, RECORD_BATCH, STREAM_MAGIC
from torchshards.storage.flatbuffers import Table


class Page(NamedTuple):
    stored_bytes: int
    unpacked_bytes: int
    values: int


def parquet_pages(file: Any, column: Any) -> Iterator[Page]:
    """The pages of one column of a row group. The dictionary comes first, if there is one."""
    offsets = (column.dictionary_page_offset, column.data_page_offset)
    position = min((offset for offset in offsets if offset), default=0)
    stop = position + column.total_compressed_size
    while position < stop:
        reader = _ThriftReader(file, position)
        try:
            # The field numbers are those of PageHeader in parquet.thrift.
            header = reader.read_struct(depth=0)
            details = header.get(5) or header.get(7) or header.get(8) or {1: 0}
            page = Page(int(header[3]), int(header[2]), int(details[1]))
        except (LookupError, TypeError):
            raise OSError("a page has a malformed header") from None
        if min(page) < 0:
            raise OSError("a page has a negative size")
        yield page
        position = reader.position + page.stored_bytes


class _ThriftReader:
    """Thrift's compact protocol, as far as page headers use it: integers, bytes and structs."""

    _TRUE, _FALSE, _INTEGERS, _BYTES, _STRUCT = 1, 2, (4, 5, 6), 8, 12
    _DEEPEST, _LONGEST_INTEGER = 8, 10

    def __init__(self, file: Any, position: int) -> None:
        self._file, self.position = file, position
        self._held, self._held_from = b"", position

    def read_struct(self, depth: int) -> dict[int, Any]:
        """Reads a struct, and returns its integers and nested structs by field number."""
        fields: dict[int, Any] = {}
        number = 0
        while heading := self._byte():
            step, kind = divmod(heading, 16)
            number = number + step if step else self._signed()
            if kind in self._INTEGERS:
                fields[number] = self._signed()
            elif kind == self._STRUCT and depth < self._DEEPEST:
                fields[number] = self.read_struct(depth + 1)
            elif kind == self._BYTES:
                length = self._unsigned()
                self.position = min(self.position + length, self._file.size())
            elif kind not in (self._TRUE, self._FALSE):
                raise LookupError(kind)
        return fields

    def _byte(self) -> int:
        if self.position >= self._held_from + len(self._held):
            self._held, self._held_from = _read_at(self._file, self.position, 256), self.position
        self.position += 1
        return self._held[self.position - 1 - self._held_from]

    def _unsigned(self) -> int:
        value = 0
        for place in range(self._LONGEST_INTEGER):
            more, digit = divmod(self._byte(), 128)
            value |= digit << 7 * place
            if not more:
                return value
        raise LookupError("an integer does not end")

    def _signed(self) -> int:
        zigzag = self._unsigned()
        return (zigzag >> 1) ^ -(zigzag & 1)


def _read_at(file: Any, position: int, count: int) -> bytes:
    """Reads at a position, and leaves the file's own position as it was."""
    if not 0 <= position <= file.size() or count < 0:
        raise OSError("it points outside itself")
    before = file.tell()
    file.seek(position)
    data: bytes = file.read(min(count, file.size() - position))
    file.seek(before)
    return data


def arrow_batches(file: Any) -> Iterator[tuple[int, int]]:
    """The stored and the unpacked size of each batch, up to the first that is not compressed."""
    try:
        for message, body_start in _arrow_messages(file):
            if (kind := message.number(1, "B")) not in (DICTIONARY, RECORD_BATCH):
                continue
            batch = message.table(2).table(1) if kind == DICTIONARY else message.table(2)
            if not batch.has(3):
                return
            # Each buffer starts with its unpacked size, or with -1 if it is stored as it is.
            buffers = [(at, size) for at, size in batch.structs(2, "<qq") if size >= 8]
            sizes = [struct.unpack("<q", _read_at(file, body_start + at, 8)) for at, _ in buffers]
            yield message.number(3, "q"), sum(max(0, size) for (size,) in sizes)
    except DataError:  # It is a ValueError too, and says why the file could not be read.
        raise
    except (struct.error, ValueError):
        raise OSError("its metadata is malformed") from None


def _arrow_messages(file: Any) -> Iterator[tuple[Table, int]]:
    """Each message, and where its body starts."""
    if _read_at(file, 0, 6) == FILE_MAGIC:
        (size,) = struct.unpack("<i", _read_at(file, file.size() - 10, 4))
        footer = Table.root(_read_at(file, file.size() - 10 - size, size))
        starts = [start for field in (2, 3) for start, _, _ in footer.structs(field, "<qi4xq")]
        yield from filter(None, (_arrow_message(file, start) for start in starts))
        return
    position = 0
    while found := _arrow_message(file, position):
        yield found
        message, body_start = found
        position = body_start + max(0, message.number(3, "q"))


def _arrow_message(file: Any, start: int) -> tuple[Table, int] | None:
    if _read_at(file, start, 4) == STREAM_MAGIC:  # Older writers leave this marker out.
        start += 4
    (size,) = struct.unpack("<i", _read_at(file, start, 4))
    return (Table.root(_read_at(file, start + 4, size)), start + 4 + size) if size else None
