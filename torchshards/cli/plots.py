"""The pictures that `info --plot` and `plan --plot` draw."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchshards.common import extras

_ENDINGS = (".png", ".svg", ".pdf")
_MOST_SOURCES = 9  # With the others as one more, each has a colour of its own.


def check_can_draw(path: str) -> None:
    """Call it before any slow work."""
    if Path(path).suffix.lower() not in _ENDINGS:
        raise ValueError(f"--plot takes a file that ends in {', '.join(_ENDINGS)}, not {path!r}")
    extras.require("matplotlib", "--plot")


def draw_lengths(histogram: Sequence[Mapping[str, int]], length: int, path: str) -> None:
    figure, (axes,) = _figure(rows=1)
    # Empty documents have no place on a logarithmic axis, so they are drawn from 1/2 to 1.
    edges = [histogram[0]["shortest"] or 0.5, *(each["longest"] + 1 for each in histogram)]
    axes.stairs([each["documents"] for each in histogram], edges, fill=True)
    axes.axvline(length, color="black", linestyle=":", label=f"a row of {length:,} tokens")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="tokens in a document", ylabel="documents")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(frameon=False)
    figure.savefig(path)


def draw_schedule(schedule: Mapping[str, Any], path: str) -> None:
    """`schedule` is what `inspection.schedule` gives."""
    figure, (of_shares, of_epochs) = _figure(rows=2)
    tokens, sources = schedule["tokens"], schedule["sources"]
    largest = sorted(sources, key=lambda name: -sources[name]["tokens"][-1])[:_MOST_SOURCES]
    given = {name: np.diff(sources[name]["tokens"]) for name in sources if name in largest}
    for name in given:
        of_epochs.plot(tokens, sources[name]["epochs"])
    layers, labels = list(given.values()), [name.replace("$", r"\$") for name in given]
    if others := [np.diff(each["tokens"]) for name, each in sources.items() if name not in given]:
        layers, labels = [*layers, np.sum(others, 0)], [*labels, f"{len(others):,} others"]
    shares = np.array(layers) / np.maximum(1, np.sum(layers, 0))
    areas = of_shares.stackplot(tokens, np.column_stack([shares, shares[:, -1]]), step="post")
    of_shares.set(ylabel="share of the tokens", ylim=(0, 1), xlim=(0, tokens[-1]))
    of_shares.yaxis.set_major_formatter("{x:.0%}")
    of_epochs.set(xlabel="tokens so far", ylabel="epochs of each source", ylim=(0, None))
    figure.legend(areas, labels, loc="outside right upper", frameon=False)
    figure.savefig(path)


def _figure(rows: int) -> tuple[Any, Any]:
    """It is made without pyplot, which would look for a display."""
    module = extras.require("matplotlib.figure", "--plot")
    figure = module.Figure((8, 1.5 + 2.25 * rows), dpi=150, layout="constrained")
    return figure, figure.subplots(rows, sharex=True, squeeze=False)[:, 0]
