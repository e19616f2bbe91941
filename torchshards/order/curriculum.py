"""What a Loader asks of a run. Its schedules count tokens, so they hold at any row length."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from torchshards.common import fingerprint
from torchshards.order.lengths import Period
from torchshards.order.recipe import Recipe, lengths_of
from torchshards.order.timeline import NEVER, Batching, Ramp
from torchshards.source import RowSource, sources_at_length

Value = TypeVar("Value")


@dataclass(frozen=True)
class Curriculum:
    sources: Mapping[str, RowSource]
    recipe: Recipe | None  # None for plain rows
    step_rows: Mapping[int, int]  # on all ranks together, by the tokens so far
    across_epochs: bool
    drop_last: bool

    @cached_property
    def lengths(self) -> Mapping[int, int]:
        """The length of the rows, by the tokens so far."""
        return lengths_of(self.sources, self.recipe)

    def epoch_rows(self, length: int) -> int:
        sources = sources_at_length(self.sources, length).values()
        return sum(len(source) for source in sources if source.length == length)

    def shapes(self) -> list[tuple[int, int]]:
        """The rows and the length of every step that is asked for."""
        return list(in_pairs(self.step_rows, self.lengths).values())

    def ramp(self, period: Period, tokens: int) -> Ramp:
        """The batch sizes of a period, in which the run has reached `tokens`."""
        next_length = min((start for start in self.lengths if start > tokens), default=NEVER + 1)
        epoch_rows = self.epoch_rows(period.length)
        return {
            period.position_of(start): Batching(
                epoch_rows, rows, self.across_epochs, self.drop_last
            )
            for start, rows in self.step_rows.items()
            if start < next_length
        }

    @cached_property
    def hash(self) -> str:
        """It tells a run whose length changes whether a later Loader asks for the same."""
        recipe = self.recipe
        return fingerprint.of_json(
            {
                "lengths": [[*item, self.epoch_rows(item[1])] for item in self.lengths.items()],
                "step_rows": list(self.step_rows.items()),
                "epoch_ends": [self.across_epochs, self.drop_last],
                "stages": recipe and recipe.stages,
                "max_epochs": recipe and {name: str(n) for name, n in recipe.max_epochs.items()},
            }
        )[:32]


def in_pairs(first: Mapping[int, int], second: Mapping[int, int]) -> dict[int, tuple[int, int]]:
    """What two schedules hold from each count of tokens at which either changes."""
    pairs, pair = {}, (first[0], second[0])
    for at in sorted({*first, *second}):
        pairs[at] = pair = first.get(at, pair[0]), second.get(at, pair[1])
    return pairs


def in_force(schedule: Mapping[int, Value], tokens: int) -> Value:
    """What holds once a run has reached `tokens`."""
    return schedule[max(start for start in schedule if start <= tokens)]
