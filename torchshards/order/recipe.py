"""What the user asked of a mixture, checked and turned into integers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, pairwise
from numbers import Integral, Real
from typing import Any

from torchshards.common import arguments
from torchshards.common.errors import warn
from torchshards.order.lengths import Period, Standing
from torchshards.order.timeline import NEVER
from torchshards.source import ArraySource, RowSource

Weights = dict[str, int]  # only those above 0, in name order
_LARGEST_TOTAL = 2**62
_MOST_LISTED = 12


@dataclass(frozen=True)
class Recipe:
    """The weights and limits of one Mix."""

    stages: list[tuple[int, Weights]]  # the tokens before each, from 0 up, and its weights
    max_epochs: dict[str, Fraction]

    def in_rows(
        self,
        sources: Mapping[str, RowSource],
        period: Period,
        standings: Mapping[str, Standing] | None = None,
    ) -> "RowRecipe":
        """The recipe for one period of a run. The sources must have its length."""
        stages = {period.position_of(tokens): weights for tokens, weights in self.stages}
        caps = {}
        for name, epochs in self.max_epochs.items():
            source, standing = sources[name], standings[name] if standings else Standing()
            passed = standing.rows_passed(source, standing.drawn)
            rows_left = max(0, math.floor(epochs * len(source)) - passed)
            caps[name] = max(1, min(standing.drawn + rows_left, NEVER))
        return RowRecipe(list(stages.items()), caps)


@dataclass(frozen=True)
class RowRecipe:
    """A recipe as a run follows it, counted in rows."""

    stages: list[tuple[int, Weights]]  # the first position and the weights of each, from 0 up
    caps: dict[str, int]  # the most rows that a source may give in the whole run

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RowRecipe":
        stages = [
            (arguments.integer("a stage's start", start), _positive("a weight", weights))
            for start, weights in saved["stages"]
        ]
        if stages[0][0] or any(a[0] >= b[0] for a, b in pairwise(stages)):
            raise ValueError("the stages must ascend from position 0")
        for _, weights in stages:
            arguments.integer("the sum of a stage's weights", sum(weights.values()), 1)
        return cls(stages, _positive("a cap", saved["caps"]))

    def to_json(self) -> dict[str, Any]:
        return {"stages": self.stages, "caps": self.caps}


def _positive(what: str, by_name: Mapping[str, Any]) -> dict[str, int]:
    return {name: arguments.integer(what, value, 1) for name, value in by_name.items()}


def make_recipe(
    sources: Mapping[str, RowSource],
    weights: Any = None,
    temperature: float | None = None,
    stages: Mapping[Any, Any] | None = None,
    max_epochs: Any = None,
) -> Recipe:
    _check_sources(sources)
    later = arguments.by_tokens("stages", stages or {})
    if sum(given is not None for given in (weights, temperature, later.get(0))) > 1:
        raise ValueError("give only one of weights, temperature and a stage at 0 tokens")
    first = _weights_by_size(sources, temperature) if weights is None else weights
    listed = [
        (start, integer_weights(sources, given)) for start, given in ({0: first} | later).items()
    ]
    recipe = Recipe(listed, _max_epochs(sources, max_epochs))
    _check_lengths(sources, recipe)
    arguments.check_rows_apart("stages", later, lengths_of(sources, recipe)[0])
    return recipe


def lengths_of(sources: Mapping[str, RowSource], recipe: Recipe | None) -> Mapping[int, int]:
    """The run's lengths by its tokens so far. Sources that never have a weight do not count."""
    return sources[next(iter(recipe.stages[0][1] if recipe else sources))].lengths


def _max_epochs(sources: Mapping[str, RowSource], max_epochs: Any) -> dict[str, Fraction]:
    if max_epochs is not None and not isinstance(max_epochs, Mapping):
        max_epochs = dict.fromkeys(sources, max_epochs)
    _check_names(sources, max_epochs or {}, "max_epochs")
    limits = {}
    for name in sorted(max_epochs or {}):
        limits[name], source = _number(f"max_epochs of {name!r}", max_epochs[name]), sources[name]
        if limits[name] * len(source.at_length(max(source.lengths.values()))) < 1:
            raise ValueError(
                f"max_epochs of {name!r} allows no row. Give it a weight of 0 instead."
            )
    return limits


