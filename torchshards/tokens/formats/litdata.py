"""litdata's files, which it calls chunks. Each item is a document."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.reading import AnyPath, Readable, in_parallel, read_array, read_bytes
from torchshards.tokens.formats import masks, samples
from torchshards.tokens.formats.base import WIDTHS, Description, Hints, TokenFile, choose_column

# litdata's numbers for the integer types of torch and of NumPy.
_TYPES = {
    "tensor": {11: "uint8", 12: "int8", 13: "int16", 14: "int16", 15: "int32", 16: "int32"}
    | {17: "int64", 18: "int64", 20: "uint16"},
    "numpy": dict(
        enumerate(["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
    ),
}
_BOOL_TENSOR = "no_header_tensor:19"


@dataclass
class _FileName:
    """All that is read of the other chunks' entries when one chunk is opened by itself."""

    filename: json_files.Name


@dataclass
class _Chunk(_FileName):
    chunk_size: json_files.Count  # in items
    dim: json_files.Count | None = None  # the number of tokens, if TokensLoader wrote it


@dataclass
class _Config:
    data_format: list[str]
    data_spec: Any = None
    item_loader: Any = None
    encryption: Any = None
    compression: json_files.Name | None = None
    compression_level: Any = None


@dataclass
class _Index:
    config: _Config


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if not (listed := samples.listed_in(path, hints, "chunks", "chunk_size", _file_names)):
        return None
    index, entries = listed
    config = json_files.decode(index.path, index.content, _Index).config
    if config.encryption or config.item_loader not in ("TokensLoader", "PyTreeLoader", None):
        raise DataError(
            f"{index.path}: its chunks are encrypted, or are not litdata's own, so they cannot be "
            "read in place. Write them again with TokensLoader and no encryption."
        )
    dtypes = [_dtype_of(code) for code in config.data_format]
    names = _leaf_names(config, len(dtypes))
    usable = [name for name, dtype in zip(names, dtypes, strict=True) if dtype]
    name = choose_column(index.path, usable, names, hints.column)
    leaf = names.index(name)
    arrays = [n for n, code in zip(names, config.data_format, strict=True) if "no_header" in code]

    def token_file(chunk: _Chunk) -> TokenFile:
        file, dtype = _data_file(index.path, chunk, config, hints), str(dtypes[leaf])
        bounds = samples.sample_bounds(file, chunk.chunk_size)
        starts, stops = bounds[:-1], bounds[1:]
        # Only TokensLoader counts tokens, and only its items have no sizes in front.
        if chunk.dim is not None:
            if len(names) > 1 or chunk.dim * WIDTHS[dtype] != bounds[-1] - bounds[0]:
                raise samples.damaged(file, f"does not hold {chunk.dim:,} {dtype} tokens")
            return samples.token_file(file, dtype, starts, stops - starts, name)
        sizes: list[int | None] = [None] * len(names)
        whole = len(names) > 1 or samples.may_read_whole(file, hints)
        peek = samples.peek_into(file, whole)
        samples.find_part(file, starts[:1], stops[:1], sizes, leaf, peek)
        found = samples.find_part(file, starts, stops, sizes, leaf, peek if whole else None)

        def first_item(other: str) -> NDArray[Any] | None:
            part = names.index(other)
            part_dtype = "uint8" if config.data_format[part] == _BOOL_TENSOR else dtypes[part]
            if part_dtype is None:
                return None
            at, size = samples.find_part(file, starts[:1], stops[:1], sizes, part, peek)
            return read_array(file, part_dtype, size[0] // WIDTHS[part_dtype], int(at[0]))

        masks.check_columns(file, arrays if len(starts) else (), name, first_item, hints)
        return samples.token_file(file, dtype, *found, name)

    chunks = json_files.decode(index.path, entries, list[_Chunk])
    return Description("litdata", in_parallel(token_file, chunks))


def _file_names(index: AnyPath, entry: samples.Entry) -> list[str]:
    return [json_files.decode(index, entry, _FileName).filename]


def _dtype_of(code: str) -> str | None:
    found = re.fullmatch(r"no_header_(tensor|numpy):([0-9]{1,3})", code)
    return _TYPES[found[1]].get(int(found[2])) if found else None


def _leaf_names(config: _Config, count: int) -> list[str]:
    """Names an item's parts: by their keys if items are flat dicts, and otherwise by position."""
    try:
        keys = json.loads(json.loads(config.data_spec)[1]["context"])
        if isinstance(keys, list) and len(keys) == count:
            return [str(key) for key in keys]
    except (LookupError, TypeError, ValueError, RecursionError):
        pass
    return [str(number) for number in range(count)]


def _data_file(index: AnyPath, chunk: _Chunk, config: _Config, hints: Hints) -> Readable:
    path = json_files.listed_file(index, chunk.filename)
    if not config.compression:
        return path
    if config.compression_level in ("batch", "sample") or read_bytes(path, 4) == b"LDFZ":
        raise DataError(
            f"{path}: is compressed in parts, which cannot be read. Write it again with "
            'compression_level="chunk", or with no compression.'
        )
    # The index does not give the unpacked size, but the chunk's own last offset does.
    file = samples.compressed(path, config.compression, 2**32, hints)
    return replace(file, size=int(read_array(file, "<u4", 1, 4 * chunk.chunk_size + 4)[0]))
