"""Finds a tokenizer from a name, a path, an object or a corpus's manifest."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from torchshards.common.errors import DataError, warn
from torchshards.storage import json_files, paths
from torchshards.storage.reading import read_bytes
from torchshards.text.tokenizers import (
    compact,
    config,
    files,
    hub,
    huggingface,
    simple,
    special,
    tiktoken_encodings,
)
from torchshards.text.tokenizers.base import NoSpellingError
from torchshards.text.tokenizers.definition import Definition
from torchshards.text.tokenizers.tokenizer import Tokenizer, with_ids
from torchshards.tokens.formats import prepared

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.+-]*(/\w[\w.+-]*)*)?")
_FILE_SUFFIXES = (".json", ".tiktoken", ".model", ".txt")


def load_tokenizer(
    tokenizer: Any,
    *,
    bos_id: int | None = None,
    eos_id: int | None = None,
    pattern: str | None = None,
) -> Tokenizer:
    """A tokenizer from a name, a path or an object.

    Args:
        tokenizer: "bytes", "gpt2", a Hugging Face hub name (or "NAME@REVISION") or
            "tiktoken:NAME"; the path of a tokenizer.json or its folder, a tiktoken rank file, a
            compact vocabulary or a prepared corpus; a tokenizers, transformers or tiktoken object;
            or any object with `encode(text)` and `vocab_size`.
        bos_id, eos_id: for tokenizers that do not name these, or to use other ones.
        pattern: how a rank file splits text: a published encoding's name, or a regular expression.
    """
    if isinstance(tokenizer, str | os.PathLike):
        loaded = _from_name(tokenizer, pattern)
    else:
        loaded = _from_object(tokenizer)
    if bos_id is not None or eos_id is not None:
        loaded = with_ids(loaded, bos_id, eos_id)
    sizes = [i + 1 for i in (loaded.bos_id, loaded.eos_id, loaded.pad_id) if i is not None]
    if max(sizes, default=0) > loaded.vocab_size + 256:
        warn(f"the id {max(sizes) - 1} is far past the {loaded.vocab_size:,} ids of {loaded.name}.")
    loaded.vocab_size = max([loaded.vocab_size, *sizes])
    return loaded


def _from_name(given: paths.PathLike, pattern: str | None) -> Tokenizer:
    name = os.fspath(given)
    if given == "bytes":
        return simple.ByteTokenizer(simple.ByteBackend())
    if given == "gpt2":
        return huggingface.load_gpt2()
    if name.startswith("tiktoken:"):
        name = name.removeprefix("tiktoken:")
        if "/" in name or "." in name:
            path = paths.absolute(name)
            return tiktoken_encodings.from_rank_file(path, files.read(path), pattern)
        return tiktoken_encodings.from_name(name)
    path = paths.absolute(name)
    if name and files.if_present(path):
        return _from_path(path, pattern)
    if not isinstance(given, str) or name.endswith(_FILE_SUFFIXES) or not _HUB_NAME.fullmatch(name):
        raise DataError(f"{path}: no such tokenizer file or folder. Check the path.")
    advice = f"Check the name. {files.HOW_TO_CONVERT}"
    data = files.read(hub.require(name, "tokenizer.json", advice))
    parsed = Definition(name, data)
    settings = config.read(parsed, lambda file: hub.fetch(name, file), is_on_hub=True)
    return huggingface.from_definition(name, parsed, settings)


def _from_path(path: Path, pattern: str | None) -> Tokenizer:
    if path.is_dir() or path.name == prepared.MANIFEST:
        if manifest := prepared.load_manifest(path):
            return stored_tokenizer(manifest)
        if not files.if_present(path / "tokenizer.json"):
            raise DataError(f"{path}: holds no tokenizer.json. {files.HOW_TO_CONVERT}.")
        path = path / "tokenizer.json"
    data = files.read(path)
    if not data[:64].lstrip().startswith(b"{"):
        return tiktoken_encodings.from_rank_file(path, data, pattern)
    if b'"compact_to_gpt2"' in data:  # This spares parsing a large tokenizer.json twice.
        saved = files.parse(path, data)
        if "compact_to_gpt2" in saved.content:
            return compact.from_json(saved)
    parsed = Definition(str(path), data)
    settings = config.read(parsed, lambda file: files.if_present(path.with_name(file)), False)
    if path.name != "tokenizer.json":
        settings = config.without_unknown_tokens(settings, parsed)
    return huggingface.from_definition(path.name, parsed, settings)


def _from_object(given: Any) -> Tokenizer:
    if isinstance(given, Tokenizer):
        return given
    if hasattr(given, "_mergeable_ranks"):  # It is a tiktoken Encoding.
        return tiktoken_encodings.from_encoding(given)
    inner = getattr(given, "backend_tokenizer", given)
    if type(inner).__module__.startswith("tokenizers") and hasattr(inner, "to_str"):
        keys = [f"{role.value}_token" for role in special.Role]
        settings = {key: getattr(given, key, None) for key in keys}
        name = Path(getattr(given, "name_or_path", "") or "tokenizer").name
        parsed = Definition(name, inner.to_str().encode())
        return huggingface.from_definition(name, parsed, settings)
    if hasattr(given, "special_tokens_map"):
        raise TypeError(
            "this transformers tokenizer adds special tokens by itself and has no tokenizer.json. "
            "Wrap it in an object with encode(text), vocab_size and eos_id."
        )
    return simple.wrap(given)


def stored_tokenizer(manifest: json_files.JsonFile) -> Tokenizer:
    """The tokenizer that was stored with a corpus, with that corpus's special ids."""
    contents = prepared.contents_of(manifest)
    entry = contents.tokenizer
    if entry is None or entry.kind == simple.UserBackend.kind:
        raise NoSpellingError(
            f"{manifest.path}: was prepared from ids or with a tokenizer object, so no tokenizer "
            "is stored with it. Use the one that made the ids."
        )
    tokenizer = _from_entry(manifest, entry)
    tokenizer.vocab_size = entry.vocab_size
    tokenizer.bos_id, tokenizer.eos_id = contents.bos_id, contents.eos_id
    tokenizer.pad_id = contents.pad_id
    return tokenizer


def _from_entry(manifest: json_files.JsonFile, entry: prepared.TokenizerEntry) -> Tokenizer:
    if entry.kind == simple.ByteBackend.kind:
        return simple.ByteTokenizer(simple.ByteBackend())
    if entry.kind is None or entry.file is None:
        raise DataError(
            f'{manifest.path}: "tokenizer" must have a "kind" and a "file". Correct it.'
        )
    path = prepared.path_of(manifest, entry.file)
    data = read_bytes(path)
    if hashlib.sha256(data).hexdigest() != entry.file["sha256"]:
        raise DataError(f"{path}: its checksum is not the manifest's. Restore the file.")
    if entry.kind == huggingface.HuggingFaceBackend.kind:
        return huggingface.from_stored(entry.name, data)
    if entry.kind == tiktoken_encodings.TiktokenBackend.kind:
        return tiktoken_encodings.from_stored(entry.name, json_files.load(path))
    if entry.kind == compact.CompactBackend.kind:
        return compact.from_json(json_files.load(path))
    raise DataError(f"{manifest.path}: has a {entry.kind!r} tokenizer. Upgrade torchshards.")
