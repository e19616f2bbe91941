"""How a format describes its files. The code that reads them does not know the format."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchshards.common import arguments
from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.cache.folder import Cache
from torchshards.storage.json_files import JsonFile
from torchshards.storage.pieces.checked import BlockTable
from torchshards.storage.reading import AnyPath, Readable, is_file, read_bytes, size_of

WIDTHS = {f"{sign}int{8 * width}": width for width in (1, 2, 4, 8) for sign in ("u", "")}
WRITTEN_TYPES = ("uint16", "uint32")
_USUAL_COLUMNS = ("input_ids", "tokens")
_NOT_TOKENS = re.compile(r".*mask|(token_type|position|segment|word|document)_ids|labels?")
# Opening checks this many bytes of indexes in full. Further entries are checked as they are used.
INDEX_BYTES_TO_CHECK = 16 << 20
# Of a prepared corpus with more shards than this, opening reads only the manifest.
MOST_SHARDS_TO_EXAMINE = 8

Result = TypeVar("Result")
LoadEnds = Callable[[], NDArray[np.uint64]]


def dtype_for(highest_id: int) -> str:
    return "uint16" if highest_id < 2**16 else "uint32"


def integer_type(width: int, signed: bool) -> str:
    return f"{'' if signed else 'u'}int{8 * width}"


def as_ids(values: Any, what: str) -> NDArray[np.uint32]:
    """Token ids from a list, array or tensor. Nothing is rounded or wrapped."""
    try:
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise DataError(
            f"{what}: is not a flat sequence of integer ids but {values!r:.60}. "
            "Give one list of ids for each document."
        )
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not 0 <= extreme <= arguments.MAX_TOKEN_ID:
            raise DataError(f"{what}: holds the id {extreme}. Ids must be from 0 to 2**32 - 1.")
    return array.astype(np.uint32, copy=False)


class Sequences(NamedTuple):
    """The counts in a Megatron index, and the offsets of its tables. See csrc/tokens/index.h."""

    sequences: int
    documents: int
    lengths_at: int
    starts_at: int
    table_at: int  # 0 if there is no document table, so that each sequence is a document


@dataclass(frozen=True)
class SideIndex:
    """An index beside bare tokens: uint64 ends, Megatron's tables, or whatever `load` parses.

    It is not part of the corpus's fingerprint, since such tokens can be opened without it too.
    """

    path: AnyPath
    sequences: Sequences | None = None
    load: LoadEnds | None = None


class StatedFile(NamedTuple):
    """What a prepared corpus's manifest says of one of its files, for the checks after opening."""

    size: int
    sha256: str
    blocks: BlockTable | None  # Older corpora have no block checksums.
    is_small: bool  # whether it is hashed whole: at open if it is examined, and else at first use
    is_examined: bool  # whether opening has checked it


class LossMask(NamedTuple):
    """A stored flag for each token of a file. See csrc/tokens/loss_mask.h."""

    source: AnyPath | NDArray[np.uint8]
    item_bits: int
    run_tokens: ArrayLike
    run_bits: ArrayLike = (0,)
    are_labels: bool = False


class Columns(ABC):
    """Metadata of the documents in one file's index. Nothing is read until it is asked for."""

    @abstractmethod
    def names(self) -> Sequence[str]: ...

    @abstractmethod
    def read(self, name: str) -> Any:
        """A pyarrow array, with a value for each document."""


@dataclass(frozen=True)
class TokenFile:
    """Runs of tokens in one file: run i is `run_tokens[i]` tokens from byte `run_offsets[i]`.

    Args:
        source: the path that the format was given, or one made from it.
        dtype: any little-endian integer type, by its NumPy name. Runs need not be aligned.
        ends: each document's exclusive end, in tokens of this file: integers, or the path of a
            file of uint64, which is then read in place.
        checksum: goes into the corpus's fingerprint. Any text will do that tells two ways of
            reading the file apart, such as a column's name.
    """

    source: Readable | NDArray[Any]
    dtype: str
    run_tokens: ArrayLike
    run_offsets: ArrayLike = (0,)
    ends: AnyPath | SideIndex | ArrayLike | None = None
    _: KW_ONLY
    checksum: str | None = None
    _stated: Mapping[AnyPath, StatedFile] = field(default_factory=dict, compare=False)
    _loss_masks: tuple[LossMask, ...] = ()
    _columns: tuple[Columns, ...] = ()


def with_stated_files(file: TokenFile, stated: Mapping[AnyPath, StatedFile]) -> TokenFile:
    return replace(file, _stated=stated)


def stated_files_of(file: TokenFile) -> Mapping[AnyPath, StatedFile]:
    """A function, and not an attribute, so that it stays out of TokenFile's public interface."""
    return file._stated


def with_loss_masks(file: TokenFile, masks: Sequence[LossMask]) -> TokenFile:
    return replace(file, _loss_masks=tuple(masks))


def loss_masks_of(file: TokenFile) -> tuple[LossMask, ...]:
    return file._loss_masks


def with_columns(file: TokenFile, columns: Sequence[Columns]) -> TokenFile:
    return replace(file, _columns=tuple(columns))


