"""Encodes and decodes the records of the append log.

docs/formats.md and csrc/records/record.h describe the bytes.
"""

import math
import struct
import sys
from collections.abc import Iterable, Mapping
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchshards import _C
from torchshards.storage.codecs import zstd
from torchshards.storage.pieces.decoded import USUAL_DECODED_BYTES, most_decoded
from torchshards.tokens.formats.base import WIDTHS

Record = dict[str, Any]
Fields = list[tuple[str, int, str, tuple[int, ...] | None, NDArray[Any]]]

ALIGNMENT, HEADER_BYTES = 64, 32
MOST_DIMENSIONS = 64  # NumPy's limit, and fields are read through NumPy
_MOST_EMPTY_LISTS = 1 << 20  # They take no room in a record, but do as Python objects.
_UNPACK_STEP = 4 << 20
# These names are stored in records. A frozen cache in the tests fails if torch renames one.
_TORCH_TYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_TORCH_NAMES = {dtype: name for name, dtype in _TORCH_TYPES.items()}
# Complex tensors may be lazily conjugated, and quantized ones have scales apart from their bytes.
_PLAIN_TYPES = {
    dtype: (name, dtype.itemsize)
    for dtype, name in _TORCH_NAMES.items()
    if not dtype.is_complex and not name.startswith(("qint", "quint"))
}
# The types that NumPy and torch share. Values of any other type are read as bytes.
SHARED_TYPES = {
    name: np.dtype(name)
    for name in (*WIDTHS, "bool", "float16", "float32", "float64", "complex64", "complex128")
}
_NUMBER_STRUCTS = {float: ("float64", struct.Struct("<d")), bool: ("bool", struct.Struct("?"))}
_NUMBERS = (int, float, complex, np.number, np.bool_)
_SCALAR_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Kind(IntEnum):
    """The kind of a field's value. These numbers are stored in records, so they never change."""

    TENSOR = 0
    ARRAY = 1
    SCALAR = 2
    TEXT = 3
    BYTES = 4
    NUMPY_SCALAR = 5
    LIST = 6


class TooLargeError(ValueError):
    """A compressed record would unpack to more than is allowed."""

    def __init__(self, stored: int, size: int) -> None:
        super().__init__(
            f"would unpack from {stored:,} bytes to {size:,}. If that is right, open the cache "
            f"with max_unpacked_bytes={size}"
        )


def is_too_large(stored: int, size: int, allowed: int = USUAL_DECODED_BYTES) -> bool:
    """Whether `stored` bytes that unpack to `size` are taken for a decompression bomb."""
    return size > most_decoded(stored, allowed)


# Plain ints are faster to compare.
_TENSOR, _ARRAY, _SCALAR, _TEXT, _BYTES, _, _LIST = map(int, Kind)
_checked_names: set[str] = set()  # field names that `check_record` has already accepted


class Field(NamedTuple):
    kind: Kind
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    data: Any  # a contiguous buffer of bytes


def check_record(record: Any) -> None:
    if not isinstance(record, Mapping):
        raise TypeError(
            f"a record is a dict of tensors, arrays, lists, scalars and strings, not {record!r:.60}"
        )
    for name in record:
        if not isinstance(name, str) or "\0" in name or len(name) > 1024:
            raise TypeError(f"a field's name must be a short string with no NUL, not {name!r:.60}")
    if len(record) >= 2**16:
        raise ValueError("a record has at most 65,535 fields")


