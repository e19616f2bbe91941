"""Which source each position of a mixture draws on, through a whole run.

A plan is divided three times. A resume with another Mix starts a *revision*. Within a revision,
each change of weights that the Mix asks for starts a *stage*. Within a stage, each source that
reaches its cap and drops out starts an *interval*, so the weights are fixed within an interval.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common import arguments
from torchshards.order.recipe import RowRecipe
from torchshards.order.timeline import NEVER

# Each interval lists all of its sources, so all intervals together could take quadratic time and
# memory. They are therefore worked out as the run comes to them, this many ahead.
_INTERVALS_AHEAD = 64


class Revision(NamedTuple):
    """A recipe, and the position from which the run followed it."""

    start: int
    recipe: RowRecipe


class _Stage(NamedTuple):
    """It starts where the stage before it ended, but never before its revision does."""

    revision_start: int
    stop: int
    members: NDArray[np.intp]  # its sources, as ascending indices into `Plan.names`
    weights: NDArray[np.uint64]  # of each member
    caps: NDArray[np.uint64]  # of each member


class _Interval(NamedTuple):
    """Positions [start, stop), which have fixed weights."""

    stage: int  # an index into `Plan._stages`
    start: int
    stop: int
    members: NDArray[np.intp]  # those of the stage that have not reached their caps
    interleave: _C.Interleave  # deals the positions to the members
    drawn: NDArray[np.uint64]  # how many rows each of `Plan.names` gave before `start`

    def drawn_at(self, position: int) -> NDArray[np.uint64]:
        drawn = self.drawn.copy()
        drawn[self.members] += self.interleave.counts(min(position, self.stop) - self.start)
        return drawn


@dataclass(frozen=True)
class Plan:
    revisions: list[Revision]
    # Holds the interval that was last looked up, so that the next search can start there.
    _recent: list[_Interval] = field(default_factory=list, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, recipe: RowRecipe) -> "Plan":
        return cls([Revision(0, recipe)])

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Plan":
        revisions = [
            Revision(
                arguments.integer("a plan's start", revision["start"]),
                RowRecipe.from_json(revision),
            )
            for revision in saved
        ]
        if revisions[0].start or any(a.start >= b.start for a, b in pairwise(revisions)):
            raise ValueError("the plans must ascend from position 0")
        return cls(revisions)

    def to_json(self) -> list[Any]:
        return [
            {"start": revision.start, **revision.recipe.to_json()} for revision in self.revisions
        ]

    def continued(self, position: int, recipe: RowRecipe) -> "Plan":
        """A plan that is the same before `position`, and follows `recipe` from there."""
        earlier = [revision for revision in self.revisions if revision.start < position]
        if earlier and earlier[-1].recipe == recipe:
            return Plan(earlier)
        return Plan([*earlier, Revision(position, recipe)])

    @cached_property
    def names(self) -> list[str]:
        """Every source that has a weight at any time, in name order."""
        stages = (stage for revision in self.revisions for stage in revision.recipe.stages)
        return sorted({name for _, weights in stages for name in weights})

    @cached_property
    def end(self) -> int:
        """The position at which every source that is still wanted has reached its cap."""
        last = self._stages[-1]
        if (last.caps == NEVER).any():
            return NEVER
        for interval in self._intervals_after(None):
            if interval.stage == len(self._stages) - 1:
                rows_left = last.caps - np.minimum(last.caps, interval.drawn[last.members])
                return min(NEVER, interval.start + sum(map(int, rows_left)))
        return interval.stop

    def drawn_at(self, position: int) -> dict[str, int]:
        """How many rows each source has given before `position`. Those with none may be absent."""
        drawn = self._interval_at(position).drawn_at(position)
        return dict(zip(self.names, drawn.tolist(), strict=True))

    def positions_of(self, name: str, draws: Sequence[int]) -> list[int]:
        """The reverse: the position of each of a source's draws, which must ascend."""
        positions: list[int] = []
        for interval in self._intervals_after(None) if draws else ():
            index = self.names.index(name)
            first, end = int(interval.drawn[index]), int(interval.drawn_at(NEVER)[index])
            for draw in draws[len(positions) : bisect_left(draws, end)]:
                # It comes where the interval would have to end, were its source capped there.
                limits = np.where(interval.members == index, draw - first, NEVER)
                within = interval.interleave.longest_within(limits, interval.stop - interval.start)
                positions.append(interval.start + within)
            if len(positions) == len(draws):
                break
        return positions

    def mixture(
        self, orders: Mapping[str, _C.Order], first: int, stop: int, limit: int = NEVER
    ) -> tuple[_C.Mixture, int]:
        """A mixture that covers at least positions [first, stop), and the position where it ends.

        It ends by `limit`, and numbers its sources in the order of `orders`.
        """
        number_of = {name: number for number, name in enumerate(orders)}
        numbers = np.array([number_of.get(name, -1) for name in self.names])
        intervals: list[_C.MixtureInterval] = []
        end, ahead, current = limit, 0, self._interval_at(first)
        for interval in chain([current], self._intervals_after(current)):
            ahead += interval.start >= stop
            if ahead > _INTERVALS_AHEAD or interval.start >= limit:
                end = min(limit, interval.start)
                break
            intervals.append(self._native_interval(interval, numbers[interval.members]))
        return _C.Mixture(list(orders.values()), intervals), end

    def _native_interval(
        self, interval: _Interval, numbers: NDArray[np.int64]
    ) -> _C.MixtureInterval:
        """`numbers` has each member's source number, or -1 if its data was not given."""
        refusal = ""
        if len(missing := interval.members[numbers < 0]):
            refusal = (
                f"this step draws on the source {self.names[missing[0]]!r}, which was not given. "
                "Give its data too: in a Mix, with a weight of 0."
            )
        return _C.MixtureInterval(
            interval.start,
            interval.stop,
            interval.interleave,
            np.maximum(numbers, 0).tolist(),
            interval.drawn[interval.members].tolist(),
            refusal,
        )

    def _interval_at(self, position: int) -> _Interval:
        """The last interval that starts at or before `position`."""
        recent = [interval for interval in self._recent if interval.start <= position]
        found = recent[0] if recent else next(self._intervals_after(None))
        if position >= found.stop:
            for later in self._intervals_after(found):
                if later.start > position:
                    break
                found = later
        self._recent[:] = [found]
        return found

    def _intervals_after(self, previous: _Interval | None) -> Iterator[_Interval]:
        """A source that reaches its cap drops out, and the others keep their proportions."""
        first_stage, position, drawn = 0, 0, np.zeros(len(self.names), np.uint64)
        if previous:
            first_stage, position, drawn = previous.stage, previous.stop, previous.drawn_at(NEVER)
        for number in range(first_stage, len(self._stages)):
            stage = self._stages[number]
            position = max(position, stage.revision_start)
            while position < stage.stop:
                has_rows = drawn[stage.members] < stage.caps
                if not len(members := stage.members[has_rows]):
                    break  # The next stage, if there is one, starts early.
                interleave = _C.Interleave(stage.weights[has_rows])
                rows_left = stage.caps[has_rows] - drawn[members]
                stop = position + interleave.longest_within(rows_left, stage.stop - position)
                interval = _Interval(number, position, stop, members, interleave, drawn)
                yield interval
                position, drawn = stop, interval.drawn_at(stop)

    @cached_property
    def _stages(self) -> list[_Stage]:
        index_of = {name: index for index, name in enumerate(self.names)}
        stages = []
        revision_stops = [*(revision.start for revision in self.revisions[1:]), NEVER]
        for (revision_start, recipe), revision_stop in zip(
            self.revisions, revision_stops, strict=True
        ):
            stage_stops = [*(start for start, _ in recipe.stages[1:]), NEVER]
            for (_, weights), stage_stop in zip(recipe.stages, stage_stops, strict=True):
                names = sorted(weights)
                stages.append(
                    _Stage(
                        revision_start,
                        min(stage_stop, revision_stop),
                        np.array([index_of[name] for name in names], np.intp),
                        np.array([weights[name] for name in names], np.uint64),
                        np.array([recipe.caps.get(name, NEVER) for name in names], np.uint64),
                    )
                )
        return stages
