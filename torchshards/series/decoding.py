"""Decodes the compressed record batches of Arrow files."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchshards import _C
from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.series.columns import Buffers
from torchshards.storage.pieces.decoded import MOST_RATIO, USUAL_DECODED_BYTES
from torchshards.storage.reading import unreadable
from torchshards.tokens.formats import arrow_ipc

_LZ4_MARK_BYTES = 12
# The flags of an LZ4 frame that checks itself: block checksums, a stated size or a total checksum.
_LZ4_OWN_CHECKS = 0x1C


@dataclass(frozen=True)
class RecordBatch:
    """A record batch. Its buffers are in the order of ArrowBatch in csrc/series/series.h."""

    path: Path
    identity: _C.FileIdentity
    number: int  # in its file
    rows: int
    codec: str | None
    buffers: Buffers
    size: int  # once decoded, if it is compressed
    # Set only if the file has columns that the native reader cannot read, and pyarrow must.
    headers: arrow_ipc.Batch | None


def decoded_size(path: Path, buffers: Buffers) -> int:
    """Adds up the sizes that compressed buffers start with. -1 marks an uncompressed buffer."""
    try:
        with path.open("rb", buffering=0) as file:
            stated = [os.pread(file.fileno(), min(8, size), offset) for offset, size in buffers]
    except OSError as error:
        raise unreadable(path, error) from None
    sizes = [int.from_bytes(data, "little", signed=True) for data in stated]
    return sum(
        stored if size < 0 else size for size, (_, stored) in zip(sizes, buffers, strict=True)
    )


def check_decoded_size(batch: RecordBatch, size: int, buffers: Buffers, memory: int) -> None:
    """Refuses a decompression bomb before any of it is decoded."""
    stored = min(batch.identity.size, sum(stored for _, stored in buffers))
    if size > max(USUAL_DECODED_BYTES, memory // 4, MOST_RATIO * stored):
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

    def decode(self, number: int) -> list[Any]:
        pyarrow = extras.require("pyarrow", "Reading compressed Arrow files")
        batch = self._batches[number]
        _C.check_unchanged(os.fsencode(batch.path), batch.identity)
        codec, most = str(batch.codec), min(self._most, batch.size)
        try:
            # The file is not mapped, since truncating it under pyarrow would crash the process.
            with pyarrow.OSFile(os.fsencode(batch.path)) as file, self._room_for(batch) as room:
                return [
                    _decode_buffer(pyarrow, file, place, codec, most, room)
                    for place in batch.buffers
                ]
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
        largest = min(batch.identity.size, max(size for _, size in batch.buffers))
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
