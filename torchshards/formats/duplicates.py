"""Files that hold the same data as other files beside them, going by names and sizes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torchshards.formats.reading import AnyPath, in_parallel, is_file, read_bytes, size_of
from torchshards.storage import paths

COMPRESSION_ENDING = re.compile(r"\.(gz|zst|zstd|bz2|xz|lz4)\Z", re.IGNORECASE)
_TABLE_ENDING = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|arrow|feather)\Z")
_MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_[0-9]+_of_[0-9]+)?\.arrow")
_PART_NUMBER = re.compile(r"[_.-](?:part[_-]?)?[0-9]+(?=[_.-]|\Z)")
_MEGATRON_NAME = re.compile(r".*_(document|sentence)\.bin")
_SECOND_DOWNLOAD = re.compile(r" ?\([0-9]+\)(?=\.[^/]*\Z)")
SHARD_NAME = re.compile(r"(.*?)([0-9]+)-of-([0-9]+)(?:-[0-9a-f]{16})?(\.[^/]*)")
_WAY_OUT = "Choose one or the other with a glob, or list the files."


class Duplicate(NamedTuple):
    kind: str
    message: str
    is_certain: bool = False


def among(files: Sequence[AnyPath]) -> Iterator[Duplicate]:
    """At most one of each kind. A path that is simply listed twice is taken to be meant."""
    files = list(dict.fromkeys(files))
    if len(files) > 1:
        for search in (_partitions, _map_cache, _conversions, _downloads, _two_shardings, _links):
            if found := search(files):
                yield found


def map_caches(files: Sequence[AnyPath]) -> list[AnyPath]:
    """What the datasets library's map, filter and shuffle left beside the files they read."""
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
        if adds_up or is_megatrons:
            starts = [read_bytes(part, 64) for part in parts[:16]]
            starts_alike = read_bytes(merged, 64).startswith(tuple(filter(None, starts)))
            if starts_alike or is_megatrons:
                return Duplicate(
                    "partitions",
                    f"{merged}: looks like the merge of {parts[0].name} and the other partitions "
                    f"beside it, so the same data would be read twice. {_WAY_OUT}",
                    is_certain=adds_up and starts_alike,
                )
    return None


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
    """X.json beside X.parquet is more often about it than a copy of it."""
    return sum(".json" in Path(path.name).suffixes for path in pair) == 1


def _downloads(files: Sequence[AnyPath]) -> Duplicate | None:
    """A browser saves a second download of a.bin as "a (1).bin"."""
    by_name = {str(path): path for path in files}
    for name, path in by_name.items():
        first = by_name.get(_SECOND_DOWNLOAD.sub("", name), path)
        if first != path and is_file(path) and size_of(first) == size_of(path):
            return Duplicate(
                "downloads",
                f"{path}: looks like a copy of {first.name}, so the same data may be read twice. "
                f"{_WAY_OUT}",
            )
    return None


def _two_shardings(files: Sequence[AnyPath]) -> Duplicate | None:
    """Saving again with another number of shards leaves the old ones in place."""
    first: dict[tuple[str, str], tuple[str, AnyPath]] = {}
    for path in files:
        if found := SHARD_NAME.fullmatch(path.name):
            stem, _, count, ending = found.groups()
            other_count, other = first.setdefault((f"{path.parent}/{stem}", ending), (count, path))
            if other_count != count:
                return Duplicate(
                    "shardings",
                    f"{other} and {path.name}: belong to two sets of shards, so the same data may "
                    f"be read twice. {_WAY_OUT}",
                )
    return None


def _links(files: Sequence[AnyPath]) -> Duplicate | None:
    local = [path for path in files if isinstance(path, Path)]
    first: dict[tuple[int, ...], Path] = {}
    for path, status in zip(local, in_parallel(paths.status, local), strict=True):
        if status and status.st_ino and status.st_size:  # some FUSE mounts number every file 0
            identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
            if (other := first.setdefault(identity, path)) != path:
                return Duplicate(
                    "links",
                    f"{other} and {path}: are one file under two names, so its data is read "
                    f"twice. {_WAY_OUT}",
                )
    return None
