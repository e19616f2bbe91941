"""llm.c and modded-nanogpt: a header of 256 int32, then tokens."""

import struct

from torchshards.common.errors import DataError
from torchshards.storage.reading import AnyPath, size_of
from torchshards.tokens.formats.base import WIDTHS, Description, Hints, TokenFile

_HEADER_BYTES = 1024
# By magic number: the version and type of token files, and what llm.c's other files are.
_KINDS = {20240520: (1, "uint16"), 20240801: (7, "uint32")}
_OTHERS = {20240522: "an evaluation set", 20240328: "a tokenizer"}
_OTHERS |= dict.fromkeys((20240326, 20240803), "a model")


def describe(path: AnyPath, hints: Hints) -> Description | None:
    head = hints.head(path)
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if any(head[_HEADER_BYTES // 2 : _HEADER_BYTES]) and not 0 < version < 16:
        return None  # bare tokens, even if the first two ids spell a magic number
    if magic in _OTHERS:
        raise DataError(
            f"{path}: is {_OTHERS[magic]} of llm.c, not tokens. Leave it out with a glob."
        )
    if magic not in _KINDS:
        is_padded = count > 0 and not any(head[64:_HEADER_BYTES])
        if is_padded and size_of(path) - _HEADER_BYTES in (2 * count, 4 * count):
            raise DataError(
                f"{path}: has a header like llm.c's, but with the unknown magic number {magic}. "
                f"Copy its tokens, from byte {_HEADER_BYTES:,}, to a .bin file, or pass format=."
            )
        return None
    known_version, dtype = _KINDS[magic]
    size = _HEADER_BYTES + count * WIDTHS[dtype]
    if version != known_version or size != size_of(path) or count < 0:
        raise DataError(
            f"{path}: its llm.c header gives version {version} and {size:,} bytes, but it should "
            f"be version {known_version} and the file has {size_of(path):,}. Restore the file."
        )
    # The separator comes first, but its id is not recorded.
    return Description("llm.c", [TokenFile(path, dtype, [count], [_HEADER_BYTES])], eos_first=True)
