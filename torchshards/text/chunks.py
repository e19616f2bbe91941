"""Chunks: pieces of an input, small enough to hand to a worker, which takes the records out."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from torchshards.errors import DataError
from torchshards.text.decoding import BLOCK_BYTES, with_unix_line_ends
from torchshards.text.options import MAX_DOCUMENT_BYTES, TextOptions
from torchshards.tokenizers.base import repair_surrogates

PARAGRAPH_BREAK = re.compile(rb"\n[ \t]*\n")


@dataclass(frozen=True)
class Malformed:
    cause: str


class Repaired(str):
    """Text in which U+FFFD stands for something invalid."""


@dataclass(frozen=True)
class Place:
    """Where an input's records are counted from."""

    name: str
    unit: str = "line"
    start_byte: int = 0  # the lines before it are counted only for an error

    def at(self, number: int) -> str:
        if self.start_byte:
            with Path(self.name).open("rb") as file:
                sizes = range(self.start_byte, 0, -BLOCK_BYTES)
                blocks = (file.read(min(size, BLOCK_BYTES)) for size in sizes)
                number += sum(block.count(b"\n") for block in with_unix_line_ends(blocks))
        return f"{self.name}, {self.unit} {number}"


def too_large(where: str, way_out: str = "Split it into smaller documents") -> DataError:
    return DataError(
        f"{where}: a document here is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. {way_out}."
    )


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Repaired(data.decode(errors="replace"))


def as_value(value: Any) -> Any:
    """A Python value as a record's value: bytes are decoded, and lone surrogates replaced."""
    if isinstance(value, bytes):
        return decode(value)
    if isinstance(value, str) and (repaired := repair_surrogates(value)) is not value:
        return Repaired(repaired)
    return value


def find_field(names: Sequence[Any], wanted: str) -> int | None:
    """The field's position. Letter case and surrounding spaces count only to tell two apart."""
    if wanted in names:
        return names.index(wanted)
    loose = [str(name).strip().lstrip("\ufeff").casefold() for name in names]
    return loose.index(wanted.casefold()) if loose.count(wanted.casefold()) == 1 else None


def no_such_field(names: Iterable[Any], wanted: str) -> str:
    found = ", ".join(f"{name!r:.40}" for name in list(names)[:30]) or "none"
    return f"has no field {wanted!r} (found: {found}); choose one with text_field= or --text-field"


@dataclass(frozen=True)
class MissingField(Malformed):
    pass


def field_of(record: Any, wanted: str) -> Any:
    """A record is a mapping, or else the text or ids themselves."""
    if not isinstance(record, Mapping):
        return as_value(record)
    names = list(record)
    if (position := find_field(names, wanted)) is None:
        return MissingField(no_such_field(names, wanted))
    return as_value(record[names[position]])


@dataclass(frozen=True)
class Chunk(ABC):
    place: Place
    first: int  # the line or record at which it starts

    @property
    @abstractmethod
    def size(self) -> int:
        """Roughly, in bytes."""

    @abstractmethod
    def records(self, options: TextOptions) -> Iterable[tuple[int, Any]]:
        """Each record's number, and its text, its ids, None or Malformed."""


@dataclass(frozen=True)
class Values(Chunk):
    numbered: list[tuple[int, Any]]
    bytes_held: int

    @property
    def size(self) -> int:
        return self.bytes_held

    def records(self, options: TextOptions) -> Iterable[tuple[int, Any]]:
        return ((number, as_value(value)) for number, value in self.numbered)


@dataclass(frozen=True)
class Raw(Chunk):
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)


class JsonLines(Raw):
    def records(self, options: TextOptions) -> Iterator[tuple[int, Any]]:
        wanted = options.text_field
        for number, line in enumerate(self.data.split(b"\n"), self.first):
            try:
                yield number, orjson.loads(line)[wanted]
            except (ValueError, KeyError, TypeError):
                # Files that were joined with `cat` have byte order marks inside.
                if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, _parse_leniently(line, wanted)


def _parse_leniently(line: bytes, wanted: str) -> Any:
    """For what orjson refuses: NaN, lone surrogates and invalid UTF-8."""
    text = decode(line)
    try:
        value = field_of(json.loads(text, parse_int=_any_integer), wanted)
    except json.JSONDecodeError as error:
        return Malformed(f"is not valid JSON ({error.msg}, column {error.colno})")
    except RecursionError:
        return Malformed("is JSON that is nested too deeply")
    repaired = isinstance(text, Repaired) and isinstance(value, str) and "\ufffd" in value
    return Repaired(value) if repaired else value


def _any_integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 100 else float(digits)  # int() refuses very long ones


class PlainText(Raw):
    def records(self, options: TextOptions) -> Iterator[tuple[int, Any]]:
        if options.marker is not None:
            pieces = self.data.split(options.marker.encode())
        elif options.split == "paragraph":
            pieces = PARAGRAPH_BREAK.split(self.data)
        elif options.split == "line":
            pieces = self.data.split(b"\n")
        else:
            yield self.first, decode(self.data.strip(b"\n"))
            return
        lines_between = {"line": 1, "paragraph": 2}.get(options.split, 0)
        number = self.first
        for piece in pieces:
            if piece and not piece.isspace():  # a blank line is no record
                yield number, decode(piece.strip(b"\n"))
            number += piece.count(b"\n") + lines_between


def in_chunks(place: Place, numbered: Iterable[tuple[int, Any]]) -> Iterator[Values]:
    held: list[tuple[int, Any]] = []
    first, size = 1, 0
    try:
        for number, value in numbered:
            length = (
                len(value) if isinstance(value, str | bytes | list) else getattr(value, "size", 0)
            )
            if isinstance(value, str | bytes) and length > MAX_DOCUMENT_BYTES:
                raise too_large(place.at(number))
            held.append((number, value))
            size += 16 + (length if isinstance(length, int) else len(value))
            if size >= BLOCK_BYTES:
                yield Values(place, first, held, size)
                first, held, size = number + 1, [], 0
    except DataError:
        if held:  # a document limit may be reached before the fault
            yield Values(place, first, held, size)
        raise
    if held:
        yield Values(place, first, held, size)
