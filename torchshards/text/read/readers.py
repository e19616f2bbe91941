"""Reads a file as chunks, by handing it to the reader for its format.

JSONL and plain text need no reader of their own: they are only split into chunks here.
"""

import codecs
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

MAX_ARCHIVE_DEPTH = 3  # OpenWebText is a tar archive of compressed tar archives.
_LONG_DOCUMENT = 100_000
_SPLIT_IT = "Say where its documents end with split= or marker= (--split, --marker)"
_NAMES_TO_COMPARE = 200_000  # At most this many of an archive's names are checked for splits.
_NUL_RUN = bytes(4096)
_KEPT_WHILE_SKIPPING = 1 << 16  # A separator may lie across two buffers.


@dataclass(frozen=True)
class Part:
    """A whole file, or those of its records that start in bytes [start, stop)."""

    path: AnyPath
    start: int = 0
    stop: int | None = None
    stamp: list[int] | None = None  # The file's size, times and so on when it was hashed.


def can_be_parted(path: AnyPath, options: TextOptions) -> bool:
    """Whether the file can be divided into Parts, which needs reading to start at any byte."""
    head = read_bytes(path, decoding.BUFFER_BYTES)
    if table := detection.table_format(head, options):
        return table == "parquet"
    if decoding.compression_of(head) or detection.archive_format(str(path), head, options):
        return False
    if not decoding.is_utf8(head, options.encoding) or b"\n" not in head:
        return False
    detection.check_is_text(str(path), head, options)
    kind = detection.text_format(str(path), head.removeprefix(codecs.BOM_UTF8), options)
    return kind == "jsonl" or (kind == "text" and options.split == "line")


def read_part(
    part: Part,
    options: TextOptions,
    on_bytes: Callable[[int], object],
    on_lines: Callable[[int], object] = lambda count: None,
) -> Iterator[Chunk]:
    """Reports progress by calling `on_bytes` with the bytes read since its last call.

    A part of a text file numbers its lines from its own start, and reports them to `on_lines`.
    """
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
            else _read_range(part, file, options, on_lines)
        ):
            yield chunk
            on_bytes(file.tell() - reported)
            reported = file.tell()


def read_stream(
    name: str, file: io.BufferedReader, options: TextOptions, depth: int = 0
) -> Iterator[Chunk]:
    """Reads a file from start to end without seeking. It lies inside `depth` archives."""
    raw = decoding.decompressed(name, file)
    head = next(raw, b"")
    buffers = chain([head], raw)
    archive = detection.archive_format(name, head, options)
    if archive == "tar":
        yield from _read_tar(name, buffers, options, depth + 1)
    elif archive == "warc":
        for number, content in archives.warc_texts(name, buffers):
            text = decoding.with_unix_line_ends(content)
            yield from _read_plain(
                Place(f"{name}, record {number}", origin=(name, number)), text, options
            )
    else:
        detection.check_is_text(name, head, options, in_archive=depth > 0)
        yield from _read_text(name, decoding.as_utf8(buffers, options.encoding), options)


def _read_text(name: str, buffers: Iterator[bytes], options: TextOptions) -> Iterator[Chunk]:
    if not (head := next(buffers, b"")):
        return
    kind, place = detection.text_format(name, head, options), Place(name)
    buffers = _warn_of_nul_runs(name, chain([head], buffers))
    if kind == "jsonl":
        yield from _split_into_chunks(JsonLines, place, buffers, options)
    elif kind == "json":
        yield from in_chunks(
            Place(name, records_before=0), JsonValues(place, buffers, options).fields()
        )
    elif kind in ("csv", "tsv"):
        yield from read_delimited(name, kind, buffers, options)
    else:
        yield from _read_plain(place, buffers, options)


def _read_plain(place: Place, buffers: Iterable[bytes], options: TextOptions) -> Iterator[Chunk]:
    marker = (options.marker or "").encode()
    for chunk in _split_into_chunks(PlainText, place, buffers, options):
        is_long_start = chunk.first == 1 and chunk.size > _LONG_DOCUMENT
        if is_long_start and isinstance(chunk, Raw) and marker not in chunk.data:
            warn(
                f"{place.name}: the marker {options.marker!r} is not in it, so it is one document."
            )
        yield chunk


