"""Several sources of rows, mixed in exact proportions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from torchshards.common import arguments
from torchshards.dataset import ArrayRows, source_of
from torchshards.loading.accelerate_check import is_accelerate_starting_a_loop
from torchshards.loading.dataset_epoch import DatasetEpoch
from torchshards.loading.mix_reader import MixReader
from torchshards.loading.mixture_file import read_mixture
from torchshards.order.mixture_plan import Plan
from torchshards.order.recipe import Recipe, make_recipe
from torchshards.order.run import ONLY_SOURCE
from torchshards.source import RowSource
from torchshards.storage.paths import PathLike
from torchshards.tokens.rows import Rows

Weights = Mapping[str, float] | Sequence[float]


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
        memory: for compressed series, how much all sources together keep decoded, as in "2GiB".
            By default, each keeps what its own `open_series` allows.
    """

    def __init__(
        self,
        sources: Mapping[str, Rows | ArrayRows],
        weights: Weights | Recipe | None = None,
        *,
        temperature: float | None = None,
        stages: Mapping[float, Weights] | None = None,
        max_epochs: Mapping[str, float] | float | None = None,
        memory: int | str | None = None,
    ) -> None:
        if not isinstance(sources, Mapping):
            raise TypeError('a Mix takes its sources by name, as in {"web": rows, "code": more}')
        for name, rows in sources.items():
            if not isinstance(rows, Rows | ArrayRows):
                raise TypeError(
                    f"the source {name!r} is a {type(rows).__name__}: "
                    "pass corpus.windows(T), corpus.padded(T), corpus.packed(T), "
                    "series.padded(T), series.windows(H, F) or cache.rows()"
                )
        inner = {name: source_of(rows) for name, rows in sources.items()}
        if isinstance(weights, Recipe):  # It comes from a file or a pickle, and has been checked.
            self._recipe = weights
        else:
            self._recipe = make_recipe(inner, weights, temperature, stages, max_epochs)
        if memory is not None:
            listed = list(inner.values())
            shared = listed[0].sharing_memory(listed, arguments.byte_count("memory", memory))
            sources = dict(zip(inner, map(ArrayRows, shared), strict=True))
            inner = dict(zip(inner, shared, strict=True))
        self._rows, self._reader = dict(sources), MixReader(inner, self._recipe)
        self.length = self._reader.length

    @classmethod
    def from_toml(cls, path: PathLike) -> "Mix":
        """The mixture in the file at `path`, which `torchshards plan` also reads."""
        sources, recipe = read_mixture(path)
        # A subclass's constructor is passed over, since it may take other arguments or weights.
        mix = cls.__new__(cls)
        Mix.__init__(mix, {name: Rows(source) for name, source in sources.items()}, recipe)
        return mix

    @property
    def sources(self) -> dict[str, Any]:
        """The rows of each source, by name."""
        return dict(self._rows)

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share of the rows at the start."""
        weights = self._recipe.stages[0][1]
        total = sum(weights.values())
        return {name: weights.get(name, 0) / total for name in self._rows}

    def set_epoch(self, epoch: int) -> None:
        """Chooses which epoch it is as a Dataset, in DataLoader workers too. Loaders ignore it.

        One epoch holds only part of any source that has less weight than its size would give it.
        """
        epoch = self._reader.check_epoch(epoch)
        if not is_accelerate_starting_a_loop(self, epoch):
            self._reader.set_epoch(epoch)
        elif epoch:
            # Accelerate's count of loops is no choice of epoch. It would change the rows of a
            # validation set, and undo the epoch that a resumed run has chosen.
            self._reader.warn_of_second_reading()

    def __len__(self) -> int:
        return self._reader.size()

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self._reader.read(indices)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._rows, self._recipe, self._reader.epoch

    def __setstate__(self, pickled: tuple[dict[str, Any], Recipe, DatasetEpoch]) -> None:
        """Calls the constructor here, and not in `__reduce__`, as a subclass may have its own."""
        rows, recipe, epoch = pickled
        Mix.__init__(self, rows, recipe)
        self._reader.epoch = epoch

    def __repr__(self) -> str:
        shares = [f"{name} {share:.1%}" for name, share in self.weights.items()]
        return f"<Mix of {', '.join(shares[:8])}{', ...' if len(shares) > 8 else ''}>"


def sources_of(rows: Rows | ArrayRows | Mix) -> Mapping[str, RowSource]:
    return rows._reader.sources if isinstance(rows, Mix) else {ONLY_SOURCE: source_of(rows)}


def recipe_of(rows: Rows | ArrayRows | Mix) -> Recipe | None:
    return rows._recipe if isinstance(rows, Mix) else None


def plan_of(rows: Rows | ArrayRows | Mix) -> Plan | None:
    return rows._reader.plan if isinstance(rows, Mix) else None
