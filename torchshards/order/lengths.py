"""The row lengths of a run, and how far a source has got when the length changes."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchshards.common import arguments
from torchshards.source import RowSource
from torchshards.tokens.row_kinds import MAX_LENGTH


class Period(NamedTuple):
    """Consecutive positions whose rows have one length."""

    start: int
    length: int
    tokens_before: int  # rows times their length, in all earlier periods

    def position_of(self, tokens: int) -> int:
        """The first position with that many tokens before it, if this period never ended.

        Counts that earlier periods have reached give 0.
        """
        if tokens <= self.tokens_before:
            return 0
        return self.start + -(-(tokens - self.tokens_before) // self.length)


@dataclass(frozen=True)
class Lengths:
    """A run's periods, in order. Each lasts until the next begins, and the last has no end."""

    periods: tuple[Period, ...]

    @classmethod
    def of(cls, length: int) -> "Lengths":
        return cls((Period(0, length, 0),))

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Lengths":
        periods: list[Period] = []
        for start, length in saved:
            start = arguments.integer("a length's start", start)
            if start <= periods[-1].start if periods else start:
                raise ValueError("the lengths must ascend from position 0")
            tokens = _tokens_at(periods[-1], start) if periods else 0
            periods.append(
                Period(start, arguments.integer("a length", length, 1, MAX_LENGTH), tokens)
            )
        if not periods:
            raise ValueError("it has no lengths")
        return cls(tuple(periods))

    def to_json(self) -> list[Any]:
        return [[period.start, period.length] for period in self.periods]

    @property
    def changes(self) -> bool:
        return len(self.periods) > 1

    def number_at(self, position: int) -> int:
        """Which period holds the position."""
        return bisect_right(self.periods, position, key=lambda period: period.start) - 1

    def at(self, position: int) -> Period:
        return self.periods[self.number_at(position)]

    def tokens_at(self, position: int) -> int:
        """How many tokens come before the position. Padding counts."""
        return _tokens_at(self.at(position), position)

    def continued(self, position: int, length: int) -> "Lengths":
        """Lengths that are the same before `position`, and `length` from there on."""
        earlier = tuple(period for period in self.periods if period.start < position)
        if earlier and earlier[-1].length == length:
            return Lengths(earlier)
        return Lengths((*earlier, Period(position, length, self.tokens_at(position))))


def _tokens_at(period: Period, position: int) -> int:
    return period.tokens_before + (position - period.start) * period.length


class Extent(NamedTuple):
    """How many rows a source of series has at some time, and its `RowSource.window` then."""

    rows: int
    window: int | None


@dataclass(frozen=True)
class Standing:
    """How far a source of shuffled documents had got when a period began.

    For series that have grown, it is where the epoch began in which they last did. The standing of
    any other source is always that of the run's start.
    """

    drawn: int = 0  # rows, in the whole run
    tokens: int = 0  # in those rows
    epoch: int = 0
    served: tuple[tuple[int, int], ...] = ()  # that epoch's rows so far: each length, and how many
    extents: tuple[Extent, ...] = ()  # all that series had in that epoch, the present one last

    @classmethod
    def after(cls, periods: Iterable[tuple[int, int]], stored_tokens: int) -> "Standing":
        """`periods` has each one's length, and how many rows the source gave in it."""
        drawn = tokens = epoch = 0
        served: list[tuple[int, int]] = []
        tokens_left = stored_tokens
        for length, rows in periods:
            if not rows:
                continue
            drawn, tokens = drawn + rows, tokens + rows * length
            if rows >= tokens_left // length:
                epochs, rows = divmod(rows - tokens_left // length, stored_tokens // length)
                epoch, served, tokens_left = epoch + 1 + epochs, [], stored_tokens
            served += [(length, rows)] if rows else []
            tokens_left -= rows * length
        return cls(drawn, tokens, epoch, tuple(served))

    def rows_passed(self, source: RowSource, drawn: int) -> int:
        """How many rows of the source's present length would have taken it as far as `drawn` has.

        Divided by `len(source)`, it gives the epoch and the offset into that.
        """
        size = self.extents[-1].rows if self.extents else len(source)
        rows = self.epoch * size + drawn - self.drawn
        if not self.served:
            return rows
        tokens_left = source.stored_tokens - sum(length * count for length, count in self.served)
        return rows + len(source) - tokens_left // source.length
