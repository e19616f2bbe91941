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
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.json_files import JsonFile
from torchshards.storage.lock import mark_in_use
from torchshards.storage.reading import AnyPath, check_size, in_parallel, read_bytes
from torchshards.tokens.formats.base import (
    INDEX_BYTES_TO_CHECK,
    WIDTHS,
    Checksums,
    Columns,
    Description,
    Details,
    Hints,
    LossMask,
    TokenFile,
    with_checksums,
    with_columns,
    with_details,
    with_loss_masks,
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
    optional = shard.get("origins"), shard.get("metadata"), shard.get("loss_mask")
    return [shard["tokens"], shard["ends"], *(entry for entry in optional if entry)]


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


def _describe(
    manifest: JsonFile, snapshot: AnyPath | None, lease: object, hints: Hints
) -> Description:
    contents = contents_of(manifest)
    dtype, shards, tokenizer = contents.dtype, contents.shards, contents.tokenizer
    tokens_in_shards = (shard["num_tokens"] for shard in shards)
    documents_in_shards = (shard["num_documents"] for shard in shards)
    json_files.check_total(manifest.path, "num_tokens", contents.num_tokens, tokens_in_shards)
    json_files.check_total(
        manifest.path, "num_documents", contents.num_documents, documents_in_shards
    )
    check_in_full = contents.num_documents * 8 <= INDEX_BYTES_TO_CHECK

    def token_file(shard: ShardEntry) -> TokenFile:
        tokens, ends = path_of(manifest, shard["tokens"]), path_of(manifest, shard["ends"])
        check_size(tokens, shard["num_tokens"], WIDTHS[dtype], manifest.path)
        check_size(ends, shard["num_documents"], 8, manifest.path)
        _check_index(shard, tokens, ends, check_in_full)
        tokens_checksum, ends_checksum = shard["tokens"]["sha256"], shard["ends"]["sha256"]
        unchecked = Checksums(tokens_checksum, None if check_in_full else ends_checksum)
        checksum = tokens_checksum + ends_checksum
        file = TokenFile(tokens, dtype, [shard["num_tokens"]], ends=ends, checksum=checksum)
        located = partial(path_of, manifest)
        columns: list[Columns | None] = [
            kept_columns_of(shard, located),
            origins_of(shard, located),
        ]
        file = with_columns(file, [each for each in columns if each])
        if (entry := shard.get("loss_mask")) and hints.loss_mask is not False:
            check_size(located(entry), (shard["num_tokens"] + 7) // 8, 1, manifest.path)
            if contents.num_tokens // 8 <= INDEX_BYTES_TO_CHECK:
                checked_bytes(located(entry), entry["sha256"])
            file = with_loss_masks(file, [LossMask(located(entry), 1, [shard["num_tokens"]])])
        return with_checksums(file, unchecked)

    files = in_parallel(token_file, shards)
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
