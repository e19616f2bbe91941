"""Where a loader is in its run, and when each `for` loop over it ends."""

from typing import Any

from torchshards.common.errors import DataError
from torchshards.order.state import Run
from torchshards.order.timeline import Cursor, first_step


class Passes:
    """Passes end at multiples of `epochs`, and for good once a capped mixture is used up."""

    def __init__(self, run: Run, step: int, cursor: Cursor, epochs: int | None) -> None:
        self.run, self.step = run, step
        self._epochs = epochs
        self._run_end, self._told_of_end = run.end(), False
        self._start_pass(cursor)

    def cursor(self) -> Cursor:
        return (
            self._first_cursor if self.step == self._first else self.run.timeline.after(self.step)
        )

    def state(self) -> dict[str, Any]:
        return self.run.save(self.step, self.cursor())

    def length(self) -> int:
        """The steps of the present pass, from its very start."""
        assert self._epochs is not None
        first = min(self._step_of_epoch(0, self._last_epoch - self._epochs), self._end)
        skipped = (min(stop, self._end) - max(start, first) for start, stop in self.run.skips)
        return self._end - first - sum(max(0, count) for count in skipped)

    def ran_out(self) -> bool:
        """Whether the pass has given its last batch, but has not been closed."""
        return self._first < self.step and self.run.skips.unskipped(self.step) >= self._end

    def enter_loop(self) -> bool:
        """Whether that closed a pass: some trainers take len(loader) batches and ask no more."""
        ran_out = self.ran_out()
        if ran_out:
            self.next_stop()
        if self._told_of_end:
            raise DataError("every source of the Mix has reached its max_epochs: no rows are left.")
        return ran_out

    def next_stop(self) -> int | None:
        """Moves past skipped steps. Then up to which step is nothing going to change?

        None at the end of a pass, after which the next one has begun.
        """
        self.step = max(self.step, min(self.run.skips.unskipped(self.step), self._end))
        if self.step >= self._end:
            self._told_of_end = self.step >= self._run_end
            if not self._told_of_end:
                self._start_pass(self.run.timeline.start_of(self.step))
            return None
        next_skip = self.run.skips.next_after(self.step)
        return min(self._end, next_skip, self.run.timeline.next_leg(self.step))

    def _start_pass(self, cursor: Cursor) -> None:
        self._first, self._first_cursor, self._end = self.step, cursor, self._run_end
        if self._epochs is not None:
            self._last_epoch = (cursor.epoch // self._epochs + 1) * self._epochs
            self._end = min(self._end, self._step_of_epoch(self.step, self._last_epoch))

    def _step_of_epoch(self, low: int, epoch: int) -> int:
        return first_step(low, lambda step: self.run.timeline.start_of(step).epoch >= epoch)
