"""Our own corpus: a manifest, bare token files and document ends. See docs/formats.md."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage.lock import mark_in_use
from torchshards.storage.reading import (
    AnyPath,
    Json,
    check_size,
    find_manifest,
    in_parallel,
    read_bytes,
)
from torchshards.tokens.formats.base import (
    INDEX_BYTES_TO_CHECK,
    WIDTHS,
    Checksums,
    Description,
    Details,
    Hints,
    TokenFile,
)

FORMAT = "torchshards-corpus"
VERSION = 1
MANIFEST = "manifest.json"
WORK_FOLDER = ".torchshards"  # the writers' lock and ledger; readers need nothing in it
SUFFIXES = {"inputs": ".sha256", "tokenizer": ".json"}
_CONTENT_NAME = re.compile(r"(shard-[0-9]+-[0-9]+|inputs|tokenizer)-[0-9a-f]{16}\.[\w.]+")


def load_manifest(path: AnyPath) -> Json | None:
    manifest = find_manifest(path, FORMAT)
    if manifest and manifest.count("version") != VERSION:
        raise DataError(
            f"{manifest.path}: has format version {manifest.count('version')}, and this "
            f"torchshards reads version {VERSION}. Upgrade torchshards."
        )
    return manifest


def is_own_name(path: AnyPath) -> bool:
    return path.name == MANIFEST or bool(_CONTENT_NAME.fullmatch(path.name))


def snapshot_name(manifest: dict[str, Any]) -> str:
    """The name of a manifest's copy, which readers lock so that a rebuild keeps their files."""
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    return f".manifest-{digest[:16]}.json"


def file_of(entry: Json) -> AnyPath:
    return entry.file("path")


def file_entries(manifest: Json) -> list[Json]:
    """The path and checksum of every file that belongs to the corpus."""
    shards = manifest.children("shards")
    entries = [shard.child(kind) for shard in shards for kind in ("tokens", "ends")]
    if manifest.raw.get("tokenizer") and "file" in manifest.child("tokenizer").raw:
        entries.append(manifest.child("tokenizer").child("file"))
    return [*entries, manifest.child("inputs")]


def describe(path: AnyPath, hints: Hints) -> Description | None:
    manifest = load_manifest(path)
    while manifest:
        snapshot = manifest.path.with_name(snapshot_name(manifest.raw))
        if not isinstance(snapshot, Path):  # nothing is ever deleted from object storage
            return _describe(manifest, None, None)
        lease = mark_in_use(snapshot)
        # No snapshot: either a copy without hidden files, or a rebuild has just removed it.
        if lease is None and (newer := load_manifest(path)) and newer.raw != manifest.raw:
            manifest = newer
            continue
        return _describe(manifest, snapshot if lease else None, lease)
    return None


def _describe(manifest: Json, snapshot: AnyPath | None, lease: object) -> Description:
    dtype, shards = manifest.dtype("dtype"), manifest.children("shards")
    manifest.check_total("num_tokens", shards)
    check_in_full = manifest.check_total("num_documents", shards) * 8 <= INDEX_BYTES_TO_CHECK

    def token_file(shard: Json) -> TokenFile:
        tokens, ends = shard.child("tokens"), shard.child("ends")
        check_size(file_of(tokens), shard.count("num_tokens"), WIDTHS[dtype], manifest.path)
        check_size(file_of(ends), shard.count("num_documents"), 8, manifest.path)
        _check_index(shard, check_in_full)
        checksum = tokens.text("sha256") + ends.text("sha256")
        count = shard.count("num_tokens")
        for_later = Checksums(tokens.text("sha256"), None if check_in_full else ends.text("sha256"))
        return TokenFile(
            file_of(tokens),
            dtype,
            [count],
            ends=file_of(ends),
            checksum=checksum,
            _checksums=for_later,
        )

    files = in_parallel(token_file, shards)
    tokenizer = manifest.child("tokenizer") if manifest.raw.get("tokenizer") else None
    return Description(
        "torchshards",
        files,
        eos_id=manifest.optional_id("eos_id"),
        pad_id=manifest.optional_id("pad_id"),
        vocab_size=tokenizer.count("vocab_size") if tokenizer else None,
        tokenizer=tokenizer.text("name") if tokenizer else None,
        _details=Details(
            summary={
                key: manifest.child("summary").count(key) for key in manifest.child("summary").raw
            },
            manifest=snapshot or manifest.path,
            stable_path=snapshot,
            keep_alive=lease,
        ),
    )


def _check_index(shard: Json, in_full: bool) -> None:
    entry = shard.child("ends")
    skipped = 0 if in_full else max(0, shard.count("num_documents") - 512)
    data = read_bytes(file_of(entry), offset=skipped * 8)
    ends = np.frombuffer(data, "<u8", len(data) // 8)
    last = int(ends[-1]) if len(ends) else 0
    if last != shard.count("num_tokens"):
        fault = f"its last document ends at token {last:,} of {shard.count('num_tokens'):,}"
    elif (ends[1:] < ends[:-1]).any():
        fault = f"document {skipped + np.argmax(ends[1:] < ends[:-1]) + 1} ends before it starts"
    elif in_full and hashlib.sha256(data).hexdigest() != entry.text("sha256"):
        fault = "its checksum is not the manifest's"
    else:
        return
    raise DataError(
        f"{file_of(entry)}: the index disagrees with {file_of(shard.child('tokens')).name}: "
        f"{fault}. Restore it, or prepare the corpus again."
    )
