"""Which positions every step of a run takes, through all changes of batch size and world size."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from torchshards import _C
from torchshards.common import arguments

NEVER = 2**63 - 1


class Cursor(NamedTuple):
    epoch: int = 0
    offset: int = 0  # rows into that epoch
    position: int = 0  # rows since the run began


class Pace(NamedTuple):
    epoch_rows: int
    step_rows: int  # on all ranks together
    across_epochs: bool  # whether a step can hold rows of two epochs
    drop_last: bool  # whether rows that do not make a whole step are dropped, or filled up

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "Pace":
        epoch_rows, step_rows, across_epochs, drop_last = saved
        if not isinstance(across_epochs, bool) or not isinstance(drop_last, bool):
            raise TypeError("a pace must end with two booleans")
        return cls(
            epoch_rows=arguments.integer("the rows of an epoch", epoch_rows, 1),
            step_rows=arguments.integer("the rows of a step", step_rows, 1),
            across_epochs=across_epochs,
            drop_last=drop_last,
        )

    def to_json(self) -> list[Any]:
        return [self.epoch_rows, self.step_rows, self.across_epochs, self.drop_last]

    @property
    def tail(self) -> _C.Remainder:
        return (
            _C.Remainder.carry_over
            if self.across_epochs
            else _C.Remainder.drop
            if self.drop_last
            else _C.Remainder.fill
        )


@dataclass(frozen=True)
class Leg:
    """Steps at one pace, from `step` on."""

    step: int
    origin: Cursor
    pace: Pace

    @cached_property
    def steps(self) -> _C.Steps:
        return _C.Steps(self.pace.epoch_rows, self.pace.step_rows, self.pace.tail, self.origin)

    def since(self, step: int) -> "Leg":
        return replace(self, step=step, origin=Cursor(*self.steps.after(step - self.step)))


@dataclass(frozen=True)
class Timeline:
    legs: list[Leg]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Timeline":
        legs = []
        for entry in saved:
            step, epoch, offset, position = (arguments.integer("a leg", n) for n in entry[:4])
            origin = Cursor(epoch=epoch, offset=offset, position=position)
            legs.append(Leg(step, origin, Pace.from_json(entry[4:])))
            legs[-1].since(step)  # the native side checks the rest
        if (legs[0].step, legs[0].origin) != (0, Cursor()):
            raise ValueError("the first leg must start the run")
        if any(a.step >= b.step for a, b in pairwise(legs)):
            raise ValueError("the legs must ascend")
        return cls(legs)

    def to_json(self) -> list[Any]:
        return [
            [
                leg.step,
                leg.origin.epoch,
                leg.origin.offset,
                leg.origin.position,
                *leg.pace.to_json(),
            ]
            for leg in self.legs
        ]

    def continued(self, step: int, cursor: Cursor, paces: dict[int, Pace]) -> "Timeline":
        """The same before `step`, and then at `paces`, each from the position that is its key."""
        legs = [leg for leg in self.legs if leg.step < step]
        reached = self.after(step).position if self.legs else 0
        pace = paces[max(start for start in paces if start <= reached)]
        kept = Timeline(legs)
        if (
            not legs
            or legs[-1].pace != pace
            or cursor not in (kept.after(step), kept.start_of(step))
        ):
            # An epoch of a mixture gets shorter when a source is taken out.
            legs.append(
                Leg(step, cursor._replace(offset=min(cursor.offset, pace.epoch_rows)), pace)
            )
        timeline = Timeline(legs)
        for start, later_pace in paces.items():
            if start > reached:
                step = first_step(step, lambda s: timeline.after(s).position >= start)  # noqa: B023
                if step == NEVER:
                    break
                origin = timeline.after(step)
                if legs[-1].step == step:
                    legs.pop()
                legs.append(Leg(step, origin, later_pace))
        return timeline

    def same_rows_as(self, other: "Timeline", start: int, stop: int, low: int) -> tuple[int, int]:
        """The steps from `low` on that hold any row of steps [start, stop) of the other."""
        try:
            first = other.start_of(start).position
        except OverflowError:  # past 2**63 rows, so never reached
            return NEVER, NEVER
        try:
            end = other.after(stop).position
        except OverflowError:
            end = NEVER
        return (
            self.first_step_past(first, low),
            first_step(low, lambda step: self.start_of(step).position >= end),
        )

    def first_step_past(self, position: int, low: int) -> int:
        """The first step from `low` on that has a row at `position` or later."""
        return first_step(low, lambda step: self.after(step + 1).position > position)

    def leg_of(self, step: int) -> Leg:
        return self.legs[self._legs_until(step) - 1]

    def next_leg(self, step: int) -> int:
        number = self._legs_until(step)
        return self.legs[number].step if number < len(self.legs) else NEVER

    def _legs_until(self, step: int) -> int:
        return bisect_right(self.legs, step, key=lambda leg: leg.step)

    def start_of(self, step: int) -> Cursor:
        leg = self.leg_of(step)
        return Cursor(*leg.steps.start_of(step - leg.step))

    def after(self, steps: int) -> Cursor:
        """Once that many steps are taken. Unlike `start_of`, it stays in the last one's epoch."""
        leg = self.leg_of(steps)
        return Cursor(*leg.steps.after(steps - leg.step))


def first_step(low: int, reached: Callable[[int], bool]) -> int:
    """The first step from `low` on that has `reached` something, which all later ones have too."""
    try:
        high, stride = low, 1
        while not reached(high):
            low, high, stride = high + 1, high + stride, 2 * stride
    except OverflowError:  # past 2**63 rows
        return NEVER
    return low + bisect_right(range(low, high), False, key=reached)
