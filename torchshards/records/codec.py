"""Records to bytes and back, in our own layout. See docs/formats.md and csrc/record.h."""

import struct
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchshards import _C
from torchshards.storage.compressed import zstd

Record = dict[str, Any]
Fields = list[tuple[str, int, str, tuple[int, ...], int, int]]

ALIGNMENT, HEADER_BYTES = 64, 32
_ZEROS = bytes(ALIGNMENT)
_TORCH_TYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_TORCH_NAMES = {dtype: name for name, dtype in _TORCH_TYPES.items()}
_SCALAR_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Kind(IntEnum):
    TENSOR, ARRAY, SCALAR, TEXT, BYTES, NUMPY_SCALAR = range(6)


class Field(NamedTuple):
    kind: Kind
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    data: Any  # a contiguous buffer of bytes


def check_record(record: Any) -> None:
    if not isinstance(record, Mapping):
        raise TypeError(
            f"a record is a dict of tensors, arrays, scalars and strings, not {record!r:.60}"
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
    elif dtype := next((d for t, d in _SCALAR_TYPES.items() if isinstance(value, t)), None):
        if dtype == "int64" and not -(2**63) <= value < 2**63:
            raise ValueError(f"field {name!r}: {value} does not fit in int64")
        kind, array = Kind.SCALAR, np.asarray(value, dtype)
    else:
        raise TypeError(
            f"field {name!r}: a {type(value).__name__} cannot be stored. Use a tensor, a NumPy "
            "array, a number, a string or bytes."
        )
    if array.dtype.kind not in "biufcmMSU" or array.dtype.char in "gG" or not array.itemsize:
        raise TypeError(f"field {name!r}: arrays of {array.dtype} cannot be stored")
    # By torch's name where there is one, so that arrays and tensors go into the same batches.
    stored = (
        array.dtype.name
        if array.dtype.kind in "biufc" and array.dtype.isnative
        else array.dtype.str
    )
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return Field(kind, stored, array.itemsize, array.shape, data)


def encode(key: int, record: Mapping[str, Any], level: int | None = None) -> list[Any]:
    """Buffers to write end to end. They may share memory with the record. `level` is zstd's."""
    check_record(record)
    fields = [field_of(name, value) for name, value in record.items()]
    table = _table(tuple((name, *field[:4]) for name, field in zip(record, fields, strict=True)))
    parts, size = [table], HEADER_BYTES + len(table)
    for field in fields:
        parts += [_ZEROS[: -size % ALIGNMENT], field.data]
        size += -size % ALIGNMENT + len(field.data)
    if level is not None:
        packed = zstd.compress(b"".join(parts), level)
        parts = [packed] if len(packed) < size - HEADER_BYTES else parts
    is_packed = parts[0] is not table
    rest = struct.pack("<qQII", key, size - HEADER_BYTES, is_packed, 0)
    return [b"TSR1" + struct.pack("<I", _C.crc32c([rest, *parts])) + rest, *parts]


@lru_cache(1024)
def _table(fields: tuple[tuple[str, Kind, str, int, tuple[int, ...]], ...]) -> bytes:
    table = [struct.pack("<H", len(fields))]
    for name, kind, dtype, item_bytes, shape in fields:
        label = name.encode(errors="surrogatepass")
        numbers = (len(label), len(dtype), kind, item_bytes, len(shape), *shape)
        table += [struct.pack(f"<HBBIB{len(shape)}Q", *numbers), label, dtype.encode()]
    return b"".join(table)


def unpack(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A compressed record as it would be stored without compression."""
    size = int.from_bytes(packed[16:24].tobytes(), "little")
    body = zstd.ZstdDecompressor().decompress(packed[HEADER_BYTES:].data, min(size + 1, 2**62))
    if len(body) != size:
        raise ValueError("it has another size once unpacked")
    room = np.empty(HEADER_BYTES + size + ALIGNMENT, np.uint8)
    record = room[-room.ctypes.data % ALIGNMENT :][: HEADER_BYTES + size]
    record[:HEADER_BYTES], record[HEADER_BYTES:] = (
        packed[:HEADER_BYTES],
        np.frombuffer(body, np.uint8),
    )
    return record


def decode(data: NDArray[np.uint8], fields: Fields) -> Record:
    """Tensors and arrays are views of `data`, which is the caller's own."""
    record: Record = {}
    for name, kind, dtype, shape, offset, size in fields:
        part = data[offset : offset + size]
        if kind == Kind.TENSOR:
            if size:
                tensor = torch.frombuffer(part, dtype=_TORCH_TYPES[dtype])
                record[name] = tensor if (tensor.numel(),) == shape else tensor.view(shape)
            else:
                record[name] = torch.empty(shape, dtype=_TORCH_TYPES[dtype], device="cpu")
        elif kind == Kind.TEXT:
            record[name] = str(part.data, "utf-8", "surrogatepass")
        elif kind == Kind.BYTES:
            record[name] = part.tobytes()
        else:
            array = part.view(dtype).reshape(shape)  # NumPy refuses to view bytes as objects
            record[name] = (
                array if kind == Kind.ARRAY else array.item() if kind == Kind.SCALAR else array[()]
            )
    return record
