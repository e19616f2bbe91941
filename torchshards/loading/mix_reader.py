"""The inside of a Mix as a Dataset, which is one epoch of the mixture at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.loading.dataset_epoch import DatasetEpoch
from torchshards.order.lengths import Period
from torchshards.order.mixture_plan import Plan
from torchshards.order.recipe import Recipe, lengths_of
from torchshards.order.shuffles import Shuffle
from torchshards.order.timeline import NEVER
from torchshards.source import RowSource, sources_at_length

# More than one epoch, so that a look at a few batches before the loop is not taken for a second.
_EPOCHS_TO_WARN_AFTER = 1.5


class MixReader:
    def __init__(self, sources: Mapping[str, RowSource], recipe: Recipe) -> None:
        self.length = lengths_of(sources, recipe)[0]  # A Dataset keeps to the first.
        self.sources = sources_at_length(sources, self.length)
        self.plan = Plan.of(recipe.in_rows(self.sources, Period(0, self.length, 0)))
        self.epoch = DatasetEpoch()
        listed = list(self.sources.values())
        drawn = [source for source in listed if source.length == self.length]
        self._read_rows = drawn[0].row_reader(listed)
        self._epoch_rows = sum(map(len, drawn))
        self._may_warn = True
        self._mixture: tuple[int, _C.Mixture] | None = None  # with its epoch's first position

    def check_epoch(self, epoch: Any) -> int:
        return arguments.integer("epoch", epoch, 0, NEVER // self._epoch_rows - 1)

    def set_epoch(self, epoch: int) -> None:
        if self.plan.end <= self._epoch_rows:
            epoch = 0  # It holds every row that max_epochs allows, so a trainer may repeat it.
        elif epoch * self._epoch_rows >= self.plan.end:
            raise DataError(
                f"the Mix has no rows for epoch {epoch}: every source has reached its max_epochs "
                "by then. Raise max_epochs, or train for fewer epochs."
            )
        self.epoch.set(epoch)

    def size(self) -> int:
        # Samplers ask in the main process, where a warning is best seen.
        return self._present_epoch(rows_to_read=0)[1]

    def read(self, indices: Sequence[int]) -> list[Any]:
        first, size = self._present_epoch(rows_to_read=len(indices))
        positions = [first + arguments.index("row", index, size) for index in indices]
        if self._mixture is None or self._mixture[0] != first:
            orders = Shuffle().orders_of(self.sources, seed=0, standings={})
            mixture, _ = self.plan.mixture(orders, first, first + size)
            self._mixture = first, mixture
        drawn = [self._mixture[1].draw(position, 1) for position in positions]
        numbers, rows, keys = ([draw[part][0] for draw in drawn] for part in range(3))
        return self._read_rows(numbers, rows, keys)

    def warn_of_second_reading(self) -> None:
        """Warns once if the first epoch is repeated by default, and leaves some rows out."""
        if not self._may_warn or self.epoch.get() is not None:
            return
        self._may_warn = False
        in_epoch = self.plan.drawn_at(min(self._epoch_rows, self.plan.end))
        in_all = self.plan.drawn_at(NEVER)
        reachable = {name: min(rows, len(self.sources[name])) for name, rows in in_all.items()}
        if missed := sum(max(0, rows - in_epoch[name]) for name, rows in reachable.items()):
            warn(
                "this Mix is being read as a Dataset for a second time, and gives the same rows "
                f"again while {missed:,} others never appear. Call mix.set_epoch(epoch) before "
                "each epoch, or use a ts.Loader. To keep these rows, call mix.set_epoch(0)."
            )

    def _present_epoch(self, rows_to_read: int) -> tuple[int, int]:
        """Its first position and its size. Also counts rows, to notice a second reading."""
        epoch = self.epoch.get()
        first = (epoch or 0) * self._epoch_rows
        size = min(self._epoch_rows, self.plan.end - first)
        is_watched = epoch is None and self._may_warn
        if is_watched and self.epoch.count_rows(rows_to_read) > _EPOCHS_TO_WARN_AFTER * size:
            self.warn_of_second_reading()
        return first, size
