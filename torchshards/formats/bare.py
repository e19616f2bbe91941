"""Headerless token files, as nanoGPT writes them: uint16 unless the user or the name says not."""

from pathlib import Path

import numpy as np

from torchshards.errors import DataError
from torchshards.formats.base import WIDTHS, Description, Hints, TokenFile, read_bytes, size_of

NAME = "bare tokens"

# Files that would pass for bare tokens and give wrong rows.
_FOREIGN_HEADERS = {
    **{
        magic.to_bytes(4, "little"): "an llm.c header"
        for magic in (20240520, 20240801, 20240522, 20240326, 20240328)
    },
    b"\x93NUMPY": "a NumPy header",
    b"PK\x03\x04": "a ZIP header, as torch.save writes",
    b"\x28\xb5\x2f\xfd": "a zstd header",
    **dict.fromkeys((b"\x1f\x8b\x08\x08", b"\x1f\x8b\x08\x00"), "a gzip header"),
    b"MMIDIDX": "a Megatron index header",
}


def describe(path: Path, hints: Hints) -> Description | None:
    if not path.is_file() or path.suffix == ".json" or not (hints.dtype or path.suffix == ".bin"):
        return None
    if path.suffix in (".idx", ".ends", ".index", ".sha256"):
        raise DataError(f"{path}: is an index, not tokens. Name the token files alone, as *.bin.")
    head = read_bytes(path, 4096)
    for magic, header in _FOREIGN_HEADERS.items():
        if head.startswith(magic):
            raise DataError(
                f"{path}: starts with {header}, so it is not a bare token file. "
                "Write its tokens alone to a .bin file, for example with ndarray.tofile."
            )
    if not hints.dtype and path.with_suffix(".idx").exists():
        raise DataError(
            f"{path}: its token type is in {path.with_suffix('.idx').name}, which is not read. "
            'Pass dtype="uint16" or dtype="uint32" to read the tokens without that index.'
        )
    named = next((name for name in WIDTHS if path.name.endswith(f".{name}.bin")), None)
    dtype = named or hints.dtype or "uint16"
    count, excess = divmod(size_of(path), WIDTHS[dtype])
    if excess:
        raise DataError(
            f"{path}: its {size_of(path):,} bytes are not a whole number of {dtype} tokens. "
            "Restore the file if it was cut short, or pass the right dtype=."
        )
    likelier = None if named else _likelier_dtype(head, dtype)
    return Description(
        NAME,
        [TokenFile(path, dtype, [count])],
        suspicion=likelier
        and f"{path}: is read as {dtype}, but its ids look like {likelier}. "
        f'If they are, pass dtype="{likelier}".',
    )


def _likelier_dtype(head: bytes, dtype: str) -> str | None:
    pairs = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2)
    if len(pairs) < 16:
        return None
    low, high = pairs.T
    # No vocabulary has 2**20 ids, so the high half of a uint32 id is always tiny.
    if dtype == "uint16":
        return "uint32" if high.max() < 16 and np.median(low) >= 32 else None
    return "uint16" if np.median(high) >= 16 else None
