"""Several sources of rows, mixed in exact proportions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.dataset import ArrayRows, source_of
from torchshards.loading.dataset_epoch import DatasetEpoch, is_accelerate_starting_a_loop
from torchshards.loading.mixture_file import read_mixture
from torchshards.order.mixture_plan import Plan
from torchshards.order.recipe import Recipe, make_recipe
from torchshards.order.state import ONLY_SOURCE
from torchshards.order.timeline import NEVER
from torchshards.source import RowSource
from torchshards.storage.paths import PathLike
from torchshards.tokens.rows import Rows

Weights = Mapping[str, float] | Sequence[float]
# More than one epoch, so that a look at a few batches before the loop is not taken for a second.
_EPOCHS_TO_WARN_AFTER = 1.5


class Mix(Dataset[Any]):
    """Rows of one length from several sources. A Loader takes it like rows.

    Proportions are exact: 3 to 1 gives 12 and 4 in every global batch of 16. A source is reshuffled
    each time it is used up. An epoch is as many rows as the sources hold together. As a Dataset,
    it is one epoch of a Loader with seed 0: the first, or the one that `set_epoch` chose.

    Args:
        sources: rows by name. A saved state is matched to them by name, and `source_ids` are their
            places in this mapping.
        weights: each source's share of the rows, in any unit. By default, its number of rows.
        temperature: weights of `rows ** (1 / temperature)`. Above 1 favours small sources.
        stages: other weights from later on, by the number of tokens (rows times length) so far.
        max_epochs: how often a source may be used, by name or for all. It then drops out, and the
            others keep their proportions. When none is left, the mix ends.
    """

    _size: int
    _mixture: tuple[int, _C.Mixture] | None  # the Dataset's rows, by their epoch's first position

    def __init__(
        self,
        sources: Mapping[str, Rows | ArrayRows],
        weights: Weights | None = None,
        *,
        temperature: float | None = None,
        stages: Mapping[float, Weights] | None = None,
        max_epochs: Mapping[str, float] | float | None = None,
    ) -> None:
        if not isinstance(sources, Mapping):
            raise TypeError('a Mix takes its sources by name, as in {"web": rows, "code": more}')
        for name, rows in sources.items():
            if not isinstance(rows, Rows | ArrayRows):
                raise TypeError(
                    f"the source {name!r} is a {type(rows).__name__}: "
                    "pass corpus.windows(T), corpus.padded(T), corpus.packed(T), "
                    "series.padded(T) or cache.rows()"
                )
        inner = {name: source_of(rows) for name, rows in sources.items()}
        self._set_up(sources, make_recipe(inner, weights, temperature, stages, max_epochs))

    @classmethod
    def from_toml(cls, path: PathLike) -> "Mix":
        """The mixture in a file that `torchshards plan` also reads."""
        mix = cls.__new__(cls)
        sources, recipe = read_mixture(path)
        mix._set_up({name: Rows(source) for name, source in sources.items()}, recipe)
        return mix

    @property
    def sources(self) -> dict[str, Any]:
        return dict(self._rows)

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share of the rows at the start."""
        weights = self._recipe.stages[0][1]
        total = sum(weights.values())
        return {name: weights.get(name, 0) / total for name in self._sources}

    def set_epoch(self, epoch: int) -> None:
        """Chooses which epoch it is as a Dataset, in DataLoader workers too. Loaders ignore it.

        One epoch holds only part of any source that has less weight than its size would give it.
        """
        epoch = arguments.integer("epoch", epoch, 0, NEVER // self._epoch_rows - 1)
        if is_accelerate_starting_a_loop():
            if epoch and self._epoch.get() is None and self._may_warn:
                self._warn_of_missed_rows()
            return
        if self._plan.end <= self._epoch_rows:
            epoch = 0  # it holds every row that max_epochs allows, so a trainer may repeat it
        elif epoch * self._epoch_rows >= self._plan.end:
            raise DataError(
                f"the Mix has no rows for epoch {epoch}: every source has reached its max_epochs "
                "by then. Raise max_epochs, or train for fewer epochs."
            )
        self._epoch.set(epoch)

    def __len__(self) -> int:
        self._follow_epoch(0)  # samplers ask in the main process, where a warning is best seen
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        self._follow_epoch(len(indices))
        numbers = [arguments.index("row", index, self._size) for index in indices]
        return self._read_rows(*self._locate(numbers))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _follow_epoch(self, rows_read: int) -> None:
        epoch = self._epoch.get()
        is_watched = epoch is None and self._may_warn
        if is_watched and self._epoch.count_rows(rows_read) > _EPOCHS_TO_WARN_AFTER * self._size:
            self._warn_of_missed_rows()
        self._first = (epoch or 0) * self._epoch_rows
        self._size = min(self._epoch_rows, self._plan.end - self._first)

    def _warn_of_missed_rows(self) -> None:
        self._may_warn = False
        in_epoch, in_all = self._plan.drawn_at(self._size), self._plan.drawn_at(NEVER)
        reachable = {name: min(rows, len(self._sources[name])) for name, rows in in_all.items()}
        if missed := sum(max(0, rows - in_epoch[name]) for name, rows in reachable.items()):
            warn(
                "this Mix is being read as a Dataset for a second time, and gives the same rows "
                f"again while {missed:,} others never appear. Call mix.set_epoch(epoch) before "
                "each epoch, or use a ts.Loader. To keep these rows, call mix.set_epoch(0)."
            )

    def _locate(self, numbers: list[int]) -> tuple[list[int], list[int]]:
        """The source and the row that each number stands for."""
        first = self._first
        if self._mixture is None or self._mixture[0] != first:
            mixture, _ = self._plan.mixture(self._sources, "feistel", 0, first, first + self._size)
            self._mixture = first, mixture
        drawn = [self._mixture[1].draw(first + number, 1) for number in numbers]
        return [sources[0] for sources, _ in drawn], [rows[0] for _, rows in drawn]

    def __getstate__(self) -> Any:
        return self._rows, self._recipe, self._epoch

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._set_up(*state)

    def _set_up(
        self,
        rows: Mapping[str, Rows | ArrayRows],
        recipe: Recipe,
        epoch: DatasetEpoch | None = None,
    ) -> None:
        self._rows, self._recipe = dict(rows), recipe
        self._sources = {name: source_of(each) for name, each in rows.items()}
        sources = list(self._sources.values())
        self.length, self._read_rows = sources[0].length, sources[0].row_reader(sources)
        self._plan = Plan.of(self._recipe)
        self._epoch, self._epoch_rows = epoch or DatasetEpoch(), sum(map(len, sources))
        self._first, self._may_warn = 0, True
        self._mixture = None
        self._size = min(self._epoch_rows, self._plan.end)

    def __repr__(self) -> str:
        shares = [f"{name} {share:.1%}" for name, share in self.weights.items()]
        return f"<Mix of {', '.join(shares[:8])}{', ...' if len(shares) > 8 else ''}>"


def sources_of(rows: Rows | ArrayRows | Mix) -> Mapping[str, RowSource]:
    return rows._sources if isinstance(rows, Mix) else {ONLY_SOURCE: source_of(rows)}
