"""Opens described files as native shards."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.storage.cache.folder import Cache
from torchshards.storage.pieces.compressed import Compressed
from torchshards.storage.reading import AnyPath, in_parallel, size_of
from torchshards.storage.remote.path import RemotePath
from torchshards.tokens.files import Files, ReadOptions
from torchshards.tokens.fingerprints import Fingerprints
from torchshards.tokens.formats.base import (
    WIDTHS,
    LoadEnds,
    SideIndex,
    TokenFile,
    columns_of,
    loss_masks_of,
    stated_files_of,
)

# Saved loader states depend on these numbers.
_FEWEST_BLOCKS, _SMALLEST_BLOCK, _LARGEST_BLOCK = 128, 64 << 10, 8 << 20

_SMALLEST_PIECE, _MOST_AHEAD = 4096, 256 << 20
_ENDS_AT_ONCE = 1 << 18


class Shards:
    """The opened files of a corpus.

    The tables of runs and document ends that described them can be large, so only the native side
    keeps those.
    """

    def __init__(self, files: list[TokenFile], cache: Cache, options: ReadOptions) -> None:
        stored = [file.source for file in files if not isinstance(file.source, np.ndarray)]
        self.paths: list[AnyPath] = [_path_of(file) for file in stored]
        self.dtype = max((file.dtype for file in files), key=WIDTHS.__getitem__, default="uint16")
        self.indexed = [file.ends is not None for file in files]
        self.columns = [columns_of(file) for file in files]
        self.cache = cache
        self.leases: list[object] = []  # They keep this corpus's tables in the cache.
        parts = [part for file in files for part in (file.source, file.ends)]
        parts += [mask.source for file in files for mask in loss_masks_of(file)]
        paths = [path for part in parts if isinstance(path := _path_of(part), AnyPath)]
        stated = {path: each for file in files for path, each in stated_files_of(file).items()}
        self.files = Files(paths, stated, cache, options)
        self.are_local = not any(isinstance(path, RemotePath) for path in paths)
        self.local_bytes = sum(self.files.size_of(f) for f in stored if isinstance(f, Path))
        self.fetched_bytes = sum(map(self.files.size_of, stored)) - self.local_bytes
        block = 1 << ((self.local_bytes + self.fetched_bytes) // _FEWEST_BLOCKS).bit_length() >> 1
        self._block_bytes = max(_SMALLEST_BLOCK, min(_LARGEST_BLOCK, block))

        of_tokens = [stated[_path_of(f.source)] if stated_files_of(f) else None for f in files]
        self.fingerprints = Fingerprints(self.files, of_tokens)
        self._runs = hashlib.sha256()
        self._loads: dict[int, tuple[AnyPath, LoadEnds]] = {}
        self.counts: list[int] = []  # of each file's tokens
        self._unchecked_indexes: dict[int, tuple[AnyPath, str]] = {}  # with their SHA-256
        checksums = [each.sha256 if each else "" for each in of_tokens]
        self.native = _C.with_checksums([self._open(file) for file in files], checksums)
        self.runs_hash = self._runs.hexdigest()  # of where in the files the tokens lie

    @property
    def fetch_ahead_bytes(self) -> int:
        return min(_MOST_AHEAD, self.cache.limit // 4 + 1) if self.files.fetched else 0

    @property
    def has_unread_indexes(self) -> bool:
        return bool(self._loads)

    def read_indexes(self) -> list[_C.Index | None]:
        """Reads the side indexes that have to be parsed. Every other shard gets None."""
        indexes: list[_C.Index | None] = [None] * len(self.counts)
        for number, (path, load) in self._loads.items():
            indexes[number] = _C.Index.listed(os.fsencode(str(path)), load())
        return indexes

    def check_indexes(self) -> None:
        """Compares with their checksums the indexes that no other check hashes whole.

        A flipped bit can leave an index in order, and yet move every packed row after it. They are
        read as rows read them, so that a remote one is fetched only once.
        """

        def check(number: int) -> None:
            path, expected = unchecked[number]
            shard, digest = _C.Corpus([self.native[number]], None, False), hashlib.sha256()
            for first in range(0, shard.num_documents, _ENDS_AT_ONCE):
                count = min(_ENDS_AT_ONCE, shard.num_documents - first)
                digest.update(shard.document_starts(first, count)[1:].data)
            if digest.hexdigest() != expected:
                raise DataError(
                    f"{path}: its checksum is not the manifest's. Restore it, or prepare the "
                    "corpus again with force=True."
                )

        unchecked = self._unchecked_indexes
        in_parallel(check, list(unchecked))
        self._unchecked_indexes = {}

    def _open(self, file: TokenFile) -> _C.Shard:
        source, width = file.source, WIDTHS[file.dtype]
        name = b"tokens in memory" if isinstance(source, np.ndarray) else os.fsencode(str(source))
        run_tokens, run_offsets = (_numbers(name, n) for n in (file.run_tokens, file.run_offsets))
        self.counts.append(int(run_tokens.sum()))
        self._runs.update(run_tokens.data)
        self._runs.update(run_offsets.data)
        ingredients = self.fingerprints.ingredients
        ingredients.append(f"uint{8 * width} {self.counts[-1]} {file.checksum or ''}\n")
        block = size_of(source) or 1 if isinstance(source, Compressed) else self._block_bytes
        if isinstance(source, np.ndarray):
            ingredients.append(source.view)
            tokens = _C.File.in_memory(name, source)
        else:
            ingredients.append(_path_of(source))
            tokens = self.files.open(source, block, scattered=True)
        stated = stated_files_of(file).get(file.ends) if isinstance(file.ends, AnyPath) else None
        if stated and not (stated.is_small and (stated.is_examined or isinstance(source, Path))):
            self._unchecked_indexes[len(self.counts) - 1] = _path_of(file.ends), stated.sha256
        index = self._index(name, file.ends, width)
        shard = _C.Shard(tokens, width, file.dtype[0] == "i", run_offsets, run_tokens, index, block)
        if index and not isinstance(file.ends, AnyPath | SideIndex):
            is_even = isinstance(file.ends, range)
            ingredients.append(str(file.ends) if is_even else partial(_ends_of, shard))
        # Masks are no part of the fingerprint: they change no row, so a run may turn them off.
        for mask in loss_masks_of(file):
            if isinstance(mask.source, np.ndarray):
                flags = _C.File.in_memory(name, mask.source)
            elif mask.source is source:
                flags = tokens
            else:  # Its pieces are of as many tokens as those of the shard.
                stride = block * mask.item_bits // (8 * width)
                flags = self.files.open(mask.source, max(stride, _SMALLEST_PIECE), scattered=True)
            shard.add_loss_mask(
                flags, mask.item_bits, mask.are_labels, mask.run_bits, mask.run_tokens
            )
        return shard

    def _index(self, name: bytes, ends: Any, width: int) -> _C.Index | None:
        if ends is None:
            return None
        if not isinstance(ends, AnyPath | SideIndex):
            numbers = _numbers(name, ends)
            if (numbers[-1] if len(numbers) else 0) != self.counts[-1]:
                raise DataError(
                    f"{os.fsdecode(name)}: its last document does not end at its last token. "
                    "Restore the file."
                )
            return _C.Index.listed(name, numbers)
        side = ends if isinstance(ends, SideIndex) else SideIndex(ends)
        hashed = self.fingerprints.side_indexes if side is ends else self.fingerprints.ingredients
        hashed.append(side.path)
        if side.load:
            self._loads[len(self.counts) - 1] = side.path, side.load
            return None
        # An index is small and read all over, so the kernel's own read-ahead serves it well.
        file = self.files.open(side.path, self._block_bytes // 16, scattered=False)
        if side.sequences:
            return _C.Index.of_sequences(file, *side.sequences, width)
        return _C.Index.of_ends(file)


def _ends_of(shard: _C.Shard) -> NDArray[np.uint64]:
    corpus = _C.Corpus([shard], None, False)
    count = corpus.num_documents
    return corpus.document_starts(0, count)[1:] if count else np.zeros(0, np.uint64)


def _path_of(part: Any) -> Any:
    return part.path if isinstance(part, Compressed | SideIndex) else part


def _numbers(name: bytes, values: ArrayLike) -> NDArray[np.uint64]:
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise DataError(
            f"{os.fsdecode(name)}: its runs and document ends must be lists of integers from 0 up, "
            f"not {values!r:.60}. Restore the file."
        )
    return np.ascontiguousarray(array, np.uint64)
