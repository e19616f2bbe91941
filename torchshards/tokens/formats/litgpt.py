"""The packed files of lit-gpt, lit-llama and TinyLlama: a header of 24 bytes, then tokens."""

import struct

from torchshards.common.errors import DataError
from torchshards.storage.reading import AnyPath, size_of
from torchshards.tokens.formats.base import WIDTHS, Description, Hints, TokenFile
from torchshards.tokens.formats.megatron import TYPES

_HEADER = struct.Struct("<7sQBQ")


def describe(path: AnyPath, hints: Hints) -> Description | None:
    magic, version, code, count = _HEADER.unpack_from(hints.head(path).ljust(_HEADER.size, b"\0"))
    if magic != b"LITPKDS":
        return None
    if version != 1 or code not in TYPES:
        raise DataError(
            f"{path}: its lit-gpt header has version {version} and type code {code}, but only "
            "version 1 with an integer type holds token ids. Restore the file."
        )
    if (size := _HEADER.size + count * WIDTHS[TYPES[code]]) != size_of(path):
        raise DataError(
            f"{path}: has {size_of(path):,} bytes, but its lit-gpt header describes {size:,}. "
            "Restore the file."
        )
    return Description("lit-gpt", [TokenFile(path, TYPES[code], [count], [_HEADER.size])])
