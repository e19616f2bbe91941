"""Cuts tokenised documents into the rows of a stream."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards.text.tokenizers.base import Encoded

# A bundle's number, and how many of its tokens or documents come before a row.
RowStart = tuple[int, int]


class StreamRow(NamedTuple):
    tokens: NDArray[Any]  # For a window, its last target follows, unless the text ends there.
    starts_document: NDArray[np.bool_] | None = None  # for each token; None for one document
    source: int = 0  # its stream's place in a mixture


def documents(
    bundles: Iterable[Encoded], start: RowStart, length: int, kept_eos_id: int | None
) -> Iterator[tuple[RowStart, StreamRow]]:
    """A row for each document from `start` on. `bundles` begin with the one that holds that."""
    for number, encoded in enumerate(bundles, start[0]):
        skipped = start[1] if number == start[0] else 0
        for offset, document in enumerate(encoded.split()[skipped:], skipped):
            row = document[:length].copy()
            if document[-1] == kept_eos_id:
                row[-1] = document[-1]
            yield (number, offset), StreamRow(row)


def windows(
    bundles: Iterable[Encoded], start: RowStart, length: int, dtype: str
) -> Iterator[tuple[RowStart, StreamRow]]:
    """Like `documents`, but the rows run across those, and across bundles."""
    # These hold what is left over from earlier bundles, which starts at `origin`.
    tokens, starts, origin = np.zeros(0, dtype), np.zeros(0, bool), start
    for number, encoded in enumerate(bundles, start[0]):
        skipped, carried = start[1] if number == start[0] else 0, len(tokens)
        new_starts = np.zeros(len(encoded.tokens), bool)
        new_starts[np.cumsum(encoded.lengths) - encoded.lengths] = True
        tokens = np.concatenate([tokens, encoded.tokens[skipped:]])
        starts = np.concatenate([starts, new_starts[skipped:]])
        ends = range(length, len(tokens), length)  # A window waits for its last target.
        for end in ends:
            within = slice(end - length, end + 1)
            yield origin, StreamRow(tokens[within], starts[within])
            origin = number, skipped + end - carried
        tokens, starts = tokens[len(ends) * length :], starts[len(ends) * length :]
    if len(tokens) == length:
        yield origin, StreamRow(tokens, starts)
