"""Mosaic Streaming's MDS. Each sample is a document."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage.listing.splits import two_splits
from torchshards.storage.reading import (
    AnyPath,
    Json,
    Source,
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
)
from torchshards.tokens.formats.samples import Numbers, Peek

_ARRAY = re.compile("bytes|ndarray")
_TOKEN_ENCODING = re.compile(r"bytes|ndarray(?::(u?int(?:8|16|32|64))(:[0-9, ]+)?)?")


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if not (listed := samples.listed_in(path, hints, "shards", "raw_data", _file_names)):
        return None
    index, shards = listed
    if index.raw.get("version") != 2 or any(shard.text("format") != "mds" for shard in shards):
        raise DataError(
            f"{index.path}: is not MDS of version 2. If it is text, run `torchshards prepare`."
        )
    if clash := two_splits([shard.child("raw_data").text("basename") for shard in shards]):
        raise DataError(
            f"{index.path}: lists both training and held-out data ({clash}). Open one split."
        )
    shards = [shard for shard in shards if shard.count("samples")]
    files = in_parallel(lambda shard: _token_file(shard, hints), shards)
    stated = [(file.source, _checksum(shard)) for file, shard in zip(files, shards, strict=True)]
    # A compressed shard is checked whenever it is unpacked.
    raw = [(path, *known) for path, known in stated if known and isinstance(path, AnyPath)]
    has_all = all(known for _, known in stated)
    return Description("MDS", files, _details=Details(checksums=raw if has_all else None))


def _checksum(shard: Json) -> tuple[str, str] | None:
    raw = shard.child("raw_data")
    hashes = raw.child("hashes") if raw.raw.get("hashes") else None
    known = [name for name in ("sha1", "md5", "sha256") if hashes and name in hashes.raw]
    return (known[0], hashes.text(known[0])) if hashes and known else None


def _file_names(shard: Json) -> list[str]:
    return [
        shard.child(key).text("basename") for key in ("raw_data", "zip_data") if shard.raw.get(key)
    ]


def _source(shard: Json, hints: Hints) -> Source:
    raw = shard.child("raw_data")
    if not shard.raw.get("compression") or not exists(
        packed := shard.child("zip_data").file("basename")
    ):
        return raw.file("basename")
    source = samples.compressed(packed, shard.text("compression"), raw.count("bytes"), hints)
    return replace(source, checksum=_checksum(shard))


def _token_file(shard: Json, hints: Hints) -> TokenFile:
    names, encodings = shard.texts("column_names"), shard.texts("column_encodings")
    sizes = shard.optional_counts("column_sizes")
    if not len(names) == len(encodings) == len(sizes):
        raise samples.damaged(shard.path, "its lists of columns differ in length")
    usable = [
        name for name, code in zip(names, encodings, strict=True) if _TOKEN_ENCODING.fullmatch(code)
    ]
    name = choose_column(shard.path, usable, names, hints.column)
    source, column = _source(shard, hints), names.index(name)
    bounds = samples.sample_bounds(source, shard.count("samples"))

    def locate(chosen: slice, peek: Peek | None, dtype: str = "") -> tuple[str, Numbers, Numbers]:
        found = samples.find_part(
            source, bounds[:-1][chosen], bounds[1:][chosen], sizes, column, peek
        )
        return _without_prefix(source, encodings[column], *found, peek, dtype, hints)

    # Reading each sample's own header means reading the shard, so it is avoided where they follow
    # from the offsets. Then the first and the last are looked at.
    if (
        sizes.count(None) > 1
        or encodings[column] == "ndarray"
        or samples.may_read_whole(source, hints)
    ):
        found = locate(slice(None), samples.peek_into(source, whole=True))
    else:
        edges = slice(
            None, None, max(1, len(bounds) - 2) if isinstance(source, AnyPath) else len(bounds)
        )
        dtype, starts, _ = locate(edges, samples.peek_into(source, whole=False))
        found = locate(slice(None), None, dtype)
        if (found[1][edges] != starts).any():
            found = locate(slice(None), samples.peek_into(source, whole=True))

    def first_sample(other: str) -> NDArray[Any] | None:
        part, peek = names.index(other), samples.peek_into(source, whole=False)
        if other not in usable or encodings[part] == "bytes":
            return None
        first = samples.find_part(source, bounds[:1], bounds[1:2], sizes, part, peek)
        try:
            dtype, at, size = _without_prefix(source, encodings[part], *first, peek, "", hints)
        except DataError:  # not flat integers, which is no fault in a column that is not read
            return None
        return read_array(source, dtype, size[0] // WIDTHS[dtype], int(at[0]))

    arrays = [other for other, code in zip(names, encodings, strict=True) if _ARRAY.match(code)]
    masks.check_columns(source, arrays, name, first_sample, hints)
    return samples.token_file(source, *found, name)


def _without_prefix(
    source: Source,
    encoding: str,
    starts: Numbers,
    sizes: Numbers,
    peek: Peek | None,
    dtype: str,
    hints: Hints,
) -> tuple[str, Numbers, Numbers]:
    if encoding == "bytes":
        return dtype or _dtype_of_bytes(source, int(starts[0]), int(sizes[0]), hints), starts, sizes
    _, *stated = encoding.split(":")
    if len(stated) == 2:
        return stated[0], starts, sizes
    if stated:
        dtype = stated[0]
    elif peek:
        codes = np.unique(peek(starts, 1)).tolist()
        if len(codes) > 1 or codes[0] & ~1 not in (8, 16, 32, 64):
            raise samples.damaged(source, "its arrays are not all of one integer type")
        dtype, starts, sizes = (
            integer_type(codes[0] // 8, bool(codes[0] & 1)),
            starts + 1,
            sizes - 1,
        )

    # Then a byte for the shape's layout, and the length in as few bytes as hold it.
    width = WIDTHS[dtype]
    if peek is None:
        prefixes = 2 + (sizes - 2 >= 256 * width) + 2 * (sizes - 3 >= 65536 * width)
    else:
        layouts = peek(starts, 1)
        if ((layouts < 4) | (layouts > 6)).any():
            raise DataError(
                f"{source}: holds arrays that are not flat. Write them with one dimension."
            )
        prefixes = 1 + (1 << layouts - 4)
        for prefix in np.unique(prefixes).tolist():
            these = prefixes == prefix
            if (peek(starts[these] + 1, prefix - 1) * width != sizes[these] - prefix).any():
                raise samples.damaged(source, "an array's length disagrees with its sample's size")
    if (sizes < prefixes).any():
        raise samples.damaged(source, "a sample is too short to hold an array")
    return dtype, starts + prefixes, sizes - prefixes


def _dtype_of_bytes(source: Source, start: int, size: int, hints: Hints) -> str:
    if not hints.dtype:
        raise DataError(
            f'{source}: its column of bytes does not say their type. Pass dtype=, which is "int64" '
            "for llm-foundry's data."
        )
    bare.warn_of_width(source, read_bytes(source, min(size, 4096), start), hints.dtype, hints)
    return hints.dtype
