"""All that the order and the loader know of rows. Tokens, records and series each implement it.

A `RowSource` is a numbered set of rows. A `Collation` says how the rows of a loader's sources
become batches. This module imports no torch, so that planning a run stays quick.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torchshards import _C

if TYPE_CHECKING:
    import torch

Batch = dict[str, Any]
# Takes each row's source number, row number and the key of its epoch, and gives the rows as a
# Dataset does.
RowReader = Callable[[list[int], list[int], list[int]], list[Any]]
# By field, a size for its first dimension, or a size or None for each dimension.
PadLengths = Mapping[str, int | Sequence[int | None]]
# Every kind of rows offers these fields.
ORIGIN_FIELDS = ("row_ids", "source_ids")
# The key of `RowSource.window` in an identity. Saved states hold it, so it cannot be reworded.
WINDOW_KEY = "the window that memory= allows"


class RowSource(ABC):
    """Numbered rows of one kind and one length.

    The methods that take `sources` are called on the first source of a loader or a mixture, and
    are given all of its sources. Those are of one class.
    """

    length: int

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call these rows."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a saved position depends on. A state resumes only where this is unchanged."""

    def extends(self, saved: Mapping[str, Any]) -> bool:
        """Whether its first rows are those of a saved identity, though it may now have more."""
        return False

    # These four keep the requests that states cost from growing with the number of files.

    @property
    def sampled_files(self) -> int:
        """How many files share in a run's budget of samples."""
        return 0

    def identity_among(self, files_in_run: int) -> dict[str, Any]:
        """Like `identity`, within that budget."""
        return self.identity()

    def identity_like(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Like `identity`, from the same samples as a saved one, to compare the two."""
        return self.identity()

    def take_local_samples(self, files_in_run: int) -> None:  # noqa: B027
        """Called when a run starts, so that a file that is lost later cannot cost it a state."""

    @property
    def shuffles_documents(self) -> bool:
        """Whether each epoch cuts `stored_tokens` into new rows. Only then can `length` change."""
        return False

    @property
    def lengths(self) -> Mapping[int, int]:
        """The lengths that are asked for, by the run's tokens so far. The first is `length`."""
        return {0: self.length}

    def at_length(self, length: int) -> RowSource:
        """The same source with rows of another length, or unchanged if it has only one."""
        return self

    @property
    @abstractmethod
    def blocks(self) -> _C.Blocks:
        """The groups of rows that are stored together, for the block shuffle."""

    def blocks_between(self, first: int, stop: int) -> _C.Blocks:
        """Those of some rows, counted from `first`. Only a source that `extends` is asked."""
        raise NotImplementedError

    def check_block_shuffle(self) -> None:  # noqa: B027
        """Raises if these rows have no blocks. It is quick, where finding them may not be."""

    @property
    def window(self) -> int | None:
        """The most blocks that can be in memory at once. Every shuffle keeps to this limit."""
        return None

    @property
    def cache_use(self) -> CacheUse | None:
        """None unless rows are fetched into the disk cache."""
        return None

    @property
    def local_use(self) -> LocalUse | None:
        """None unless rows can be read from local files in whole chunks."""
        return None

    @property
    def stored_tokens(self) -> int:
        return len(self) * self.length

    def tokens_in(self, rows: int) -> int:
        """How many tokens this many rows count as in `Loader.progress`."""
        return rows * self.length

    def check_mixing(self, sources: Mapping[str, RowSource]) -> None:  # noqa: B027
        """Raises if they cannot be mixed. It is called on one source of each class among them."""

    def sharing_memory(self, sources: Sequence[Any], memory: int) -> Sequence[ArraySource]:
        """The same sources, which together keep at most that many bytes decoded."""
        raise ValueError("memory= is for a Mix of series. Leave it out.")

    def doubt_about_mixing(self, sources: Sequence[Any]) -> str | None:
        """A warning, if the sources can be mixed but probably should not be."""
        return None

    @abstractmethod
    def collation(self, sources: Sequence[Any], options: BatchOptions) -> Collation:
        """Refuses options and fields that these rows do not have."""

    @abstractmethod
    def row_reader(self, sources: Sequence[Any]) -> RowReader: ...


def sources_at_length(sources: Mapping[str, RowSource], length: int) -> dict[str, RowSource]:
    return {name: source.at_length(length) for name, source in sources.items()}


class ArraySource(RowSource):
    """Records or series: each row is a dict of arrays."""

    @abstractmethod
    def item(self, row: int) -> dict[str, Any]:
        """One row, as it is stored."""

    def row_reader(self, sources: Sequence[ArraySource]) -> RowReader:
        return lambda numbers, rows, _keys: [
            sources[number].item(row) for number, row in zip(numbers, rows, strict=True)
        ]


@dataclass(frozen=True)
class CacheUse:
    files: Hashable  # equal for sources that read the same files, which are cached only once
    fetched_bytes: int
    cache_limit: int
    piece_bytes: int
    remark: str = ""  # added to the advice on how to need less of the cache


@dataclass(frozen=True)
class LocalUse:
    files: Hashable  # as for CacheUse
    stored_bytes: int
    used_share: float  # how much of that is in rows
    is_reordered: bool  # whether consecutive rows may lie anywhere in the files
    is_on_local_disk: bool


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of a Loader that say what its batches hold."""

    fields: tuple[str, ...] | None = None  # None stands for the usual ones
    mask_boundaries: bool = False
    resident: bool = False
    max_segments: int | None = None
    check_ids: bool = True
    with_costs: bool = False  # whether the order asks what each row costs
    in_chunks: tuple[bool, ...] = ()  # for each source, whether it is read in whole chunks
    chunk_memory: int = 0

    def refuse_token_options(self) -> None:
        if self.with_costs:
            raise ValueError('assign="cost" is only for tokens')
        if self.mask_boundaries or self.resident or self.max_segments:
            raise ValueError("mask_boundaries, max_segments and resident are only for tokens")


class Collation(ABC):
    """How the rows of some sources become batches with certain fields."""

    fields: Sequence[str]

    @abstractmethod
    def request(self, batch_size: int) -> _C.Request:
        """Asks the native pipeline for finished batches. Its outputs are `fields`."""

    def at_length(self, length: int) -> Collation:
        """The collation for the steps of a run that have this length."""
        return self

    def excluding(self, documents: Sequence[Any]) -> Collation:
        """One that serves some documents of each source as padding. Only tokens have documents."""
        raise TypeError("only rows of tokens have documents to exclude")

    def compact(self, batch_size: int, target: Target) -> CompactBatches | None:
        """A smaller form of the batches that `target` can expand, if there is one."""
        return None

    def check_batch_size(self, batch_size: int) -> None:  # noqa: B027
        """Raises if batches of this size cannot be made."""

    def shape_for_out(self, field: str, batch_size: int) -> tuple[int, ...] | None:
        """The shape that a tensor in `out=` must have, or None if only the rows can tell."""
        return None


@dataclass(frozen=True)
class Target:
    """A device that batches are sent to."""

    device: torch.device
    stream: Any  # the caller's stream while the feed is being set up
    kernels: Callable[[], ModuleType | None]  # gives None where our CUDA kernels cannot be used
    out: Batch  # tensors that fields must be written to


@dataclass(frozen=True)
class CompactBatches:
    """Batches that cross the bus in a smaller form, and are expanded on the device."""

    request: _C.Request
    # Takes the request's outputs, which are on the device by then, the step's sizes, and the
    # current stream. It queues its work there and does not wait for it.
    expand: Callable[[Batch, tuple[int, ...], Any], Batch]
    pinned_bytes: int | None = None  # the most memory that should be pinned for them


def field_names(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    return (fields,) if isinstance(fields, str) else tuple(dict.fromkeys(fields))


def choose_fields(
    wanted: tuple[str, ...] | None, usual: Iterable[str], others: Iterable[str] = ()
) -> tuple[str, ...]:
    usual = tuple(dict.fromkeys(usual))
    known = dict.fromkeys([*usual, *others, *ORIGIN_FIELDS])
    if unknown := [name for name in wanted or () if name not in known]:
        raise ValueError(f"unknown field {unknown[0]!r}. The fields are {', '.join(known)}.")
    if wanted == ():
        raise ValueError(f"fields is empty. Choose from {', '.join(known)}.")
    return wanted or usual


def copy_to_out(batch: Batch, out: Batch) -> Batch:
    """Overwrites the tensors of `out=`, and puts them in the batch."""
    for name, tensor in out.items():
        if tensor.shape != batch[name].shape:  # copy_ would broadcast
            raise out_shape_error(name, tensor.shape, batch[name].shape)
        batch[name] = tensor.copy_(batch[name])
    return batch


def out_shape_error(field: str, given: Sequence[int], needed: Sequence[int]) -> ValueError:
    return ValueError(
        f"out[{field!r}] has the shape {tuple(given)}, but the next batch needs {tuple(needed)}. "
        "Correct it, or leave this field out of out=. If batches differ in shape, channels= fixes "
        "that of series, and pad_lengths= that of records."
    )