def _check_sources(sources: Mapping[str, RowSource]) -> None:
    if not sources:
        raise ValueError("a Mix needs at least one source")
    first_name, first = next(iter(sources.items()))
    for name in sources:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a source's name must be a non-empty string, not {name!r}")
    for example in {type(source): source for source in sources.values()}.values():
        example.check_mixing(sources)
    for name, source in sources.items():
        if type(source) is not type(first):
            raise TypeError(f"{first_name!r} and {name!r} are not both tokens, records or series")
    if doubt := first.doubt_about_mixing(list(sources.values())):
        warn(doubt)


def _check_lengths(sources: Mapping[str, RowSource], recipe: Recipe) -> None:
    """Rows of tokens that have no weight may be of any length. They are there for replays."""
    weighted = {name for _, weights in recipe.stages for name in weights}
    (first_name, first), *others = (
        (name, source)
        for name, source in sources.items()
        if name in weighted or isinstance(source, ArraySource)
    )
    for name, source in others:
        if source.lengths != first.lengths:
            is_scheduled = len(source.lengths) > 1 or len(first.lengths) > 1
            way_out = (
                ". Give every source the same schedule, with shuffle_documents=True. With other "
                "kinds of rows, change the length at a resume, and keep the old at a weight of 0."
            )
            raise ValueError(
                f"the rows of a Mix must have one length, but {first_name!r} has "
                f"{_lengths_in_words(first)} and {name!r} has {_lengths_in_words(source)}"
                f"{way_out if is_scheduled else ''}"
            )


def _lengths_in_words(source: RowSource) -> str:
    return f"{source.length:,}" if len(source.lengths) == 1 else str(dict(source.lengths))


def first_few(texts: Collection[str], separator: str = ", ") -> str:
    """Lists only the first few in a message, since a Mix can have thousands of sources."""
    shown = list(islice(texts, _MOST_LISTED))
    more = len(texts) - len(shown)
    return separator.join(shown) + (f"{separator}and {more:,} more" if more else "")


def _check_names(sources: Mapping[str, Any], given: Mapping[str, Any], what: str) -> None:
    if unknown := [name for name in given if name not in sources]:
        raise ValueError(f"{what} names {unknown[0]!r}, but the sources are {first_few(sources)}")


def _number(what: str, value: Any) -> Fraction:
    """The number as it is written in decimal, so that 0.7 and 0.3 are exactly 7 to 3."""
    value = value.item() if hasattr(value, "item") and not hasattr(value, "is_integer") else value
    try:
        if isinstance(value, bool | str):
            raise ValueError
        number = Fraction(int(value)) if isinstance(value, Integral) else Fraction(str(value))
    except ValueError:
        number = Fraction(-1)
    if number < 0:
        raise ValueError(f"{what} must be a finite number, 0 or more, not {value!r}")
    return number


def _weights_by_size(sources: Mapping[str, RowSource], temperature: float | None) -> dict[str, Any]:
    if temperature is None or temperature == 1:
        return {name: len(source) for name, source in sources.items()}
    if not isinstance(temperature, Real) or not temperature > 0:
        raise ValueError(f"temperature must be a number above 0, not {temperature!r}")
    largest = max(map(len, sources.values()))
    # The weights are rounded, so that machines whose pow() differs in the last bit agree.
    return {
        name: float(f"{max((len(source) / largest) ** (1 / temperature), 1e-30):.9g}")
        for name, source in sources.items()
    }


def integer_weights(sources: Mapping[str, Any], weights: Any) -> Weights:
    if not isinstance(weights, Mapping):
        if not hasattr(weights, "__getitem__"):
            raise TypeError(f"weights must be a mapping or a list, not {weights!r}")
        listed: Sequence[Any] = list(weights)
        if len(listed) != len(sources):
            raise ValueError(f"there are {len(listed)} weights for {len(sources)} sources")
        weights = dict(zip(sources, listed, strict=True))
    _check_names(sources, weights, "weights")
    if missing := [name for name in sources if name not in weights]:
        raise ValueError(f"weights leave out {missing[0]!r}. Give it 0 if that is meant.")
    numbers = {name: _number(f"the weight of {name!r}", weights[name]) for name in sorted(sources)}
    if not (total := sum(numbers.values())):
        raise ValueError("at least one weight must be above 0")
    shares = {name: number / total for name, number in numbers.items() if number}
    scale = min(math.lcm(*(share.denominator for share in shares.values())), _LARGEST_TOTAL)
    return {name: max(1, round(share * scale)) for name, share in shares.items()}
