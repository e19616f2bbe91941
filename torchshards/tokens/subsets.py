"""The ways to choose some of a corpus's documents."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common.errors import warn

# The first document of each range, and the number of documents in each.
Ranges = tuple[NDArray[np.int64], NDArray[np.int64]]
# No loader has a source with this number, so a split is unrelated to any loader's shuffle.
_SPLIT_SOURCE_NUMBER = 2**64 - 1
_FEW_DOCUMENTS = 16  # Among this many, positions may well be all 0 or 1.


class Subset(ABC):
    """A choice that a few numbers describe. `Selected` is any other."""

    def of(self, indexed: _C.Corpus) -> _C.Corpus:
        return _C.select_ranges(indexed, *self.ranges(indexed.num_documents), False)

    @abstractmethod
    def ranges(self, num_documents: int) -> Ranges:
        """The chosen documents of a corpus that has this many, as ranges of consecutive ones."""

    @abstractmethod
    def to_stored(self) -> list[Any]:
        """What fingerprints and saved states hold, so it must never change."""


@dataclass(frozen=True)
class Head(Subset):
    """The first `count` documents."""

    count: int

    def ranges(self, num_documents: int) -> Ranges:
        return np.array([0]), np.array([self.count])

    def to_stored(self) -> list[Any]:
        return ["head", self.count, 0]


@dataclass(frozen=True)
class Validation(Subset):
    """The `held_out` documents that a shuffle with this seed puts first, in the corpus's order."""

    held_out: int
    seed: int

    def ranges(self, num_documents: int) -> Ranges:
        order = _C.Order(num_documents, _C.Shuffle.feistel, self.seed, _SPLIT_SOURCE_NUMBER)
        numbers = np.sort(order.rows(0, 0, self.held_out)).view(np.int64)
        return numbers, np.ones_like(numbers)

    def to_stored(self) -> list[Any]:
        return ["validation", self.held_out, self.seed]


@dataclass(frozen=True)
class Train(Subset):
    """All the documents that `Validation` leaves."""

    held_out: int
    seed: int

    def ranges(self, num_documents: int) -> Ranges:
        left_out, _ = Validation(self.held_out, self.seed).ranges(num_documents)
        firsts = np.append(0, left_out + 1)
        return firsts, np.append(left_out, num_documents) - firsts

    def to_stored(self) -> list[Any]:
        return ["train", self.held_out, self.seed]


@dataclass(frozen=True, eq=False)
class Selected:
    """The documents that a user chose: a flag for each, or their positions."""

    which: NDArray[Any]

    @classmethod
    def checked(cls, which: Any, num_documents: int) -> "Selected":
        if getattr(which, "null_count", 0) and str(which.type) == "bool":
            which = which.fill_null(False)  # as Arrow's own filter takes it
        array = as_flat_array(which, "select", "a boolean mask or positions")
        if len(array) and array.dtype == bool:
            if len(array) != num_documents:
                raise ValueError(
                    f"the mask has {len(array):,} flags, but there are {num_documents:,} "
                    "documents. Make it from a column of this same view."
                )
            return cls(np.ascontiguousarray(array))
        if len(array) == num_documents > _FEW_DOCUMENTS and array.max() <= 1:
            warn(
                "select was given a 0 or a 1 for each document, and takes those as positions. "
                "For a mask, pass booleans."
            )
        return cls(checked_numbers(array, num_documents, "select").view(np.uint64))

    def of(self, indexed: _C.Corpus) -> _C.Corpus:
        if self.which.dtype == bool:
            return _C.select_mask(indexed, self.which)
        return _C.select_ranges(indexed, self.which, None, True)


def as_flat_array(values: Any, taker: str, what: str) -> NDArray[Any]:
    if isinstance(values, Set | Iterator):
        values = sorted(values) if isinstance(values, Set) else list(values)
    array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(f"{taker} takes {what}, not {values!r:.60}")
    return array


def checked_numbers(values: Any, num_documents: int, taker: str) -> NDArray[np.int64]:
    array = as_flat_array(values, taker, "the numbers of documents")
    if array.size and array.dtype == bool:
        raise TypeError(f"{taker} takes the numbers of documents. For a mask, use np.flatnonzero.")
    numbers = np.ascontiguousarray(array, np.int64)
    unsigned = numbers.view(np.uint64)  # Negative numbers become large, so one pass finds both.
    if array.size and unsigned.max() >= num_documents:
        wrong = int(array[unsigned.argmax()])
        raise IndexError(f"there is no document {wrong:,} of {num_documents:,}")
    return numbers


def subset_from_stored(stored: Sequence[Any]) -> Subset:
    match stored:
        case ["head", count, _]:
            return Head(count)
        case ["validation", held_out, seed]:
            return Validation(held_out, seed)
        case ["train", held_out, seed]:
            return Train(held_out, seed)
    raise LookupError(f"{stored} is not a subset")
