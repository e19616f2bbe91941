"""Reads JSON manifests, indexes and sidecars, and checks them against a schema.

A schema is a dataclass or a TypedDict. It lists only the keys that the reader uses, and other keys
are ignored. msgspec does the checking. It is imported on first use, and so are the constrained
types below, so a schema names them through this module and leaves its annotations unevaluated:

    from __future__ import annotations

    @dataclass
    class Shard:
        path: json_files.Name
        num_tokens: json_files.Count

    file = json_files.load(path)
    shard = json_files.decode(file.path, file.content, Shard)
"""

import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import numpy as np

from torchshards.common import extras
from torchshards.common.arguments import MAX_TOKEN_ID
from torchshards.common.errors import DataError
from torchshards.storage import paths, signatures
from torchshards.storage.reading import AnyPath, is_file, read_bytes, size_of

Schema = TypeVar("Schema")
MAX_JSON_BYTES, MAX_JSON_DEPTH = 256 << 20, 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])

# A JSON string can hold NUL and lone surrogates, which no file name does.
_NAME_PATTERN = r"\A[^\0\ud800-\udc7f\udd00-\udfff]*\Z"
_TOKEN_TYPE_PATTERN = r"\Auint(16|32)\Z"
_CONSTRAINED_TYPES: dict[str, tuple[type, dict[str, Any]]] = {
    "Count": (int, {"ge": 0, "le": 2**63 - 1}),
    "Uint32": (int, {"ge": 0, "lt": 2**32}),
    "TokenId": (int, {"ge": 0, "le": MAX_TOKEN_ID}),
    "Name": (str, {"pattern": _NAME_PATTERN}),
    "TokenType": (str, {"pattern": _TOKEN_TYPE_PATTERN}),
}
# Replacements, in order, that turn msgspec's messages into plain words.
_PLAIN_WORDS = {
    f"`str` matching regex {_NAME_PATTERN!r}": "a string without NUL or lone surrogates",
    f"`str` matching regex {_TOKEN_TYPE_PATTERN!r}": '"uint16" or "uint32"',
    "Expected": "must be",
    "Invalid enum value": "must be a known value but is",
    ", got": " but is",
    " | ": "` or `",
    "`int`": "an integer",
    "`float`": "a decimal number",
    "`str`": "a string",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "an object",
    "`": "",
}

if TYPE_CHECKING:
    Count = int
    Uint32 = int
    TokenId = int
    Name = str
    TokenType = str
else:

    def __getattr__(name):
        if name not in _CONSTRAINED_TYPES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        base, constraints = _CONSTRAINED_TYPES[name]
        return Annotated[base, _msgspec().Meta(**constraints)]


def _msgspec() -> Any:
    return extras.require("msgspec", "reading a JSON manifest")


class JsonFile(NamedTuple):
    """A JSON object that has not been checked against a schema, and the file that holds it."""

    path: AnyPath
    content: dict[str, Any]


class NotJsonError(DataError):
    """The file can be read, but does not hold one JSON value within the limits."""


def decode(path: AnyPath, value: Any, schema: type[Schema]) -> Schema:
    """Converts a value from the JSON file `path` to `schema`, or raises DataError."""
    msgspec = _msgspec()
    try:
        result: Schema = msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: {_in_plain_words(str(error))}. Correct it.") from None
    except UnicodeEncodeError:
        raise DataError(f"{path}: holds a string that is not valid Unicode. Correct it.") from None
    return result


def _in_plain_words(message: str) -> str:
    cause, _, place = message.partition(" - at `$")
    place = place.removesuffix("`").replace("[...]", "[*]")  # That stands for any key of an object.
    if missing := re.match(r"Object missing required field `(\w+)", cause):
        cause, place = "must be given but is missing", f"{place}.{missing[1]}"
    for words, plain in _PLAIN_WORDS.items():
        cause = cause.replace(words, plain)
    parent, _, key = place.removeprefix(".").rpartition(".")
    subject = f'"{key}"' if key else "its content"
    return f"{subject} {cause:.120}" + (f" (in {parent})" if parent else "")


