"""Writes a task's documents into shards: tokens, ends, origins, and any masks and kept fields."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.storage.atomic import PendingFile
from torchshards.text.documents import Documents, Kept
from torchshards.text.prepare.folder import Folder
from torchshards.tokens.formats.arrow_values import array_of, joined
from torchshards.tokens.formats.prepared import FileEntry, MetadataEntry, OriginsEntry, ShardEntry
from torchshards.tokens.formats.prepared_columns import OriginsWriter, metadata_bytes


class ShardWriter:
    """Writes one shard."""

    def __init__(
        self, folder: Folder, stem: str, dtype: str, most_tokens: int, keep: Sequence[str]
    ) -> None:
        self._folder, self._stem, self._dtype, self._most_tokens = folder, stem, dtype, most_tokens
        self._files: list[PendingFile] = []  # The tokens, and then the document ends.
        self._tokens = self.num_documents = 0
        self._origins = OriginsWriter()
        self._mask_bytes: list[bytes] = []
        self._odd_flags = np.zeros(0, bool)  # those that do not fill a byte yet
        self._chunks: dict[str, list[Any]] = {name: [] for name in keep}
        self._found: set[str] = set()
        self._other_fields: Sequence[str] = ()

    def write(self, documents: Documents) -> int:
        """Writes the documents that fit, and returns how many.

        An empty shard takes one document however long it is.
        """
        ends: Any = self._tokens + np.cumsum(documents.encoded.lengths)
        count = int(np.searchsorted(ends, self._most_tokens, side="right"))
        count = min(len(ends), count if self.num_documents else max(1, count))
        if count:
            while len(self._files) < 2:
                self._files.append(self._folder.new_file())
            fitting = documents.slice(0, count)
            self._files[0].write(fitting.encoded.tokens.data)
            self._files[1].write(ends[:count].astype("<u8").data)
            self._origins.add(fitting.origins)
            self._add_kept(fitting.kept)
            if fitting.flags is not None:
                flags = np.concatenate([self._odd_flags, fitting.flags])
                whole, self._odd_flags = np.split(flags, [len(flags) // 8 * 8])
                self._mask_bytes.append(packed_flags(whole))
            self._tokens, self.num_documents = int(ends[count - 1]), self.num_documents + count
        return count

    def _add_kept(self, records: list[Kept]) -> None:
        for name, chunks in self._chunks.items():
            for arrow_type, alike in groupby(records, methodcaller("type_of", name)):
                chunks.append(array_of([record.values.get(name) for record in alike], arrow_type))
        self._found.update(*(record.values for record in records))
        self._other_fields = self._other_fields or next(
            (r.other_fields for r in records if r.other_fields), ()
        )

    def finish(self) -> ShardEntry:
        folder, stem = self._folder, self._stem
        shard = ShardEntry(
            num_tokens=self._tokens,
            num_documents=self.num_documents,
            tokens=folder.add(self._files[0], stem, f".{self._dtype}.bin"),
            ends=folder.add(self._files[1], stem, ".ends"),
            origins=add_origins(folder, stem, self._origins),
        )
        if self._chunks:
            columns = {
                name: joined(chunks) for name, chunks in self._chunks.items() if name in self._found
            }
            shard["metadata"] = add_metadata(folder, stem, columns, self._other_fields)
        mask = b"".join([*self._mask_bytes, packed_flags(self._odd_flags)])
        if self._mask_bytes:
            shard["loss_mask"] = folder.add_bytes(mask, stem, ".mask")
        tables = [file.block_checksums for file in self._files]
        shard["checksums"] = add_checksums(folder, stem, *tables, _C.block_checksums([mask]))
        return shard

    def discard(self) -> None:
        for file in self._files:
            file.discard()


def add_origins(folder: Folder, stem: str, origins: OriginsWriter) -> OriginsEntry:
    entry = folder.add_bytes(origins.to_bytes(), stem, ".origins")
    return OriginsEntry(path=entry["path"], sha256=entry["sha256"])


def add_metadata(
    folder: Folder, stem: str, columns: Mapping[str, Any], other_fields: Sequence[str]
) -> MetadataEntry:
    entry = folder.add_bytes(metadata_bytes(columns), stem, ".metadata.arrow")
    return MetadataEntry(**entry, columns=list(columns), other_fields=list(other_fields))


def add_checksums(folder: Folder, stem: str, *tables: bytes) -> FileEntry:
    """`tables` are the block checksums of the tokens, the ends and any mask."""
    return folder.add_bytes(b"".join(tables), stem, ".checksums")


def packed_flags(flags: NDArray[Any]) -> bytes:
    return np.packbits(flags, bitorder="little").tobytes()
