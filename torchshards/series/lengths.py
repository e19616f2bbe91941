"""The length of every series, from the offsets of its lists alone. No value is read or decoded.

The native reader finds each length again as it reads a row, and refuses one that differs.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.series.columns import Level
from torchshards.series.decoding import Decoder, RecordBatch
from torchshards.storage.reading import read_bytes

# The places of some of a RecordBatch's buffers.
_ROWS_VALID, _ROWS, _CHANNELS_VALID, _CHANNELS, _SHAPES = 0, 1, 2, 3, 6
# Lists of a fixed size, and null ones, take next to no room in a file.
_MOST_LISTS_WITHOUT_BYTES = 1 << 24


def lengths_in(batch: RecordBatch, decoder: Decoder) -> NDArray[np.int64]:
    def buffer(number: int) -> Any:
        offset, size = place = batch.buffers[number]
        if batch.codec:
            return decoder.decode_buffers(batch, [place])[0]
        return read_bytes(batch.file.arrow_path, size, offset)

    def bounds(number: int, level: Level, count: int) -> NDArray[np.int64]:
        if count > max(_MOST_LISTS_WITHOUT_BYTES, batch.size + batch.file.arrow_bytes):
            raise ValueError("it claims too many lists")
        if not level.offset_bytes or not count:
            return np.arange(count + 1) * level.fixed_size
        found = np.frombuffer(buffer(number), f"<i{level.offset_bytes}", count + 1)
        if found[0] < 0 or (found[1:] < found[:-1]).any():
            raise ValueError("its offsets are out of order")
        return found.astype(np.int64)

    def are_valid(number: int, count: int) -> NDArray[np.uint8]:
        if not batch.buffers[number][1]:
            return np.ones(count, np.uint8)
        bits = np.frombuffer(buffer(number), np.uint8, -(-count // 8))
        return np.unpackbits(bits, count=count, bitorder="little")

    batch.file.check_unchanged()
    try:
        outer = bounds(_ROWS, batch.values.outer, batch.rows)
        has_outer = (are_valid(_ROWS_VALID, batch.rows) * np.diff(outer)).astype(bool)
        is_flattened = batch.values.shapes_number is not None
        lists = batch.rows if is_flattened else int(outer[-1])
        sizes: NDArray[np.int64] = np.diff(bounds(_CHANNELS, batch.values.steps, lists))
        sizes[are_valid(_CHANNELS_VALID, lists) == 0] = 0
        if is_flattened:  # The outer lists are shapes, each of which ends with the length.
            shapes = np.frombuffer(buffer(_SHAPES), "<i8", int(outer[-1]))
            sizes[has_outer] = np.clip(shapes[outer[1:][has_outer] - 1], 0, sizes[has_outer])
            return sizes
        # A row's channels have one length, except for those that are null.
        longest: NDArray[np.int64] = np.maximum.reduceat(np.append(sizes, 0), outer)[:-1]
        longest[~has_outer] = 0
        return longest
    except DataError:
        raise
    except ValueError as error:
        raise DataError(
            f"{batch.path}: record batch {batch.number} is damaged ({error}). Restore the file."
        ) from None
