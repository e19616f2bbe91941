"""Described files -> the native corpus, with a fingerprint of their content."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.formats.base import WIDTHS, TokenFile

# Saved loader states depend on these numbers, and on what goes into the hash below.
_PROBES_IN_ALL, _FEWEST_PROBES, _MOST_PROBES = 1024, 3, 256

_FILES_PER_THREAD = 64


def open_shards(files: list[TokenFile]) -> tuple[list[_C.Shard], str]:
    """The fingerprint rests on sizes and a bounded sample, and not on any name or time."""
    probes = max(_FEWEST_PROBES, min(_MOST_PROBES, _PROBES_IN_ALL // max(1, len(files))))
    on_disk = [
        part for file in files for part in (file.source, file.ends) if isinstance(part, Path)
    ]
    identities = _identify(on_disk, probes)
    fingerprint = hashlib.sha256()

    def open_part(part: Path | NDArray[Any], name: bytes, scattered: bool) -> _C.File:
        if isinstance(part, Path):
            identity = identities[part]
            fingerprint.update(f"{identity.size} {identity.sample}\n".encode())
            return _C.File(os.fsencode(part), identity, scattered)
        fingerprint.update(part.data)
        return _C.File.in_memory(name, part)

    shards = []
    for file in files:
        name = os.fsencode(file.source) if isinstance(file.source, Path) else b"tokens in memory"
        run_tokens = np.asarray(file.run_tokens, np.uint64)
        fingerprint.update(f"{file.dtype} {run_tokens.sum()} {file.checksum or ''}\n".encode())
        tokens = open_part(file.source, name, scattered=True)
        # An index is small and read all over, so the kernel's own read-ahead serves it well.
        ends = None if file.ends is None else open_part(file.ends, name, scattered=False)
        shards.append(_C.Shard(tokens, WIDTHS[file.dtype], file.run_offsets, run_tokens, ends))
    return shards, fingerprint.hexdigest()[:32]


def _identify(files: list[Path], probes: int) -> dict[Path, _C.FileIdentity]:
    def identify_from(start: int) -> dict[Path, _C.FileIdentity]:
        group = files[start : start + _FILES_PER_THREAD]
        return {path: _C.identify(os.fsencode(path), probes) for path in group}

    if len(files) <= _FILES_PER_THREAD:
        return identify_from(0)
    with ThreadPoolExecutor(16) as pool:  # a network file system is all latency
        groups = pool.map(identify_from, range(0, len(files), _FILES_PER_THREAD))
        return {path: identity for group in groups for path, identity in group.items()}
