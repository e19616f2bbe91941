"""A spool is a temporary file with consecutive chunks of a sequential input, such as a pipe.

It gives that input what a file has: a hash of its content before it is tokenised, a second reading
after a failure, and a path that other machines can open.

A corpus stores the hash of a spool's bytes, to recognise the input at the next call. So any change
to those bytes, even to the wording of a malformed record's cause, makes an append add it again.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from torchshards.storage.atomic import PendingFile
from torchshards.text.read.chunks import (
    Chunk,
    JsonLines,
    Malformed,
    MissingField,
    Oversized,
    Place,
    PlainText,
    Raw,
    Repaired,
    Values,
    WithFields,
    as_value,
    not_a_document,
)
from torchshards.text.read.options import TextOptions

# The tags here and below are written to spools, so they must not follow a class's new name.
_VALUE_TAGS: dict[type, str] = {
    Repaired: "Repaired",
    Malformed: "Malformed",
    MissingField: "MissingField",
    Oversized: "Oversized",
}
_WITH_FIELDS = "WithFields"
_VALUE_TYPES = {tag: kind for kind, tag in _VALUE_TAGS.items()}


@dataclass(frozen=True)
class _SpooledValues(Raw):
    def records(self, options: TextOptions) -> Iterator[tuple[int, Any]]:
        for number, tag, value in orjson.loads(self.data):
            yield number, _from_json(tag, value)


def _from_json(tag: str, value: Any) -> Any:
    if tag == _WITH_FIELDS:
        (_, *inner), fields = value
        return WithFields(_from_json(*inner), *json.loads(fields))
    return _VALUE_TYPES[tag](value) if tag else value


_CHUNK_TAGS: dict[type, str] = {
    JsonLines: "JsonLines",
    PlainText: "PlainText",
    _SpooledValues: "_SpooledValues",
}
_CHUNK_TYPES = {tag: kind for kind, tag in _CHUNK_TAGS.items()}


def _as_json(number: int, value: Any) -> bytes:
    value = as_value(value)
    if isinstance(value, WithFields):  # Unlike orjson, json takes any number and any string.
        fields = json.dumps([value.fields, value.names], skipkeys=True, default=_plain_or_text)
        parts = number, _WITH_FIELDS.encode(), _as_json(number, value.value), orjson.dumps(fields)
        return b'[%d,"%s",[%s,%s]]' % parts
    if isinstance(value, Repaired | Malformed):
        text = (
            str(value)
            if isinstance(value, Repaired)
            else ascii(value.cause)[1:-1].replace("\\'", "'")
        )
        return orjson.dumps([number, _VALUE_TAGS[type(value)], text])
    try:
        if isinstance(value, float | dict):  # JSON would turn NaN into null.
            raise TypeError
        return orjson.dumps(
            [number, "", value.tolist() if hasattr(value, "tolist") else value], default=_plain
        )
    except TypeError:
        return _as_json(number, not_a_document(value))


def _plain(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError


def _plain_or_text(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.hex() if isinstance(value, bytes) else str(value)


@dataclass(frozen=True)
class Spool:
    path: Path
    places: list[Place]  # of each chunk
    digest: str
    size: int

    @classmethod
    def write(cls, folder: Path, chunks: Iterator[Chunk], most_bytes: int) -> "Spool | None":
        """Takes chunks until it has `most_bytes`. Returns None if there are no more chunks."""
        pending, size, places = PendingFile(folder), 0, []
        try:
            while size < most_bytes and (chunk := next(chunks, None)):
                if isinstance(chunk, Values):
                    data = b"[%s]" % b",".join(_as_json(*record) for record in chunk.numbered)
                    chunk = _SpooledValues(chunk.place, chunk.first, data)
                assert isinstance(chunk, Raw)
                pending.write(
                    json.dumps([_CHUNK_TAGS[type(chunk)], chunk.first, chunk.size]).encode() + b"\n"
                )
                pending.write(chunk.data)
                size += chunk.size
                places.append(chunk.place)
            return cls(pending.keep_temporary(), places, pending.sha256, size) if places else None
        finally:
            pending.discard()

    def chunks(self, on_bytes: Callable[[int], object]) -> Iterator[Chunk]:
        with self.path.open("rb") as file:
            for place in self.places:
                tag, first, size = json.loads(file.readline())
                yield _CHUNK_TYPES[tag](place, first, file.read(size))
                on_bytes(size)
