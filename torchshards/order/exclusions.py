"""The documents that a run serves as padding, each from some step on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common import arguments
from torchshards.order.timeline import NEVER


@dataclass(frozen=True, eq=False)
class Exclusion:
    step: int
    source: str
    boundaries: str  # how the source's documents were found, on which their numbers depend
    numbers: NDArray[np.int64]  # ascending

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Exclusion":
        step, source, boundaries, gaps = saved
        numbers = np.cumsum(np.array(gaps.split(), np.int64))
        if not len(numbers) or numbers[0] < 0 or (numbers[1:] <= numbers[:-1]).any():
            raise ValueError("excluded documents must ascend")
        return cls(arguments.integer("an exclusion's step", step), source, boundaries, numbers)

    def to_json(self) -> list[Any]:
        """The gaps between the numbers are short, and one string of them is quick to parse."""
        gaps = " ".join(map(str, np.diff(self.numbers, prepend=0).tolist()))
        return [self.step, self.source, self.boundaries, gaps]


class Exclusions:
    """It never changes. A document is listed once, with the first step that leaves it out."""

    def __init__(self, listed: Iterable[Exclusion] = ()) -> None:
        filled = (each for each in listed if len(each.numbers))
        self._listed = sorted(filled, key=lambda each: (each.step, each.source))

    def __iter__(self) -> Iterator[Exclusion]:
        return iter(self._listed)

    def __bool__(self) -> bool:
        return bool(self._listed)

    def including(self, new: Exclusion) -> "Exclusions":
        numbers = np.setdiff1d(new.numbers, self.numbers_at(new.source, new.step - 1))
        others = []
        for old in self:
            if old.source != new.source or old.step < new.step:
                others.append(old)
            elif old.step == new.step:
                numbers = np.union1d(numbers, old.numbers)
            else:
                others.append(replace(old, numbers=np.setdiff1d(old.numbers, numbers)))
        return Exclusions([*others, replace(new, numbers=numbers)])

    def brought_forward_to(self, step: int) -> "Exclusions":
        """For a run whose steps change from `step` on: nothing that is listed may come in those."""
        moved = Exclusions(old for old in self if old.step <= step)
        for old in self:
            moved = moved.including(replace(old, step=step)) if old.step > step else moved
        return moved

    def with_those_of(self, other: "Exclusions", step: int) -> "Exclusions":
        """What `other` leaves out, and this does not yet, is left out from `step` on."""
        joined = self
        for new in other:
            numbers = np.setdiff1d(new.numbers, self.numbers_at(new.source, max(step, new.step)))
            joined = joined.including(replace(new, step=step, numbers=numbers))
        return joined

    def begun_by(self, step: int) -> tuple[Exclusion, ...]:
        return tuple(each for each in self if each.step <= step)

    def numbers_at(self, source: str, step: int) -> NDArray[np.int64]:
        """The source's documents that this step leaves out, in order."""
        return numbers_in(self.begun_by(step), source)

    def first_step_without(self, source: str, number: int) -> int:
        steps = (each.step for each in self if each.source == source and number in each.numbers)
        return next(steps, NEVER)

    def next_start(self, step: int) -> int:
        """The first step after `step` from which more is left out."""
        return next((each.step for each in self if each.step > step), NEVER)


def numbers_in(exclusions: Iterable[Exclusion], source: str) -> NDArray[np.int64]:
    arrays = [each.numbers for each in exclusions if each.source == source]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *arrays]))
