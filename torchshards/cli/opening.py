"""Finds out whether the paths of a command hold tokens or series."""

from __future__ import annotations

import argparse
from contextlib import suppress
from typing import TYPE_CHECKING

from torchshards.cli import flags, series
from torchshards.common.errors import DataError

if TYPE_CHECKING:
    from torchshards.series.dataset import Series
    from torchshards.tokens.corpus import Corpus


def corpus_or_series(options: argparse.Namespace) -> Corpus | Series:
    """Tokens are tried first, since opening those needs no torch."""
    if options.series:
        return series.open_paths(options)
    try:
        corpus = flags.open_corpus(options)
    except DataError as error:
        from torchshards.series.columns import NotSeriesError

        try:
            return series.open_paths(options)
        except (NotSeriesError, ImportError):
            raise error from None
    return series.open_paths(options) if _are_counts_over_time(corpus) else corpus


def _are_counts_over_time(corpus: Corpus) -> bool:
    """GluonTS's and Chronos's series of integers open as tokens too."""
    from torchshards.storage import arrow_ipc

    first = corpus.files[0]
    with suppress(DataError):
        if first.name.endswith(arrow_ipc.ENDINGS):
            names = {field.name for field in arrow_ipc.read_headers(first).fields}
            return bool(names & {"target", "values"} and names & {"start", "timestamp"})
    return False
