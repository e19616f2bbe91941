"""Series or records one by one, as dicts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torchshards.common import arguments
from torchshards.dataset import ArrayRows
from torchshards.loading.loader import Loader
from torchshards.loading.mix import Mix, sources_of
from torchshards.order.passes import UsedUpError
from torchshards.order.shuffles import ShuffleArgument
from torchshards.series.dataset import Series
from torchshards.source import ORIGIN_FIELDS, ArraySource


class Samples(Iterator[dict[str, Any]]):
    """An endless, resumable stream of unpadded rows, reshuffled every cycle.

    It is a Loader with batch_size=1 and epochs=None, so ranks never draw the same row in a cycle.

    Args:
        rows: series, the rows of series or of a record cache, or a Mix of those.
        seed, shuffle, rank, world_size: as for a Loader.
    """

    def __init__(
        self,
        rows: Series | ArrayRows | Mix,
        *,
        seed: int = 0,
        shuffle: ShuffleArgument = True,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._loader = Loader(
            rows.padded(1) if isinstance(rows, Series) else rows,
            1,
            seed=seed,
            shuffle=shuffle,
            epochs=None,
            fields=ORIGIN_FIELDS,
            rank=rank,
            world_size=world_size,
        )
        sources = sources_of(self._loader.rows).values()
        self._sources = [source for source in sources if isinstance(source, ArraySource)]
        if not self._sources:
            raise TypeError("Samples takes series or records. For tokens, use a Loader.")

    def __next__(self) -> dict[str, Any]:
        with suppress(UsedUpError):
            for row in self.take(1):
                return row
        raise StopIteration  # Every source has reached its max_epochs.

    def take(self, count: int) -> list[dict[str, Any]]:
        """This rank's next `count` rows. If that fails, none of them is lost."""
        count, rows, first_step = arguments.integer("count", count), [], None
        batches = iter(self._loader)
        try:
            for drawn in islice(batches, count):
                if first_step is None:
                    first_step = self._loader.step - 1
                rows.append(self._sources[int(drawn["source_ids"])].item(int(drawn["row_ids"])))
        except BaseException:
            # A thread that was refused has taken nothing, and must not rewind the other thread.
            if first_step is not None:
                self._loader.seek(first_step)
            raise
        return rows

    def progress(self) -> dict[str, Any]:
        """The same as `Loader.progress`. A source's `epochs` counts its finished cycles."""
        return self._loader.progress()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last row handed out, as a Loader's state."""
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues the run that gave `state_dict`, on any number of ranks."""
        self._loader.load_state_dict(state_dict)

    def close(self) -> None:
        """Ends the background threads."""
        self._loader.close()
