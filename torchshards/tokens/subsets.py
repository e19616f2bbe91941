"""The ways to choose some of a corpus's documents."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C

# The first document of each range, and the number of documents in each.
Ranges = tuple[NDArray[np.int64], NDArray[np.int64]]
# No loader has a source with this number, so a split is unrelated to any loader's shuffle.
_SPLIT_SOURCE_NUMBER = 2**64 - 1


class Subset(ABC):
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


def subset_from_stored(stored: Sequence[Any]) -> Subset:
    match stored:
        case ["head", count, _]:
            return Head(count)
        case ["validation", held_out, seed]:
            return Validation(held_out, seed)
        case ["train", held_out, seed]:
            return Train(held_out, seed)
    raise LookupError(f"{stored} is not a subset")
