"""A file -> its chunks. This finds the format, and reads the line-based ones."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from torchshards.errors import DataError, warn
from torchshards.formats.reading import AnyPath, read_bytes, unreadable
from torchshards.text import decoding, tables
from torchshards.text.chunks import (
    PARAGRAPH_BREAK,
    Chunk,
    JsonLines,
    Malformed,
    Place,
    PlainText,
    Raw,
    decode,
    field_of,
    find_field,
    in_chunks,
    too_large,
)
from torchshards.text.options import MAX_DOCUMENT_BYTES, TextOptions

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet")},
}
_TABLE_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_UNREADABLE = (
    (0, b"PK\x03\x04", "a ZIP archive or an Office file. Unpack it, or export it as CSV"),
    (0, b"\xd0\xcf\x11\xe0", "an old Office file. Export it as CSV or text"),
    (0, b"\x04\x22\x4d\x18", "lz4-compressed. Decompress it"),
    (0, b"%PDF-", "a PDF. Extract its text first"),
    (257, b"ustar\x00", "a tar archive. Unpack it"),
    (257, b"ustar  \x00", "a tar archive. Unpack it"),
    (0, b"version https://git-lfs", "a Git LFS pointer, not the data. Run `git lfs pull`"),
)
_LONG_DOCUMENT = 100_000
_SPLIT_IT = "Say where its documents end with split= or marker= (--split, --marker)"


@dataclass(frozen=True)
class Part:
    """A file, or the records of it that start in bytes [start, stop)."""

    path: AnyPath
    start: int = 0
    stop: int | None = None
    stamp: list[int] | None = None  # what the file was when it was hashed


def format_by_name(name: str) -> str | None:
    path = Path(name.lower())
    return FORMAT_BY_SUFFIX.get(
        Path(path.stem).suffix if path.suffix in decoding.SUFFIXES else path.suffix
    )


def can_be_parted(path: AnyPath, options: TextOptions) -> bool:
    """Whether reading can start at any byte."""
    head = read_bytes(path, decoding.BLOCK_BYTES)
    if table := _table_format(head, options):
        return table == "parquet"
    encoding, mark = decoding.encoding_of(head, options.encoding)
    if decoding.compression_of(head) or encoding != "utf-8" or b"\n" not in head:
        return False
    kind = _text_format(str(path), head[mark:], options)
    return kind == "jsonl" or (kind == "text" and options.split == "line")


def read_part(
    part: Part, options: TextOptions, on_bytes: Callable[[int], object]
) -> Iterator[Chunk]:
    """Calls `on_bytes` with how much further into the file reading has got."""
    try:
        file = part.path.open("rb")
    except OSError as error:
        raise unreadable(part.path, error) from None
    with file:
        if table := _table_format(file.peek(8), options):
            yield from tables.read_columnar(
                part.path, table, part.start, part.stop, options, on_bytes
            )
            return
        reported = part.start
        for chunk in (
            read_stream(str(part.path), file, options)
            if part.stop is None
            else _read_range(part, file, options)
        ):
            yield chunk
            on_bytes(file.tell() - reported)
            reported = file.tell()


def read_stream(name: str, file: io.BufferedReader, options: TextOptions) -> Iterator[Chunk]:
    raw = decoding.decompressed(name, file)
    head = next(raw, b"")
    _refuse_unreadable(name, head, options)
    blocks = decoding.as_utf8(chain([head], raw), options.encoding)
    if not (head := next(blocks, b"")):
        return
    kind = _text_format(name, head, options)
    blocks = chain([head], blocks)
    if kind == "jsonl":
        yield from _cut(JsonLines, Place(name), blocks, _last_line_end)
    elif kind == "json":
        yield from in_chunks(Place(name), _JsonValues(Place(name), blocks).fields(options))
    elif kind in ("csv", "tsv"):
        chunks = _cut(PlainText, Place(name), blocks, _last_line_end)
        yield from tables.read_delimited(name, kind, (chunk.data for chunk in chunks), options)
    else:
        marker = (options.marker or "").encode()
        for chunk in _cut(PlainText, Place(name), blocks, _last_break(options), _SPLIT_IT):
            if chunk.first == 1 and marker not in chunk.data and chunk.size > _LONG_DOCUMENT:
                warn(f"{name}: the marker {options.marker!r} is not in it, so it is one document.")
            yield chunk


def _read_range(part: Part, file: io.BufferedReader, options: TextOptions) -> Iterator[Chunk]:
    assert part.stop is not None
    head = file.read(decoding.BLOCK_BYTES)
    mark = decoding.encoding_of(head, None)[1]
    kind = JsonLines if _text_format(str(part.path), head[mark:], options) == "jsonl" else PlainText

    def line_start_from(position: int) -> int:
        file.seek(position - 1)
        if len(file.readline(MAX_DOCUMENT_BYTES + 2)) > MAX_DOCUMENT_BYTES + 1:
            raise too_large(Place(str(part.path), start_byte=position).at(1))
        return file.tell()

    stop = line_start_from(part.stop)
    start = file.seek(line_start_from(part.start) if part.start else mark)
    sizes = range(stop - start, 0, -decoding.BLOCK_BYTES)
    blocks = (file.read(min(size, decoding.BLOCK_BYTES)) for size in sizes)
    place = Place(str(part.path), start_byte=start)
    yield from _cut(kind, place, decoding.with_unix_line_ends(blocks), _last_line_end)


def _table_format(head: bytes, options: TextOptions) -> str | None:
    if options.format in ("parquet", "arrow"):
        return options.format
    return next((kind for magic, kind in _TABLE_MAGIC.items() if head.startswith(magic)), None)


def _refuse_unreadable(name: str, head: bytes, options: TextOptions) -> None:
    if table := _table_format(head, options):
        raise DataError(f"{name}: {table} data must be a plain file. Decompress or save it first.")
    for offset, magic, what in _UNREADABLE:
        if head.startswith(magic, offset):
            raise DataError(f"{name}: is {what}.")
    if not options.format and (kind := format_by_name(name)) in ("parquet", "arrow"):
        raise DataError(f"{name}: has no {kind} header. Copy it again, or pass format=.")


def _text_format(name: str, head: bytes, options: TextOptions) -> str:
    kind = options.format or format_by_name(name)
    if head[:4096].count(0) > len(head[:4096]) / 100 + 1 or (kind is None and 0 in head[:4096]):
        raise DataError(
            f"{name}: is not text: it holds NUL bytes. Open token files with ts.open; for UTF-16 "
            "or UTF-32 without a byte order mark, pass encoding= (--encoding)."
        )
    if kind in (None, "json", "jsonl"):
        kind = _json_layout(head, kind)
    if kind is None:
        cells = re.split(r"[,;\t|]", decode(head.lstrip().partition(b"\n")[0]).replace('"', ""))
        is_table = len(cells) > 1 and find_field(cells, options.text_field) is not None
        if is_table or re.match(rb"\s*\[\s*\d+\s*,", head):
            raise DataError(f"{name}: looks like a table or ids. Pass format= (--format).")
    if kind in (None, "text") and options.text_field != TextOptions.text_field:
        raise DataError(f"{name}: is read as plain text, which has no fields. Pass format=.")
    return kind or "text"


def _json_layout(head: bytes, kind: str | None) -> str | None:
    """JSONL is often named .json, and an array .jsonl. None if it is not JSON."""
    if re.match(rb'\s*\[\s*[{"]' if kind is None else rb'\s*\[\s*([{"\[\]]|null|$)', head):
        return "json"
    if kind == "jsonl" or (kind is None and not re.match(rb'\s*\{\s*"', head)):
        return kind
    first_line, newline, _ = head.lstrip().replace(b"\r", b"\n").partition(b"\n")
    try:
        is_object = isinstance(json.loads(decode(first_line)), dict)
    except (ValueError, RecursionError):
        is_object = not newline and first_line.startswith(b'{"')  # longer than the sample
    return "jsonl" if is_object else "json"


def _last_line_end(data: bytes) -> int:
    return data.rfind(b"\n") + 1


def _last_break(options: TextOptions) -> Callable[[bytes], int]:
    """A function that finds where the last complete document in some text ends."""
    if options.marker is not None:
        marker = options.marker.encode()
        # From the left, as the split will be: a marker such as "===" can overlap itself.
        return lambda data: len(data) - len(data.split(marker)[-1])
    if options.split == "paragraph":
        return lambda data: max(
            (found.end() for found in PARAGRAPH_BREAK.finditer(data)), default=0
        )
    return _last_line_end if options.split == "line" else lambda data: 0


def _cut(
    kind: type[Raw],
    place: Place,
    blocks: Iterable[bytes],
    last_break: Callable[[bytes], int],
    way_out: str = "Split it into smaller documents",
) -> Iterator[Raw]:
    line, pending, held, look_at = 1, [], 0, decoding.BLOCK_BYTES // 2
    for block in blocks:
        pending.append(block)
        held += len(block)
        if held < min(look_at, MAX_DOCUMENT_BYTES):
            continue
        data = b"".join(pending)
        if end := last_break(data):
            yield kind(place, line, data[:end])
            line += data.count(b"\n", 0, end)
        pending, held = [data[end:]], len(data) - end
        # Doubling, so that a long document is not searched again at every block.
        look_at = max(2 * held, decoding.BLOCK_BYTES // 2)
        if held > MAX_DOCUMENT_BYTES:
            raise too_large(place.at(line), way_out)
    if held:
        yield kind(place, line, b"".join(pending))


class _JsonValues:
    """The items of a JSON array, or JSON values one after another, without reading them all."""

    _SPACE = re.compile(r"[ \t\n]*")

    def __init__(self, place: Place, blocks: Iterator[bytes]) -> None:
        self._place = place
        self._texts = codecs.iterdecode(blocks, "utf-8", "torchshards")
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def fields(self, options: TextOptions) -> Iterator[tuple[int, object]]:
        while opening := self._peek():
            if opening != "[":
                yield self._line, field_of(self._value(), options.text_field)
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._line, self._item(options)
                if self._peek() == ",":
                    self._advance(self._at + 1)
                elif self._peek() != "]":
                    raise self._broken("expected a comma or ]")
            self._advance(self._at + 1)

    def _item(self, options: TextOptions) -> object:
        item = self._value()
        if isinstance(item, int | float):
            return Malformed("is a bare number; put each document's ids in a list of their own")
        return field_of(item, options.text_field)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        parts, wanted = [self._text[self._at :]], len(self._text) - self._at
        if wanted > MAX_DOCUMENT_BYTES:
            raise too_large(
                self._place.at(self._line), "Check that the JSON is a list of documents"
            )
        for text in self._texts:
            parts.append(text)
            if (wanted := wanted - len(text)) <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _peek(self) -> str:
        while True:
            space = self._SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = (
                    error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                )
                lines_in = self._text.count("\n", self._at, error.pos)
                if may_be_cut and self._read_more():
                    continue
                self._line += lines_in
                raise self._broken(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._broken(str(error)) from None
            self._advance(end)
            return value

    def _broken(self, cause: str) -> DataError:
        return DataError(
            f"{self._place.at(self._line)}: is not valid JSON ({cause}), and nothing after that "
            "can be read. Repair the file, or copy it again if it was cut short. If it has a "
            'document on each line, pass format="jsonl".'
        )
