"""Finds files that repeat other files' data, by their names, sizes, and first and last bytes."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torchshards.storage import paths
from torchshards.storage.reading import AnyPath, in_parallel, is_file, read_bytes, size_of

COMPRESSION_ENDING = re.compile(r"\.(gz|zst|zstd|bz2|xz|lz4)\Z", re.IGNORECASE)
_TABLE_ENDING = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|arrow|feather)\Z")
_MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_[0-9]+_of_[0-9]+)?\.arrow")
_PART_NUMBER = re.compile(r"[_.-](?:part[_-]?)?[0-9]+(?=[_.-]|\Z)")
_MEGATRON_NAME = re.compile(r".*_(document|sentence)\.bin")
_COPY_MARK = re.compile(
    r"( ?\([0-9]+\)|( - |[ _.-])(copy|backup|bak|(doc_|chunk_|un)?shuf(fled)?))(?=\.[^/]*\Z)"
    r"|(\.(bak|orig|[0-9])|~)\Z",
    re.IGNORECASE,
)
SHARD_NAME = re.compile(r"(.*?)([0-9]+)-of-([0-9]+)(?:-[0-9a-f]{16})?(\.[^/]*)")
_BYTES_TO_COMPARE, _PARTS_TO_COMPARE = 64, 16
_WAY_OUT = "Choose one or the other with a glob, or list the files."


class Duplicate(NamedTuple):
    kind: str
    message: str
    is_certain: bool = False


def among(files: Sequence[AnyPath]) -> Iterator[Duplicate]:
    """Yields at most one duplicate of each kind. A path that is listed twice is not reported."""
    files = list(dict.fromkeys(files))
    if len(files) < 2:
        return
    local = [path for path in files if isinstance(path, Path)]
    statuses = {
        path: status
        for path, status in zip(local, in_parallel(paths.status, local), strict=True)
        if status and status.st_size
    }
    found = [search(files) for search in (_map_cache, _conversions, _copies, _two_shardings)]
    yield from filter(None, [_partitions(files) or _merge(statuses), *found, _links(statuses)])


def map_caches(files: Sequence[AnyPath]) -> list[AnyPath]:
    """The cache files that the datasets library's map, filter and shuffle leave beside data."""
    arrow = [path for path in files if path.suffix == ".arrow"]
    with_data = {path.parent for path in arrow if not _MAP_CACHE.fullmatch(path.name)}
    return [path for path in arrow if _MAP_CACHE.fullmatch(path.name) and path.parent in with_data]


def _map_cache(files: Sequence[AnyPath]) -> Duplicate | None:
    if not (caches := map_caches(files)):
        return None
    return Duplicate(
        "cache",
        f"{caches[0]}: is a cache that the datasets library made from the files beside it, so "
        "their rows are read twice. Name the dataset's folder instead.",
    )


def _partitions(files: Sequence[AnyPath]) -> Duplicate | None:
    """Megatron's --partitions leaves P_0_text_document and P_1_... beside P_text_document."""
    by_name = {str(path): path for path in files}
    parts_of: dict[AnyPath, list[AnyPath]] = defaultdict(list)
    for name, path in by_name.items():
        for number in _PART_NUMBER.finditer(name, len(name) - len(path.name)):
            if merged := by_name.get(name[: number.start()] + name[number.end() :]):
                parts_of[merged].append(path)
    for merged, parts in parts_of.items():
        is_megatrons = bool(_MEGATRON_NAME.fullmatch(merged.name))
        if not (len(parts) > 1 or is_megatrons) or not all(map(is_file, [merged, *parts])):
            continue
        adds_up = sum(map(size_of, parts)) == size_of(merged) > 0
        if not (adds_up or is_megatrons):
            continue
        # Names alone do not settle it: wiki_2023_text_document is no part of wiki_text_document.
        is_alike = any(_alike_at_each_end(merged, parts))
        if is_alike or (adds_up and is_megatrons):
            return _merged(merged, parts, is_certain=adds_up and is_alike)
    return None


