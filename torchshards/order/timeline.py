"""Which positions every step of a run takes, through all changes of batch size and world size."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from torchshards import _C
from torchshards.common import arguments

NEVER = 2**63 - 1  # a step or a position that no run reaches


class Cursor(NamedTuple):
    """A place in the order. It counts rows, so it means the same at any batch size."""

    epoch: int = 0
    offset: int = 0  # rows into that epoch
    position: int = 0  # rows since the run began


class Batching(NamedTuple):
    """How epochs are divided into steps. States call it a "pace"."""

    epoch_rows: int
    step_rows: int  # on all ranks together
    across_epochs: bool  # whether a step can hold rows of two epochs
    drop_last: bool  # whether rows that do not make a whole step are dropped, or filled up

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "Batching":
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
    def remainder(self) -> _C.Remainder:
        """What becomes of an epoch's last rows, if they do not make a whole step."""
        if self.across_epochs:
            return _C.Remainder.carry_over
        return _C.Remainder.drop if self.drop_last else _C.Remainder.fill


# Each batching by the position from which it is wanted, in ascending order from 0.
Ramp = dict[int, Batching]


@dataclass(frozen=True)
class Phase:
    """Consecutive steps with one batching. States call it a "leg"."""

    first_step: int
    origin: Cursor  # where the run was before that step
    batching: Batching

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "Phase":
        step, epoch, offset, position = (arguments.integer("a leg", n) for n in saved[:4])
        origin = Cursor(epoch=epoch, offset=offset, position=position)
        phase = cls(step, origin, Batching.from_json(saved[4:]))
        phase.from_step(step)  # The native side checks that these numbers fit together.
        return phase

    def to_json(self) -> list[Any]:
        place = [self.origin.epoch, self.origin.offset, self.origin.position]
        return [self.first_step, *place, *self.batching.to_json()]

    @cached_property
    def steps(self) -> _C.Steps:
        """The phase's steps, numbered from 0."""
        batching = self.batching
        return _C.Steps(batching.epoch_rows, batching.step_rows, batching.remainder, self.origin)

    def from_step(self, step: int) -> "Phase":
        """The part of this phase that begins at `step`."""
        origin = Cursor(*self.steps.after(step - self.first_step))
        return replace(self, first_step=step, origin=origin)


@dataclass(frozen=True)
class Timeline:
    """A run's phases, in order. Each lasts until the next begins, and the last has no end."""

    phases: list[Phase]

    @classmethod
    def of(cls, ramp: Ramp) -> "Timeline":
        """The timeline of a new run."""
        return cls([]).continued(0, Cursor(), ramp)

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Timeline":
        phases = [Phase.from_json(entry) for entry in saved]
        if (phases[0].first_step, phases[0].origin) != (0, Cursor()):
            raise ValueError("the first leg must start the run")
        if any(a.first_step >= b.first_step for a, b in pairwise(phases)):
            raise ValueError("the legs must ascend")
        # A phase may begin later than the one before it ended, since an epoch's rest is dropped.
        if any(
            a.from_step(b.first_step).origin.position > b.origin.position
            for a, b in pairwise(phases)
        ):
            raise ValueError("a leg starts before the one before it has ended")
        return cls(phases)

    def to_json(self) -> list[Any]:
        return [phase.to_json() for phase in self.phases]

    def phase_of(self, step: int) -> Phase:
        return self.phases[self._phases_begun_by(step) - 1]

    def end_of_phase(self, step: int) -> int:
        """The first step after `step` that is in another phase."""
        begun = self._phases_begun_by(step)
        return self.phases[begun].first_step if begun < len(self.phases) else NEVER

    def start_of(self, step: int) -> Cursor:
        """The place of the step's first row."""
        phase = self.phase_of(step)
        return Cursor(*phase.steps.start_of(step - phase.first_step))

    def after(self, steps: int) -> Cursor:
        """The place once that many steps have been taken.

        It differs from `start_of(steps)` only between epochs, where it stays in the earlier one.
        """
        phase = self.phase_of(steps)
        return Cursor(*phase.steps.after(steps - phase.first_step))

    def step_of(self, position: int) -> int | None:
        """The step that has the row at `position`, or None if that row is dropped."""
        begun = bisect_right(self.phases, position, key=lambda phase: phase.origin.position)
        phase = self.phases[begun - 1]
        within = phase.steps.step_of(position)
        if within is None or phase.first_step + within >= self.end_of_phase(phase.first_step):
            return None
        return phase.first_step + within

    def first_step_past(self, position: int, earliest: int) -> int:
        """The first step from `earliest` on that has a row at `position` or later."""
        return find_step(earliest, lambda step: self.after(step + 1).position > position)

    def first_step_from(self, position: int, earliest: int) -> int:
        """The first step from `earliest` on before which the run has reached `position`."""
        return find_step(earliest, lambda step: self.after(step).position >= position)

    def continued(self, step: int, cursor: Cursor, ramp: Ramp) -> "Timeline":
        """A timeline that is the same before `step`, and follows `ramp` from `cursor` on."""
        timeline = Timeline([phase for phase in self.phases if phase.first_step < step])
        reached = self.after(step).position if self.phases else 0
        batching = ramp[max(start for start in ramp if start <= reached)]
        if not timeline._goes_on_unchanged(step, cursor, batching):
            # An epoch of a mixture gets shorter when a source is taken out.
            origin = cursor._replace(offset=min(cursor.offset, batching.epoch_rows))
            timeline.phases.append(Phase(step, origin, batching))
        for start, later in ramp.items():
            if start > reached:
                timeline._change_at(start, later, earliest=step)
        return timeline

    def _goes_on_unchanged(self, step: int, cursor: Cursor, batching: Batching) -> bool:
        if not self.phases or self.phases[-1].batching != batching:
            return False
        return cursor in (self.after(step), self.start_of(step))

    def _change_at(self, position: int, batching: Batching, earliest: int) -> None:
        """Appends a phase that begins once the run has reached `position`."""
        step = self.first_step_from(position, max(earliest, self.phases[-1].first_step))
        if step == NEVER:
            return
        origin = self.after(step)
        if self.phases[-1].first_step == step:
            self.phases.pop()  # One step passed both positions, so that phase has no steps.
        self.phases.append(Phase(step, origin, batching))

    def _phases_begun_by(self, step: int) -> int:
        return bisect_right(self.phases, step, key=lambda phase: phase.first_step)


def find_step(earliest: int, condition: Callable[[int], bool]) -> int:
    """The first step from `earliest` on that meets `condition`, which all later steps must meet."""
    low = high = earliest
    stride = 1
    try:
        while not condition(high):
            low, high, stride = high + 1, high + stride, 2 * stride
    except OverflowError:  # The step lies past 2**63 rows.
        return NEVER
    return low + bisect_right(range(low, high), False, key=condition)
