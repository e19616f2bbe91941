"""What a format says about its files. Nothing downstream knows which format it was."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchshards.arguments import MAX_TOKEN_ID
from torchshards.errors import DataError

WIDTHS = {"uint16": 2, "uint32": 4}


def dtype_for(highest_id: int) -> str:
    return "uint16" if highest_id < 2**16 else "uint32"


@dataclass(frozen=True)
class TokenFile:
    """Runs of tokens in one file: run i is `run_tokens[i]` tokens from byte `run_offsets[i]`."""

    source: Path | NDArray[Any]
    dtype: str
    run_tokens: ArrayLike
    run_offsets: ArrayLike = (0,)
    # Each document's exclusive end in tokens, as uint64: a file of them, or an array.
    ends: Path | NDArray[np.uint64] | None = None
    checksum: str | None = None


@dataclass(frozen=True)
class Description:
    format: str
    files: list[TokenFile]
    eos_id: int | None = None
    pad_id: int | None = None
    vocab_size: int | None = None
    tokenizer: str | None = None
    summary: dict[str, int] = field(default_factory=dict)
    manifest: Path | None = None  # of our own format, with checksums
    stated_documents: int | None = None  # a count that comes without an index
    suspicion: str | None = None  # something to warn of
    # A path that keeps meaning these very files for as long as `keep_alive` lives.
    stable_path: Path | None = None
    keep_alive: object = field(default=None, repr=False)


@dataclass(frozen=True)
class Hints:
    """What the user says where the files do not."""

    dtype: str | None = None
    metadata: Path | None = None


# Describes the path, or gives None if it is not in this format.
Format = Callable[[Path, Hints], Description | None]


class Json:
    """A JSON object from a file, whose look-ups raise DataError for a missing or bad value."""

    def __init__(self, path: Path, value: Any) -> None:
        if not isinstance(value, dict):
            raise DataError(f"{path}: expected a JSON object, found {value!r:.60}. Restore it.")
        self.path = path
        self.raw: dict[str, Any] = value

    @classmethod
    def load(cls, path: Path) -> "Json":
        try:
            value = json.loads(path.read_bytes())
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}: is not valid JSON ({error}). Restore it.") from None
        return cls(path, value)

    def _get(self, key: str, expected: str, accept: Callable[[Any], bool]) -> Any:
        if key not in self.raw or not accept(self.raw[key]):
            found = f"is {self.raw[key]!r:.60}" if key in self.raw else "is missing"
            raise DataError(f'{self.path}: "{key}" must be {expected} but {found}. Correct it.')
        return self.raw[key]

    def count(self, key: str, most: int = 2**63 - 1) -> int:
        expected = f"an integer from 0 to {most}"
        return int(self._get(key, expected, lambda v: type(v) is int and 0 <= v <= most))

    def optional_id(self, key: str) -> int | None:
        return None if self.raw.get(key) is None else self.count(key, MAX_TOKEN_ID)

    def text(self, key: str) -> str:
        return str(self._get(key, "a string", lambda v: isinstance(v, str) and "\0" not in v))

    def dtype(self, key: str) -> str:
        expected = '"uint16" or "uint32"'
        return str(self._get(key, expected, lambda v: isinstance(v, str) and v in WIDTHS))

    def child(self, key: str) -> "Json":
        return Json(self.path, self._get(key, "an object", lambda v: isinstance(v, dict)))

    def children(self, key: str) -> list["Json"]:
        items = self._get(key, "a list", lambda v: isinstance(v, list))
        return [Json(self.path, item) for item in items]

    def check_total(self, key: str, parts: list["Json"]) -> int:
        total = sum(part.count(key) for part in parts)
        if self.count(key) != total:
            raise DataError(
                f'{self.path}: "{key}" is {self.count(key):,} but its shards add up to {total:,}. '
                "Restore the manifest."
            )
        return total


def unreadable(path: Path, error: OSError) -> DataError:
    return DataError(
        f"{path}: cannot be read ({error.strerror}). Check that the file is there and readable."
    )


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise unreadable(path, error) from None


def read_bytes(path: Path, count: int = -1, offset: int = 0) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(count)
    except OSError as error:
        raise unreadable(path, error) from None


def check_size(path: Path, count: int, width: int, stated_by: Path) -> None:
    size = size_of(path)
    if size != count * width:
        raise DataError(
            f"{path}: has {size:,} bytes, but {stated_by.name} describes {count:,} entries of "
            f"{width} bytes ({count * width:,}). One of them is cut short or out of date: "
            "restore it."
        )


def find_manifest(path: Path, format_name: str) -> Json | None:
    """`path`, or the manifest.json in it, if that is JSON whose "format" is `format_name`."""
    candidate = path / "manifest.json" if path.is_dir() else path
    if candidate.suffix != ".json" or not candidate.is_file():
        return None
    manifest = Json.load(candidate)
    return manifest if manifest.raw.get("format") == format_name else None
