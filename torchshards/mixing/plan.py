"""A mixture through a whole run: every recipe that it has had, and from which position."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torchshards import _C
from torchshards.cuts import AnyCut
from torchshards.mixing.recipe import Recipe
from torchshards.order import order_of
from torchshards.timeline import NEVER


class Era(NamedTuple):
    start: int
    recipe: Recipe


class _Stretch(NamedTuple):
    """Positions [start, stop) with fixed weights. `drawn` has every source's rows before them."""

    start: int
    stop: int
    names: list[str]
    interleave: _C.Interleave
    drawn: dict[str, int]

    def drawn_at(self, position: int) -> dict[str, int]:
        counts = self.interleave.counts(min(position, self.stop) - self.start)
        more = zip(self.names, counts, strict=True)
        return self.drawn | {name: self.drawn.get(name, 0) + count for name, count in more}


@dataclass(frozen=True)
class Plan:
    eras: list[Era]

    @classmethod
    def of(cls, recipe: Recipe) -> "Plan":
        return cls([Era(0, recipe)])

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Plan":
        eras = [
            Era(
                era["start"],
                Recipe([(at, dict(weights)) for at, weights in era["stages"]], dict(era["caps"])),
            )
            for era in saved
        ]
        if eras[0].start or any(era.recipe.stages[0][0] for era in eras):
            raise ValueError("a plan must start at 0")
        return cls(eras)

    def to_json(self) -> list[Any]:
        return [{"start": start, **vars(recipe)} for start, recipe in self.eras]

    def continued(self, position: int, recipe: Recipe) -> "Plan":
        """The same up to `position`, and by `recipe` from there."""
        earlier = [era for era in self.eras if era.start < position]
        if earlier and earlier[-1].recipe == recipe:
            return Plan(earlier)
        return Plan([*earlier, Era(position, recipe)])

    @property
    def end(self) -> int:
        """The position at which every source that is still wanted has reached its cap."""
        return self._stretches[-1].stop

    def drawn_at(self, position: int) -> dict[str, int]:
        """How many rows each source has given before `position`. Those with none may be absent."""
        number = bisect_right(self._stretches, position, key=lambda stretch: stretch.start)
        return self._stretches[number - 1].drawn_at(position)

    def mixture(
        self, cuts: Mapping[str, AnyCut], shuffle: str, seed: int, first: int
    ) -> _C.Mixture:
        """For positions from `first` on. Its source numbers are places in `cuts`."""
        numbers = {name: number for number, name in enumerate(cuts)}
        stretches = []
        for stretch in self._stretches:
            if stretch.stop <= first:
                continue
            missing = [name for name in stretch.names if name not in numbers]
            refusal = (
                f"this step draws on the source {missing[0]!r}, which was not given. "
                "Give its data too: in a Mix, with a weight of 0."
                if missing
                else ""
            )
            sources = [numbers.get(name, 0) for name in stretch.names]
            drawn = [stretch.drawn.get(name, 0) for name in stretch.names]
            stretches.append(
                _C.Stretch(stretch.start, stretch.stop, stretch.interleave, sources, drawn, refusal)
            )
        orders = [order_of(cut, shuffle, seed, _key_of(name)) for name, cut in cuts.items()]
        return _C.Mixture(orders, stretches)

    @cached_property
    def _stretches(self) -> list[_Stretch]:
        stretches: list[_Stretch] = []
        for era, stop in zip(
            self.eras, [*(era.start for era in self.eras[1:]), NEVER], strict=True
        ):
            drawn = stretches[-1].drawn_at(NEVER) if stretches else {}
            stretches += _stretches_of(era, stop, drawn)
        return stretches


def _stretches_of(era: Era, era_stop: int, drawn: dict[str, int]) -> Iterator[_Stretch]:
    """A source that reaches its cap drops out, and the others keep their proportions."""
    position, caps = era.start, era.recipe.caps
    stage_stops = [*(start for start, _ in era.recipe.stages[1:]), NEVER]
    for (_, weights), stage_stop in zip(era.recipe.stages, stage_stops, strict=True):
        while position < (stop := min(stage_stop, era_stop)):
            left = {name: caps.get(name, NEVER) - drawn.get(name, 0) for name in sorted(weights)}
            if not (names := [name for name, rows in left.items() if rows > 0]):
                break  # the next stage, if there is one, starts early
            interleave = _C.Interleave([weights[name] for name in names])
            if caps:
                stop = position + interleave.longest_within(
                    [left[n] for n in names], stop - position
                )
            stretch = _Stretch(position, stop, names, interleave, drawn)
            yield stretch
            position, drawn = stop, stretch.drawn_at(stop)


def _key_of(name: str) -> int:
    """By name, so that adding or reordering sources leaves each one's shuffle alone."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
