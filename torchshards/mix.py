"""Several sources of rows, mixed in exact proportions."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchshards.arrays import ArrayCut, ArrayRows
from torchshards.cuts import AnyCut, Cut
from torchshards.mixing.file import read_mixture
from torchshards.mixing.plan import Plan
from torchshards.mixing.recipe import Recipe, make_recipe
from torchshards.rows import NativeDataset, Rows
from torchshards.storage.paths import PathLike

Weights = Mapping[str, float] | Sequence[float]


class Mix(NativeDataset):
    """Rows of one length from several sources. A Loader takes it like rows.

    Proportions are exact: 3 to 1 gives 12 and 4 in every global batch of 16. A source is reshuffled
    each time it is used up. An epoch is as many rows as the sources hold together. As a Dataset,
    it is the first epoch of a Loader with seed 0.

    Args:
        sources: rows by name. A saved state is matched to them by name, and `source_ids` are their
            places in this mapping.
        weights: each source's share of the rows, in any unit. By default, its number of rows.
        temperature: weights of `rows ** (1 / temperature)`. Above 1 favours small sources.
        stages: other weights from later on, by the number of tokens (rows times length) so far.
        max_epochs: how often a source may be used, by name or for all. It then drops out, and the
            others keep their proportions. When none is left, the mix ends.
    """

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
        cuts = {name: rows._cut for name, rows in sources.items()}
        self._set_up(cuts, make_recipe(cuts, weights, temperature, stages, max_epochs))

    @classmethod
    def from_toml(cls, path: PathLike) -> "Mix":
        """The mixture in a file that `torchshards plan` also reads."""
        mix = cls.__new__(cls)
        mix._set_up(*read_mixture(path))
        return mix

    @property
    def sources(self) -> dict[str, Any]:
        return {name: _as_rows(cut) for name, cut in self._cuts.items()}

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share of the rows at the start."""
        weights = self._recipe.stages[0][1]
        total = sum(weights.values())
        return {name: weights.get(name, 0) / total for name in self._cuts}

    def _locate(self, numbers: list[int]) -> tuple[list[int], list[int]]:
        drawn = [self._mixture.draw(number, 1) for number in numbers]
        return [sources[0] for sources, _ in drawn], [rows[0] for _, rows in drawn]

    def __getstate__(self) -> Any:
        return self._cuts, self._recipe

    def __setstate__(self, state: tuple[Mapping[str, AnyCut], Recipe]) -> None:
        self._set_up(*state)

    def _set_up(self, cuts: Mapping[str, AnyCut], recipe: Recipe) -> None:
        self._cuts, self._recipe = cuts, recipe
        self._plan = Plan.of(self._recipe)
        self._mixture = self._plan.mixture(self._cuts, "feistel", 0, 0)
        super().__init__(list(cuts.values()), min(sum(map(len, cuts.values())), self._plan.end))

    def __repr__(self) -> str:
        shares = [f"{name} {share:.1%}" for name, share in self.weights.items()]
        return f"<Mix of {', '.join(shares[:8])}{', ...' if len(shares) > 8 else ''}>"


def _as_rows(cut: AnyCut) -> Rows | ArrayRows:
    assert isinstance(cut, Cut | ArrayCut)
    return Rows(cut) if isinstance(cut, Cut) else ArrayRows(cut)
