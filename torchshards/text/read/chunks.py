"""A chunk is a unit of text input that is given to a worker, which parses its records."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from torchshards.common.errors import DataError, warn
from torchshards.storage.remote.path import AnyPath
from torchshards.text.read.decoding import BUFFER_BYTES, with_unix_line_ends
from torchshards.text.read.json_extent import has_too_many_values
from torchshards.text.read.options import MAX_DOCUMENT_BYTES, MAX_JSON_VALUES, TextOptions
from torchshards.text.tokenizers.base import repair_surrogates

PARAGRAPH_BREAK = re.compile(rb"\n[ \t]*\n")
MOST_NAMES = 30  # of a record's fields, in a message
TOO_MANY_VALUES = f"is over the limit of {MAX_JSON_VALUES:,} JSON values in a record"
OR_CHAT = ", or for messages, with chat= or --chat"  # This follows `no_such_field` in an error.


@dataclass(frozen=True)
class Malformed:
    """Stands in for a record that cannot be read. The encoder raises or counts it."""

    cause: str  # A corpus stores a spool's hash, which covers this, so released wording must stay.

    @property
    def message(self) -> str:
        return self.cause


@dataclass(frozen=True)
class Oversized(Malformed):
    """Stands in for a text that was dropped for its size. on_error is yet to be applied to it."""


OVERSIZED = Oversized("is too large")
TOO_LARGE = Malformed("is too large")  # An oversized text that on_error="skip" has let pass.


class Repaired(str):
    """Text in which U+FFFD stands for something invalid."""


@dataclass(frozen=True)
class Place:
    """Names a record's position in messages, such as "a.jsonl, line 7"."""

    name: str
    unit: str = "line"
    # Reading may start inside a file. The lines before that are counted only if a message needs it.
    start_byte: int = 0
    path: AnyPath | None = None
    # For inputs whose lines do not tell their records apart. See `origin_of`.
    records_before: int | None = None
    origin: tuple[str, int] | None = None

    def origin_of(self, number: int, index: int) -> tuple[str, int]:
        """The input and the record of a chunk's `index`th document, which is at line `number`."""
        if self.records_before is not None:
            number = self.records_before + index + 1
        return self.origin or (self.name, number)

    def at(self, number: int) -> str:
        if self.start_byte and self.path:
            with self.path.open("rb") as file:
                sizes = range(self.start_byte, 0, -BUFFER_BYTES)
                buffers = (file.read(min(size, BUFFER_BYTES)) for size in sizes)
                number += sum(buffer.count(b"\n") for buffer in with_unix_line_ends(buffers))
        return f"{self.name}, {self.unit} {number}"


def oversized(
    where: str, options: TextOptions, way_out: str = "Split it into smaller documents"
) -> Malformed:
    """Applies on_error to a document that is too large: raises, or warns and returns a stand-in."""
    cause = f"{where}: a document here is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB"
    if options.on_error == "raise":
        raise DataError(f'{cause}. {way_out}, or pass on_error="skip" (--on-error skip).')
    # Counting it is not enough, since this one document could be most of the corpus.
    warn(f"{cause}, so it is skipped. {way_out}.")
    return TOO_LARGE


def is_oversized(text: str | bytes) -> bool:
    if isinstance(text, str) and MAX_DOCUMENT_BYTES // 4 < len(text) <= MAX_DOCUMENT_BYTES:
        text = text.encode(errors="replace")
    return len(text) > MAX_DOCUMENT_BYTES


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Repaired(data.decode(errors="replace"))


def as_value(value: Any) -> Any:
    """Makes a record's value valid Unicode: decodes bytes, and replaces lone surrogates."""
    if isinstance(value, bytes):
        return decode(value)
    if isinstance(value, WithFields):
        return replace(value, value=as_value(value.value))
    if isinstance(value, str) and (repaired := repair_surrogates(value)) is not value:
        return Repaired(repaired)
    return value


