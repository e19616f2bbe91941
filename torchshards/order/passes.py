"""Which step of a run comes next, and where each pass ends. A pass is what one `for` loop runs."""

from torchshards.common.errors import DataError
from torchshards.order.run import Run
from torchshards.order.timeline import Cursor, find_step


class UsedUpError(DataError):
    """A capped mixture has no rows left."""


class Passes:
    """A pass ends at the next multiple of `epochs`, or when a capped mixture is used up.

    A pass stays open after its last step, until a loop asks for one more. A state tells the two
    apart by its cursor: `Timeline.after(step)` in the open pass, and `start_of(step)` in the next.
    """

    def __init__(self, run: Run, step: int, cursor: Cursor, epochs: int | None) -> None:
        self.run = run
        self.step = step  # The next step. Whoever takes its last batch adds one to it.
        self.taken = 0  # how many micro-batches of that step have been handed out
        self._epochs = epochs
        self._run_end = run.end()
        self._is_run_over = False  # whether a loop has ended at `_run_end`
        self._enter_pass(cursor)

    def cursor(self) -> Cursor:
        if self.step == self._entry_step:
            return self._entry_cursor
        return self.run.timeline.after(self.step)

    def start(self) -> int:
        """The first step of the present pass, even if it was entered part way."""
        assert self._epochs is not None
        return min(self._first_step_of(self._end_epoch - self._epochs, earliest=0), self.end)

    def has_given_last_batch(self) -> bool:
        """Whether the pass is still open, though its last batch has been taken."""
        return self._entry_step < self.step and self.run.skips.unskipped(self.step) >= self.end

    def move_to_next_batch(self) -> bool:
        """Moves past skipped steps. If the pass has no batch left, ends it and returns False."""
        self.step = max(self.step, min(self.run.skips.unskipped(self.step), self.end))
        if self.step < self.end:
            return True
        self._is_run_over = self.step >= self._run_end
        if not self._is_run_over:
            self._enter_pass(self.run.timeline.start_of(self.step))
        return False

    def refuse_if_run_is_over(self) -> None:
        if self._is_run_over:
            raise UsedUpError(
                "every source of the Mix has reached its max_epochs: no rows are left."
            )

    def _enter_pass(self, cursor: Cursor) -> None:
        """Enters the pass that holds `cursor`. After a seek or a resume, that may be part way."""
        self._entry_step, self._entry_cursor = self.step, cursor
        self.end = self._run_end  # the first step after the pass
        if self._epochs is not None:
            self._end_epoch = (cursor.epoch // self._epochs + 1) * self._epochs
            self.end = min(self.end, self._first_step_of(self._end_epoch, earliest=self.step))

    def _first_step_of(self, epoch: int, earliest: int) -> int:
        return find_step(earliest, lambda step: self.run.timeline.start_of(step).epoch >= epoch)
