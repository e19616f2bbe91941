"""Padded-row caches: PREFIX.meta.json, .tokens.bin and .lens.bin. Each row is a document."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.reading import AnyPath, beside, check_size, exists, read_bytes
from torchshards.tokens.formats.base import Description, Hints, TokenFile

_SUFFIXES = (".meta.json", ".tokens.bin", ".lens.bin")
_PAD_ID, _EOS_ID = 0, 2


@dataclass
class _Meta:
    num_rows: json_files.Count
    seq_len: json_files.Uint32
    vocab_size: json_files.Count


def describe(path: AnyPath, hints: Hints) -> Description | None:
    stem = next((path.name.removesuffix(s) for s in _SUFFIXES if path.name.endswith(s)), None)
    prefix = path.with_name(stem) if stem else path
    meta_path, tokens_path, lengths_path = (beside(prefix, suffix) for suffix in _SUFFIXES)
    if not exists(lengths_path) and not (exists(meta_path) and exists(tokens_path)):
        return None
    meta = json_files.decode(meta_path, json_files.load(meta_path).content, _Meta)
    num_rows, row_length = meta.num_rows, meta.seq_len
    check_size(tokens_path, num_rows * row_length, 2, meta_path)
    check_size(lengths_path, num_rows, 2, meta_path)
    lengths = np.frombuffer(read_bytes(lengths_path), "<u2").astype(np.uint64)
    if num_rows and lengths.max() > row_length:
        raise DataError(
            f"{lengths_path}: row {lengths.argmax()} has length {lengths.max()}, but rows hold "
            f"{row_length} ids. Restore the file, or build the cache again."
        )
    offsets = np.arange(num_rows, dtype=np.uint64) * np.uint64(2 * row_length)
    return Description(
        "padded rows",
        [TokenFile(tokens_path, "uint16", lengths, offsets, ends=np.cumsum(lengths))],
        eos_id=_EOS_ID,
        pad_id=_PAD_ID,
        vocab_size=meta.vocab_size,
    )
