"""A record cache in object storage, which can only be read.

Each record is one ranged request. An epoch reads a record once, in random order, so fetching larger
pieces into the local cache would only multiply the bytes.
"""

from functools import cached_property
from typing import Any

import numpy as np

from torchshards.records import codec
from torchshards.records.append_log import AppendLogLayout, stem_of
from torchshards.records.layout import Entry, KeyIndex
from torchshards.storage.reading import in_parallel, read_bytes, size_of
from torchshards.storage.remote.path import RemotePath


class RemoteLayout(AppendLogLayout):
    """It has the records that were there when it was first read."""

    all_packed = True
    folder: RemotePath

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_indexes"}

    @cached_property
    def _indexes(self) -> list[KeyIndex]:
        return in_parallel(self._read_index, range(self.num_shards))

    def _read_index(self, shard: int) -> KeyIndex:
        index = KeyIndex()
        index.add(self.parse_entries(shard, read_bytes(self._object(shard, "index")), 0))
        return index

    def index(self, shard: int) -> KeyIndex:
        return self._indexes[shard]

    def find(self, key: int) -> Entry | None:
        return self.index(key % self.num_shards).find(key)

    def data_size(self, shard: int) -> int:
        return size_of(self._object(shard, "data"))

    def download(self, entry: Entry) -> Any:
        shard, end = entry.key % self.num_shards, entry.offset + entry.size
        if end > self.data_size(shard):
            raise self.damaged(entry, "it lies outside the file")
        record = codec.aligned_bytes(entry.size)
        record[:] = np.frombuffer(self._object(shard, "data").fetch(entry.offset, end), np.uint8)
        return record

    def _object(self, shard: int, ending: str) -> RemotePath:
        return self.folder / f"{stem_of(shard)}.{ending}"
