"""What a format says about its files. Nothing downstream knows which format it was."""

import re
import threading
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.cache.folder import Cache
from torchshards.storage.json_files import JsonFile
from torchshards.storage.reading import AnyPath, Source, is_file, read_bytes, size_of

WIDTHS = {f"{sign}int{8 * width}": width for width in (1, 2, 4, 8) for sign in ("u", "")}
WRITTEN_TYPES = ("uint16", "uint32")
_USUAL_COLUMNS = ("input_ids", "tokens")
_NOT_TOKENS = re.compile(r".*mask|(token_type|position|segment|word|document)_ids|labels?")
# Opening checks this much index in full. Beyond it, entries are checked as they are used.
INDEX_BYTES_TO_CHECK = 16 << 20

Result = TypeVar("Result")
LoadEnds = Callable[[], NDArray[np.uint64]]


def dtype_for(highest_id: int) -> str:
    return "uint16" if highest_id < 2**16 else "uint32"


def integer_type(width: int, signed: bool) -> str:
    return f"{'' if signed else 'u'}int{8 * width}"


class Sequences(NamedTuple):
    """The tables of a Megatron index. See csrc/tokens/index.h."""

    sequences: int
    documents: int
    lengths_at: int
    starts_at: int
    table_at: int


@dataclass(frozen=True)
class SideIndex:
    """An index beside bare tokens: uint64 ends, Megatron's tables, or whatever `load` parses.

    It is not part of the corpus's fingerprint, since such tokens can be opened without it too.
    """

    path: AnyPath
    sequences: Sequences | None = None
    load: LoadEnds | None = None


class Checksums(NamedTuple):
    """The SHA-256 of a prepared shard's files, for the checks that are made as it is used."""

    tokens: str
    ends: str | None  # None if opening has checked it


@dataclass(frozen=True)
class TokenFile:
    """Runs of tokens in one file: run i is `run_tokens[i]` tokens from byte `run_offsets[i]`.

    Args:
        source: the path that the format was given, or one made from it.
        dtype: any little-endian integer type, by its NumPy name. Runs need not be aligned.
        ends: each document's exclusive end, in tokens of this file: integers, or the path of a
            file of uint64, which is then read in place.
    """

    source: Source | NDArray[Any]
    dtype: str
    run_tokens: ArrayLike
    run_offsets: ArrayLike = (0,)
    ends: AnyPath | SideIndex | ArrayLike | None = None
    _: KW_ONLY
    checksum: str | None = None  # or whatever else tells two readings of a file apart
    _checksums: Checksums | None = None


def with_checksums(file: TokenFile, checksums: Checksums) -> TokenFile:
    return replace(file, _checksums=checksums)


def checksums_of(file: TokenFile) -> Checksums | None:
    """A function, and not an attribute, so that it stays out of TokenFile's public interface."""
    return file._checksums


def file_of_documents(
    source: Source,
    dtype: str,
    run_tokens: ArrayLike,
    run_offsets: ArrayLike,
    lengths: ArrayLike,
    column: str,
) -> TokenFile:
    """Samples of one size, which packed windows are, take no memory each."""
    tokens = np.asarray(run_tokens, np.uint64)
    if len(tokens) and (tokens == tokens[0]).all():
        tokens = np.broadcast_to(tokens[0], len(tokens))
    offsets, ends = np.asarray(run_offsets, np.int64), np.cumsum(lengths, dtype=np.int64)
    return TokenFile(source, dtype, tokens, _compact(offsets), _compact(ends), checksum=column)


def _compact(numbers: NDArray[np.int64]) -> range | NDArray[np.int64]:
    steps = np.diff(numbers)
    if len(steps) and steps[0] > 0 and (steps == steps[0]).all():
        return range(numbers[0], numbers[-1] + 1, steps[0])
    return numbers


@dataclass(frozen=True)
class Details:
    """What only the built-in formats have to say."""

    summary: dict[str, int] = field(default_factory=dict)
    manifest: AnyPath | None = None  # of our own format, with checksums
    # Another tool's, if every file has one: the path, hashlib's name and the digest.
    checksums: list[tuple[AnyPath, str, str]] | None = None
    stated_documents: int | None = None  # a count that comes without an index
    width_is_guessed: bool = False
    # A path that keeps meaning these very files for as long as `keep_alive` lives.
    stable_path: AnyPath | None = None
    keep_alive: object = field(default=None, repr=False)