def columns_of(file: TokenFile) -> tuple[Columns, ...]:
    """There are none if the index that they go with is not in use."""
    return () if file.ends is None else file._columns


def file_of_documents(
    file: Readable,
    dtype: str,
    run_tokens: ArrayLike,
    run_offsets: ArrayLike,
    lengths: ArrayLike,
    column: str,
) -> TokenFile:
    """Builds a TokenFile whose documents have the given `lengths`.

    If all samples have one size, as packed windows do, its tables take no memory per sample.
    """
    tokens = np.asarray(run_tokens, np.uint64)
    if len(tokens) and (tokens == tokens[0]).all():
        tokens = np.broadcast_to(tokens[0], len(tokens))
    offsets, ends = np.asarray(run_offsets, np.int64), np.cumsum(lengths, dtype=np.int64)
    return TokenFile(file, dtype, tokens, _compact(offsets), _compact(ends), checksum=column)


def _compact(numbers: NDArray[np.int64]) -> range | NDArray[np.int64]:
    steps = np.diff(numbers)
    if len(steps) and steps[0] > 0 and (steps == steps[0]).all():
        return range(numbers[0], numbers[-1] + 1, steps[0])
    return numbers


@dataclass(frozen=True)
class Details:
    """The part of a description that only the built-in formats fill in. It is not public."""

    summary: dict[str, int] = field(default_factory=dict)
    manifest: AnyPath | None = None  # a prepared corpus's manifest, which has checksums
    # Another tool's checksums, if every file has one: the path, hashlib's name and the digest.
    checksums: list[tuple[AnyPath, str, str]] | None = None
    stated_documents: int | None = None  # the count that a manifest states, if there is no index
    width_is_guessed: bool = False
    masks_are_off: bool = False  # whether loss_mask=False was passed
    # Opening this path gives the same files, even after a rebuild, while `keep_alive` is alive.
    stable_path: AnyPath | None = None
    keep_alive: object = field(default=None, repr=False)


@dataclass(frozen=True)
class Description:
    """What a format found at a path. Your own `format=` function for `open` returns one.

    Args:
        format: its name, for messages and `torchshards info`.
        files: in order.
        eos_id, pad_id, vocab_size: where the files say.
        tokenizer: the name of the one that made the ids.
        eos_first: `eos_id` comes before each document, and not after it.
    """

    format: str
    files: list[TokenFile]
    _: KW_ONLY
    eos_id: int | None = None
    pad_id: int | None = None
    vocab_size: int | None = None
    tokenizer: str | None = None
    eos_first: bool = False
    _details: Details = field(default_factory=Details)


def with_details(description: Description, details: Details) -> Description:
    return replace(description, _details=details)


def details_of(description: Description) -> Details:
    """A function, and not an attribute, so that it stays out of Description's public interface."""
    return description._details


@dataclass
class Hints:
    """The user's arguments to `open`, and the look-ups and warnings of that call so far."""

    dtype: str | None = None
    column: str | None = None
    metadata: AnyPath | None = None
    vocab_size: int | None = None
    cache: Cache = field(default_factory=Cache.of)
    separator_given: bool = False
    loss_mask: bool | str | None = None

    def __post_init__(self) -> None:
        self.suspicions: dict[str, str] = {}  # the warnings to give, by kind
        # Reasons why a file may not be uint16. They become warnings if it is read as bare tokens.
        self.doubts_of_width: dict[AnyPath, str] = {}
        self._known: dict[Hashable, Any] = {}
        self._last_head = threading.local()
        self._left_to_check = INDEX_BYTES_TO_CHECK

    def suspect(self, kind: str, message: str) -> None:
        """Notes a warning. Only one of each kind is kept.

        The alphabetically first is chosen, so that the result does not depend on thread timing.
        """
        self.suspicions[kind] = min(message, self.suspicions.get(kind, message))

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Returns the result of `work`, which is remembered under `key`."""
        if key not in self._known:
            self._known.setdefault(key, work())
        result: Result = self._known[key]
        return result

    def may_check(self, size: int) -> bool:
        """Takes `size` bytes from the budget for full checks. Returns False if too few remain."""
        allowed = size <= self._left_to_check
        self._left_to_check -= size * allowed
        return allowed

    def is_file(self, path: AnyPath) -> bool:
        """Cached, since every format asks, and a network file system makes a request each time."""
        return self.once(("is_file", path), lambda: is_file(path))

    def head(self, path: AnyPath) -> bytes:
        """The file's first 4 KiB, cached since every format looks at them. Empty for a folder."""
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


# A format describes a path, or returns None if the path is not in that format.
Format = Callable[[AnyPath, Hints], Description | None]


def choose_column(path: AnyPath, usable: list[str], every: list[str], wanted: str | None) -> str:
    """Chooses the column of token ids. `usable` are those of `every` that hold integer arrays."""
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
    """Works out the bytes per token from the file's size and the end of its last document."""
    for width in (2, 4, 1):
        if size_of(tokens) == last_end * width:
            return width
    raise DataError(
        f"{index}: its last document ends at token {last_end:,}, which does not fit the "
        f"{size_of(tokens):,} bytes of {tokens.name}. One is cut short or unfinished: restore it."
    )
