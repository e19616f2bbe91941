"""Reads FlatBuffers, the encoding of Arrow's headers. A slot is a field's place in its schema."""

import struct
from collections.abc import Iterator
from typing import Any


class Table:
    """A FlatBuffers table. An offset outside the data raises struct.error or ValueError."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at
        self._slots = at - self._read("i", at)
        self._slot_count = self._read("H", self._slots) // 2 - 2

    @classmethod
    def root(cls, data: bytes) -> "Table":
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

    def table(self, slot: int) -> "Table":
        if not self.has(slot):
            raise ValueError("a header lacks a part")
        return Table(self._data, self._follow(self._place(slot)))

    def tables(self, slot: int) -> Iterator["Table"]:
        return (Table(self._data, self._follow(at)) for at in self._vector(slot, 4))

    def structs(self, slot: int, code: str) -> Iterator[Any]:
        places = self._vector(slot, struct.calcsize(code))
        return struct.iter_unpack(code, self._data[places.start : places.stop])

    def text_bytes(self, slot: int) -> int:
        return len(self._vector(slot, 1))

    def text(self, slot: int) -> str:
        places = self._vector(slot, 1)
        return self._data[places.start : places.stop].decode(errors="replace")
