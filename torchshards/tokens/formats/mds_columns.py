"""The other columns of an MDS shard, as metadata. Pickles, images and arrays are not read."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchshards.storage.reading import Readable, read_array, size_of
from torchshards.tokens.formats import samples
from torchshards.tokens.formats.arrow_values import array_of
from torchshards.tokens.formats.base import WIDTHS, Columns


def _number(dtype: str, data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "str": partial(bytes.decode, errors="replace"),
    "json": json.loads,
    "int": partial(_number, "int64"),
    "str_int": int,
    "str_float": float,
    "str_decimal": bytes.decode,
    **{dtype: partial(_number, dtype) for dtype in (*WIDTHS, "float16", "float32", "float64")},
}


@dataclass(frozen=True)
class SampleColumns(Columns):
    file: Readable
    num_samples: int
    columns: list[str]
    encodings: list[str]
    sizes: list[int | None]
    token_column: str

    def names(self) -> Sequence[str]:
        listed = zip(self.columns, self.encodings, strict=True)
        return [name for name, code in listed if code in _DECODERS and name != self.token_column]

    def read(self, name: str) -> Any:
        file, part = self.file, self.columns.index(name)
        bounds, peek = samples.sample_bounds(file, self.num_samples), samples.peek_into(file, True)
        starts, sizes = samples.find_part(file, bounds[:-1], bounds[1:], self.sizes, part, peek)
        data, encoding = read_array(file, "u1", size_of(file)), self.encodings[part]
        places = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        try:
            values = array_of([_DECODERS[encoding](data[a:b].tobytes()) for a, b in places])
        except (ValueError, RecursionError) as error:
            raise samples.damaged(file, f"a value of {name!r} cannot be read ({error})") from None
        return values.cast("float32") if encoding == "float32" else values
