"""Reads the files of a tokenizer. A file that exists but cannot be read is always an error."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from torchshards.common.errors import DataError
from torchshards.storage import json_files, signatures
from torchshards.storage.reading import read_bytes, size_of, unreadable

# Gemma 3's tokenizer.json, with 262,144 tokens, is about a quarter of this.
MAX_FILE_BYTES = 128 << 20
# A SentencePiece model is a protocol buffer that starts with tokens, each a string and a float.
_SENTENCEPIECE = re.compile(rb"(?:\n.\n.[^\x15]{1,100}\x15.{4}(?:\x18.)?){3}", re.DOTALL)
HOW_TO_CONVERT = (
    "For a model that has no tokenizer.json, "
    'transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained("tokenizer") writes one'
)

FindFile = Callable[[str], Path | None]  # Finds another file of the same tokenizer by its name.


class _Token(TypedDict):
    content: str


class _SpecialTokens(TypedDict, total=False):
    bos_token: str | _Token | None
    eos_token: str | _Token | None
    pad_token: str | _Token | None
    cls_token: str | _Token | None
    sep_token: str | _Token | None


def read(path: Path) -> bytes:
    """Reads the whole file, unless its first bytes or its size show that it is something else."""
    head = read_bytes(path, signatures.HEAD_BYTES)
    if _SENTENCEPIECE.match(head):
        raise DataError(
            f"{path}: is a SentencePiece model, whose ids are not always its language model's. "
            f"Pass the model's tokenizer.json or hub name. {HOW_TO_CONVERT}. "
            "For a SentencePiece model of your own, pass the object "
            f"sentencepiece.SentencePieceProcessor(model_file={str(path)!r})."
        )
    if (found := signatures.identify(head)) and found.kind != "json":
        if found.kind in ("lfs", "annex", "error reply", "html", "xml"):
            raise found.error(path)
        raise DataError(f"{path}: is {found.what}, not a tokenizer file. Pass a tokenizer.json.")
    if (size := size_of(path)) > MAX_FILE_BYTES:
        raise DataError(
            f"{path}: has {size:,} bytes, but a tokenizer file has at most "
            f"{MAX_FILE_BYTES >> 20} MiB. Check the path."
        )
    if not size:
        raise DataError(f"{path}: is empty. Restore the file.")
    return read_bytes(path, size)


def parse(path: Path, data: bytes) -> json_files.JsonFile:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: is not valid JSON ({error}). Restore it.") from None
    if not isinstance(value, dict):
        raise DataError(f"{path}: expected a JSON object, found {value!r:.60}. Restore it.")
    return json_files.JsonFile(path, value)


def if_present(path: Path) -> Path | None:
    """A link whose target is gone counts as present, so that reading it is an error."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from None
    return path


def settings_in(path: Path | None) -> dict[str, Any]:
    """Reads a tokenizer_config.json or special_tokens_map.json, and checks the keys that we use."""
    if path is None:
        return {}
    settings = parse(path, read(path)).content
    json_files.decode(path, settings, _SpecialTokens)
    fault = DataError(f'{path}: "added_tokens_decoder" must map ids to tokens. Correct it.')
    try:
        added = json_files.decode(
            path, settings.get("added_tokens_decoder") or {}, dict[str, _Token]
        )
    except DataError:
        raise fault from None
    if not all(re.fullmatch("[0-9]{1,9}", key) for key in added):
        raise fault
    return settings