def load(path: AnyPath) -> JsonFile:
    """Reads a file that must hold a JSON object."""
    if not isinstance(value := read_json(path), dict):
        raise DataError(f"{path}: expected a JSON object, found {value!r:.60}. Restore it.")
    return JsonFile(path, value)


def load_if_any(path: AnyPath, *telltales: str) -> JsonFile | None:
    """Like `load`, but returns None if the file is missing or holds no JSON object.

    Names such as index.json are common, so the file may belong to an unrelated tool. Invalid JSON
    is an error only if the file's first bytes hold one of `telltales`, which show that it is ours.
    """
    try:
        value = read_json(path) if is_file(path) else None
    except NotJsonError:
        head = read_bytes(path, signatures.HEAD_BYTES)
        if any(telltale.encode() in head for telltale in telltales):
            raise
        return None
    return JsonFile(path, value) if isinstance(value, dict) else None


def find_manifest(path: AnyPath, format_name: str) -> JsonFile | None:
    """Loads `path`, or the manifest.json in it, if its "format" is `format_name`."""
    candidate = path if is_file(path) else path / "manifest.json"
    if candidate.suffix != ".json" or not is_file(candidate):
        return None
    manifest = load(candidate)
    return manifest if manifest.content.get("format") == format_name else None


def listed_file(path: AnyPath, name: str) -> AnyPath:
    """The file that the JSON file `path` lists as `name`. It must be in or below that folder."""
    if not paths.stays_inside(name):
        raise DataError(f"{path}: names {name}, which is outside its folder. Restore it.")
    return path.parent / name


def check_total(path: AnyPath, key: str, stated: int, counts: Iterable[int]) -> None:
    """Refuses a manifest whose total under `key` is not the sum of its shards' `counts`."""
    if stated != (total := sum(counts)):
        raise DataError(
            f'{path}: "{key}" is {stated:,} but its shards add up to {total:,}. '
            "Restore the manifest."
        )


def read_json(path: AnyPath) -> Any:
    """Parses any JSON value, within the limits on size and nesting.

    The standard library parses it, because other tools write NaN, byte order marks and integers
    of over 64 bits, which the faster parsers refuse or round.
    """
    if (size := size_of(path)) > MAX_JSON_BYTES:
        raise NotJsonError(
            f"{path}: has {size:,} bytes, but a manifest may have at most {MAX_JSON_BYTES >> 20} "
            "MiB. Restore it, or open the data as several smaller parts."
        )
    try:
        data = read_bytes(path, size)
        if not _nests_too_deep(data):
            return json.loads(data)
        fault = f"nests more than {MAX_JSON_DEPTH} levels deep"
    except DataError:
        raise
    except MemoryError:
        fault = "holds more values than fit in memory"
    except ValueError as error:
        found = signatures.identify(data)
        if found and found.kind != "json":
            raise NotJsonError(str(found.error(path))) from None
        fault = f"is not valid JSON ({error})"
    raise NotJsonError(f"{path}: {fault}. Restore it.")


def _nests_too_deep(data: bytes) -> bool:
    """Measures the nesting before parsing, since the parser's only limit is the stack's size."""
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    depth = quotes = 0
    for start in range(0, len(marks), 1 << 20):
        part = marks[start : start + (1 << 20)]
        quotes_so_far = quotes + np.cumsum(part == ord('"'))
        # A bracket counts only outside strings, that is, after an even number of quotes.
        depths = depth + np.cumsum(_DEPTH_STEPS[part] * (quotes_so_far % 2 == 0))
        if depths.max() > MAX_JSON_DEPTH:
            return True
        depth, quotes = depths[-1], quotes_so_far[-1]
    return False
