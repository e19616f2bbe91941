"""Opens the local and remote files of a corpus as native files, with the checks that each gets."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.storage import block_checksums
from torchshards.storage.cache.folder import Cache
from torchshards.storage.file_systems import describe_reads, reads_for
from torchshards.storage.pieces.checked import CheckedObject
from torchshards.storage.pieces.compressed import Compressed
from torchshards.storage.pieces.fetching import FetchedFile
from torchshards.storage.reading import AnyPath, Readable, in_parallel, size_of
from torchshards.storage.remote.path import RemotePath
from torchshards.tokens.formats.base import StatedFile

PROBES_AT_OPEN = 3
_PROBE_BYTES = 4096


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `open` that say how files are read."""

    reads: str = "auto"
    verify_reads: bool = False


class Files:
    """A file that a manifest vouches for is not touched until it is first read."""

    def __init__(
        self,
        paths: Iterable[AnyPath],
        stated: Mapping[AnyPath, StatedFile],
        cache: Cache,
        options: ReadOptions,
    ) -> None:
        self._stated, self._cache, self._options = stated, cache, options
        local = list(dict.fromkeys(path for path in paths if isinstance(path, Path)))
        examined = [path for path in local if path not in stated or stated[path].is_examined]
        found = in_parallel(lambda path: _C.identify(os.fsencode(path), PROBES_AT_OPEN), examined)
        self._identities = dict(zip(examined, found, strict=True))
        self._known = {
            path: _C.KnownFile(os.fsencode(path), self._identities.get(path) or stated[path].size)
            for path in local
        }
        # One file stands for its folder, since each look-up may be a request.
        self._examples = list({path.parent: path for path in reversed(local)}.values())
        chosen = in_parallel(lambda path: reads_for(path, options.reads), self._examples)
        self._reads = {
            path.parent: reads for path, reads in zip(self._examples, chosen, strict=True)
        }
        self._tables: dict[AnyPath, _C.File] = {}
        self.fetched: list[FetchedFile] = []
        self.piece_bytes = 0  # of the largest piece that is fetched

    @property
    def are_all_hinted(self) -> bool:
        return all(reads == _C.Reads.hinted for reads in self._reads.values())

    @property
    def may_map(self) -> bool:
        return self._options.reads != "unmapped"

    def describe_reads(self) -> str:
        ways = {describe_reads(path, self._options.reads) for path in self._examples}
        fetched = [f"fetched in pieces into {self._cache.root}"] if self.fetched else []
        return "; ".join([*sorted(ways), *fetched])

    def size_of(self, source: Readable) -> int:
        if isinstance(source, Path):
            return self._known[source].size
        stated = None if isinstance(source, Compressed) else self._stated.get(source)
        return stated.size if stated else size_of(source)

    def open(self, source: Readable, stride: int, scattered: bool) -> _C.File:
        """`stride` is the size of a piece, if the file has to be fetched."""
        stated = None if isinstance(source, Compressed) else self._stated.get(source)
        if self._options.verify_reads and not (stated and stated.blocks):
            raise DataError(
                f"{source}: has no block checksums for verify_reads=True. Only `prepare` writes "
                "them. Drop verify_reads=, or if `prepare` made it, run that again with force=True."
            )
        if isinstance(source, Path):
            file = _C.File(self._known[source], scattered, self._reads[source.parent])
            return self._checked(source, file, stated) if stated else file
        size = self.size_of(source)
        origin: RemotePath | Compressed | CheckedObject = source
        if isinstance(source, RemotePath) and stated and stated.blocks:
            origin = CheckedObject(source, size, stated.sha256, stated.blocks)
        self.piece_bytes = max(self.piece_bytes, min(stride, size))
        overlap = max(stride // 32, 4096) if scattered else 0  # so most rows end in one piece
        self.fetched.append(FetchedFile(origin, size, stride, overlap, self._cache))
        return self.fetched[-1].native

    def _checked(self, path: Path, file: _C.File, stated: StatedFile) -> _C.File:
        sha256 = stated.sha256 if stated.is_small and not stated.is_examined else ""
        table, offset = None, 0
        if stated.blocks:
            where, offset = stated.blocks.path, stated.blocks.offset
            if where not in self._tables:
                known = _C.KnownFile(os.fsencode(str(where)), stated.blocks.file_size)
                self._tables[where] = _C.File(known, True, self._reads[path.parent])
            table = self._tables[where]
        checked = _C.CheckedBlocks
        blocks = checked.always if self._options.verify_reads else checked.at_the_ends
        return file.checked(stated.size, table, offset, blocks, sha256, block_checksums.WAY_OUT)

    def sample_of(self, path: AnyPath, probes: int) -> int:
        if isinstance(path, Path):
            return self._known[path].sample(probes)
        return sample_of(path, probes)

    def stamp_of(self, path: AnyPath) -> str:
        """Tells without a request whether a file has changed. A copy has the same stamp."""
        if stated := self._stated.get(path):
            return stated.sha256
        if isinstance(path, RemotePath):
            return path.version
        return f"{self._identities[path].size} {self._identities[path].sample}"

    def version_of(self, path: AnyPath) -> str:
        """Changes with any write to a file, even one that no sample or manifest would show."""
        if isinstance(path, Path):
            identity = self._identities.get(path) or _C.identify(os.fsencode(path), 0)
            return f"{self.stamp_of(path)} {identity.stamp}"
        stated = self._stated.get(path)
        return stated.sha256 if stated and stated.blocks else path.cache_key  # Pieces are checked.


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
