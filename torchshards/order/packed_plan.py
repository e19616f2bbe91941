"""A short form of a mixture's history, for the states of runs with many sources and changes.

Weights are stored as whole numbers in proportion, so changing one of them can rescale all the
others. Each list of numbers is therefore predicted from the one before, by one ratio, and only the
errors are kept. Those are mostly zeros, which compress to almost nothing.

The JSON is [names, revisions]. A revision is [start, stages, caps], and a stage is
[start, weights]. Weights and caps are each [numerator, denominator, an error for each name], or []
if there are none.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

from torchshards.common import arguments
from torchshards.order.mixture_plan import Plan

# Shorter histories stay plain JSON, which anyone can read.
_MOST_PLAIN_NUMBERS = 20_000
_MOST_NUMBERS = 8_000_000
_MOST_BYTES = 1 << 28


def excess(plan: Plan) -> str | None:
    """Says so if the plan is too long to be unpacked again."""
    recipes = [revision.recipe for revision in plan.revisions]
    lists = sum(len(recipe.stages) + bool(recipe.caps) for recipe in recipes)
    # The names, the ratios and the brackets count too.
    if (lists + 1) * (len(plan.names) + 12) > _MOST_NUMBERS:
        return f"its plan has more than {_MOST_NUMBERS:,} values"
    return None


def _count_numbers(revisions: list[Any]) -> int:
    return sum(
        len(revision["caps"]) + sum(len(weights) for _, weights in revision["stages"])
        for revision in revisions
    )


def packed_if_long(revisions: list[Any]) -> list[Any] | dict[str, Any]:
    """Takes what `Plan.to_json` gives."""
    if _count_numbers(revisions) <= _MOST_PLAIN_NUMBERS:
        return revisions
    names: set[str] = set()
    for revision in revisions:
        names.update(revision["caps"], *(weights for _, weights in revision["stages"]))
    weights, caps = _Predictor(sorted(names)), _Predictor(sorted(names))
    listed = [
        [
            revision["start"],
            [[start, weights.encode(each)] for start, each in revision["stages"]],
            caps.encode(revision["caps"]),
        ]
        for revision in revisions
    ]
    text = json.dumps([weights.names, listed], separators=(",", ":"))
    return {"zlib": base64.b64encode(zlib.compress(text.encode())).decode()}


def unpacked(saved: Any) -> list[Any]:
    if not isinstance(saved, Mapping):
        return list(saved)
    unpacker = zlib.decompressobj()
    try:
        text = unpacker.decompress(base64.b64decode(saved["zlib"]), _MOST_BYTES)
    except zlib.error as error:
        raise ValueError(f"its plan cannot be unpacked: {error}") from None
    if not unpacker.eof or sum(map(text.count, b",[{")) > _MOST_NUMBERS:
        raise ValueError(f"its plan is cut short, or has more than {_MOST_NUMBERS:,} values")
    names, listed = json.loads(text)
    weights, caps = _Predictor(names), _Predictor(names)
    return [
        {
            "start": start,
            "stages": [(at, weights.decode(each)) for at, each in stages],
            "caps": caps.decode(its_caps),
        }
        for start, stages, its_caps in listed
    ]


class _Predictor:
    """Codes one mapping after another, as a ratio and each name's error. 0 is an absent name."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._last = [0] * len(names)

    def encode(self, by_name: Mapping[str, int]) -> list[int]:
        if not by_name:
            return []
        numbers = [by_name.get(name, 0) for name in self.names]
        pairs = [(new, old) for new, old in zip(numbers, self._last, strict=True) if new and old]
        pairs.sort(key=lambda pair: pair[0] / pair[1])
        # The median is the ratio of the unchanged weights, if those are the most.
        ratio = pairs[len(pairs) // 2] if pairs else (1, 1)
        errors = [new - guess for new, guess in zip(numbers, self._guesses(*ratio), strict=True)]
        self._last = numbers
        return [*ratio, *errors]

    def decode(self, coded: list[int]) -> dict[str, int]:
        if not coded:
            return {}
        above, below = (arguments.integer("a ratio", each, 1) for each in coded[:2])
        guesses = self._guesses(above, below)
        self._last = [guess + error for guess, error in zip(guesses, coded[2:], strict=True)]
        arguments.integer("a weight", max(map(abs, self._last)))
        return {name: number for name, number in zip(self.names, self._last, strict=True) if number}

    def _guesses(self, above: int, below: int) -> list[int]:
        return [(old * above + below // 2) // below for old in self._last]
