"""The format that `prepare` writes: a manifest, bare token files and document ends.

docs/formats.md describes it.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.block_checksums import table_bytes
from torchshards.storage.json_files import JsonFile
from torchshards.storage.lock import mark_in_use
from torchshards.storage.pieces.checked import BlockTable
from torchshards.storage.reading import AnyPath, check_size, in_parallel, read_bytes
from torchshards.tokens.formats.base import (
    INDEX_BYTES_TO_CHECK,
    MOST_SHARDS_TO_EXAMINE,
    WIDTHS,
    Columns,
    Description,
    Details,
    Hints,
    LossMask,
    StatedFile,
    TokenFile,
    with_columns,
    with_details,
    with_loss_masks,
    with_stated_files,
)
from torchshards.tokens.formats.prepared_columns import KeptColumns, OriginColumns, checked_bytes

FORMAT = "torchshards-corpus"
# A release that cannot apply loss masks must not open a corpus that has them.
VERSION, VERSION_WITH_MASKS = 1, 2
MANIFEST = "manifest.json"
WORK_FOLDER = ".torchshards"  # It holds the writers' lock and progress. Readers never need it.
SUFFIXES = {"inputs": ".sha256", "tokenizer": ".json"}
_CONTENT_NAME = re.compile(r"(shard-[0-9]+-[0-9]+|inputs|tokenizer)-[0-9a-f]{16}\.[\w.]+")


# The field names in these schemas are the manifest's keys, so they must never change.
class FileEntry(TypedDict):
    path: json_files.Name
    sha256: json_files.Name


class _OptionalOrigins(TypedDict, total=False):
    records_before: json_files.Count  # to add to each number, if the shard is of part of a file


class OriginsEntry(FileEntry, _OptionalOrigins):
    pass


class MetadataEntry(FileEntry):
    columns: list[str]  # the kept fields that any of the shard's records had
    other_fields: list[str]  # those of a record that lacked one, for the message about a wrong name


class _OptionalFiles(TypedDict, total=False):
    origins: OriginsEntry
    metadata: MetadataEntry
    loss_mask: FileEntry
    checksums: FileEntry  # the block checksums of the files of `sized_files`, end to end


class ShardEntry(_OptionalFiles):
    num_tokens: json_files.Count
    num_documents: json_files.Count
    tokens: FileEntry
    ends: FileEntry


@dataclass
class TokenizerEntry:
    name: json_files.Name
    vocab_size: json_files.Count
    kind: json_files.Name | None = None
    file: FileEntry | None = None


@dataclass
class Contents:
    """The part of a manifest that readers need."""

    dtype: json_files.TokenType
    num_tokens: json_files.Count
    num_documents: json_files.Count
    shards: list[ShardEntry]
    summary: dict[str, json_files.Count]
    tokenizer: TokenizerEntry | None = None
    bos_id: json_files.TokenId | None = None
    eos_id: json_files.TokenId | None = None
    pad_id: json_files.TokenId | None = None


@dataclass
class _Version:
    version: json_files.Count


@dataclass
class _Recipe:
    recipe: dict[str, Any]


@dataclass
class _Inputs:
    inputs: FileEntry


class ListedFile(NamedTuple):
    path: AnyPath
    sha256: str


def load_manifest(path: AnyPath) -> JsonFile | None:
    """Checks only the format and the version, so that `prepare` can replace a damaged corpus."""
    if (manifest := json_files.find_manifest(path, FORMAT)) is None:
        return None
    version = json_files.decode(manifest.path, manifest.content, _Version).version
    if version not in (VERSION, VERSION_WITH_MASKS):
        raise DataError(
            f"{manifest.path}: has format version {version}, and this torchshards reads up to "
            f"version {VERSION_WITH_MASKS}. Upgrade torchshards."
        )
    return manifest


def contents_of(manifest: JsonFile) -> Contents:
    tokenizer = manifest.content.get("tokenizer") or None  # An empty object also means none.
    return json_files.decode(manifest.path, manifest.content | {"tokenizer": tokenizer}, Contents)


def recipe_of(manifest: JsonFile) -> dict[str, Any]:
    """The tokenizer's fingerprint and the options of the call that first made the corpus."""
    return json_files.decode(manifest.path, manifest.content, _Recipe).recipe