def field_of(name: str, value: Any) -> Field:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            raise TypeError(f"field {name!r}: only plain, dense tensors can be stored")
        if value.dim() > MOST_DIMENSIONS:
            raise ValueError(f"field {name!r}: has over {MOST_DIMENSIONS} dimensions. Reshape it.")
        if value.numel() and not value.untyped_storage().nbytes():
            raise TypeError(f"field {name!r}: this tensor's memory has been freed")
        flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        if flat.stride(0) != 1:  # contiguous() leaves the stride of a single element alone
            flat = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
        data = flat.view(torch.uint8).numpy()
        return Field(
            Kind.TENSOR, _TORCH_NAMES[value.dtype], value.element_size(), value.shape, data
        )
    if isinstance(value, str | bytes):
        text = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        return Field(
            Kind.TEXT if isinstance(value, str) else Kind.BYTES, "uint8", 1, (len(text),), text
        )
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
        kind, array = (
            Kind.ARRAY if isinstance(value, np.ndarray) else Kind.NUMPY_SCALAR,
            np.asarray(value),
        )
    elif isinstance(value, list):
        kind, array = Kind.LIST, _list_as_array(name, value)
    elif dtype := next((d for t, d in _SCALAR_TYPES.items() if isinstance(value, t)), None):
        if dtype == "int64" and not -(2**63) <= value < 2**63:
            raise ValueError(f"field {name!r}: {value} does not fit in int64")
        kind, array = Kind.SCALAR, np.asarray(value, dtype)
    else:
        raise TypeError(
            f"field {name!r}: a {type(value).__name__} cannot be stored. Use a tensor, a NumPy "
            "array, a list, a number, a string or bytes."
        )
    if array.dtype.kind not in "biufcmMSU" or array.dtype.char in "gG" or not array.itemsize:
        raise TypeError(f"field {name!r}: arrays of {array.dtype} cannot be stored")
    # torch's name is stored where there is one, so that arrays and tensors can share a batch.
    stored = (
        array.dtype.name
        if array.dtype.kind in "biufc" and array.dtype.isnative
        else array.dtype.str
    )
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return Field(kind, stored, array.itemsize, array.shape, data)


def _list_as_array(name: str, value: list[Any]) -> NDArray[Any]:
    """Refuses a list that would not come back equal to itself."""
    items = value
    for _ in range(MOST_DIMENSIONS - 1):
        if set(map(type, items)) != {list} or len(set(map(len, items))) > 1:
            break
        items = list(chain.from_iterable(items))
    types = set(map(type, items))
    are_texts = all(issubclass(each, str) for each in types)
    if not (are_texts or all(issubclass(each, _NUMBERS) for each in types)):
        raise TypeError(
            f"field {name!r}: a list must hold only numbers, only strings, or such lists of one "
            "length. Stack or pad its items, or give each a field of its own."
        )
    array = np.array(value)
    if _has_too_many_empty_lists(array):
        raise ValueError(f"field {name!r}: has over {_MOST_EMPTY_LISTS:,} empty lists")
    # NumPy drops NULs from the end of a string, and rounds a large integer beside a float.
    if (are_texts or len(types) > 1 or array.dtype.kind not in "bi") and any(
        stored != given and given == given  # NaN is not equal to itself.
        for stored, given in zip(array.ravel().tolist(), items, strict=True)
    ):
        raise ValueError(f"field {name!r}: this list cannot be stored exactly. Use a NumPy array.")
    return array


def _has_too_many_empty_lists(array: NDArray[Any]) -> bool:
    return not array.size and math.prod(filter(None, array.shape)) > _MOST_EMPTY_LISTS


def encode(key: int, record: Mapping[str, Any], level: int | None = None) -> bytes:
    """Returns the record's bytes, compressed with zstd at `level` unless that is None."""
    if type(record) is not dict or not _checked_names.issuperset(record):
        check_record(record)
        if len(_checked_names) < 1024:
            _checked_names.update(record)
    fields: list[Any] = []
    for name, value in record.items():
        label, kind = name.encode("utf-8", "surrogatepass"), type(value)
        # The usual cases skip `field_of`, since each call into torch or NumPy costs microseconds.
        if kind is torch.Tensor and (plain := _in_plain_memory(value)):
            fields.append((label, _TENSOR, *plain))
        elif number := _NUMBER_STRUCTS.get(kind):
            fields.append((label, _SCALAR, number[0], number[1].size, (), number[1].pack(value)))
        else:
            fields.append((label, *field_of(name, value)))
    data = _C.encode_record(key, fields)
    if level is not None:
        packed = zstd().compress(memoryview(data)[HEADER_BYTES:], level)
        size = HEADER_BYTES + len(packed)
        # A record that a reader would refuse as a decompression bomb is stored uncompressed.
        if size < len(data) and not is_too_large(size, len(data)):
            return _C.seal_compressed(key, len(data) - HEADER_BYTES, packed)
    return data


