"""Mosaic Streaming's MDS. Each sample is a document."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.listing.splits import two_splits
from torchshards.storage.reading import (
    AnyPath,
    Readable,
    exists,
    in_parallel,
    read_array,
    read_bytes,
)
from torchshards.tokens.formats import bare, masks, samples
from torchshards.tokens.formats.base import (
    WIDTHS,
    Description,
    Details,
    Hints,
    TokenFile,
    choose_column,
    integer_type,
    with_columns,
    with_details,
)
from torchshards.tokens.formats.mds_columns import SampleColumns
from torchshards.tokens.formats.samples import Numbers, Peek

_MAY_HOLD_MANY = re.compile("bytes|ndarray|json|pkl|list")
_TOKEN_ENCODING = re.compile(r"bytes|ndarray(?::(u?int(?:8|16|32|64))(:[0-9, ]+)?)?")


@dataclass
class _File:
    basename: json_files.Name


@dataclass
class _FileNames:
    """All that is read of the other shards' entries when one shard is opened by itself."""

    raw_data: _File | None = None
    zip_data: _File | None = None


@dataclass
class _RawFile(_File):
    bytes: json_files.Count | None = None
    hashes: dict[str, str] | None = None


@dataclass
class _Entry:
    """What index.json says of a shard in any of Mosaic's formats, including those for text."""

    format: str
    samples: json_files.Count
    raw_data: _RawFile
    zip_data: _File | None = None
    compression: json_files.Name | None = None


@dataclass
class _Columns:
    """What index.json also says of a shard in the MDS format."""

    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[json_files.Uint32 | None]  # None where the size varies


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if not (listed := samples.listed_in(path, hints, "shards", "raw_data", _file_names)):
        return None
    index, entries = listed
    is_version_2 = index.content.get("version") == 2
    shards = json_files.decode(index.path, entries, list[_Entry]) if is_version_2 else []
    if not is_version_2 or any(shard.format != "mds" for shard in shards):
        raise DataError(
            f"{index.path}: is not MDS of version 2. If it is text, run `torchshards prepare`."
        )
    if clash := two_splits([shard.raw_data.basename for shard in shards]):
        raise DataError(
            f"{index.path}: lists both training and held-out data ({clash}). Open one split."
        )
    filled = [
        (shard, json_files.decode(index.path, entry, _Columns))
        for shard, entry in zip(shards, entries, strict=True)
        if shard.samples
    ]
    files = in_parallel(lambda pair: _token_file(index.path, *pair, hints), filled)
    stated = [(f.source, _checksum(shard)) for f, (shard, _) in zip(files, filled, strict=True)]
    # Compressed shards are left out, since each is checked whenever it is unpacked.
    raw = [(path, *known) for path, known in stated if known and isinstance(path, AnyPath)]
    has_all = all(known for _, known in stated)
    return with_details(Description("MDS", files), Details(checksums=raw if has_all else None))


def _checksum(shard: _Entry) -> tuple[str, str] | None:
    """Returns hashlib's name for an algorithm, and the digest of the uncompressed shard."""
    hashes = shard.raw_data.hashes or {}
    return next(((n, hashes[n]) for n in ("sha1", "md5", "sha256") if n in hashes), None)


def _file_names(index: AnyPath, entry: samples.Entry) -> list[str]:
    shard = json_files.decode(index, entry, _FileNames)
    return [file.basename for file in (shard.raw_data, shard.zip_data) if file]


def _data_file(index: AnyPath, shard: _Entry, hints: Hints) -> Readable:
    """The compressed file if it is there. Mosaic's reader may have left only the unpacked one."""
    raw, zipped = shard.raw_data, shard.zip_data
    if shard.compression and zipped:
        packed = json_files.listed_file(index, zipped.basename)
        if exists(packed):
            if raw.bytes is None:
                raise DataError(f'{index}: "bytes" is missing for {raw.basename}. Correct it.')
            file = samples.compressed(packed, shard.compression, raw.bytes, hints)
            return replace(file, checksum=_checksum(shard))
    return json_files.listed_file(index, raw.basename)


