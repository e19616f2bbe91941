"""Opens described files as native shards, and fingerprints their content."""

import hashlib
import os
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.storage.cache.folder import Cache
from torchshards.storage.pieces.compressed import Compressed
from torchshards.storage.pieces.fetching import FetchedFile
from torchshards.storage.reading import AnyPath, Readable, in_parallel, size_of
from torchshards.storage.remote.path import RemotePath
from torchshards.tokens.formats.base import (
    WIDTHS,
    LoadEnds,
    SideIndex,
    TokenFile,
    checksums_of,
    columns_of,
    loss_masks_of,
)

# Saved loader states depend on these numbers, and on what goes into the hashes below.
_PROBES_IN_ALL, _FEWEST_PROBES, _MOST_PROBES = 1024, 3, 256
_FEWEST_BLOCKS, _SMALLEST_BLOCK, _LARGEST_BLOCK = 128, 64 << 10, 8 << 20

_PROBE_BYTES = 4096
_MOST_AHEAD = 256 << 20
_ENDS_AT_ONCE = 1 << 18
_Ingredient = str | NDArray[Any] | AnyPath  # a file stands for its size and its sample


class Shards:
    """The opened files of a corpus.

    The tables of runs and document ends that described them can be large, so only the native side
    keeps those.
    """

    def __init__(self, files: list[TokenFile], cache: Cache) -> None:
        stored = [file.source for file in files if not isinstance(file.source, np.ndarray)]
        self.paths: list[AnyPath] = [_path_of(file) for file in stored]
        self.dtype = max((file.dtype for file in files), key=WIDTHS.__getitem__, default="uint16")
        self.indexed = [file.ends is not None for file in files]
        self.columns = [columns_of(file) for file in files]
        self.cache = cache
        self._probes = max(_FEWEST_PROBES, min(_MOST_PROBES, _PROBES_IN_ALL // max(1, len(files))))
        parts = [part for file in files for part in (file.source, file.ends)]
        parts += [mask.source for file in files for mask in loss_masks_of(file)]
        local = list({path for part in parts if isinstance(path := _path_of(part), Path)})
        found = in_parallel(lambda path: _C.identify(os.fsencode(path), self._probes), local)
        self._identities = dict(zip(local, found, strict=True))
        size = sum(
            self._identities[file].size if isinstance(file, Path) else size_of(file)
            for file in stored
        )
        block = 1 << (size // _FEWEST_BLOCKS).bit_length() >> 1
        self._block_bytes = max(_SMALLEST_BLOCK, min(_LARGEST_BLOCK, block))

        self._fetched: list[FetchedFile] = []
        self.piece_bytes = 0  # of the largest piece that is fetched
        self._ingredients: list[_Ingredient] = []
        self._side_indexes: list[AnyPath] = []
        self._loads: dict[int, tuple[AnyPath, LoadEnds]] = {}
        self.counts: list[int] = []  # of each file's tokens
        self._unchecked_indexes: dict[int, tuple[AnyPath, str]] = {}  # with their SHA-256
        checksums = [known.tokens if known else "" for known in map(checksums_of, files)]
        self.native = _C.with_checksums([self._open(file) for file in files], checksums)
        self.fetched_bytes = sum(size_of(file) for file in stored if not isinstance(file, Path))
        # The stamp tells another process whether the files have changed. Unlike the fingerprint, it
        # takes no samples of remote files, and it need not stay the same when they are moved.
        self.stamp = self._hash(
            part.version if isinstance(part, RemotePath) else part for part in self._ingredients
        )
        if not any(isinstance(part, RemotePath) for part in self._ingredients):
            self.fingerprint, self._ingredients = self.stamp, []

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' sizes and of samples of them. No name or time goes into it."""
        return self._hash(self._ingredients)

    @cached_property
    def side_fingerprint(self) -> str:
        return self._hash(self._side_indexes) if self._side_indexes else ""

    @property
    def fetch_ahead_bytes(self) -> int:
        return min(_MOST_AHEAD, self.cache.limit // 4 + 1) if self._fetched else 0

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
        """Compares with their checksums the indexes that were too large for opening to check.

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
        self._ingredients.append(f"uint{8 * width} {self.counts[-1]} {file.checksum or ''}\n")
        block = size_of(source) or 1 if isinstance(source, Compressed) else self._block_bytes
        if isinstance(source, np.ndarray):
            self._ingredients.append(source)
            tokens = _C.File.in_memory(name, source)
        else:
            self._ingredients.append(_path_of(source))
            tokens = self._file(source, block, scattered=True)
        if (checksums := checksums_of(file)) and checksums.ends:
            self._unchecked_indexes[len(self.counts) - 1] = _path_of(file.ends), checksums.ends
        index = self._index(name, file.ends, width)
        shard = _C.Shard(tokens, width, file.dtype[0] == "i", run_offsets, run_tokens, index, block)
        # Masks are no part of the fingerprint: they change no row, so a run may turn them off.
        for mask in loss_masks_of(file):
            if isinstance(mask.source, np.ndarray):
                flags = _C.File.in_memory(name, mask.source)
            elif mask.source is source:
                flags = tokens
            else:  # Its pieces are of as many tokens as those of the shard.
                stride = block * mask.item_bits // (8 * width)
                flags = self._file(mask.source, max(stride, _PROBE_BYTES), scattered=True)
            shard.add_loss_mask(
                flags, mask.item_bits, mask.are_labels, mask.run_bits, mask.run_tokens
            )
        return shard

    def _index(self, name: bytes, ends: Any, width: int) -> _C.Index | None:
        if ends is None:
            return None
        if not isinstance(ends, AnyPath | SideIndex):
            numbers = _numbers(name, ends)
            self._ingredients.append(str(ends) if isinstance(ends, range) else numbers)
            if (numbers[-1] if len(numbers) else 0) != self.counts[-1]:
                raise DataError(
                    f"{os.fsdecode(name)}: its last document does not end at its last token. "
                    "Restore the file."
                )
            return _C.Index.listed(name, numbers)
        side = ends if isinstance(ends, SideIndex) else SideIndex(ends)
        (self._side_indexes if side is ends else self._ingredients).append(side.path)
        if side.load:
            self._loads[len(self.counts) - 1] = side.path, side.load
            return None
        # An index is small and read all over, so the kernel's own read-ahead serves it well.
        file = self._file(side.path, self._block_bytes // 16, scattered=False)
        if side.sequences:
            return _C.Index.of_sequences(file, *side.sequences, width)
        return _C.Index.of_ends(file)

    def _file(self, source: Readable, stride: int, scattered: bool) -> _C.File:
        if isinstance(source, Path):
            return _C.File(os.fsencode(source), self._identities[source], scattered)
        self.piece_bytes = max(self.piece_bytes, min(stride, size_of(source)))
        overlap = max(stride // 32, 4096) if scattered else 0  # so most rows end in one piece
        self._fetched.append(FetchedFile(source, size_of(source), stride, overlap, self.cache))
        return self._fetched[-1].native

    def _hash(self, ingredients: Iterable[_Ingredient]) -> str:
        parts = list(ingredients)
        remote = [part for part in parts if isinstance(part, RemotePath)]
        samples = dict(
            zip(remote, in_parallel(partial(sample_of, probes=self._probes), remote), strict=True)
        )
        digest = hashlib.sha256()
        for part in parts:
            if isinstance(part, Path):
                part = f"{self._identities[part].size} {self._identities[part].sample}\n"
            elif isinstance(part, RemotePath):
                part = f"{size_of(part)} {samples[part]}\n"
            digest.update(part.encode(errors="replace") if isinstance(part, str) else part.data)
        return digest.hexdigest()[:32]


def sample_of(path: AnyPath, probes: int) -> int:
    """A hash of evenly spaced probes of the file, the same on disk and in object storage."""
    if isinstance(path, Path):
        return _C.identify(os.fsencode(path), probes).sample
    size = size_of(path)

    def take() -> bytes:
        starts = _C.probe_offsets(size, probes)
        if size <= 4 * _PROBE_BYTES * len(starts):  # one request is cheaper than many
            whole = path.fetch(0, size)
            found = [whole[at : at + _PROBE_BYTES] for at in starts]
        else:
            found = in_parallel(lambda at: path.fetch(at, min(size, at + _PROBE_BYTES)), starts)
        return _C.sample_of(size, found).to_bytes(8, "little")

    sample = path.store.cache.remembered(f"{path.cache_key} sample {probes}", 8, take)
    return int.from_bytes(sample, "little")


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
