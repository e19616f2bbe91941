"""Finding a tokenizer from what the user gave."""

import copy
import hashlib
import os
import re
from pathlib import Path
from typing import Any

from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.storage import paths, signatures
from torchshards.storage.reading import Json, read_bytes
from torchshards.text.tokenizers import config, files, hub
from torchshards.text.tokenizers.base import Tokenizer
from torchshards.text.tokenizers.compact import CompactVocabulary
from torchshards.text.tokenizers.definition import Definition
from torchshards.text.tokenizers.huggingface import HuggingFaceTokenizer
from torchshards.text.tokenizers.ranks import TiktokenTokenizer
from torchshards.text.tokenizers.simple import ByteTokenizer, UserTokenizer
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
        loaded = _with_ids(loaded, bos_id, eos_id)
    special = [i + 1 for i in (loaded.bos_id, loaded.eos_id, loaded.pad_id) if i is not None]
    if max(special, default=0) > loaded.vocab_size + 256:
        warn(
            f"the id {max(special) - 1} is far past the {loaded.vocab_size:,} ids of {loaded.name}."
        )
    loaded.vocab_size = max([loaded.vocab_size, *special])
    return loaded


def _with_ids(found: Tokenizer, bos_id: int | None, eos_id: int | None) -> Tokenizer:
    """A copy with the user's own ids, about which there is then no doubt."""
    chosen = copy.copy(found)
    chosen.bos_id = found.bos_id if bos_id is None else arguments.token_id("bos_id", bos_id)
    chosen.eos_id = found.eos_id if eos_id is None else arguments.token_id("eos_id", eos_id)
    given = {"bos": bos_id, "eos": eos_id}
    if found._doubts:
        chosen._doubts = tuple(doubt for doubt in found._doubts if given[doubt.role] is None)
    return chosen


def load_gpt2() -> HuggingFaceTokenizer:
    data = files.read(hub.require(hub.GPT2, "tokenizer.json"))
    return HuggingFaceTokenizer.from_bytes("gpt2", data, {})


def _from_name(given: paths.PathLike, pattern: str | None) -> Tokenizer:
    name = os.fspath(given)
    if given == "bytes":
        return ByteTokenizer()
    if given == "gpt2":
        return load_gpt2()
    if name.startswith("tiktoken:"):
        name = name.removeprefix("tiktoken:")
        if "/" in name or "." in name:
            path = paths.absolute(name)
            return TiktokenTokenizer.from_rank_file(path, files.read(path), pattern)
        return TiktokenTokenizer.from_name(name)
    path = paths.absolute(name)
    if name and files.if_present(path):
        return _from_path(path, pattern)
    if not isinstance(given, str) or name.endswith(_FILE_SUFFIXES) or not _HUB_NAME.fullmatch(name):
        raise DataError(f"{path}: no such tokenizer file or folder. Check the path.")
    way_out = f"Check the name. {files.HOW_TO_CONVERT}"
    data = files.read(hub.require(name, "tokenizer.json", way_out))
    parsed = Definition(name, data)
    settings = config.read(parsed, lambda file: hub.fetch(name, file), is_on_hub=True)
    return HuggingFaceTokenizer(name, data, parsed, settings)


def _from_path(path: Path, pattern: str | None) -> Tokenizer:
    if path.is_dir() or path.name == prepared.MANIFEST:
        if manifest := prepared.load_manifest(path):
            return stored_tokenizer(manifest)
        if not files.if_present(path / "tokenizer.json"):
            raise DataError(f"{path}: holds no tokenizer.json. {files.HOW_TO_CONVERT}.")
        path = path / "tokenizer.json"
    data = files.read(path)
    if not data[:64].lstrip().startswith(b"{"):
        return TiktokenTokenizer.from_rank_file(path, data, pattern)
    if b'"compact_to_gpt2"' in data and "compact_to_gpt2" in (saved := files.parse(path, data)).raw:
        return CompactVocabulary._from_json(saved, load_gpt2)
    parsed = Definition(str(path), data)
    settings = config.read(parsed, lambda file: files.if_present(path.with_name(file)), False)
    if path.name != "tokenizer.json":
        settings = config.without_unknown_tokens(settings, parsed)
    return HuggingFaceTokenizer(path.name, data, parsed, settings)


def _from_object(given: Any) -> Tokenizer:
    if isinstance(given, Tokenizer):
        return given
    if hasattr(given, "_mergeable_ranks"):
        return TiktokenTokenizer.from_encoding(given)
    backend = getattr(given, "backend_tokenizer", given)
    if type(backend).__module__.startswith("tokenizers") and hasattr(backend, "to_str"):
        roles = ("bos", "eos", "pad", "cls", "sep")
        settings = {f"{role}_token": getattr(given, f"{role}_token", None) for role in roles}
        name = Path(getattr(given, "name_or_path", "") or "tokenizer").name
        return HuggingFaceTokenizer.from_bytes(name, backend.to_str().encode(), settings)
    if hasattr(given, "special_tokens_map"):
        raise TypeError(
            "this transformers tokenizer adds special tokens by itself and has no tokenizer.json. "
            "Wrap it in an object with encode(text), vocab_size and eos_id."
        )
    return UserTokenizer(given)


def stored_tokenizer(manifest: Json) -> Tokenizer:
    """The tokenizer that was stored with a corpus."""
    entry = manifest.child("tokenizer") if manifest.raw.get("tokenizer") else None
    if entry is None or entry.text("kind") == UserTokenizer._kind:
        raise DataError(
            f"{manifest.path}: was prepared from ids or with a tokenizer object, so no tokenizer "
            "is stored with it. Use the one that made the ids."
        )
    kind, name = entry.text("kind"), entry.text("name")
    tokenizer: Tokenizer = ByteTokenizer()
    if kind != ByteTokenizer._kind:
        path = prepared.file_of(entry.child("file"))
        data = read_bytes(path)
        if hashlib.sha256(data).hexdigest() != entry.child("file").text("sha256"):
            signatures.refuse_lfs_pointer(path, data)
            raise DataError(f"{path}: its checksum is not the manifest's. Restore the file.")
        if kind == HuggingFaceTokenizer._kind:
            tokenizer = HuggingFaceTokenizer.from_bytes(name, data, None)
        elif kind == TiktokenTokenizer._kind:
            tokenizer = TiktokenTokenizer.from_stored(name, Json.load(path))
        elif kind == CompactVocabulary._kind:
            tokenizer = CompactVocabulary._from_json(Json.load(path), load_gpt2)
        else:
            raise DataError(f"{manifest.path}: has a {kind!r} tokenizer. Upgrade torchshards.")
    tokenizer.vocab_size = entry.count("vocab_size")
    tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id = (
        manifest.optional_id(key) for key in ("bos_id", "eos_id", "pad_id")
    )
    return tokenizer