def not_a_document(value: Any) -> Malformed:
    try:
        return Malformed(f"holds neither text nor a list of token ids, but {value!r:.60}")
    except RecursionError:
        return Malformed("holds neither text nor a list of token ids, but deeply nested values")


def find_field(names: Sequence[Any], wanted: str) -> int | None:
    """The field's position. Without an exact match, case and surrounding spaces are ignored."""
    if wanted in names:
        return names.index(wanted)
    loose = [str(name).strip().lstrip("\ufeff").casefold() for name in names]
    return loose.index(wanted.casefold()) if loose.count(wanted.casefold()) == 1 else None


def no_such_field(names: Iterable[Any], wanted: str) -> str:
    found = ", ".join(f"{name!r:.40}" for name in list(names)[:MOST_NAMES]) or "none"
    return f"has no field {wanted!r} (found: {found}); choose one with text_field= or --text-field"


@dataclass(frozen=True)
class MissingField(Malformed):
    """Stands in for a record that lacks the text field."""

    @property
    def message(self) -> str:
        return self.cause + OR_CHAT


@dataclass(frozen=True)
class WithFields:
    """A record's value, with those of the options' `other_fields` that the record has."""

    value: Any
    fields: dict[str, Any]
    names: Sequence[str] = ()  # of all that it has, if it lacks a field that is to be kept
    types: Mapping[str, Any] | None = None  # the fields' Arrow types, if they came from a table

    @property
    def size(self) -> int:
        parts = self.value, *self.fields.values()
        return sum(
            len(p) if isinstance(p, str | bytes | np.ndarray) else len(str(p)) for p in parts
        )


_UNSEEN = MissingField("is within a field that is null")


def value_of(record: Any, options: TextOptions) -> Any:
    """What a reader gives for a record. One that is no mapping is itself the text or the ids."""
    value = as_value(_field_of(record, options.text_field))
    if not options.other_fields or isinstance(value, Malformed):
        return value
    if not isinstance(record, Mapping):
        return WithFields(value, {})
    # A field under a null parent counts as missing, so that a mistyped keep= is still reported.
    found = ((name, _field_of(record, name, _UNSEEN)) for name in options.other_fields)
    fields = {name: each for name, each in found if not isinstance(each, MissingField)}
    return WithFields(value, fields, () if fields.keys() >= {*options.keep} else _names_in(record))


def _names_in(record: Mapping[Any, Any]) -> list[str]:
    names = []
    for name, value in islice(record.items(), MOST_NAMES):
        inner = islice(value, MOST_NAMES) if isinstance(value, Mapping) else ()
        names += [f"{name!s:.60}", *(f"{name!s:.60}.{each!s:.60}" for each in inner)]
    return names[:MOST_NAMES]


def _field_of(record: Any, wanted: str, within_null: Any = None) -> Any:
    """The name "meta.text" is the field "text" inside "meta", unless a field has that very name."""
    if not isinstance(record, Mapping):
        return record
    above, rest = "", wanted
    while (position := find_field(names := list(record), rest)) is None:
        outer, dot, rest = rest.partition(".")
        position = find_field(names, outer) if dot else None
        if position is not None and record[names[position]] is None:
            return within_null
        if position is None or not isinstance(record[names[position]], Mapping):
            found = [f"{above}{name}" for name in names] if above else names
            return MissingField(no_such_field(found, wanted))
        record, above = record[names[position]], f"{above}{outer}."
    return record[names[position]]


@dataclass(frozen=True)
class Chunk(ABC):
    place: Place
    first: int  # The number of the line or record at which the chunk starts.

    @property
    @abstractmethod
    def size(self) -> int:
        """The approximate size in bytes."""

    @abstractmethod
    def records(self, options: TextOptions) -> Iterable[tuple[int, Any]]:
        """Each record's number and its value, which is text, ids, None, WithFields or Malformed."""


@dataclass(frozen=True)
class Values(Chunk):
    """A chunk whose records have already been parsed."""

    numbered: list[tuple[int, Any]]
    bytes_held: int

    @property
    def size(self) -> int:
        return self.bytes_held

    def records(self, options: TextOptions) -> Iterable[tuple[int, Any]]:
        return ((number, as_value(value)) for number, value in self.numbered)


