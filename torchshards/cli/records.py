"""info and verify, for record caches."""

import argparse
import os
from typing import Any

from torchshards.common.errors import DataError
from torchshards.storage import paths
from torchshards.storage.local import local_name
from torchshards.storage.reading import exists
from torchshards.storage.remote.path import is_remote


def is_cache(options: argparse.Namespace) -> bool:
    """Without importing torch, which a corpus does not need."""
    names = ("records.json", "shards.meta.json")
    if len(options.paths) != 1 or not options.paths[0] or is_remote(options.paths[0]):
        return False
    folder = paths.absolute(local_name(options.paths[0], "torchshards"))
    return any(exists(folder / name) for name in names)


def describe(path: str) -> dict[str, Any]:
    from torchshards.records.cache import RecordCache, entries_of, layout_of
    from torchshards.records.codec import Kind, field_of

    cache = RecordCache(path, readonly=True)
    entries, layout = entries_of(cache), layout_of(cache)
    fields = (
        {name: field_of(name, value) for name, value in cache[0].items()} if len(entries) else {}
    )
    files = [layout.data_path(shard) for shard in range(cache.num_shards)]
    return {
        "path": path,
        "format": f"record cache ({layout.name})",
        "num_shards": cache.num_shards,
        "num_records": len(entries),
        "lowest_key": int(entries[0, 0]) if len(entries) else None,
        "highest_key": int(entries[-1, 0]) if len(entries) else None,
        "record_bytes": int(entries[:, 2].sum()),
        "file_bytes": sum(os.path.getsize(file) for file in files if os.path.exists(file)),
        "first_record": {
            f"field {name}": "text"
            if field.kind == Kind.TEXT
            else f"{field.dtype} {list(field.shape)}"
            for name, field in fields.items()
        },
    }


def find_faults(path: str) -> tuple[int, list[str]]:
    """How many records were read, and what was wrong."""
    from torchshards.records.cache import RecordCache, layout_of
    from torchshards.records.layout import Entry

    layout, count = layout_of(RecordCache(path, readonly=True)), 0
    faults: dict[str, None] = {}
    for shard in range(layout.num_shards):
        try:
            entries = layout.index(shard).entries()
        except DataError as error:
            faults[str(error)] = None
            continue
        for entry in entries[entries[:, 1].argsort()]:
            try:
                layout.read(Entry(*entry.tolist()))
                count += 1
            except DataError as error:
                faults[str(error)] = None
    return count, list(faults)
