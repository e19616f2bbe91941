"""Reading the files of a tokenizer. One that is there but cannot be read is always an error."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchshards.common.errors import DataError
from torchshards.storage import signatures
from torchshards.storage.reading import Json, read_bytes, size_of, unreadable

# Gemma 3's tokenizer.json, with 262,144 tokens, is about a quarter of this.
MAX_FILE_BYTES = 128 << 20
# A protocol buffer that starts with a list of pieces, each a string and then a float.
_SENTENCEPIECE = re.compile(rb"(?:\n.\n.[^\x15]{1,100}\x15.{4}(?:\x18.)?){3}", re.DOTALL)
HOW_TO_CONVERT = (
    "For a model that has no tokenizer.json, "
    'transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained("tokenizer") writes one'
)

Beside = Callable[[str], Path | None]  # finds another file of the same tokenizer, by name


def read(path: Path) -> bytes:
    """The whole file, unless its first bytes or its size show that it is no tokenizer's."""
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


def parse(path: Path, data: bytes) -> Json:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: is not valid JSON ({error}). Restore it.") from None
    return Json(path, value)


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
    """A tokenizer_config.json or special_tokens_map.json, checked as far as it is used."""
    if path is None:
        return {}
    settings = parse(path, read(path)).raw
    for role in ("bos", "eos", "pad", "cls", "sep"):
        if (token := settings.get(f"{role}_token")) is not None and not _is_token(token):
            raise DataError(
                f'{path}: "{role}_token" must be the text of a token, but is {token!r:.60}. '
                "Correct it."
            )
    added = settings.get("added_tokens_decoder") or {}
    if not isinstance(added, dict) or not all(
        re.fullmatch("[0-9]{1,9}", key) and isinstance(entry, dict) and _is_token(entry)
        for key, entry in added.items()
    ):
        raise DataError(f'{path}: "added_tokens_decoder" must map ids to tokens. Correct it.')
    return settings


def _is_token(value: Any) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)