def _token_file(index: AnyPath, shard: _Entry, columns: _Columns, hints: Hints) -> TokenFile:
    names, encodings, sizes = columns.column_names, columns.column_encodings, columns.column_sizes
    if not len(names) == len(encodings) == len(sizes):
        raise samples.damaged(index, "its lists of columns differ in length")
    usable = [
        name for name, code in zip(names, encodings, strict=True) if _TOKEN_ENCODING.fullmatch(code)
    ]
    name = choose_column(index, usable, names, hints.column)
    file, column = _data_file(index, shard, hints), names.index(name)
    bounds = samples.sample_bounds(file, shard.samples)

    def locate(
        chosen: slice, peek: Peek | None, dtype: str | None = None
    ) -> tuple[str, Numbers, Numbers]:
        found = samples.find_part(
            file, bounds[:-1][chosen], bounds[1:][chosen], sizes, column, peek
        )
        return _skip_array_headers(file, encodings[column], *found, peek, dtype, hints)

    # Reading every sample's header means reading the whole shard. Where the headers follow from the
    # offsets, only those of the first and the last sample are read, as a check. In a compressed
    # shard, it is the first alone, since reaching the last would unpack them all.
    if (
        sizes.count(None) > 1
        or encodings[column] == "ndarray"
        or samples.may_read_whole(file, hints)
    ):
        found = locate(slice(None), samples.peek_into(file, whole=True))
    else:
        first_and_last = slice(None, None, max(1, len(bounds) - 2))
        edges = first_and_last if isinstance(file, AnyPath) else slice(1)
        dtype, starts, _ = locate(edges, samples.peek_into(file, whole=False))
        found = locate(slice(None), None, dtype)
        if (found[1][edges] != starts).any():
            found = locate(slice(None), samples.peek_into(file, whole=True))

    def first_sample(other: str) -> NDArray[Any] | None:
        part, peek = names.index(other), samples.peek_into(file, whole=False)
        if other not in usable:
            return None
        first = samples.find_part(file, bounds[:1], bounds[1:2], sizes, part, peek)
        if encodings[part] == "bytes":  # A mask has a value for each token, which gives its width.
            count, size_in_all = int(found[2][0]) // WIDTHS[found[0]], int(first[1][0])
            width = next((each for each in (1, 2, 4, 8) if each * count == size_in_all), None)
            return read_array(file, f"<i{width}", count, int(first[0][0])) if width else None
        try:
            dtype, at, size = _skip_array_headers(file, encodings[part], *first, peek, None, hints)
        except DataError:  # a column that is not read need not hold flat arrays of integers
            return None
        return read_array(file, dtype, size[0] // WIDTHS[dtype], int(at[0]))

    arrays = [n for n, code in zip(names, encodings, strict=True) if _MAY_HOLD_MANY.match(code)]
    masks.check_columns(file, arrays, name, first_sample, hints)
    others = SampleColumns(file, shard.samples, names, encodings, sizes, name)
    return with_columns(samples.token_file(file, *found, name), [others])


def _skip_array_headers(
    file: Readable,
    encoding: str,
    starts: Numbers,
    sizes: Numbers,
    peek: Peek | None,
    dtype: str | None,
    hints: Hints,
) -> tuple[str, Numbers, Numbers]:
    """Returns the token type, and the offsets and sizes of the ids without each array's header.

    That header holds whatever `encoding` leaves open: the type, the shape, or both. Without `peek`,
    `dtype` must be given, and each header's size is worked out from its sample's size.
    """
    if encoding == "bytes":
        return dtype or _dtype_of_bytes(file, int(starts[0]), int(sizes[0]), hints), starts, sizes
    _, *stated = encoding.split(":")
    if len(stated) == 2:
        return stated[0], starts, sizes
    if stated:
        dtype = stated[0]
    elif peek:
        codes = np.unique(peek(starts, 1)).tolist()
        if len(codes) > 1 or codes[0] & ~1 not in (8, 16, 32, 64):
            raise samples.damaged(file, "its arrays are not all of one integer type")
        dtype, starts, sizes = (
            integer_type(codes[0] // 8, bool(codes[0] & 1)),
            starts + 1,
            sizes - 1,
        )

    # The shape is one byte, with the number of dimensions and the width of their lengths, and then
    # the length in as few bytes as hold it.
    assert dtype
    width = WIDTHS[dtype]
    if peek is None:
        header_sizes = 2 + (sizes - 2 >= 256 * width) + 2 * (sizes - 3 >= 65536 * width)
    else:
        shape_codes = peek(starts, 1)
        if ((shape_codes < 4) | (shape_codes > 6)).any():
            raise DataError(
                f"{file}: holds arrays that are not flat. Write them with one dimension."
            )
        header_sizes = 1 + (1 << shape_codes - 4)
        for header_size in np.unique(header_sizes).tolist():
            these = header_sizes == header_size
            if (
                peek(starts[these] + 1, header_size - 1) * width != sizes[these] - header_size
            ).any():
                raise samples.damaged(file, "an array's length disagrees with its sample's size")
    if (sizes < header_sizes).any():
        raise samples.damaged(file, "a sample is too short to hold an array")
    return dtype, starts + header_sizes, sizes - header_sizes


def _dtype_of_bytes(file: Readable, start: int, size: int, hints: Hints) -> str:
    if not hints.dtype:
        raise DataError(
            f'{file}: its column of bytes does not say their type. Pass dtype=, which is "int64" '
            "for llm-foundry's data."
        )
    bare.warn_of_width(file, read_bytes(file, min(size, 4096), start), hints.dtype, hints)
    return hints.dtype
