"""Headerless token files, as nanoGPT writes them: uint16 unless the user or the name says not."""

import numpy as np
from numpy.typing import NDArray

from torchshards.errors import DataError
from torchshards.formats.base import WIDTHS, WRITTEN_TYPES, Description, Details, Hints, TokenFile
from torchshards.formats.reading import AnyPath, Source, exists, size_of
from torchshards.storage.remote import RemotePath

NAME = "bare tokens"

# Files that would pass for bare tokens and give wrong rows.
_FOREIGN_HEADERS = {
    b"PK\x03\x04": "a ZIP header, as torch.save writes",
    b"\x28\xb5\x2f\xfd": "a zstd header",
    **dict.fromkeys((b"\x1f\x8b\x08\x08", b"\x1f\x8b\x08\x00"), "a gzip header"),
    b"MMIDIDX": "a Megatron index header",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}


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
    return describe_headerless(path, hints)


def describe_headerless(path: AnyPath, hints: Hints) -> Description:
    head = hints.head(path)
    for magic, header in _FOREIGN_HEADERS.items():
        if head.startswith(magic):
            raise DataError(
                f"{path}: starts with {header}, so it is not a bare token file. "
                "Write its tokens alone to a .bin file, for example with ndarray.tofile."
            )
    if _has_sample_offsets(head, size_of(path)):
        raise DataError(
            f"{path}: is a litdata chunk or an MDS shard, but no valid index.json lists it. "
            "Restore that."
        )
    named = next((name for name in WRITTEN_TYPES if path.name.endswith(f".{name}.bin")), None)
    dtype = named or hints.dtype or "uint16"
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
    if not named:
        warn_of_width(path, head, dtype, hints)
    return Description(
        NAME,
        [TokenFile(path, dtype, [count])],
        _details=Details(width_is_guessed=not (named or hints.dtype)),
    )


def _has_sample_offsets(head: bytes, size: int) -> bool:
    words = np.frombuffer(head, "<u4", len(head) // 4).astype(np.int64)
    if len(words) < 3 or not 0 < 4 * (words[0] + 2) <= words[1] < size:
        return False
    offsets = words[1 : words[0] + 2]
    ends_right = offsets[-1] == size if len(offsets) > words[0] else words[1] == 4 * (words[0] + 2)
    return bool(ends_right and (np.diff(offsets) > 0).all())


def warn_of_width(path: Source, head: bytes, dtype: str, hints: Hints) -> None:
    if likelier := likelier_dtype(head, dtype):
        hints.suspect(
            "width",
            f"{path}: is read as {dtype}, but its ids look like {likelier}. "
            f'If they are, pass dtype="{likelier}".',
        )


def likelier_dtype(head: bytes, dtype: str) -> str | None:
    """No vocabulary has 2**20 ids, so the upper parts of a wide id are always tiny."""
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
