"""A stretch of a feed, kept on disk. That gives it what a file has: a hash of its content before it
is tokenised, a second reading after a failure, and a path that other machines can open."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from torchshards.text.chunks import (
    Chunk,
    JsonLines,
    Malformed,
    MissingField,
    Place,
    PlainText,
    Raw,
    Repaired,
    Values,
    as_value,
)
from torchshards.text.folder import Folder
from torchshards.text.options import TextOptions

_MARKED = {kind.__name__: kind for kind in (Repaired, Malformed, MissingField)}


@dataclass(frozen=True)
class _SpooledValues(Raw):
    def records(self, options: TextOptions) -> Iterator[tuple[int, Any]]:
        for number, kind, value in orjson.loads(self.data):
            yield number, _MARKED[kind](value) if kind else value


_KINDS = {kind.__name__: kind for kind in (JsonLines, PlainText, _SpooledValues)}


def _as_json(number: int, value: Any) -> bytes:
    value = as_value(value)
    if isinstance(value, Repaired | Malformed):
        text = (
            str(value)
            if isinstance(value, Repaired)
            else ascii(value.cause)[1:-1].replace("\\'", "'")
        )
        return orjson.dumps([number, type(value).__name__, text])
    try:
        if isinstance(value, float | dict):  # JSON would turn NaN into null
            raise TypeError
        return orjson.dumps(
            [number, "", value.tolist() if hasattr(value, "tolist") else value], default=_plain
        )
    except TypeError:
        return _as_json(
            number, Malformed(f"holds neither text nor a list of token ids, but {value!r:.60}")
        )


def _plain(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError


@dataclass(frozen=True)
class Spool:
    path: Path
    place: Place
    digest: str
    size: int

    @classmethod
    def write(cls, folder: Folder, chunks: Iterator[Chunk], most_bytes: int) -> "Spool | None":
        """Takes chunks until there are `most_bytes`. None once they have run out."""
        pending, size, place = folder.new_file(), 0, None
        try:
            while size < most_bytes and (chunk := next(chunks, None)):
                if isinstance(chunk, Values):
                    data = b"[%s]" % b",".join(_as_json(*record) for record in chunk.numbered)
                    chunk = _SpooledValues(chunk.place, chunk.first, data)
                assert isinstance(chunk, Raw)
                pending.write(
                    json.dumps([type(chunk).__name__, chunk.first, chunk.size]).encode() + b"\n"
                )
                pending.write(chunk.data)
                size, place = size + chunk.size, chunk.place
            return cls(pending.keep_temporary(), place, pending.sha256, size) if place else None
        finally:
            pending.discard()

    def chunks(self, on_bytes: Callable[[int], object]) -> Iterator[Chunk]:
        with self.path.open("rb") as file:
            while heading := file.readline():
                kind, first, size = json.loads(heading)
                yield _KINDS[kind](self.place, first, file.read(size))
                on_bytes(size)
