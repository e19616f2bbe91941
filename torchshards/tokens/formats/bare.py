"""Headerless token files, as nanoGPT writes them.

The type is uint16, unless dtype= or the file's name gives another. Since any bytes can be read this
way, most of the module checks that the file is not something else.
"""

import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage import signatures
from torchshards.storage.reading import AnyPath, Readable, exists, read_bytes, size_of
from torchshards.storage.remote.path import RemotePath
from torchshards.tokens.formats import lookalikes
from torchshards.tokens.formats.base import (
    WIDTHS,
    WRITTEN_TYPES,
    Description,
    Details,
    Hints,
    TokenFile,
    with_details,
)

NAME = "bare tokens"

_LONGEST_TAIL = 64 << 10


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if (
        not hints.is_file(path)
        or path.suffix == ".json"
        or not (hints.dtype or path.suffix == ".bin")
    ):
        return None
    if path.suffix in (".idx", ".ends", ".index", ".sha256"):
        raise DataError(f"{path}: is an index, not tokens. Name the token files alone, as *.bin.")
    if not hints.dtype and exists(path.with_suffix(".idx")):
        raise DataError(
            f"{path}: its token type may be in {path.with_suffix('.idx').name}, which is not a "
            'known index. Restore that, or pass dtype="uint16" or dtype="uint32" to do without it.'
        )
    if not hints.head(path):
        hints.suspect("empty", f"{path}: has 0 bytes. If its download failed, download it again.")
    return describe_headerless(path, hints)


def describe_headerless(path: AnyPath, hints: Hints) -> Description:
    head = hints.head(path)
    named = next((name for name in WRITTEN_TYPES if path.name.endswith(f".{name}.bin")), None)
    dtype = named or hints.dtype or "uint16"
    found = (
        signatures.PICKLE if _is_pickled_bytes(head, size_of(path)) else signatures.identify(head)
    )
    # A file of one-byte tokens looks like text, so text is refused only for wider types.
    if found and (not found.is_text or WIDTHS[dtype] > 1):
        raise DataError(f"{path}: is not bare tokens but {found.what}. {found.way_out}.")
    if _is_modalities(path, head):
        raise DataError(
            f"{path}: is a packed file of Modalities, whose header and pickled index are not "
            "tokens. Copy its data section, from byte 12, to a .bin file."
        )
    if _has_sample_offsets(head, size_of(path)):
        raise DataError(
            f"{path}: is a litdata chunk or an MDS shard, but no valid index.json lists it. "
            "Restore that."
        )
    count, excess = divmod(size_of(path), WIDTHS[dtype])
    if excess:
        raise DataError(
            f"{path}: its {size_of(path):,} bytes are not a whole number of {dtype} tokens. "
            "Restore the file if it was cut short, or pass the right dtype=."
        )
    if not (named or hints.dtype) and isinstance(path, RemotePath) and path.store.remark:
        hints.suspect(
            "hidden", f"{path}: is read as uint16, since no index could be seen.{path.store.remark}"
        )
    if not named and (doubt := hints.doubts_of_width.get(path)):
        hints.suspect("sidecar", f"{path}: is read as uint16, though {doubt}. Pass dtype=.")
    if WIDTHS[dtype] > 1 and (content := lookalikes.other_content(head, size_of(path))):
        hints.suspect("content", f"{path}: is read as {dtype} tokens, but looks like {content}.")
    elif not named:
        warn_of_width(path, head, dtype, hints)
    warn_of_zeros(path, hints)
    description = Description(NAME, [TokenFile(path, dtype, [count])])
    return with_details(description, Details(width_is_guessed=not (named or hints.dtype)))


def warn_of_zeros(path: AnyPath, hints: Hints) -> None:
    """Writers that use np.memmap make the file at full size first, and then fill it in."""
    size = size_of(path)
    tail = min(size // 2, _LONGEST_TAIL)
    if tail < 256 or not isinstance(path, Path) or any(read_bytes(path, 64, size - 64)):
        return
    if not read_bytes(path, tail, size - tail).strip(b"\0"):
        hints.suspect(
            "zeros",
            f"{path}: ends in a long run of zeros, as a file does whose writer was interrupted. "
            "They are read as tokens. Write it again, or check it with `torchshards verify`.",
        )


def _is_pickled_bytes(head: bytes, size: int) -> bool:
    """Recognises a pickle of one long string of bytes.

    Its three fixed bytes could be token ids, so the length after them must also fit the file.
    """
    found = re.match(rb"\x80[\2-\5](?:[BX](....)|\x96(.{8}))", head, re.DOTALL)
    if found is None:
        return False
    return 0 < size - found.end() - int.from_bytes(found[1] or found[2], "little") <= 4


def _is_modalities(path: AnyPath, head: bytes) -> bool:
    """A Modalities file holds the data's size, the token width, the data, and then a pickle."""
    size, width = struct.unpack_from("<QI", head.ljust(12, b"\0"))
    if width not in (1, 2, 4) or size % width or not 0 < size < size_of(path) - 12:
        return False
    after = signatures.identify(read_bytes(path, 64, 12 + size))
    return after is not None and after.kind == "pickle"


def _has_sample_offsets(head: bytes, size: int) -> bool:
    """Whether the file starts with the table of offsets that samples.py describes."""
    words = np.frombuffer(head, "<u4", len(head) // 4).astype(np.int64)
    if len(words) < 3 or not 0 < 4 * (words[0] + 2) <= words[1] < size:
        return False
    offsets = words[1 : words[0] + 2]
    ends_right = offsets[-1] == size if len(offsets) > words[0] else words[1] == 4 * (words[0] + 2)
    return bool(ends_right and (np.diff(offsets) > 0).all())


def warn_of_width(path: Readable, head: bytes, dtype: str, hints: Hints) -> None:
    if likelier := likelier_dtype(head, dtype):
        hints.suspect(
            "width",
            f"{path}: is read as {dtype}, but its ids look like {likelier}. "
            f'If they are, pass dtype="{likelier}".',
        )


def likelier_dtype(head: bytes, dtype: str) -> str | None:
    """Returns a type of another width if the ids look more like that type.

    No vocabulary has 2**20 ids, so the upper 16 bits of a uint32 id are always below 16.
    """
    if len(head) < 64 or WIDTHS[dtype] == 1:
        return None
    quarters = np.frombuffer(head, "<u2", len(head) // 8 * 4).reshape(-1, 4)
    high = quarters[:, 1::2]
    low = quarters[:, 0]
    if (high.max() < 16 and _mostly(low >= 32)) or (_mostly(low > 0) and not high.any()):
        likeliest = "uint32" if quarters[:, 2:].any() else "int64"
    elif _mostly(high >= 16):
        likeliest = "uint16"
    else:
        return None
    return None if WIDTHS[likeliest] == WIDTHS[dtype] else likeliest


def _mostly(holds: NDArray[np.bool_]) -> bool:
    return bool(2 * np.count_nonzero(holds) >= holds.size)
