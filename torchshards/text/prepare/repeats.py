"""Finds a corpus's own documents at the start of what is being appended to it.

An input's hash changes if it is uploaded again, or if the filter's state changes. Its tokens stay
the same, so the new shards then start with exactly the bytes of earlier ones.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.storage.reading import AnyPath
from torchshards.text.prepare.folder import Folder
from torchshards.text.prepare.shard_writer import (
    add_checksums,
    add_metadata,
    add_origins,
    packed_flags,
)
from torchshards.text.read.decoding import BUFFER_BYTES
from torchshards.tokens.formats import prepared
from torchshards.tokens.formats.prepared import FileEntry, ShardEntry
from torchshards.tokens.formats.prepared_columns import OriginsWriter, checked_bytes


class EarlierShards:
    def __init__(self, folder: Folder, shards: list[ShardEntry], dtype: str) -> None:
        self._folder, self._dtype = folder, dtype
        self._shards = sorted(shards, key=lambda shard: -shard["num_documents"])
        self._documents = np.array([shard["num_documents"] for shard in self._shards], np.int64)
        self._tokens = np.array([shard["num_tokens"] for shard in self._shards], np.int64)
        self._unmatched = Counter(map(_checksums_of, shards))

    def repeated_documents(self, shards: list[ShardEntry]) -> int:
        """How many documents at the start of `shards` repeat whole earlier shards.

        Each earlier shard is matched only once, since any further copy of it is new data.
        """
        total = 0
        for shard in shards:
            is_copy = self._match(shard)
            count = shard["num_documents"] if is_copy else self._repeated_in(shard)
            total += count
            if count < shard["num_documents"]:
                break
        return total

    def without_first(self, shards: list[ShardEntry], count: int) -> list[ShardEntry]:
        """`shards` without their first `count` documents. At most one shard is written again."""
        for number, shard in enumerate(shards):
            if count < shard["num_documents"]:
                return [self._rest_of(shard, count) if count else shard, *shards[number + 1 :]]
            count -= shard["num_documents"]
        return []

    def _match(self, shard: ShardEntry) -> bool:
        """Uses up an earlier shard with the same bytes, if one is left."""
        self._unmatched[_checksums_of(shard)] -= 1
        return self._unmatched[_checksums_of(shard)] >= 0

    def _repeated_in(self, shard: ShardEntry) -> int:
        bounds, count = self._bounds(shard), 0
        while found := self._earlier_at(shard, bounds[count:]):
            count += found
        return count

    def _earlier_at(self, shard: ShardEntry, bounds: NDArray[np.int64]) -> int:
        """If an earlier shard is repeated from `bounds[0]` on, its number of documents. Else 0."""
        fits = self._documents < len(bounds)
        same_length = bounds[self._documents * fits] - bounds[0] == self._tokens
        for number in np.flatnonzero(fits & same_length).tolist():
            earlier = self._shards[number]
            count: int = earlier["num_documents"]
            tokens_checksum, ends_checksum = _checksums_of(earlier)
            if hashlib.sha256(_ends(bounds[: count + 1])).hexdigest() != ends_checksum:
                continue
            digest = hashlib.sha256()
            for buffer in self._token_bytes(shard, bounds[0], bounds[count]):
                digest.update(buffer)
            if digest.hexdigest() == tokens_checksum and self._match(earlier):
                return count
        return 0

    def _rest_of(self, shard: ShardEntry, count: int) -> ShardEntry:
        """Writes a shard that holds the documents after the first `count`."""
        bounds = self._bounds(shard)[count:]
        stem = shard["ends"]["path"].rpartition("-")[0]
        pending = self._folder.new_file()
        try:
            for buffer in self._token_bytes(shard, bounds[0], bounds[-1]):
                pending.write(buffer)
            tokens = self._folder.add(pending, stem, f".{self._dtype}.bin")
        finally:
            pending.discard()
        rest: ShardEntry = {
            "num_tokens": int(bounds[-1] - bounds[0]),
            "num_documents": len(bounds) - 1,
            "tokens": tokens,
            "ends": self._folder.add_bytes(_ends(bounds), stem, ".ends"),
        }
        mask = self._copy_side_files(shard, rest, stem)
        tables = (_C.block_checksums([data]) for data in (_ends(bounds), mask))
        rest["checksums"] = add_checksums(self._folder, stem, pending.block_checksums, *tables)
        return rest

    def _copy_side_files(self, shard: ShardEntry, rest: ShardEntry, stem: str) -> bytes:
        """Gives `rest`, which has the last documents of `shard`, their origins, fields and mask.

        Returns the mask's bytes, which are empty if there is none.
        """
        folder, kept = self._folder, slice(-rest["num_documents"], None)

        def path_of(entry: FileEntry) -> AnyPath:
            return folder.path / entry["path"]

        if origins := prepared.origins_of(shard, path_of):
            (names, inputs, records), writer = origins.arrays(), OriginsWriter()
            writer.add(zip((names[each] for each in inputs[kept]), records[kept], strict=True))
            rest["origins"] = add_origins(folder, stem, writer)
        if stored := prepared.kept_columns_of(shard, path_of):
            columns = {name: stored.read(name)[kept] for name in stored.names()}
            rest["metadata"] = add_metadata(
                folder, stem, columns, shard["metadata"]["other_fields"]
            )
        if not (mask := shard.get("loss_mask")):
            return b""
        packed = np.frombuffer(checked_bytes(path_of(mask), mask["sha256"]), np.uint8)
        flags = np.unpackbits(packed, count=shard["num_tokens"], bitorder="little")
        data = packed_flags(flags[-rest["num_tokens"] :])
        rest["loss_mask"] = folder.add_bytes(data, stem, ".mask")
        return data

    def _bounds(self, shard: ShardEntry) -> NDArray[np.int64]:
        """Where each document starts, and where the last one ends."""
        with (self._folder.path / shard["ends"]["path"]).open("rb") as file:
            return np.insert(np.frombuffer(file.read(), "<i8"), 0, 0)

    def _token_bytes(self, shard: ShardEntry, start: Any, stop: Any) -> Iterator[bytes]:
        width = np.dtype(self._dtype).itemsize
        with (self._folder.path / shard["tokens"]["path"]).open("rb") as file:
            file.seek(int(start) * width)
            for left in range(int(stop - start) * width, 0, -BUFFER_BYTES):
                yield file.read(min(left, BUFFER_BYTES))


def _checksums_of(shard: ShardEntry) -> tuple[str, str]:
    return shard["tokens"]["sha256"], shard["ends"]["sha256"]


def _ends(bounds: NDArray[np.int64]) -> bytes:
    return np.asarray(bounds[1:] - bounds[0], "<u8").tobytes()
