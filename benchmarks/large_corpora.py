"""Writes corpora in the format of `prepare` straight from arrays, in a small part of its time."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from shuffled_documents import MEAN_DOCUMENT_TOKENS, document_ends

from torchshards import _C
from torchshards.text.prepare.folder import file_entry
from torchshards.tokens.formats import prepared

import harness


def write_prepared(
    folder: Path, shards: Iterable[tuple[NDArray[np.uint16], NDArray[np.int64]]]
) -> None:
    """Each shard is its ids and the ends of its documents."""

    def add(data: Any, suffix: str) -> prepared.FileEntry:
        entry = file_entry(f"shard-{len(entries):05}-000", hashlib.sha256(data).hexdigest(), suffix)
        (folder / entry["path"]).write_bytes(data)
        return entry

    folder.mkdir(parents=True, exist_ok=True)
    entries: list[dict[str, Any]] = []
    for ids, ends in shards:
        tables = b"".join(_C.block_checksums([each.data]) for each in (ids, ends))
        files = {
            "tokens": add(ids.data, ".uint16.bin"),
            "ends": add(ends.data, ".ends"),
            "checksums": add(tables, ".checksums"),
        }
        entries.append({"num_tokens": len(ids), "num_documents": len(ends), **files})
    manifest = {
        "format": prepared.FORMAT,
        "version": prepared.VERSION,
        "dtype": "uint16",
        **{key: sum(each[key] for each in entries) for key in ("num_tokens", "num_documents")},
        "summary": {},
        "shards": entries,
    }
    os.sync()
    (folder / prepared.MANIFEST).write_text(json.dumps(manifest, indent=1))


def prepared_documents(tokens: int, shards: int = 16) -> Path:
    """Random ids in documents of log-normal lengths, made once."""
    folder = harness.DATA / f"prepared-{tokens}-{shards}"
    if not (folder / prepared.MANIFEST).exists():
        ids = np.asarray(np.memmap(harness.random_tokens(tokens), np.uint16, "r"))
        parts = np.array_split(ids, shards)
        write_prepared(folder, ((p, document_ends(len(p), MEAN_DOCUMENT_TOKENS)) for p in parts))
    return folder