def _merge(statuses: dict[Path, os.stat_result]) -> Duplicate | None:
    """Finds a file that is the others joined, as `cat` or merge_datasets.py writes it."""
    sizes = {path: found.st_size for path, found in statuses.items() if stat.S_ISREG(found.st_mode)}
    if len(sizes) < 3:
        return None
    merged = max(sizes, key=sizes.__getitem__)
    parts = [path for path in sizes if path != merged and path.suffix == merged.suffix]
    adds_up = sum(sizes[part] for part in parts) == sizes[merged] >= 4 * _BYTES_TO_COMPARE
    if len(parts) > 1 and adds_up and all(_alike_at_each_end(merged, parts)):
        return _merged(merged, parts, is_certain=False)
    return None


def _alike_at_each_end(merged: AnyPath, parts: Sequence[AnyPath]) -> tuple[bool, bool]:
    """Whether `merged` starts like one of the first parts, and ends like one of the last."""

    def start(path: AnyPath) -> bytes:
        return read_bytes(path, _BYTES_TO_COMPARE)

    def end(path: AnyPath) -> bytes:
        return read_bytes(path, _BYTES_TO_COMPARE, max(0, size_of(path) - _BYTES_TO_COMPARE))

    return (
        start(merged).startswith(tuple(filter(None, map(start, parts[:_PARTS_TO_COMPARE])))),
        end(merged).endswith(tuple(filter(None, map(end, parts[-_PARTS_TO_COMPARE:])))),
    )


def _merged(merged: AnyPath, parts: Sequence[AnyPath], is_certain: bool) -> Duplicate:
    return Duplicate(
        "partitions",
        f"{merged}: looks like the merge of {parts[0].name} and the other partitions beside it, so "
        f"the same data would be read twice. {_WAY_OUT}",
        is_certain,
    )


def _conversions(files: Sequence[AnyPath]) -> Duplicate | None:
    """A file beside its compressed copy, or a table saved in two formats."""
    first: dict[str, AnyPath] = {}
    for path in files:
        stem = _TABLE_ENDING.sub(".table", COMPRESSION_ENDING.sub("", str(path)))
        if (other := first.setdefault(stem, path)) != path and not _is_description(path, other):
            return Duplicate(
                "conversions",
                f"{other} and {path.name}: differ only in their endings, so the same data may be "
                f"read twice. {_WAY_OUT}",
            )
    return None


def _is_description(*pair: AnyPath) -> bool:
    """X.json beside X.parquet is more often its metadata than a copy of it."""
    return sum(".json" in Path(path.name).suffixes for path in pair) == 1


def _copies(files: Sequence[AnyPath]) -> Duplicate | None:
    """A browser's "a (1).bin", wget's a.bin.1, a backup or a shuffled copy, at the same size."""
    by_original_name: dict[str, AnyPath] = {}
    for path in sorted(files, key=lambda path: len(path.name)):
        first = by_original_name.setdefault(_COPY_MARK.sub("", str(path)), path)
        # "a (1).bin" and "a (2).bin", with no a.bin, are just numbered.
        if first == path or re.sub("[0-9]", "", first.name) == re.sub("[0-9]", "", path.name):
            continue
        if is_file(first) and is_file(path) and size_of(first) == size_of(path):
            return Duplicate(
                "copies",
                f"{path}: looks like a copy of {first.name}, so the same data may be read twice. "
                f"{_WAY_OUT}",
            )
    return None


def _two_shardings(files: Sequence[AnyPath]) -> Duplicate | None:
    """Saving again leaves the old shards in place, if their names hold another count or hash."""
    first_of_set: dict[tuple[str, str], tuple[str, AnyPath]] = {}
    by_number: dict[tuple[str, ...], AnyPath] = {}
    for path in files:
        if found := SHARD_NAME.fullmatch(path.name):
            stem, number, count, ending = found.groups()
            key = f"{path.parent}/{stem}", ending
            first_count, first = first_of_set.setdefault(key, (count, path))
            other = first if first_count != count else by_number.setdefault((*key, number), path)
            if other != path:
                return Duplicate(
                    "shardings",
                    f"{other} and {path.name}: belong to two sets of shards, so the same data may "
                    f"be read twice. {_WAY_OUT}",
                )
    return None


def _links(statuses: dict[Path, os.stat_result]) -> Duplicate | None:
    first: dict[tuple[int, ...], Path] = {}
    for path, status in statuses.items():
        identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        # Some FUSE mounts number every file 0.
        if status.st_ino and (other := first.setdefault(identity, path)) != path:
            return Duplicate(
                "links",
                f"{other} and {path}: are one file under two names, so its data is read twice. "
                f"{_WAY_OUT}",
            )
    return None