def inputs_file(manifest: JsonFile) -> ListedFile:
    """The file that holds the hashes of the corpus's inputs."""
    entry = json_files.decode(manifest.path, manifest.content, _Inputs).inputs
    return ListedFile(path_of(manifest, entry), entry["sha256"])


def is_own_name(path: AnyPath) -> bool:
    return path.name == MANIFEST or bool(_CONTENT_NAME.fullmatch(path.name))


def snapshot_name(manifest: dict[str, Any]) -> str:
    """The name of the manifest's snapshot: a copy that readers lock to keep their files alive."""
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    return f".manifest-{digest[:16]}.json"


def path_of(manifest: JsonFile, entry: FileEntry) -> AnyPath:
    return json_files.listed_file(manifest.path, entry["path"])


def files_of(shard: ShardEntry) -> list[FileEntry]:
    optional = (
        shard.get("origins"),
        shard.get("metadata"),
        shard.get("loss_mask"),
        shard.get("checksums"),
    )
    return [shard["tokens"], shard["ends"], *(entry for entry in optional if entry)]


def sized_files(shard: ShardEntry, width: int) -> list[tuple[FileEntry, int, int]]:
    """The tokens, the ends and any mask, each with its number of entries and their width."""
    files = [
        (shard["tokens"], shard["num_tokens"], width),
        (shard["ends"], shard["num_documents"], 8),
    ]
    if mask := shard.get("loss_mask"):
        files.append((mask, (shard["num_tokens"] + 7) // 8, 1))
    return files


def origins_of(shard: ShardEntry, path_of: Callable[[FileEntry], AnyPath]) -> OriginColumns | None:
    if not (entry := shard.get("origins")):
        return None
    before = entry.get("records_before", 0)
    return OriginColumns(path_of(entry), entry["sha256"], shard["num_documents"], before)


def kept_columns_of(
    shard: ShardEntry, path_of: Callable[[FileEntry], AnyPath]
) -> KeptColumns | None:
    entry = shard.get("metadata")
    return KeptColumns(path_of(entry), entry["sha256"], entry["columns"]) if entry else None


def listed_files(manifest: JsonFile) -> list[ListedFile]:
    """The path and checksum of every file that belongs to the corpus."""
    contents = contents_of(manifest)
    entries = [entry for shard in contents.shards for entry in files_of(shard)]
    if contents.tokenizer and contents.tokenizer.file:
        entries.append(contents.tokenizer.file)
    files = [ListedFile(path_of(manifest, entry), entry["sha256"]) for entry in entries]
    return [*files, inputs_file(manifest)]


def describe(path: AnyPath, hints: Hints) -> Description | None:
    manifest = load_manifest(path)
    while manifest:
        snapshot = manifest.path.with_name(snapshot_name(manifest.content))
        if not isinstance(snapshot, Path):  # A rebuild deletes nothing from object storage.
            return _describe(manifest, None, None, hints)
        lease = mark_in_use(snapshot)
        # With no snapshot, either the corpus was copied without its hidden files, or a rebuild has
        # just replaced the manifest.
        if lease is None and (newer := load_manifest(path)) and newer.content != manifest.content:
            manifest = newer
            continue
        return _describe(manifest, snapshot if lease else None, lease, hints)
    return None


def examine_every_shard(manifest: JsonFile) -> None:
    """Makes the checks that opening makes of a small corpus, however large this one is."""
    _describe(manifest, None, None, Hints(), examine_all=True)


def _describe(
    manifest: JsonFile,
    snapshot: AnyPath | None,
    lease: object,
    hints: Hints,
    examine_all: bool = False,
) -> Description:
    contents = contents_of(manifest)
    shards, tokenizer = contents.shards, contents.tokenizer
    tokens_in_shards = (shard["num_tokens"] for shard in shards)
    documents_in_shards = (shard["num_documents"] for shard in shards)
    examine_all = examine_all or len(shards) <= MOST_SHARDS_TO_EXAMINE
    json_files.check_total(manifest.path, "num_tokens", contents.num_tokens, tokens_in_shards)
    json_files.check_total(
        manifest.path, "num_documents", contents.num_documents, documents_in_shards
    )
    files = in_parallel(partial(_token_file, manifest, contents, hints, examine_all), shards)
    description = Description(
        "torchshards",
        files,
        eos_id=contents.eos_id,
        pad_id=contents.pad_id,
        vocab_size=tokenizer.vocab_size if tokenizer else None,
        tokenizer=tokenizer.name if tokenizer else None,
    )
    details = Details(
        summary=contents.summary,
        manifest=snapshot or manifest.path,
        stable_path=snapshot,
        keep_alive=lease,
    )
    return with_details(description, details)


def _token_file(
    manifest: JsonFile, contents: Contents, hints: Hints, examine: bool, shard: ShardEntry
) -> TokenFile:
    located = partial(path_of, manifest)
    sized = sized_files(shard, WIDTHS[contents.dtype])
    tokens, ends, *masks = paths = [located(entry) for entry, _, _ in sized]
    sizes = [count * width for _, count, width in sized]
    indexes_are_small = contents.num_documents * 8 <= INDEX_BYTES_TO_CHECK
    masks_are_small = contents.num_tokens // 8 <= INDEX_BYTES_TO_CHECK
    are_small = False, indexes_are_small, masks_are_small  # Tokens are never hashed whole.
    table = located(shard["checksums"]) if "checksums" in shard else None
    *table_offsets, table_size = accumulate(map(table_bytes, sizes), initial=0)
    # A remote file with no block checksums is cached by its version, which has to be asked for.
    examine = examine or not (table or isinstance(tokens, Path))
    stated = {
        path: StatedFile(
            size,
            entry["sha256"],
            BlockTable(table, table_size, offset) if table else None,
            is_small,
            examine,
        )
        for path, size, (entry, _, _), offset, is_small in zip(
            paths, sizes, sized, table_offsets, are_small, strict=False
        )
    }
    if hints.loss_mask is False:
        masks = []
    if examine:
        for path, (_, count, width) in zip([tokens, ends, *masks], sized, strict=False):
            check_size(path, count, width, manifest.path)
        if table:
            check_size(table, table_size, 1, manifest.path)
        _check_index(shard, tokens, ends, stated[ends].is_small)
        for mask in masks:
            if stated[mask].is_small:
                checked_bytes(mask, stated[mask].sha256)

    checksum = shard["tokens"]["sha256"] + shard["ends"]["sha256"]
    file = TokenFile(tokens, contents.dtype, [shard["num_tokens"]], ends=ends, checksum=checksum)
    columns: list[Columns | None] = [kept_columns_of(shard, located), origins_of(shard, located)]
    file = with_columns(file, [each for each in columns if each])
    file = with_loss_masks(file, [LossMask(mask, 1, [shard["num_tokens"]]) for mask in masks])
    return with_stated_files(file, stated)


def _check_index(shard: ShardEntry, tokens_path: AnyPath, path: AnyPath, in_full: bool) -> None:
    """Checks the document ends at `path`: all of them if `in_full`, and else only the last few."""
    skipped = 0 if in_full else max(0, shard["num_documents"] - 512)
    data = read_bytes(path, offset=skipped * 8)
    ends = np.frombuffer(data, "<u8", len(data) // 8)
    last = int(ends[-1]) if len(ends) else 0
    if last != shard["num_tokens"]:
        fault = f"its last document ends at token {last:,} of {shard['num_tokens']:,}"
    elif (ends[1:] < ends[:-1]).any():
        fault = f"document {skipped + np.argmax(ends[1:] < ends[:-1]) + 1} ends before it starts"
    elif in_full and hashlib.sha256(data).hexdigest() != shard["ends"]["sha256"]:
        fault = "its checksum is not the manifest's"
    else:
        return
    raise DataError(
        f"{path}: the index disagrees with {tokens_path.name}: "
        f"{fault}. Restore it, or prepare the corpus again."
    )