@dataclass(frozen=True)
class Raw(Chunk):
    """A chunk of UTF-8 text that the worker has yet to split into records."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)


class JsonLines(Raw):
    def records(self, options: TextOptions) -> Iterator[tuple[int, Any]]:
        import orjson

        wanted = options.text_field
        is_plain = "." not in wanted and not options.other_fields
        for number, line in enumerate(self.data.split(b"\n"), self.first):
            if not line:
                continue
            if len(line) > MAX_JSON_VALUES:
                yield from _parse_long(number, line, options)
                continue
            try:
                record = orjson.loads(line)
                yield number, record[wanted] if is_plain else value_of(record, options)
            except (ValueError, KeyError, TypeError):
                # Files that were joined with `cat` have byte order marks inside.
                if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, _parse_leniently(line, options)


def _parse_long(number: int, line: bytes, options: TextOptions) -> Iterator[tuple[int, Any]]:
    """Parses a long line without orjson, which reserves twelve times the length of its input."""
    if has_too_many_values(line):
        yield number, Malformed(TOO_MANY_VALUES)
    elif line := line.removeprefix(b"\xef\xbb\xbf").strip():
        yield number, _parse_leniently(line, options)


def _parse_leniently(line: bytes, options: TextOptions) -> Any:
    """Parses a line that orjson refuses, as it does NaN, lone surrogates and invalid UTF-8."""
    text = decode(line)
    try:
        value = value_of(json.loads(text, parse_int=_any_integer), options)
    except json.JSONDecodeError as error:
        return Malformed(f"is not valid JSON ({error.msg}, column {error.colno})")
    except RecursionError:
        return Malformed("is JSON that is nested too deeply")
    inner = value.value if isinstance(value, WithFields) else value
    if not (isinstance(text, Repaired) and isinstance(inner, str) and "\ufffd" in inner):
        return value
    return Repaired(inner) if inner is value else replace(value, value=Repaired(inner))


def _any_integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 100 else float(digits)  # int() refuses long numbers.


class PlainText(Raw):
    def records(self, options: TextOptions) -> Iterator[tuple[int, Any]]:
        if options.marker is not None:
            documents = self.data.split(options.marker.encode())
        elif options.split == "paragraph":
            documents = PARAGRAPH_BREAK.split(self.data)
        elif options.split == "line":
            documents = self.data.split(b"\n")
        else:
            yield self.first, decode(self.data.strip(b"\n"))
            return
        lines_between = {"line": 1, "paragraph": 2}.get(options.split, 0)
        number = self.first
        for document in documents:
            if document and not document.isspace():  # Blank lines are not counted as records.
                yield number, decode(document.strip(b"\n"))
            number += document.count(b"\n") + lines_between


def in_chunks(place: Place, numbered: Iterable[tuple[int, Any]]) -> Iterator[Values]:
    """Groups parsed records into chunks.

    Do not change where chunks end. Saved stream states and stored hashes of iterators depend on it.
    """
    held: list[tuple[int, Any]] = []
    first, size = 1, 0
    try:
        for number, value in numbered:
            length = (
                len(value) if isinstance(value, str | bytes | list) else getattr(value, "size", 0)
            )
            if isinstance(value, str | bytes) and length > MAX_DOCUMENT_BYTES:
                value = OVERSIZED
            if value is OVERSIZED:
                # This ends the chunk, so that nothing more is read before the error is raised.
                length = BUFFER_BYTES
            held.append((number, value))
            size += 16 + (length if isinstance(length, int) else len(value))
            if size >= BUFFER_BYTES:
                yield Values(place, first, held, size)
                if place.records_before is not None:
                    place = replace(place, records_before=place.records_before + len(held))
                first, held, size = number + 1, [], 0
    except DataError:
        if held:  # These records may reach max_documents, and then the error does not matter.
            yield Values(place, first, held, size)
        raise
    if held:
        yield Values(place, first, held, size)