def _in_plain_memory(tensor: torch.Tensor) -> tuple[str, int, torch.Size, int, torch.Tensor] | None:
    """The type's name, item size, shape and address, if the values can be copied straight from it.

    The tensor comes last, so that its memory lives as long as the address does.
    """
    known = _PLAIN_TYPES.get(tensor.dtype)
    if not known or not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    (name, item_bytes), shape = known, tensor.shape
    if tensor.is_neg() or not tensor.is_contiguous() or len(shape) > MOST_DIMENSIONS:
        return None
    if tensor.untyped_storage().nbytes() < tensor.nbytes + tensor.storage_offset() * item_bytes:
        return None
    return name, item_bytes, shape, tensor.data_ptr(), tensor


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Memory for a record, in which each field's values are aligned."""
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size]


def unpack(packed: NDArray[np.uint8], allowed: int) -> NDArray[np.uint8]:
    """Decompresses a record, to the bytes that it would have had without compression."""
    size = HEADER_BYTES + int.from_bytes(packed[16:24].tobytes(), "little")
    if is_too_large(len(packed), size, allowed):
        raise TooLargeError(len(packed), size)
    record = aligned_bytes(size)
    record[:HEADER_BYTES] = packed[:HEADER_BYTES]
    try:
        _decompress_into(record[HEADER_BYTES:], packed[HEADER_BYTES:].data)
    except zstd().ZstdError as error:
        raise ValueError(error) from None
    return record


def _decompress_into(body: NDArray[np.uint8], unread: memoryview) -> None:
    """Decompresses a few MiB at a time, so that the record is in memory only once."""
    decompressor, filled = zstd().ZstdDecompressor(), 0
    while not decompressor.eof and (part := decompressor.decompress(unread, _UNPACK_STEP)):
        if len(part) > len(body) - filled:
            raise ValueError("it is larger than it says once unpacked")
        body[filled : filled + len(part)] = np.frombuffer(part, np.uint8)
        filled, unread = filled + len(part), memoryview(b"")
    if filled != len(body):
        raise ValueError("it is smaller than it says once unpacked")


def decode(fields: Fields) -> Record:
    """Builds a record. Its tensors and arrays are views of the bytes read, which nothing shares."""
    record: Record = {}
    for name, kind, dtype, shape, values in fields:
        if kind == _TENSOR:
            tensor = torch.from_numpy(values)
            if shape is not None:
                wanted = _TORCH_TYPES[dtype]
                tensor = (
                    tensor.view(wanted).view(shape)
                    if len(values)
                    else tensor.new_empty(shape, dtype=wanted)
                )
            record[name] = tensor
        elif kind == _TEXT:
            record[name] = str(values.data, "utf-8", "surrogatepass")
        elif kind == _BYTES:
            record[name] = values.tobytes()
        else:
            # NumPy refuses to view bytes as objects.
            array = values
            if shape is not None:
                check_characters(array := values.view(dtype).reshape(shape))
            is_plain = kind in (_SCALAR, _LIST)
            if kind == _LIST and _has_too_many_empty_lists(array):
                raise ValueError("it holds too many empty lists")
            record[name] = array if kind == _ARRAY else array.tolist() if is_plain else array[()]
    return record


def check_characters(array: NDArray[Any]) -> None:
    """NumPy raises SystemError when it makes a string of a number that is no character."""
    if array.dtype.kind == "U" and array.nbytes:
        codes = array.ravel().view(f"{array.dtype.str[0]}u4")
        if codes.max() > sys.maxunicode:
            raise ValueError("it holds a string that is not Unicode")


def split_batch(records: Any, count: int) -> list[Mapping[str, Any]]:
    """`count` records, from a list of them or from a dict whose values have an entry for each."""
    if not isinstance(records, Mapping):
        if isinstance(records, torch.Tensor | np.ndarray) or not isinstance(records, Iterable):
            raise TypeError(
                f"records are a list of dicts, or a dict of batched fields, not a "
                f'{type(records).__name__}. Name the field, as in {{"logits": ...}}.'
            )
        if len(listed := list(records)) != count:
            raise ValueError(f"there are {len(listed):,} records for {count:,} keys")
        return listed
    columns = {}
    for name, values in records.items():
        shape = (len(values),) if isinstance(values, list | tuple) else np.shape(values)
        if shape[:1] != (count,):
            raise ValueError(
                f"field {name!r} needs an entry for each of {count:,} records, but has the shape "
                f"{list(shape)}. Put the batch's dimension first."
            )
        # One copy from a GPU is much quicker than one for each record.
        columns[name] = values.detach().cpu() if isinstance(values, torch.Tensor) else values
    return [{name: values[row] for name, values in columns.items()} for row in range(count)]
