"""Sources that gained rows during a run, as series do whose folder a generator adds to.

A source notices new rows when its run is resumed. Its epoch ends as it would have, and then goes on
to the new rows, so that it still has every row once. Later epochs shuffle all the rows together.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torchshards.common import arguments
from torchshards.order.lengths import Extent, Standing
from torchshards.source import WINDOW_KEY


class Growth(NamedTuple):
    """A resume at which a source had more rows, or another window."""

    position: int  # of the run
    source: str
    epoch: int  # of the source,
    offset: int  # how many rows of that epoch it had given,
    drawn: int  # and how many before that epoch
    before: Extent

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "Growth":
        position, source, epoch, offset, drawn, (rows, window) = saved
        counts = [
            arguments.integer("a growth's place", n) for n in (position, epoch, offset, drawn)
        ]
        before = Extent(
            arguments.integer("the rows before a growth", rows, 1),
            None if window is None else arguments.integer("the window before a growth", window, 1),
        )
        return cls(counts[0], str(source), counts[1], counts[2], counts[3], before)


def extent_of(identity: Mapping[str, Any]) -> Extent:
    return Extent(identity.get("num_rows", 0), identity.get(WINDOW_KEY))


def extent_at(growths: Sequence[Growth], final: Extent, position: int) -> Extent:
    """`growths` are all those of one source, in order, after which it had the extent `final`."""
    return next((growth.before for growth in growths if growth.position > position), final)


def standing_at(growths: Sequence[Growth], final: Extent, position: int, length: int) -> Standing:
    present = extent_at(growths, final, position)
    if not (past := [growth for growth in growths if growth.position <= position]):
        return Standing(extents=(present,))
    last = past[-1]
    earlier = [growth.before for growth in past if growth.epoch == last.epoch and growth.offset]
    return Standing(last.drawn, last.drawn * length, last.epoch, extents=(*earlier, present))


def with_growth_at(
    growths: Sequence[Growth], name: str, final: Extent, wanted: Extent, position: int, drawn: int
) -> list[Growth]:
    """Growths that are the same before `position`, and give `wanted` from there on.

    `drawn` is how many rows the source has given by then.
    """
    earlier = [growth for growth in growths if growth.position < position]
    if (before := extent_at(growths, final, position - 1)) == wanted:
        return earlier
    first_epoch, first_draw = (earlier[-1].epoch, earlier[-1].drawn) if earlier else (0, 0)
    # An epoch that has just given its last row goes on too, or max_epochs could bar the new rows.
    epochs = max(0, drawn - first_draw - 1) // before.rows
    offset = drawn - first_draw - epochs * before.rows
    return [*earlier, Growth(position, name, first_epoch + epochs, offset, drawn - offset, before)]
