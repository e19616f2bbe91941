"""The format that `prepare` writes: a manifest, bare token files and document ends.

docs/formats.md describes it.
"""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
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
    Description,
    Details,
    Hints,
    TokenFile,
    with_checksums,
    with_details,
)

FORMAT = "torchshards-corpus"
VERSION = 1
MANIFEST = "manifest.json"
WORK_FOLDER = ".torchshards"  # It holds the writers' lock and progress. Readers never need it.
SUFFIXES = {"inputs": ".sha256", "tokenizer": ".json"}
_CONTENT_NAME = re.compile(r"(shard-[0-9]+-[0-9]+|inputs|tokenizer)-[0-9a-f]{16}\.[\w.]+")


# The field names in these schemas are the manifest's keys, so they must never change.
class FileEntry(TypedDict):
    path: json_files.Name
    sha256: json_files.Name


class ShardEntry(TypedDict):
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
    if version != VERSION:
        raise DataError(
            f"{manifest.path}: has format version {version}, and this torchshards reads version "
            f"{VERSION}. Upgrade torchshards."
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


def listed_files(manifest: JsonFile) -> list[ListedFile]:
    """The path and checksum of every file that belongs to the corpus."""
    contents = contents_of(manifest)
    entries = [entry for shard in contents.shards for entry in (shard["tokens"], shard["ends"])]
    if contents.tokenizer and contents.tokenizer.file:
        entries.append(contents.tokenizer.file)
    files = [ListedFile(path_of(manifest, entry), entry["sha256"]) for entry in entries]
    return [*files, inputs_file(manifest)]


def describe(path: AnyPath, hints: Hints) -> Description | None:
    manifest = load_manifest(path)
    while manifest:
        snapshot = manifest.path.with_name(snapshot_name(manifest.content))
        if not isinstance(snapshot, Path):  # A rebuild deletes nothing from object storage.
            return _describe(manifest, None, None)
        lease = mark_in_use(snapshot)
        # With no snapshot, either the corpus was copied without its hidden files, or a rebuild has
        # just replaced the manifest.
        if lease is None and (newer := load_manifest(path)) and newer.content != manifest.content:
            manifest = newer
            continue
        return _describe(manifest, snapshot if lease else None, lease)
    return None


def _describe(manifest: JsonFile, snapshot: AnyPath | None, lease: object) -> Description:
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
