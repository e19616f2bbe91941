"""What every trainer needs of a Loader: batches that go on, and a state that fits the model."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torchshards.loading.evaluation import EvalLoader
from torchshards.loading.loader import Loader, state_before
from torchshards.loading.mix import Mix, sources_of
from torchshards.order.passes import UsedUpError
from torchshards.source import Batch
from torchshards.tokens.fields import IGNORE_INDEX
from torchshards.tokens.row_kinds import RowKind
from torchshards.tokens.rows import Rows
from torchshards.tokens.source import TokenSource


def row_kinds(rows: Rows | Mix) -> list[RowKind]:
    return [each.kind for each in sources_of(rows).values() if isinstance(each, TokenSource)]


def micro_batches_in_step(name: str, step_size: int, on_all_ranks: int, unit: str) -> int:
    """`name` is the trainer's for `step_size`, and `on_all_ranks` is the size of a micro-batch."""
    if step_size % on_all_ranks:
        raise ValueError(
            f"{name}={step_size:,} is no multiple of the {on_all_ranks:,} {unit} in a micro-batch "
            "on all ranks"
        )
    return step_size // on_all_ranks


def all_batches(loader: Loader) -> Iterator[Batch]:
    """One pass after another, until a capped Mix is used up.

    A trainer counts its own epochs. One that met an empty pass after a resume would stop.
    """
    with suppress(UsedUpError):
        while True:
            yield from loader


def state_between_steps(loader: Loader) -> dict[str, Any]:
    """For a trainer that saves only between its steps, which shows whether they are ours too."""
    if loader.is_accumulating:
        raise ValueError(
            "the trainer has ended a step part way through the loader's, which has "
            f"{loader.accumulation} micro-batches, so a resume would repeat rows. Give both the "
            "same global batch size."
        )
    return loader.state_dict()


class TrainedSteps:
    """For a trainer that may save after it has taken a step's batches, but before the update."""

    def __init__(self, loader: Loader, count_updates: Callable[[], int]) -> None:
        self.loader, self._count_updates = loader, count_updates
        self._begun: tuple[int, int] | None = None  # the updates before the last step, and it

    def __iter__(self) -> Iterator[Batch]:
        loader = self.loader
        for batch in all_batches(loader):
            self._begun = self._count_updates(), loader.step - (not loader.is_accumulating)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        if self._begun and self._begun[0] == self._count_updates():
            return state_before(self.loader, self._begun[1])
        return self.loader.state_dict()


def then_empty_batches(loader: EvalLoader) -> Iterator[Batch]:
    """For a trainer that validates for a set number of batches. The extra ones have no target."""
    for batch in loader:
        yield batch
    while True:
        yield batch | {"targets": batch["targets"].new_full(batch["targets"].shape, IGNORE_INDEX)}