@dataclass(frozen=True)
class Description:
    """What a format found: its name, its files in order, and the ids that it knows."""

    format: str
    files: list[TokenFile]
    _: KW_ONLY
    eos_id: int | None = None
    pad_id: int | None = None
    vocab_size: int | None = None
    tokenizer: str | None = None
    eos_first: bool = False  # whether the separator comes before each document
    _details: Details = field(default_factory=Details)


def with_details(description: Description, details: Details) -> Description:
    return replace(description, _details=details)


def details_of(description: Description) -> Details:
    """A function, and not an attribute, so that it stays out of Description's public interface."""
    return description._details


@dataclass
class Hints:
    """What the user says where the files do not, and what one call of `open` has learnt so far."""

    dtype: str | None = None
    column: str | None = None
    metadata: AnyPath | None = None
    vocab_size: int | None = None
    cache: Cache = field(default_factory=Cache.of)
    separator_given: bool = False

    def __post_init__(self) -> None:
        self.suspicions: dict[str, str] = {}
        self.doubts_of_width: dict[AnyPath, str] = {}  # they matter if it is then read as bare
        self._known: dict[Hashable, Any] = {}
        self._last_head = threading.local()
        self._left_to_check = INDEX_BYTES_TO_CHECK

    def suspect(self, kind: str, message: str) -> None:
        """Something to warn of, once for each kind."""
        self.suspicions[kind] = min(message, self.suspicions.get(kind, message))

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        if key not in self._known:
            self._known.setdefault(key, work())
        result: Result = self._known[key]
        return result

    def may_check(self, size: int) -> bool:
        """Whether checking this many more bytes in full keeps opening cheap."""
        allowed = size <= self._left_to_check
        self._left_to_check -= size * allowed
        return allowed

    def is_file(self, path: AnyPath) -> bool:
        """One format after another asks, and on a network file system each time is a request."""
        return self.once(("is_file", path), lambda: is_file(path))

    def head(self, path: AnyPath) -> bytes:
        """The first 4 KiB, which one format after another looks at. Empty if it is no file."""
        if getattr(self._last_head, "path", None) != path:
            self._last_head.data = read_bytes(path, 4096) if self.is_file(path) else b""
            self._last_head.path = path
        return bytes(self._last_head.data)

    def side_json(self, path: AnyPath, name: str, *telltales: str) -> JsonFile | None:
        """The JSON object of that name in the folder `path`, or `path` itself if it is so named.

        `telltales` are as for `json_files.load_if_any`.
        """
        if path.name != name and self.is_file(path):
            return None
        file = path if path.name == name else path / name
        return self.once(file, lambda: json_files.load_if_any(file, *telltales))


# Describes the path, or gives None if it is not in this format.
Format = Callable[[AnyPath, Hints], Description | None]


def choose_column(path: AnyPath, usable: list[str], every: list[str], wanted: str | None) -> str:
    usual = [name for name in _USUAL_COLUMNS if name in every]
    likely = [name for name in usable if not _NOT_TOKENS.fullmatch(name)]
    candidates = [wanted] if wanted is not None else usual[:1] or likely
    if len(candidates) == 1 and candidates[0] in usable:
        return candidates[0]
    listed = ", ".join((usable or every)[:12])
    if len(candidates) == 1 and candidates[0] in every:
        raise DataError(
            f"{path}: {candidates[0]!r} does not hold flat arrays of integers. Write it as such"
            + (f", or choose one of {listed} with column=." if usable else ".")
        )
    if usable:
        raise DataError(f"{path}: has arrays of integers in {listed}. Choose one with column=.")
    raise DataError(
        f"{path}: none of its columns ({listed}) holds flat arrays of integers. Write the ids as "
        "such. Text needs `torchshards prepare`, and time series ts.open_series."
    )


def width_from_index(tokens: AnyPath, index: AnyPath, last_end: int) -> int:
    for width in (2, 4, 1):
        if size_of(tokens) == last_end * width:
            return width
    raise DataError(
        f"{index}: its last document ends at token {last_end:,}, which does not fit the "
        f"{size_of(tokens):,} bytes of {tokens.name}. One is cut short or unfinished: restore it."
    )
