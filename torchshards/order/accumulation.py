"""How many micro-batches each step has. That moves no row, so a state does not hold it."""

from bisect import bisect_right
from collections.abc import Mapping

from torchshards.order.run import Run
from torchshards.order.timeline import NEVER, find_step


class Accumulation:
    """Each count begins after the first step that reaches its tokens, as a batch size does."""

    def __init__(self, by_tokens: Mapping[int, int]) -> None:
        self.by_tokens = by_tokens  # the run's tokens so far, ascending from 0
        self._starts = list(by_tokens)

    def at(self, run: Run, step: int) -> tuple[int, int]:
        """The micro-batches of a step, and the first later step that may have another number."""
        if len(self._starts) == 1:
            return self.by_tokens[0], NEVER

        def counts_begun(later: int) -> int:
            tokens = run.lengths.tokens_at(run.timeline.after(later).position)
            return bisect_right(self._starts, tokens)

        begun = counts_begun(step)
        is_last = begun == len(self._starts)
        end = NEVER if is_last else find_step(step, lambda later: counts_begun(later) > begun)
        return self.by_tokens[self._starts[begun - 1]], end

    def count_within(self, run: Run, first: int, end: int) -> int:
        """The micro-batches of those of the steps [first, end) that are not skipped."""
        total = 0
        while first < end:
            count, next_change = self.at(run, first)
            stop = min(next_change, end)
            total += count * (stop - first - run.skips.count_within(first, stop))
            first = stop
        return total
