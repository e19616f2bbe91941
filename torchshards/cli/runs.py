"""The run that a command looks into: a saved one, or an endless loader of a mixture file."""

from __future__ import annotations

import argparse
import warnings
from itertools import product
from typing import TYPE_CHECKING, cast

from torchshards.cli import flags
from torchshards.common.errors import DataError

if TYPE_CHECKING:
    from torchshards.order.run import Run
    from torchshards.tokens.corpus import Corpus
    from torchshards.tokens.source import TokenSource


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--state", metavar="FILE.json", help="a saved loader state")
    add("--batch-size", type=int, metavar="N", help="of an endless loader, on all ranks together")
    add("--seed", type=int, help="of that loader (default: 0)")


def run_of(options: argparse.Namespace) -> tuple[Run, dict[str, TokenSource], int]:
    """The run, those of its sources that the paths hold, and its next step."""
    return _saved_run(options) if options.state else _planned_run(options)


def saved_run_of_series(options: argparse.Namespace) -> tuple[Run, int] | None:
    """If the state is of series: its run, and the step that is asked for."""
    from torchshards.common import arguments
    from torchshards.order import state

    saved, step, _ = state.load_file(options.state)
    if not saved.is_of_series:
        return None
    step = saved.skips.unskipped(step) if options.step is None else options.step
    return saved, arguments.integer("--step", step)


def _saved_run(options: argparse.Namespace) -> tuple[Run, dict[str, TokenSource], int]:
    from torchshards.cli.inspection import remake_sources, saved_names_of
    from torchshards.loading.mixture_file import read_mixture
    from torchshards.order import state
    from torchshards.tokens.corpus import whole_of
    from torchshards.tokens.row_kinds import KINDS

    if options.batch_size is not None or options.seed is not None:
        raise ValueError("a state has its own batch sizes and seed: leave those flags out")
    saved, step, _ = state.load_file(options.state)
    if any(identity["kind"] not in KINDS for identity in saved.identities.values()):
        raise ValueError("this state is of records or series, and this command is for tokens")
    corpora = []
    listed: dict[str, TokenSource] = {}
    for path in options.paths:
        if path.endswith(".toml"):  # it may list sources that were added later
            listed |= read_mixture(path)[0]
            opened = (whole_of(cast("Corpus", source.corpus)) for source in listed.values())
            corpora += [corpus for corpus in opened if saved_names_of(saved, corpus)]
        else:
            corpora.append(_open_as_saved(options, path, saved))
    if not (sources := remake_sources(saved, corpora, listed)):
        raise ValueError(f"{options.paths[0]}: lists none of the saved run's data.")
    return saved, sources, saved.skips.unskipped(step)


def _open_as_saved(options: argparse.Namespace, path: str, saved: Run) -> Corpus:
    """The sources of one run may each have been opened with other arguments."""
    from torchshards.cli.inspection import saved_names_of

    opened: Corpus | None = None
    errors = []
    types = (options.dtype, None, "uint16", "uint32", "int32", "int64")
    for use_index, dtype in dict.fromkeys(product((options.use_index, False), types)):
        tried = argparse.Namespace(**vars(options) | {"use_index": use_index, "dtype": dtype})
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                opened = flags.open_corpus(tried, path)
        except DataError as error:
            errors.append(error)
        if opened and saved_names_of(saved, opened):
            break
    if opened is None:
        raise errors[0]
    return opened


def _planned_run(options: argparse.Namespace) -> tuple[Run, dict[str, TokenSource], int]:
    from torchshards.cli.inspection import endless_run
    from torchshards.common import arguments
    from torchshards.loading.mixture_file import read_mixture

    if len(options.paths) > 1 or not options.paths[0].endswith(".toml") or not options.batch_size:
        raise ValueError("a step needs --state, or else one mixture file and --batch-size")
    sources, recipe = read_mixture(options.paths[0])
    step_rows = arguments.integer("--batch-size", options.batch_size, 1)
    planned = endless_run(sources, recipe, step_rows, arguments.seed(options.seed or 0))
    return planned, sources, 0
