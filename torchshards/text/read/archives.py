"""Reads the files of a tar archive, or the records of a WET file, in one pass.

tarfile and warcio both treat a truncated or damaged archive as a shorter one, so this module checks
for damage itself.
"""

import io
import tarfile
from collections.abc import Iterator
from typing import Any

from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.text.read.decoding import BUFFER_BYTES, as_file

_MAX_HEADER_BYTES = 1 << 20
_WARC_READ_BYTES = 1 << 14


class _ForwardFile:
    """Presents buffers as a file that seeks only forwards.

    It also limits the size of a header, since the libraries read a header into memory whole.
    """

    def __init__(self, name: str, buffers: Iterator[bytes]) -> None:
        self._name, self._file = name, as_file(buffers)
        self._position = 0
        self._header_bytes_left: int | None = None
        self.last_read = b""

    def expect_header(self) -> None:
        self._header_bytes_left = _MAX_HEADER_BYTES

    def expect_content(self) -> None:
        self._header_bytes_left = None

    def read(self, count: int) -> bytes:
        if self._header_bytes_left is not None:
            self._header_bytes_left -= count
            if count < 0 or self._header_bytes_left < 0:
                raise DataError(
                    f"{self._name}: a header in it is over the limit of "
                    f"{_MAX_HEADER_BYTES >> 20} MiB. If it is damaged, copy or download it again."
                )
        self.last_read = self._file.read(count)
        self._position += len(self.last_read)
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a header points backwards")
        while skipped := self._file.read(min(position - self._position, BUFFER_BYTES)):
            self._position += len(skipped)

    def skip_zeros(self) -> bool:
        """Skips the zeros that pad an archive, and returns whether anything follows them."""
        while ahead := self._file.peek():
            zeros = len(ahead) - len(ahead.lstrip(b"\0"))
            self.seek(self._position + zeros)
            if zeros < len(ahead):
                return True
        return False


def _damaged(name: str, kind: str, cause: object) -> DataError:
    return DataError(
        f"{name}: this {kind} is cut short or damaged ({cause!s:.200}). Copy or download it again."
    )


def tar_files(name: str, buffers: Iterator[bytes]) -> Iterator[tuple[str, io.BufferedReader]]:
    """The name and content of each regular file, in stored order. Links are passed over."""
    file = _ForwardFile(name, buffers)

    def content(size: int) -> Iterator[bytes]:
        for left in range(size, 0, -BUFFER_BYTES):
            if len(buffer := file.read(min(left, BUFFER_BYTES))) < min(left, BUFFER_BYTES):
                raise _damaged(name, "tar archive", "it ends in the middle of a file")
            yield buffer

    while file.skip_zeros():  # Archives can be joined end to end.
        for member in _members(name, file):
            if member.issparse():
                raise DataError(f"{name}: holds the sparse file {member.name!r}. Unpack it.")
            if member.isfile():
                yield member.name.removeprefix("./"), as_file(content(member.size))


def _members(name: str, file: Any) -> Iterator[tarfile.TarInfo]:
    """Yields each member's header, with `file` positioned at the start of its content."""
    try:
        file.expect_header()
        archive = tarfile.TarFile(fileobj=file)
        while member := archive.next():
            file.expect_content()
            yield member
            # TarFile would otherwise keep every header in memory.
            archive.members.clear()  # type: ignore[attr-defined]
            file.expect_header()
    except DataError:
        raise
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise _damaged(name, "tar archive", error) from None
    if file.last_read != bytes(tarfile.BLOCKSIZE):
        raise _damaged(name, "tar archive", "it has a bad header, or no end-of-archive mark")


def warc_texts(name: str, buffers: Iterator[bytes]) -> Iterator[tuple[int, Iterator[bytes]]]:
    """The number and content of each record that holds extracted text."""
    warcio = extras.require("warcio.archiveiterator", f"Reading {name}")
    file = _ForwardFile(name, buffers)
    records = warcio.WARCIterator(file, no_record_parse=True, block_size=_WARC_READ_BYTES)

    def content(number: int, record: Any) -> Iterator[bytes]:
        left = record.length
        while buffer := record.raw_stream.read(BUFFER_BYTES):
            left -= len(buffer)
            yield buffer
        if left:
            raise _damaged(name, "WARC file", f"record {number} ends early")

    number, kinds = 0, set()
    while True:
        file.expect_header()
        try:
            record = next(records, None)
        except warcio.ArchiveLoadFailed as error:
            raise _damaged(name, "WARC file", f"after record {number}: {error}") from None
        if records.err_count:
            raise _damaged(name, "WARC file", f"record {number} has a wrong Content-Length")
        if record is None:
            break
        number += 1
        if not record.rec_headers.get_header("Content-Length", "").isdecimal():
            raise _damaged(name, "WARC file", f"record {number} has no Content-Length")
        kinds.add(record.rec_type)
        if record.rec_type == "response":
            raise _holds_no_text(name, "raw HTTP responses")
        file.expect_content()
        body = content(number, record)
        if record.rec_type == "conversion":
            yield number, body
        for _ in body:  # Read the rest of the record, to check that it is complete.
            pass
    if "conversion" not in kinds and kinds != {"warcinfo"}:
        raise _holds_no_text(name, "no conversion records")


def _holds_no_text(name: str, what: str) -> DataError:
    return DataError(
        f"{name}: this WARC file holds {what}. Use the crawl's WET files, or extract the text "
        "first, for example with trafilatura."
    )
