"""A mixture through a whole run: every recipe that it has had, and from which position."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common import arguments
from torchshards.order.recipe import Recipe
from torchshards.order.shuffles import order_of
from torchshards.order.timeline import NEVER
from torchshards.source import RowSource

# Each source that drops out starts a stretch, and each stretch lists all the other sources. So
# stretches are worked out as the run comes to them, this many ahead.
_STRETCHES_AHEAD = 64


class Era(NamedTuple):
    start: int
    recipe: Recipe


class _Stage(NamedTuple):
    """One stage of one era. `members` are places in `Plan.names`, in ascending order."""

    era_start: int
    stop: int
    members: NDArray[np.intp]
    weights: NDArray[np.uint64]
    caps: NDArray[np.uint64]


class _Stretch(NamedTuple):
    """Positions [start, stop) with fixed weights. `drawn` has every source's rows before them."""

    stage: int
    start: int
    stop: int
    members: NDArray[np.intp]
    interleave: _C.Interleave
    drawn: NDArray[np.uint64]

    def drawn_at(self, position: int) -> NDArray[np.uint64]:
        drawn = self.drawn.copy()
        drawn[self.members] += self.interleave.counts(min(position, self.stop) - self.start)
        return drawn


@dataclass(frozen=True)
class Plan:
    eras: list[Era]
    # The stretch that was last looked up, from which the next look-up goes on.
    _recent: list[_Stretch] = field(default_factory=list, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, recipe: Recipe) -> "Plan":
        return cls([Era(0, recipe)])

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Plan":
        eras = [
            Era(arguments.integer("a plan's start", era["start"]), Recipe.from_json(era))
            for era in saved
        ]
        if eras[0].start or any(a.start >= b.start for a, b in pairwise(eras)):
            raise ValueError("the plans must ascend from position 0")
        return cls(eras)

    def to_json(self) -> list[Any]:
        return [{"start": era.start, **era.recipe.to_json()} for era in self.eras]

    def continued(self, position: int, recipe: Recipe) -> "Plan":
        """The same up to `position`, and by `recipe` from there."""
        earlier = [era for era in self.eras if era.start < position]
        if earlier and earlier[-1].recipe == recipe:
            return Plan(earlier)
        return Plan([*earlier, Era(position, recipe)])

    @cached_property
    def names(self) -> list[str]:
        """Every source that has a weight at any time, in name order."""
        stages = (stage for era in self.eras for stage in era.recipe.stages)
        return sorted({name for _, weights in stages for name in weights})

    @cached_property
    def end(self) -> int:
        """The position at which every source that is still wanted has reached its cap."""
        last = self._stages[-1]
        if (last.caps == NEVER).any():
            return NEVER
        for stretch in self._stretches_after(None):
            if stretch.stage == len(self._stages) - 1:
                rows_left = last.caps - np.minimum(last.caps, stretch.drawn[last.members])
                return min(NEVER, stretch.start + sum(map(int, rows_left)))
        return stretch.stop

    def drawn_at(self, position: int) -> dict[str, int]:
        """How many rows each source has given before `position`. Those with none may be absent."""
        drawn = self._stretch_at(position).drawn_at(position)
        return dict(zip(self.names, drawn.tolist(), strict=True))

    def mixture(
        self, cuts: Mapping[str, RowSource], shuffle: str, seed: int, first: int, stop: int
    ) -> tuple[_C.Mixture, int]:
        """The rows of at least positions [first, stop), and the position up to which it holds.

        Its source numbers are places in `cuts`.
        """
        places = {name: place for place, name in enumerate(cuts)}
        sources = np.array([places.get(name, -1) for name in self.names])
        stretches: list[_C.MixtureInterval] = []
        holds_until, ahead, current = NEVER, 0, self._stretch_at(first)
        for stretch in chain([current], self._stretches_after(current)):
            ahead += stretch.start >= stop
            if ahead > _STRETCHES_AHEAD:
                holds_until = stretch.start
                break
            stretches.append(self._native_stretch(stretch, sources[stretch.members]))
        orders = [order_of(cut, shuffle, seed, _key_of(name)) for name, cut in cuts.items()]
        return _C.Mixture(orders, stretches), holds_until

    def _native_stretch(self, stretch: _Stretch, sources: NDArray[np.int64]) -> _C.MixtureInterval:
        """`sources` has -1 for each member whose data was not given."""
        refusal = ""
        if len(missing := stretch.members[sources < 0]):
            refusal = (
                f"this step draws on the source {self.names[missing[0]]!r}, which was not given. "
                "Give its data too: in a Mix, with a weight of 0."
            )
        return _C.MixtureInterval(
            stretch.start,
            stretch.stop,
            stretch.interleave,
            np.maximum(sources, 0).tolist(),
            stretch.drawn[stretch.members].tolist(),
            refusal,
        )

    def _stretch_at(self, position: int) -> _Stretch:
        """The last one that starts at or before `position`."""
        recent = [stretch for stretch in self._recent if stretch.start <= position]
        found = recent[0] if recent else next(self._stretches_after(None))
        if position >= found.stop:
            for later in self._stretches_after(found):
                if later.start > position:
                    break
                found = later
        self._recent[:] = [found]
        return found

    def _stretches_after(self, previous: _Stretch | None) -> Iterator[_Stretch]:
        """A source that reaches its cap drops out, and the others keep their proportions."""
        first_stage, position, drawn = 0, 0, np.zeros(len(self.names), np.uint64)
        if previous:
            first_stage, position, drawn = previous.stage, previous.stop, previous.drawn_at(NEVER)
        for number in range(first_stage, len(self._stages)):
            stage = self._stages[number]
            position = max(position, stage.era_start)
            while position < stage.stop:
                has_rows = drawn[stage.members] < stage.caps
                if not len(members := stage.members[has_rows]):
                    break  # the next stage, if there is one, starts early
                interleave = _C.Interleave(stage.weights[has_rows])
                rows_left = stage.caps[has_rows] - drawn[members]
                stop = position + interleave.longest_within(rows_left, stage.stop - position)
                stretch = _Stretch(number, position, stop, members, interleave, drawn)
                yield stretch
                position, drawn = stop, stretch.drawn_at(stop)

    @cached_property
    def _stages(self) -> list[_Stage]:
        places = {name: place for place, name in enumerate(self.names)}
        stages = []
        era_stops = [*(era.start for era in self.eras[1:]), NEVER]
        for (era_start, recipe), era_stop in zip(self.eras, era_stops, strict=True):
            stage_stops = [*(start for start, _ in recipe.stages[1:]), NEVER]
            for (_, weights), stage_stop in zip(recipe.stages, stage_stops, strict=True):
                names = sorted(weights)
                stages.append(
                    _Stage(
                        era_start,
                        min(stage_stop, era_stop),
                        np.array([places[name] for name in names], np.intp),
                        np.array([weights[name] for name in names], np.uint64),
                        np.array([recipe.caps.get(name, NEVER) for name in names], np.uint64),
                    )
                )
        return stages


def _key_of(name: str) -> int:
    """By name, so that adding or reordering sources leaves each one's shuffle alone."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
