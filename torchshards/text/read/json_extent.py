"""Finds where a JSON value ends and how many values it holds, without parsing it.

A parsed value takes up to thirty times the memory of its text, so a long one is measured first.
"""

import numpy as np

from torchshards.text.read.decoding import BUFFER_BYTES
from torchshards.text.read.options import MAX_JSON_VALUES


def _table(weights: dict[bytes, int]) -> np.ndarray[tuple[int], np.dtype[np.int8]]:
    table = np.zeros(256, np.int8)
    for characters, weight in weights.items():
        table[list(characters)] = weight
    return table


_DEPTH_CHANGE = _table({b"[{": 1, b"]}": -1})
_STARTS_A_VALUE = _table({b"[{,:": 1})


class JsonExtent:
    """Follows one string, array or object through successive buffers of its text."""

    def __init__(self) -> None:
        self.values = 0  # The keys of objects count too.
        self._depth = 0
        self._in_string = self._after_backslash = False

    def end_in(self, buffer: bytes) -> int | None:
        """The position just after the value, if it ends in this buffer."""
        if not buffer:
            return None
        # Escaped characters are blanked out, so that every remaining quote starts or ends a string.
        if self._after_backslash:
            buffer = b"_" + buffer[1:]
        buffer = buffer.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._after_backslash = buffer.endswith(b"\\")
        if self._in_string and b'"' not in buffer:
            return None
        characters = np.frombuffer(buffer, np.uint8)
        in_string = np.logical_xor.accumulate(characters == ord('"')) ^ self._in_string
        outside = characters * ~in_string
        depths = self._depth + np.cumsum(_DEPTH_CHANGE[outside], dtype=np.int64)
        is_past = (depths <= 0) & ~in_string
        end = int(is_past.argmax()) + 1 if is_past.any() else None
        self.values += int(np.count_nonzero(_STARTS_A_VALUE[outside[:end]]))
        self._depth, self._in_string = int(depths[-1]), bool(in_string[-1])
        return end


def has_too_many_values(line: bytes) -> bool:
    extent, line = JsonExtent(), line.removeprefix(b"\xef\xbb\xbf").lstrip()
    for start in range(0, len(line), BUFFER_BYTES):
        end = extent.end_in(line[start : start + BUFFER_BYTES])
        if end is not None or extent.values > MAX_JSON_VALUES:
            break
    return extent.values > MAX_JSON_VALUES
