"""info and verify, for record caches."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchshards.common.errors import DataError
from torchshards.storage import paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.local import locate_data
from torchshards.storage.reading import exists


def is_cache(options: argparse.Namespace) -> bool:
    """Without importing torch, which a corpus does not need."""
    names = ("records.json", "shards.meta.json")
    if len(options.paths) != 1 or not options.paths[0]:
        return False
    folder = locate_data(options.paths[0], "torchshards", None, Cache.of())
    if isinstance(folder, Path):
        return any(exists(folder / name) for name in names)
    with suppress(DataError):  # Opening it as tokens reports that better.
        return not paths.is_pattern(folder.key) and exists(folder / names[0])
    return False


def describe(path: str) -> dict[str, Any]:
    from torchshards.records import origin
    from torchshards.records.cache import RecordCache, entries_of, layout_of
    from torchshards.records.codec import Kind, field_of

    cache = RecordCache(path, readonly=True)
    entries, layout = entries_of(cache), layout_of(cache)
    fields = (
        {name: field_of(name, value) for name, value in cache[0].items()} if len(entries) else {}
    )
    made_from = origin.load(cache.path)
    return {
        "path": path if isinstance(cache.path, Path) else str(cache.path),
        "format": f"record cache ({layout.name})",
        "num_shards": cache.num_shards,
        "num_records": len(entries),
        "lowest_key": int(entries[0, 0]) if len(entries) else None,
        "highest_key": int(entries[-1, 0]) if len(entries) else None,
        "record_bytes": int(entries[:, 2].sum()),
        "file_bytes": sum(map(layout.data_size, range(cache.num_shards))),
        **({"filled_from": _in_words(made_from.name, made_from.identity)} if made_from else {}),
        "first_record": {
            f"field {name}": "text"
            if field.kind == Kind.TEXT
            else f"{field.dtype} {list(field.shape)}"
            for name, field in fields.items()
        },
    }


def _in_words(name: str, identity: dict[str, Any]) -> str:
    return f"{name}, {identity.get('kind')} of {identity.get('length')} tokens"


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
