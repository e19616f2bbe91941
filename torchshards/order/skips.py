"""The steps that a run passes over."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

from torchshards.common import arguments
from torchshards.order.timeline import NEVER


class Skips:
    """Disjoint ranges of steps, in order. Ranges that overlap or touch are joined."""

    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        for start, stop in sorted(ranges):
            self.add(start, stop)

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Skips":
        return cls(
            (arguments.integer("a skip", start), arguments.integer("a skip", stop, start))
            for start, stop in saved
        )

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._starts, self._stops, strict=True)

    def __contains__(self, step: int) -> bool:
        return self.unskipped(step) != step

    def add(self, start: int, stop: int) -> None:
        if start >= stop:
            return
        first, end = bisect_left(self._stops, start), bisect_right(self._starts, stop)
        if first < end:
            start, stop = min(start, self._starts[first]), max(stop, self._stops[end - 1])
        self._starts[first:end], self._stops[first:end] = [start], [stop]

    def unskipped(self, step: int) -> int:
        """`step`, or if that is skipped, the next one that is not."""
        begun = bisect_right(self._starts, step)
        return max(step, self._stops[begun - 1]) if begun else step

    def count_within(self, first: int, end: int) -> int:
        """How many of the steps [first, end) are skipped."""
        return sum(max(0, min(stop, end) - max(start, first)) for start, stop in self)

    def next_start(self, step: int) -> int:
        """The start of the first range that begins after `step`."""
        begun = bisect_right(self._starts, step)
        return self._starts[begun] if begun < len(self._starts) else NEVER
