"""Decodes the compressed record batches of Arrow files."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.series.columns import Buffers, Column, ValuesColumn
from torchshards.series.opened_file import OpenedFile
from torchshards.storage import arrow_ipc
from torchshards.storage.pieces.decoded import USUAL_DECODED_BYTES, most_decoded
from torchshards.storage.reading import AnyPath, read_bytes, unreadable

_LZ4_MARK_BYTES = 12
# The flags of an LZ4 frame that checks itself: block checksums, a stated size or a total checksum.
_LZ4_OWN_CHECKS = 0x1C


@dataclass(frozen=True)
class RecordBatch:
    """A record batch. Its buffers are in the order of ArrowBatch in csrc/series/series.h."""

    file: OpenedFile
    number: int  # in its file
    values: ValuesColumn
    columns: list[Column]  # those that batches can have, with this file's units of time
    buffers: Buffers
    size: int  # once decoded, if it is compressed

    @property
    def path(self) -> AnyPath:
        return self.file.path

    @property
    def headers(self) -> arrow_ipc.Batch:
        return self.file.headers.batches[self.number]

    @property
    def rows(self) -> int:
        return self.headers.rows

    @property
    def codec(self) -> str | None:
        return self.headers.codec


def decoded_size(file: OpenedFile, buffers: Buffers) -> int:
    """Adds up the sizes that compressed buffers start with. -1 marks an uncompressed buffer."""
    if file.is_remote:
        stated = [read_bytes(file.arrow_path, min(8, size), at) for at, size in buffers]
    else:
        try:
            with open(str(file.arrow_path), "rb", buffering=0) as opened:
                stated = [os.pread(opened.fileno(), min(8, size), at) for at, size in buffers]
        except OSError as error:
            raise unreadable(file.path, error) from None
    sizes = [int.from_bytes(data, "little", signed=True) for data in stated]
    return sum(
        stored if size < 0 else size for size, (_, stored) in zip(sizes, buffers, strict=True)
    )


def check_decoded_size(batch: RecordBatch, size: int, buffers: Buffers, memory: int) -> None:
    """Refuses a decompression bomb before any of it is decoded."""
    stored = min(batch.file.arrow_bytes, sum(stored for _, stored in buffers))
    if size > most_decoded(stored, max(USUAL_DECODED_BYTES, memory // 4)):
        raise DataError(
            f"{batch.path}: record batch {batch.number} would decode from {stored:,} bytes to "
            f"{size:,}. If that is right, pass memory={4 * size}, or write smaller record batches."
        )


class Decoder:
    """Several threads may call `decode` at once. No buffer may decode to over `most` bytes."""

    def __init__(self, batches: list[RecordBatch], most: int) -> None:
        self._batches, self._most = batches, most
        # Memory for compressed bytes is reused, because reading into fresh pages is much slower.
        self._spare_rooms: list[Any] = []

    def download(self, number: int) -> bytes | None:
        """A remote record batch, through the cache that a machine's ranks share."""
        batch = self._batches[number]
        place = batch.headers.byte_range
        return read_bytes(batch.path, len(place), place.start) if batch.file.is_remote else None

    def decode(self, number: int, downloaded: bytes | None) -> list[Any]:
        batch = self._batches[number]
        if downloaded is None:
            return self.decode_buffers(batch, batch.buffers)
        start = batch.headers.byte_range.start
        places = [(max(0, offset - start), size) for offset, size in batch.buffers]
        return self.decode_buffers(batch, places, downloaded)

    def decode_buffers(
        self, batch: RecordBatch, places: Buffers, downloaded: bytes | None = None
    ) -> list[Any]:
        """The buffers lie in the batch's file, or else in `downloaded`."""
        pyarrow = extras.require("pyarrow", "Reading compressed Arrow files")
        codec, most = str(batch.codec), min(self._most, batch.size)
        try:
            file = (
                batch.file.for_pyarrow(pyarrow)
                if downloaded is None
                else pyarrow.BufferReader(downloaded)
            )
            with file, self._room_for(batch) as room:
                return [_decode_buffer(pyarrow, file, place, codec, most, room) for place in places]
        except DataError:
            raise
        except MemoryError:
            raise DataError(
                f"{batch.path}: there is no memory for the {batch.size:,} bytes of record batch "
                f"{batch.number}. Lower memory=, or write smaller record batches."
            ) from None
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise DataError(
                f"{batch.path}: record batch {batch.number} cannot be decoded ({error}). "
                "Restore it."
            ) from None

    @contextmanager
    def _room_for(self, batch: RecordBatch) -> Iterator[memoryview]:
        largest = min(batch.file.arrow_bytes, max(size for _, size in batch.buffers))
        try:
            room = self._spare_rooms.pop()
        except IndexError:
            room = b""
        if len(room) < largest + _LZ4_MARK_BYTES:
            room = np.empty(largest + _LZ4_MARK_BYTES, np.uint8).data
        yield room
        self._spare_rooms.append(room)


def _decode_buffer(
    pyarrow: Any, file: Any, place: tuple[int, int], codec: str, most: int, room: memoryview
) -> Any:
    offset, size = place
    if size < 8:
        return b""
    if offset + size > file.size():
        raise ValueError("it is cut short")
    file.seek(offset)
    stated = int.from_bytes(file.read(8), "little", signed=True)
    if not -1 <= stated <= most:
        raise ValueError(f"a buffer claims {stated:,} bytes")
    packed, room = room[: size - 8], room[: size - 8 + _LZ4_MARK_BYTES]
    if file.readinto(packed) < len(packed):
        raise ValueError("it is cut short")
    if stated <= 0:  # -1 marks a buffer that was not worth compressing
        return bytes(packed) if stated else b""
    if codec == "zstd" or len(packed) < 11 or packed[4] & _LZ4_OWN_CHECKS:
        return pyarrow.decompress(packed, stated, codec)
    # decompress() does not notice an LZ4 frame that gives too few bytes, and leaves the rest as
    # whatever was in memory. A stream would notice, but is a third slower. So the frame gets one
    # more block, of random bytes stored as they are, which must come out in the right place.
    mark = os.urandom(8)
    room[len(packed) - 4 :] = struct.pack("<I8sI", 1 << 31 | len(mark), mark, 0)
    decoded = pyarrow.decompress(room, stated + len(mark), codec)
    if decoded[stated:].to_pybytes() != mark:
        raise ValueError(f"a buffer does not hold the {stated:,} bytes that it claims")
    return decoded[:stated]
