"""Decompresses a file and converts it to UTF-8 with \\n line ends, one buffer at a time.

Invalid bytes are passed on. They are replaced later, so that each repaired document is counted.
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
_UTF32_MARKS = (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)

# This error handler turns each undecodable sequence into a stand-in for one invalid UTF-8 byte.
# Damage in any encoding is then repaired and counted in the same way.
KEEP_INVALID = "torchshards"
codecs.register_error(KEEP_INVALID, lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def decompressed(name: str, file: io.BufferedReader) -> Iterator[bytes]:
    """The file's content, in buffers. All but the last are BUFFER_BYTES long."""
    compression = compression_of(file.peek(16))
    promised = SUFFIXES.get("." + name.rpartition(".")[2].lower())
    # Plain text may have a name like a.txt.gz, because browsers decompress as they download.
    if promised and not compression:
        if not (head := file.peek(16)):  # Compressing even an empty file writes a header.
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
    return io.BufferedReader(_JoinedStreams(file, decompressor))


class _JoinedStreams(io.RawIOBase):
    """Reads bzip2 or xz streams that were joined end to end.

    BZ2File and LZMAFile treat a damaged later stream as the end of the file, which loses data.
    """

    def __init__(self, file: BinaryIO, make_decompressor: Callable[[], Any]) -> None:
        self._file, self._make = file, make_decompressor
        self._decompressor = make_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data.lstrip(b"\0")  # xz may pad with zeros.
                while not data and (data := self._file.read(1 << 16)):
                    data = data.lstrip(b"\0")
                if not data:
                    return 0
                self._decompressor = self._make()
            elif self._decompressor.needs_input and not (data := self._file.read(1 << 16)):
                raise EOFError("it ends in the middle of a stream")
            if out := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(out)] = out
                return len(out)


def as_file(buffers: Iterable[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_BufferReader(buffers))


class _BufferReader(io.RawIOBase):
    def __init__(self, buffers: Iterable[bytes]) -> None:
        self._blocks, self._held = filter(None, buffers), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(held))
        buffer[:count], self._held = held[:count], held[count:]
        return count


def as_utf8(buffers: Iterator[bytes], stated: str | None) -> Iterator[bytes]:
    """Converts text to UTF-8. A byte order mark overrides the encoding that the user stated."""
    import webencodings

    head = next(buffers, b"")
    if is_utf8(head, stated):
        # Decoding would move characters between buffers, and so change where chunks end.
        return with_unix_line_ends(chain([head.removeprefix(codecs.BOM_UTF8)], buffers))
    buffers = chain([head], buffers)
    if head.startswith(_UTF32_MARKS):  # The web has no UTF-32, so webencodings would misread it.
        texts = codecs.iterdecode(buffers, "utf-32", KEEP_INVALID)
    else:
        texts, _ = webencodings.iter_decode(buffers, _without_mark(head, stated), KEEP_INVALID)
    return with_unix_line_ends(text.encode(errors="surrogateescape") for text in texts)


def is_utf8(head: bytes, stated: str | None) -> bool:
    """Whether a file that starts with `head` is read as UTF-8, and so needs no conversion."""
    import webencodings

    _, encoding = webencodings.decode(head[:4], _without_mark(head, stated))
    return encoding.name == "utf-8" and not head.startswith(_UTF32_MARKS)


def _without_mark(head: bytes, stated: str | None) -> Any:
    """The encoding of a file that has no byte order mark.

    Users state Python's names. Some mean other things on the web, where "latin-1" is cp1252.
    """
    import webencodings

    name = f"{stated}-le" if stated in ("utf-16", "utf-32") else stated or _guess_encoding(head)
    return webencodings.Encoding(name, codecs.lookup(name))


def _guess_encoding(head: bytes) -> str:
    """UTF-8, unless nearly every second byte is zero, as in UTF-16 text that is mostly Latin."""
    if len(sample := head[:512]) >= 4:
        for name, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
            # Text has no control characters below tab. UTF-32 and files of token ids have them.
            if sample[high::2].count(0) > len(sample) * 0.45 and min(sample[low::2]) >= 9:
                return name
    return "utf-8"


def with_unix_line_ends(buffers: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for buffer in filter(None, buffers):
        rest = buffer.removeprefix(b"\n") if after_return else buffer
        after_return = buffer.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest
