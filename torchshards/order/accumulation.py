"""How many micro-batches each step has. That moves no row, so a state does not hold it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torchshards.order.run import Run
from torchshards.order.timeline import NEVER, find_step


@dataclass(frozen=True)
class Accumulation:
    by_tokens: Mapping[int, int]  # the run's tokens so far, ascending from 0

    def at(self, run: Run, step: int) -> tuple[int, int]:
        """The micro-batches of a step, and the first later step that may have another number."""
        return next(
            (count, end) for _, end, count in self._ranges(run) if step < end or end == NEVER
        )

    def count_within(self, run: Run, first: int, end: int) -> int:
        """The micro-batches of those of the steps [first, end) that are not skipped."""
        total = 0
        for start, stop, count in self._ranges(run):
            start, stop = max(start, first), min(stop, end)
            total += count * (max(0, stop - start) - run.skips.count_within(start, stop))
        return total

    def _ranges(self, run: Run) -> Iterator[tuple[int, int, int]]:
        """Each count begins after the first step that reaches its tokens, as a batch size does."""
        starts = [0, *(_first_step_from(run, tokens) for tokens in self.by_tokens if tokens)]
        return zip(starts, [*starts[1:], NEVER], self.by_tokens.values(), strict=True)


def _first_step_from(run: Run, tokens: int) -> int:
    return find_step(
        0, lambda step: run.lengths.tokens_at(run.timeline.after(step).position) >= tokens
    )
