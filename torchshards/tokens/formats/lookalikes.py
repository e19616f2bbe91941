"""Recognises content that has no magic number, and so could be mistaken for bare tokens.

These are guesses, so they lead to warnings and never to errors.
"""

import codecs
import re
import struct

_FEWEST_BYTES, _FEWEST_BYTES_OF_TEXT = 64, 16  # less than this can look like anything
_HIGHEST_ID = 2**20
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x1f\x7f]")
_CONVERT = 'If it is, save array.astype("<u4") with numpy.save'


def other_content(head: bytes, size: int) -> str | None:
    """What a file of `size` bytes that starts with `head` looks like, and the way out."""
    if _is_text(head):
        return (
            'text. If it is, run `torchshards prepare` on it, or pass dtype="uint8" to take its '
            "bytes as tokens"
        )
    if len(head) < _FEWEST_BYTES:
        return None
    if b"\1\1\1\1" in head and not head.translate(None, b"\0\1"):
        return "a mask of booleans. If it is one, leave it out"
    for width, float_code in ((4, "<f"), (8, "<d")):
        if _is_count_of_rest(head[:width], size - width):
            return (
                f"a count of {width} bytes and then tokens. If it is, copy the tokens alone to a "
                ".bin file"
            )
        if _holds_ids(head, float_code):
            return f"ids stored as float{8 * width}. {_CONVERT}"
    return f"big-endian ids. {_CONVERT}" if _holds_ids(head, ">I") else None


def _is_text(head: bytes) -> bool:
    if len(head) < _FEWEST_BYTES_OF_TEXT or _CONTROL_CHARACTER.search(head):
        return False
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)  # the last character may be incomplete
    except UnicodeDecodeError:
        return False
    return True


def _is_count_of_rest(field: bytes, rest: int) -> bool:
    """Whether `field` counts the bytes or tokens after it, as in a vector from Rust's bincode."""
    count = int.from_bytes(field, "little")
    # A small count could be the first id, so it is believed only if the items are narrower than it.
    widths = (1, 2, 4) if count >= _HIGHEST_ID else (2,) if len(field) == 4 else (2, 4)
    return any(count * width == rest for width in widths)


def _holds_ids(head: bytes, code: str) -> bool:
    """Whether `head`, read with this struct code, holds many different whole numbers like ids."""
    values = set()
    for (value,) in struct.iter_unpack(code, head[: len(head) // 8 * 8]):
        if not 0 <= value < _HIGHEST_ID or value != int(value):
            return False
        values.add(value)
    return len(values) > 16
