"""The file structure that MDS shards and litdata chunks share.

A file holds a uint32 count N, then N + 1 uint32 offsets, then N samples. A sample has one part for
each column. It starts with a uint32 size for each part of variable size, and then has its parts.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage import codecs
from torchshards.storage.json_files import JsonFile
from torchshards.storage.pieces.compressed import Compressed
from torchshards.storage.reading import AnyPath, Readable, read_array, size_of
from torchshards.tokens.formats.base import WIDTHS, Hints, TokenFile, file_of_documents

Numbers = NDArray[np.int64]
# Reads an unsigned integer of the given width at each of the given offsets.
Peek = Callable[[Numbers, int], Numbers]
Entry = Any  # what index.json says of one file, not yet checked against a schema
_TELLTALES = ("column_encodings", "chunk_bytes")  # keys near the start of either tool's index.json


def listed_in(
    path: AnyPath,
    hints: Hints,
    key: str,
    entry_key: str,
    file_names: Callable[[AnyPath, Entry], list[str]],
) -> tuple[JsonFile, list[Entry]] | None:
    """Finds the index.json for `path`, and its entries: all for a folder, or one for a file.

    Args:
        key: the key under which the index lists its files.
        entry_key: a key that only this tool's entries have.
        file_names: takes the index's path and an entry, and returns the names of the entry's files.
    """

    def is_ours(index: JsonFile) -> bool:
        entries = index.content.get(key)
        first = entries[0] if isinstance(entries, list) and entries else None
        return isinstance(first, dict) and entry_key in first

    if (index := hints.side_json(path, "index.json", *_TELLTALES)) and is_ours(index):
        return index, index.content[key]
    index = hints.side_json(path.parent, "index.json", *_TELLTALES) if hints.is_file(path) else None
    if not index or not is_ours(index):
        return None
    by_name = hints.once(
        (index.path, key),
        lambda: {
            name: entry for entry in index.content[key] for name in file_names(index.path, entry)
        },
    )
    return (index, [by_name[path.name]]) if path.name in by_name else None


def compressed(path: AnyPath, codec: str, size: int, hints: Hints) -> Compressed:
    if (name := codec.partition(":")[0]) not in codecs.NAMES:
        raise DataError(
            f"{path}: is compressed with {codec:.30}, but only {', '.join(codecs.NAMES)} can be "
            "unpacked. Write it again with one of those, or with none."
        )
    size_of(path)  # raises an error if the file is missing
    return Compressed(path, name, size, hints.cache)


def damaged(file: Readable, fault: str) -> DataError:
    return DataError(f"{file}: {fault}. Restore it and its index.json.")


def sample_bounds(file: Readable, count: int) -> Numbers:
    """Returns the checked offsets at which the samples start, and at which the last one ends."""
    table = read_array(file, "<u4", count + 2).astype(np.int64)
    bounds = table[1:]
    if table[0] != count or bounds[0] < 4 * (count + 2) or (bounds[1:] < bounds[:-1]).any():
        raise damaged(file, f"its offsets are not those of {count:,} samples")
    if bounds[-1] != size_of(file):
        raise damaged(file, f"has {size_of(file):,} bytes, but its samples end at {bounds[-1]:,}")
    return bounds


def peek_into(file: Readable, whole: bool) -> Peek:
    """Returns a `Peek`. With `whole`, the file is read once; otherwise each offset is one read."""
    data = read_array(file, "u1", size_of(file)) if whole else None

    def peek(offsets: Numbers, width: int) -> Numbers:
        if len(offsets) and (offsets.min() < 0 or offsets.max() + width > size_of(file)):
            raise damaged(file, "a sample runs past its end")
        if data is None:
            return np.array(
                [read_array(file, f"<u{width}", 1, int(at))[0] for at in offsets], np.int64
            )
        return np.array(
            data[offsets[:, None] + np.arange(width)].view(f"<u{width}")[:, 0], np.int64
        )

    return peek


def find_part(
    file: Readable,
    starts: Numbers,
    stops: Numbers,
    sizes: list[int | None],
    part: int,
    peek: Peek | None,
) -> tuple[Numbers, Numbers]:
    """Returns the offset and the size in bytes of part number `part` in each sample.

    `sizes` has each part's fixed size, or None if it varies. If only one part varies, `peek` may be
    None, since that part's size then follows from the size of the sample.
    """
    header, fixed = 4 * sizes.count(None), sum(filter(None, sizes))
    found, place = [], starts
    for size in sizes:
        if size is None:
            found.append(peek(place, 4) if peek else stops - starts - header - fixed)
            place = place + 4
        else:
            found.append(np.full(len(starts), size))
    if (place + sum(found) != stops).any() or any((size < 0).any() for size in found):
        raise damaged(file, "the sizes in a sample do not add up")
    return place + sum(found[:part]), found[part]


def token_file(
    file: Readable, dtype: str, starts: Numbers, sizes: Numbers, column: str
) -> TokenFile:
    lengths, excess = np.divmod(sizes, WIDTHS[dtype])
    if excess.any():
        raise DataError(
            f"{file}: sample {np.argmax(excess > 0):,} is not a whole number of {dtype} tokens. "
            "Check dtype= and column=, or restore the file."
        )
    return file_of_documents(file, dtype, lengths, starts, lengths, column)


def may_read_whole(file: Readable, hints: Hints) -> bool:
    return isinstance(file, Path) and hints.may_check(size_of(file))
