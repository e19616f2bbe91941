"""A file's bytes, decompressed and turned into UTF-8 with \\n line ends.

Invalid bytes are passed on: they are replaced, and counted, document by document.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

from torchshards.common.errors import DataError
from torchshards.storage.codecs import damage_errors, zstd

BUFFER_BYTES = 1 << 20

_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
SUFFIXES = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}
_MARKS = (  # UTF-32's come first, since one starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)

# Another encoding's invalid bytes become one invalid UTF-8 byte, to be counted like any other.
codecs.register_error("torchshards", lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def decompressed(name: str, file: io.BufferedReader) -> Iterator[bytes]:
    """Buffers of the file's content. All but the last are BUFFER_BYTES long."""
    compression = compression_of(file.peek(16))
    promised = SUFFIXES.get("." + name.rpartition(".")[2].lower())
    # Plain text under such a name is fine: browsers decompress as they download.
    if promised and not compression:
        if not (head := file.peek(16)):  # an empty part that was really compressed has a header
            raise _damaged(name, promised, "it has 0 bytes; remove it if it is meant to be empty")
        if len(head) < 10 or head[:1] == b"<":
            raise _damaged(name, promised, "it has no header; is it an error page?")
    damage: tuple[type[Exception], ...] = (lzma.LZMAError, *damage_errors(compression))
    try:
        stream = _open(compression, file) if compression else file
        while buffer := stream.read(BUFFER_BYTES):
            yield buffer
    except damage as error:
        if compression is None:
            raise DataError(f"{name}: cannot be read ({error}). Check the disk.") from None
        raise _damaged(name, compression, error) from None


def _damaged(name: str, compression: str, cause: object) -> DataError:
    return DataError(
        f"{name}: this {compression} file is cut short or damaged ({cause}). "
        "Copy or download it again."
    )


def _open(compression: str, file: BinaryIO) -> Any:
    if compression == "gzip":
        return gzip.GzipFile(fileobj=file)
    if compression == "zstd":
        # Large dumps are often written with --long=31, which decoders refuse by default.
        return zstd().ZstdFile(file, options={zstd().DecompressionParameter.window_log_max: 31})
    decompressor = bz2.BZ2Decompressor if compression == "bzip2" else lzma.LZMADecompressor
    return io.BufferedReader(_Streams(file, decompressor))


class _Streams(io.RawIOBase):
    """Joined bzip2 or xz streams. BZ2File and LZMAFile take a damaged later one for the end."""

    def __init__(self, file: BinaryIO, make_decompressor: Callable[[], Any]) -> None:
        self._file, self._make = file, make_decompressor
        self._decompressor = make_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data.lstrip(b"\0")  # xz allows padding
                while not data and (data := self._file.read(1 << 16)):
                    if not (data := data.lstrip(b"\0")):
                        continue
                if not data:
                    return 0
                self._decompressor = self._make()
            elif self._decompressor.needs_input and not (data := self._file.read(1 << 16)):
                raise EOFError("it ends in the middle of a stream")
            if out := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(out)] = out
                return len(out)


def as_file(buffers: Iterable[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Buffers(buffers))


class _Buffers(io.RawIOBase):
    def __init__(self, buffers: Iterable[bytes]) -> None:
        self._blocks, self._held = filter(None, buffers), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(held))
        buffer[:count], self._held = held[:count], held[count:]
        return count


def encoding_of(head: bytes, stated: str | None) -> tuple[str, int]:
    """The encoding, and the length of the byte order mark. A mark outranks what the user stated."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    if stated is None and len(sample := head[:512]) >= 4:
        for encoding, high, low in (("le", 1, 0), ("be", 0, 1)):
            if sample[high::2].count(0) > len(sample) * 0.45 and min(sample[low::2]) >= 9:
                return f"utf-16-{encoding}", 0
    return f"{stated}-le" if stated in ("utf-16", "utf-32") else stated or "utf-8", 0


def as_utf8(buffers: Iterator[bytes], stated: str | None) -> Iterator[bytes]:
    head = next(buffers, b"")
    encoding, mark = encoding_of(head, stated)
    content: Iterable[bytes] = chain([head[mark:]], buffers)
    if encoding != "utf-8":
        texts = codecs.iterdecode(content, encoding, "torchshards")
        content = (text.encode(errors="surrogateescape") for text in texts)
    return with_unix_line_ends(content)


def with_unix_line_ends(buffers: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for buffer in filter(None, buffers):
        rest = buffer.removeprefix(b"\n") if after_return else buffer
        after_return = buffer.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest
