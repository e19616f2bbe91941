"""A file -> its chunks. The line-based formats are read here."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath

from torchshards.common.errors import DataError, warn
from torchshards.storage import signatures
from torchshards.storage.listing import selection, splits
from torchshards.storage.reading import AnyPath, read_bytes, unreadable
from torchshards.text.read import archives, decoding, detection, tables
from torchshards.text.read.chunks import (
    PARAGRAPH_BREAK,
    Chunk,
    JsonLines,
    Malformed,
    Place,
    PlainText,
    Raw,
    Values,
    in_chunks,
    oversized,
)
from torchshards.text.read.delimited import read_delimited
from torchshards.text.read.json_values import JsonValues
from torchshards.text.read.options import MAX_DOCUMENT_BYTES, MAX_RECORD_BYTES, TextOptions

MAX_ARCHIVE_DEPTH = 3  # OpenWebText is a tar archive of compressed tar archives
_LONG_DOCUMENT = 100_000
_SPLIT_IT = "Say where its documents end with split= or marker= (--split, --marker)"
_NAMES_TO_COMPARE = 200_000
_HOLE = bytes(4096)
_KEPT_WHILE_SKIPPING = 1 << 16  # so that a break across two buffers is still found


@dataclass(frozen=True)
class Part:
    """A file, or the records of it that start in bytes [start, stop)."""

    path: AnyPath
    start: int = 0
    stop: int | None = None
    stamp: list[int] | None = None  # what the file was when it was hashed


def can_be_parted(path: AnyPath, options: TextOptions) -> bool:
    """Whether reading can start at any byte."""
    head = read_bytes(path, decoding.BUFFER_BYTES)
    if table := detection.table_format(head, options):
        return table == "parquet"
    if decoding.compression_of(head) or detection.archive_format(str(path), head, options):
        return False
    encoding, mark = decoding.encoding_of(head, options.encoding)
    if encoding != "utf-8" or b"\n" not in head:
        return False
    detection.check_is_text(str(path), head, options)
    kind = detection.text_format(str(path), head[mark:], options)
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
        head = file.peek(signatures.HEAD_BYTES)
        signatures.refuse_lfs_pointer(part.path, head)
        if table := detection.table_format(head, options):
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


def read_stream(
    name: str, file: io.BufferedReader, options: TextOptions, depth: int = 0
) -> Iterator[Chunk]:
    """`depth` is the number of archives that it lies in."""
    raw = decoding.decompressed(name, file)
    head = next(raw, b"")
    buffers = chain([head], raw)
    archive = detection.archive_format(name, head, options)
    if archive == "tar":
        yield from _read_tar(name, buffers, options, depth + 1)
    elif archive == "warc":
        for number, content in archives.warc_texts(name, buffers):
            text = decoding.with_unix_line_ends(content)
            yield from _read_plain(Place(f"{name}, record {number}"), text, options)
    else:
        detection.check_is_text(name, head, options, in_archive=depth > 0)
        yield from _read_text(name, decoding.as_utf8(buffers, options.encoding), options)


def _read_text(name: str, buffers: Iterator[bytes], options: TextOptions) -> Iterator[Chunk]:
    if not (head := next(buffers, b"")):
        return
    kind, place = detection.text_format(name, head, options), Place(name)
    buffers = _warning_of_holes(name, chain([head], buffers))
    if kind == "jsonl":
        yield from _cut(JsonLines, place, buffers, options)
    elif kind == "json":
        yield from in_chunks(place, JsonValues(place, buffers, options).fields())
    elif kind in ("csv", "tsv"):
        yield from read_delimited(name, kind, buffers, options)
    else:
        yield from _read_plain(place, buffers, options)


def _read_plain(place: Place, buffers: Iterable[bytes], options: TextOptions) -> Iterator[Chunk]:
    marker = (options.marker or "").encode()
    for chunk in _cut(PlainText, place, buffers, options):
        is_long_start = chunk.first == 1 and chunk.size > _LONG_DOCUMENT
        if is_long_start and isinstance(chunk, Raw) and marker not in chunk.data:
            warn(
                f"{place.name}: the marker {options.marker!r} is not in it, so it is one document."
            )
        yield chunk


def _read_tar(
    name: str, buffers: Iterator[bytes], options: TextOptions, depth: int
) -> Iterator[Chunk]:
    """Its files are chosen as those of a folder are, but come in stored order."""
    if depth > MAX_ARCHIVE_DEPTH:
        raise DataError(
            f"{name}: is over the limit of {MAX_ARCHIVE_DEPTH} archives inside one another. "
            "Unpack the outer ones."
        )
    taken: list[PurePosixPath] = []
    left_out, example = 0, ""
    for member, content in archives.tar_files(name, buffers):
        path = PurePosixPath(member)
        is_hidden = any(part.startswith(".") and part != ".." for part in path.parts)
        if is_hidden or selection.is_side_file(path.name):
            continue
        if detection.is_archive_name(path.name) or detection.is_data(path.name, options.format):
            taken += [path] if len(taken) < _NAMES_TO_COMPARE else []
            yield from _read_member(f"{name}/{member}", content, options, depth)
        else:
            left_out, example = left_out + 1, example or member
    way_out = "To read files with other names, pass format= (--format)"
    if left_out and not taken:
        raise DataError(f"{name}: holds no text files, only ones like {example!r}. {way_out}.")
    if left_out:
        warn(f"{name}: {left_out:,} of its files, such as {example!r}, are not read. {way_out}.")
    if clash := _held_out_among(taken):
        warn(
            f"{name}: holds both training and held-out data ({clash}), and all of it is read. "
            "To choose one split, unpack it."
        )


def _read_member(
    name: str, file: io.BufferedReader, options: TextOptions, depth: int
) -> Iterator[Chunk]:
    """One that is not text is a malformed record, since it cannot be left out of the inputs."""
    try:
        yield from read_stream(name, file, options, depth)
    except detection.NotText as error:
        cause = str(error).removeprefix(f"{name}: ").removesuffix(".")
        yield Values(Place(name), 1, [(1, Malformed(cause))], 0)


def _held_out_among(files: list[PurePosixPath]) -> str:
    """The title of a book or a page can hold any word, so a few such names mean nothing."""
    return (
        splits.two_splits(files)
        if 2 * splits.stated_splits(files).count(None) <= len(files)
        else ""
    )


def _warning_of_holes(name: str, buffers: Iterable[bytes]) -> Iterator[bytes]:
    has_warned = False
    for buffer in buffers:
        if not has_warned and 0 in buffer and _HOLE in buffer:
            warn(
                f"{name}: holds a long run of NUL bytes, as an interrupted copy or download "
                "leaves. If it is not meant, copy the file again."
            )
            has_warned = True
        yield buffer


def _read_range(part: Part, file: io.BufferedReader, options: TextOptions) -> Iterator[Chunk]:
    assert part.stop is not None
    name, head = str(part.path), file.read(decoding.BUFFER_BYTES)
    mark = decoding.encoding_of(head, None)[1]
    kind = JsonLines if detection.text_format(name, head[mark:], options) == "jsonl" else PlainText

    def line_start_from(position: int) -> int:
        file.seek(position - 1)
        while (rest := file.readline(decoding.BUFFER_BYTES)) and not rest.endswith(b"\n"):
            if options.on_error == "raise" and file.tell() - position > MAX_RECORD_BYTES:
                oversized(Place(name, start_byte=position, path=part.path).at(1), options)
        return file.tell()

    stop = line_start_from(part.stop)
    start = file.seek(line_start_from(part.start) if part.start else mark)
    sizes = range(stop - start, 0, -decoding.BUFFER_BYTES)
    buffers = _warning_of_holes(
        name, (file.read(min(size, decoding.BUFFER_BYTES)) for size in sizes)
    )
    place = Place(name, start_byte=start, path=part.path)
    yield from _cut(kind, place, decoding.with_unix_line_ends(buffers), options)


def _break_of(kind: type[Raw], options: TextOptions) -> bytes | re.Pattern[bytes] | None:
    """What parts documents. None if all the text is one."""
    if kind is JsonLines or options.split == "line":
        return b"\n"
    if options.split == "paragraph":
        return PARAGRAPH_BREAK
    return None if options.marker is None else options.marker.encode()


def _after_first(separator: bytes | re.Pattern[bytes] | None, data: bytes) -> int:
    """Where the second document starts, or 0."""
    pattern = re.compile(re.escape(separator)) if isinstance(separator, bytes) else separator
    return found.end() if pattern and (found := pattern.search(data)) else 0


def _after_last(separator: bytes | re.Pattern[bytes] | None, data: bytes) -> int:
    """Where the last complete document ends, or 0."""
    if separator == b"\n":
        return data.rfind(b"\n") + 1
    if isinstance(separator, bytes):
        # From the left, as the split will be: a marker such as "===" can overlap itself.
        return len(data) - len(data.split(separator)[-1])
    return max((found.end() for found in separator.finditer(data)), default=0) if separator else 0


def _cut(
    kind: type[Raw], place: Place, buffers: Iterable[bytes], options: TextOptions
) -> Iterator[Chunk]:
    """Where chunks end is part of a stream's saved position, and of a pipe's hash."""
    separator, buffers = _break_of(kind, options), iter(buffers)
    way_out = _SPLIT_IT if kind is PlainText else "Split it into smaller documents"
    line, pending, held, look_at = 1, [], 0, decoding.BUFFER_BYTES // 2
    for buffer in buffers:
        pending.append(buffer)
        held += len(buffer)
        if held < min(look_at, MAX_DOCUMENT_BYTES):
            continue
        data = b"".join(pending)
        if end := _after_last(separator, data):
            yield kind(place, line, data[:end])
            line += data.count(b"\n", 0, end)
        data = data[end:]
        if len(data) > MAX_RECORD_BYTES:
            yield Values(place, line, [(line, oversized(place.at(line), options, way_out))], 0)
            lines, data = _skip_document(separator, data, buffers)
            line += lines
        pending, held = [data], len(data)
        # Doubling, so that a long document is not searched again at every buffer.
        look_at = max(2 * held, decoding.BUFFER_BYTES // 2)
    if held:
        yield kind(place, line, b"".join(pending))


def _skip_document(
    separator: bytes | re.Pattern[bytes] | None, data: bytes, buffers: Iterator[bytes]
) -> tuple[int, bytes]:
    """How many line ends the document that `data` starts takes up, and the text after it."""
    lines = data.count(b"\n")
    for buffer in buffers:
        data = data[-_KEPT_WHILE_SKIPPING:] + buffer
        lines += buffer.count(b"\n")
        if end := _after_first(separator, data):
            return lines - data.count(b"\n", end), data[end:]
    return lines, b""
