"""NumPy's .npy files. The rows of a matrix are read end to end, and are not documents."""

import ast
import math
import re
from typing import NamedTuple

from torchshards.common.errors import DataError
from torchshards.storage.reading import AnyPath, size_of
from torchshards.tokens.formats.base import Description, Hints, TokenFile, integer_type

MAGIC = b"\x93NUMPY"


class Header(NamedTuple):
    code: str  # of the type, such as "<u2"
    items: int
    by_columns: bool
    end: int


def read_header(path: AnyPath, head: bytes) -> Header:
    start = 10 if head[6:7] == b"\1" else 12
    end = start + int.from_bytes(head[8:start], "little")
    try:
        if head[6] > 3 or end > len(head):
            raise ValueError
        header = ast.literal_eval(head[start:end].decode("latin-1"))
        code, shape = str(header["descr"]), tuple(header["shape"])
        by_columns = header["fortran_order"] and sum(size > 1 for size in shape) > 1
        if not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError
    except (ValueError, SyntaxError, TypeError, LookupError, MemoryError, RecursionError):
        raise DataError(f"{path}: its NumPy header is damaged. Restore the file.") from None
    return Header(code, math.prod(shape), by_columns, end)


def describe(path: AnyPath, hints: Hints) -> Description | None:
    head = hints.head(path)
    if not head.startswith(MAGIC):
        return None
    code, count, by_columns, end = read_header(path, head)
    found = re.fullmatch(r"[<|]([iu])([1248])", code)
    if not found or by_columns:
        raise DataError(
            f"{path}: holds {code:.60} in {'Fortran' if by_columns else 'C'} order, but tokens "
            'must be little-endian integers in C order. Save array.astype("<u4", order="C").'
        )
    width = int(found[2])
    if size_of(path) != end + count * width:
        raise DataError(
            f"{path}: has {size_of(path):,} bytes, but its header describes "
            f"{end + count * width:,}. Restore the file."
        )
    dtype = integer_type(width, signed=found[1] == "i")
    return Description("NumPy", [TokenFile(path, dtype, [count], [end])])
