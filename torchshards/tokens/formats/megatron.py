"""PREFIX.bin and PREFIX.idx, as Megatron-LM, GPT-NeoX and fairseq write them."""

import struct

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage.listing import selection
from torchshards.storage.reading import (
    AnyPath,
    beside,
    exists,
    is_file,
    is_folder,
    read_array,
    read_bytes,
    size_of,
)
from torchshards.tokens.formats import bare
from torchshards.tokens.formats.base import (
    WIDTHS,
    Description,
    Hints,
    Sequences,
    SideIndex,
    TokenFile,
)

TYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    8: "uint16",
    9: "uint32",
    10: "uint64",
}
_SAMPLE = 512
_WAY_OUT = "Restore both files, or do without the index by passing dtype= and eos_id=."


def describe(path: AnyPath, hints: Hints) -> Description | None:
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    data, index = beside(prefix, ".bin"), beside(prefix, ".idx")
    if not is_file(index) or (path not in (data, index) and _is_something_else(path)):
        return None
    head = read_bytes(index, 34)
    if head.startswith(b"TNTIDX") and not hints.dtype:
        raise DataError(
            f"{index}: is the older TNTIDX index, in which fairseq stores every id plus one. "
            "Write the data again with --dataset-impl mmap."
        )
    if not head.startswith(b"MMIDIDX"):
        return None
    code = head[17] if len(head) > 17 else 0
    try:
        name, dtype, tables = _read_header(index, head)
        count = _check(data, index, WIDTHS[dtype], tables, hints.may_check(size_of(index)))
    except DataError as error:
        # Some writers made faulty indexes. With dtype= and eos_id=, the tokens need no index.
        can_skip_index = hints.dtype and hints.separator_given
        if (
            not can_skip_index
            or WIDTHS[TYPES.get(code, str(hints.dtype))] != WIDTHS[str(hints.dtype)]
        ):
            raise
        hints.suspect("index", f"{error} It is read as bare tokens, as dtype= and eos_id= say.")
        return bare.describe_headerless(data, hints)
    _refuse_images(index, tables)
    return Description(name, [TokenFile(data, dtype, [count], ends=SideIndex(index, tables))])


def _is_something_else(prefix: AnyPath) -> bool:
    """Whether a file or folder has the prefix's exact name, and so is what the user meant.

    Training with Megatron leaves a folder of that name with only `cache` in it. That is ignored.
    """
    if is_folder(prefix):
        return [path.name for path in selection.children(prefix)] != ["cache"]
    return exists(prefix)


def _read_header(index: AnyPath, head: bytes) -> tuple[str, str, Sequences]:
    """Returns the name of the format, the token type, and where the index's tables are."""
    version, code, count, entries = struct.unpack_from("<QBQQ", head.ljust(34, b"\0"), 9)
    if version != 1 or code not in TYPES:
        raise DataError(
            f"{index}: has version {version} and type code {code}, but only version 1 with an "
            f"integer type holds token ids. {_WAY_OUT}"
        )
    size, end = size_of(index), 34 + 12 * count + 8 * entries
    if size == 26 + 12 * count:  # the same magic and version, but no document table
        return "fairseq", TYPES[code], Sequences(count, count, 26, 26 + 4 * count, 0)
    if size == end and entries <= 1 and not any(read_bytes(index, 8, 34 + 12 * count)):
        # GPT-NeoX's merge leaves the table as [0], and takes each sequence as a document.
        return "Megatron", TYPES[code], Sequences(count, count, 34, 34 + 4 * count, 0)
    # A multimodal index ends with a byte for each sequence.
    if size not in (end, end + count) or not entries:
        raise DataError(
            f"{index}: has {size:,} bytes, but its header describes {end:,}. {_WAY_OUT}"
        )
    return (
        "Megatron",
        TYPES[code],
        Sequences(count, entries - 1, 34, 34 + 4 * count, 34 + 12 * count),
    )


def _refuse_images(index: AnyPath, tables: Sequences) -> None:
    """A multimodal index ends with a byte for each sequence, which is 0 for text."""
    size = size_of(index)
    end = tables.table_at + 8 * (tables.documents + 1) if tables.table_at else size
    for start in range(end, size, 1 << 24):
        if read_array(index, "u1", min(1 << 24, size - start), start).any():
            raise DataError(
                f"{index}: is multimodal, and some of its sequences are images, not token ids. "
                "Write the text alone with Megatron's preprocess_data.py."
            )


def _check(data: AnyPath, index: AnyPath, width: int, tables: Sequences, in_full: bool) -> int:
    """Checks the index against the data, and returns the number of tokens.

    Unless `in_full`, only samples are checked here, and other entries as they are used.
    """

    def table(dtype: str, at: int, rows: range) -> NDArray[np.int64]:
        offset = at + rows.start * np.dtype(dtype).itemsize
        return read_array(index, dtype, len(rows), offset).astype(np.int64)

    def fail(fault: str) -> DataError:
        return DataError(f"{index}: disagrees with {data.name}: {fault}. {_WAY_OUT}")

    size, end = size_of(data), 0
    for rows in _rows_to_check(tables.sequences, in_full):
        lengths, starts = (
            table("<i4", tables.lengths_at, rows),
            table("<i8", tables.starts_at, rows),
        )
        ends = starts + lengths * width
        wrong = (lengths < 0) | (starts < 0) | (starts > size)
        wrong |= starts != np.append(starts[0] if rows.start else 0, ends[:-1])
        if wrong.any():
            raise fail(
                f"sequence {rows[np.argmax(wrong)]:,} does not start where the last one ends"
            )
        end = int(ends[-1])
    if end != size or size % width:
        raise fail(f"its sequences end at byte {end:,} of {size:,}")
    for rows in _rows_to_check(tables.documents + 1 if tables.table_at else 0, in_full):
        firsts = table("<i8", tables.table_at, rows)
        if (
            (firsts[1:] < firsts[:-1]).any()
            or (rows.start == 0 and firsts[0] != 0)
            or (rows.stop > tables.documents and firsts[-1] != tables.sequences)
        ):
            raise fail(f"its document table does not ascend from 0 to {tables.sequences:,}")
    return size // width


def _rows_to_check(count: int, in_full: bool) -> list[range]:
    if in_full or count <= 3 * _SAMPLE:
        return [range(count)] if count else []
    return [range(start, start + _SAMPLE) for start in (0, count // 2, count - _SAMPLE)]