def _read_tar(
    name: str, buffers: Iterator[bytes], options: TextOptions, depth: int
) -> Iterator[Chunk]:
    """Chooses an archive's files by the same rule as a folder's, and reads them in stored order."""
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
        if is_hidden:
            continue
        if selection.is_side_file(path.name):
            selection.warn_if_notice_may_be_data(f"{name}/{member}")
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
    """Reads one file of an archive.

    A file that is not text becomes a malformed record, which on_error="skip" can pass over. The
    user has no other way to leave it out.
    """
    try:
        yield from read_stream(name, file, options, depth)
    except detection.NotText as error:
        cause = str(error).removeprefix(f"{name}: ").removesuffix(".")
        yield Values(Place(name), 1, [(1, Malformed(cause))], 0)


def _held_out_among(files: list[PurePosixPath]) -> str:
    """Names a training file and a held-out file among `files`, or returns "".

    The title of a book can hold a word like "test", so at least half the names must state a split.
    """
    return (
        splits.two_splits(files)
        if 2 * splits.stated_splits(files).count(None) <= len(files)
        else ""
    )


def _warn_of_nul_runs(name: str, buffers: Iterable[bytes]) -> Iterator[bytes]:
    has_warned = False
    for buffer in buffers:
        if not has_warned and 0 in buffer and _NUL_RUN in buffer:
            warn(
                f"{name}: holds a long run of NUL bytes, as an interrupted copy or download "
                "leaves. If it is not meant, copy the file again."
            )
            has_warned = True
        yield buffer


def _read_range(
    part: Part, file: io.BufferedReader, options: TextOptions, on_lines: Callable[[int], object]
) -> Iterator[Chunk]:
    """Reads the lines that start within the part. The file is uncompressed UTF-8."""
    assert part.stop is not None
    name, head = str(part.path), file.read(decoding.BUFFER_BYTES)
    mark = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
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
    buffers = _warn_of_nul_runs(
        name, (file.read(min(size, decoding.BUFFER_BYTES)) for size in sizes)
    )
    place = Place(name, start_byte=start, path=part.path)

    def counted() -> Iterator[bytes]:
        for buffer in decoding.with_unix_line_ends(buffers):
            on_lines(buffer.count(b"\n"))
            yield buffer

    yield from _split_into_chunks(kind, place, counted(), options)


def _separator_of(kind: type[Raw], options: TextOptions) -> bytes | re.Pattern[bytes] | None:
    """What separates documents, or None if the whole text is one document."""
    if kind is JsonLines or options.split == "line":
        return b"\n"
    if options.split == "paragraph":
        return PARAGRAPH_BREAK
    return None if options.marker is None else options.marker.encode()


def _after_first(separator: bytes | re.Pattern[bytes] | None, data: bytes) -> int:
    """Where the second document starts, or 0 if there is no separator in `data`."""
    pattern = re.compile(re.escape(separator)) if isinstance(separator, bytes) else separator
    return found.end() if pattern and (found := pattern.search(data)) else 0


def _after_last(separator: bytes | re.Pattern[bytes] | None, data: bytes) -> int:
    """Where the last complete document ends, or 0 if there is no separator in `data`."""
    if separator == b"\n":
        return data.rfind(b"\n") + 1
    if isinstance(separator, bytes):
        # A marker such as "===" can overlap itself, so search from the left as PlainText does.
        return len(data) - len(data.split(separator)[-1])
    return max((found.end() for found in separator.finditer(data)), default=0) if separator else 0


def _split_into_chunks(
    kind: type[Raw], place: Place, buffers: Iterable[bytes], options: TextOptions
) -> Iterator[Chunk]:
    """Splits text into chunks of whole documents.

    Do not change where chunks end. Saved stream states and the stored hashes of pipes depend on it.
    """
    separator, buffers = _separator_of(kind, options), iter(buffers)
    way_out = _SPLIT_IT if kind is PlainText else "Split it into smaller documents"
    line, pending, held, search_at = 1, [], 0, decoding.BUFFER_BYTES // 2
    for buffer in buffers:
        pending.append(buffer)
        held += len(buffer)
        if held < min(search_at, MAX_DOCUMENT_BYTES):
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
        # The threshold doubles, so that a long document is not searched again at every buffer.
        search_at = max(2 * held, decoding.BUFFER_BYTES // 2)
    if held:
        yield kind(place, line, b"".join(pending))


def _skip_document(
    separator: bytes | re.Pattern[bytes] | None, data: bytes, buffers: Iterator[bytes]
) -> tuple[int, bytes]:
    """Skips the document that `data` starts. Returns its count of lines and the text after it."""
    lines = data.count(b"\n")
    for buffer in buffers:
        data = data[-_KEPT_WHILE_SKIPPING:] + buffer
        lines += buffer.count(b"\n")
        if end := _after_first(separator, data):
            return lines - data.count(b"\n", end), data[end:]
    return lines, b""
