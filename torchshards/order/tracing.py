"""From a step to its documents, and from a document to its steps. Both follow from the run."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.order.recipe import first_few
from torchshards.order.run import Run
from torchshards.order.timeline import NEVER
from torchshards.source import RowSource
from torchshards.tokens.source import TokenSource


class DrawnRow(NamedTuple):
    source: str
    number: int
    parts: list[tuple[int, int]]  # the start and the count of each, in the source's corpus


def with_documents(sources: Mapping[str, RowSource], name: str) -> TokenSource:
    if name not in sources:
        raise ValueError(f"there is no source {name!r}. Pass source= one of {first_few(sources)}.")
    if not isinstance(source := sources[name], TokenSource):
        raise TypeError("only rows of tokens have documents. Records and series have row_ids.")
    return source


def schedule_of_step(run: Run, sources: Mapping[str, RowSource], step: int) -> _C.Schedule:
    """Its first batch is that step, on all ranks together."""
    if step >= run.end():
        raise ValueError(f"there is no step {step:,}: max_epochs ends the run at {run.end():,}")
    return run.schedule(sources, step, rank=0, world_size=1)[0]


def rows_of_step(run: Run, sources: Mapping[str, TokenSource], step: int) -> list[DrawnRow]:
    """The step's rows on all ranks together, without fillers."""
    schedule = schedule_of_step(run, sources, step)
    names, length = list(sources), run.length_of(step)
    native = _C.Sources([source.at_length(length).native for source in sources.values()])
    return [
        DrawnRow(names[source], row, parts)
        for source, row, parts in native.rows_of_step(schedule, 0)
    ]


def documents_at(
    run: Run, sources: Mapping[str, TokenSource], step: int
) -> dict[str, NDArray[np.int64]]:
    parts: dict[str, list[tuple[int, int]]] = {}
    for row in rows_of_step(run, sources, step) if step not in run.skips else ():
        parts.setdefault(row.source, []).extend(row.parts)
    found = {name: np.zeros(0, np.int64) for name in sources}
    for name, its_parts in parts.items():
        numbers = _C.documents_in(sources[name].view.indexed, its_parts).view(np.int64)
        found[name] = np.setdiff1d(numbers, run.exclusions.numbers_at(name, step))
    return found


def steps_of(run: Run, name: str, source: TokenSource, number: int, before: int) -> list[int]:
    """A document gives rows, a row gives a draw in each epoch, and a draw gives a position."""
    before = min(before, run.end(), run.exclusions.first_step_without(name, number))
    end, periods, draws = run.timeline.after(before).position, run.lengths.periods, []
    for period, stop in zip(periods, [*(p.start for p in periods[1:]), NEVER], strict=True):
        first, last = (run.drawn_at(min(at, end)).get(name, 0) for at in (period.start, stop))
        if first < last:
            rows = source.at_length(period.length)
            order, indexed = run.orders({name: rows}, period.start)[name], source.view.indexed
            draws += _C.draws_holding(
                rows.native, order, indexed, number, first, last - first
            ).tolist()
    positions = run.plan.positions_of(name, draws) if run.plan else draws
    steps = {step for step in map(run.timeline.step_of, positions) if step is not None}
    return sorted(step for step in steps if step < before and step not in run.skips)
