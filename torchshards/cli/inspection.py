"""Looking inside rows and runs, without torch."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.order.changing import new_run
from torchshards.order.curriculum import Curriculum
from torchshards.order.recipe import Recipe
from torchshards.order.resuming import differences_between
from torchshards.order.run import Run
from torchshards.order.shuffles import Shuffle
from torchshards.order.timeline import find_step
from torchshards.tokens.boundaries import FromSeparator, boundaries_from_stored
from torchshards.tokens.corpus import Corpus, reopened_with, subset_of
from torchshards.tokens.row_kinds import Packed, Padded, Windows, kind_from_stored
from torchshards.tokens.source import TokenSource, token_source
from torchshards.tokens.subsets import subset_from_stored
from torchshards.tokens.view import CorpusView, view_of

_DOCUMENTS_AT_A_TIME = 1 << 20


class OpenedSource(NamedTuple):
    """A source, and the corpus as it was opened. The rows may be of a `split` or `head` of that."""

    source: TokenSource
    opened: CorpusView


def origin_of(view: CorpusView, native: _C.Corpus, start: int, count: int) -> dict[str, Any]:
    """Where some tokens of one file are. Documents are numbered through the whole corpus."""
    shard, token = native.place_of(start)
    ends = (start, start + count - 1)
    return {
        "file": str(view.shards.paths[shard]),
        "first_token": token,
        "num_tokens": count,
        "documents": [native.document_at(end) for end in ends] if native.has_index else None,
    }


def describe_row(
    source: TokenSource, opened: CorpusView, parts: list[tuple[int, int]]
) -> dict[str, Any]:
    """The ids of a row with these parts, and where they are in the opened corpus."""
    view, has_documents = source.view, source.kind.needs_documents
    native = view.indexed if has_documents else source.kind.corpus_of(view)
    whole = opened.indexed if has_documents or view is not opened else native
    origins, ids = [], []
    for start, count in parts:
        ids += native.tokens(start, count).tolist()
        while count:
            length = _adjacent_tokens(native, start, count)
            place = native.place_of(start)
            start_in_whole = bisect_left(range(whole.num_tokens), place, key=whole.place_of)
            origins.append(origin_of(opened, whole, start_in_whole, length))
            start, count = start + length, count - length
    return {"pieces": origins, "ids": ids}


def _adjacent_tokens(native: _C.Corpus, start: int, most: int) -> int:
    """How many tokens from `start` come before a file's end, or a document that is left out."""
    shard, token = native.place_of(start)
    return bisect_left(
        range(most), True, key=lambda n: native.place_of(start + n) != (shard, token + n)
    )


def rows_of_step(
    run: Run, sources: Mapping[str, OpenedSource], step: int
) -> Iterator[dict[str, Any]]:
    """The step's rows on all ranks together, without fillers."""
    names = list(sources)
    schedule, _ = run.schedule({name: sources[name].source for name in names}, step, 0, 1)
    length = run.length_of(step)
    native = _C.Sources([sources[name].source.at_length(length).native for name in names])
    for number, row, parts in native.rows_of_step(schedule, 0):
        yield {"source": names[number], "row": row, **describe_row(*sources[names[number]], parts)}


def remake_sources(run: Run, corpora: list[Corpus]) -> dict[str, OpenedSource]:
    """The run's sources that these corpora hold. States name no paths, so content decides."""
    by_content = {corpus.fingerprint: corpus for corpus in corpora}
    wanted = {identity["fingerprint"] for identity in run.identities.values()}
    if unused := [view_of(corpus) for corpus in corpora if corpus.fingerprint not in wanted]:
        raise DataError(
            f"{unused[0].name}: is not data of the saved run. Give each source as one path or "
            "quoted glob, or give the mixture file."
        )
    sources = {}
    for name, identity in run.identities.items():
        if (corpus := by_content.get(identity["fingerprint"])) is None:
            continue
        try:
            sources[name] = _remake(corpus, identity)
        except (LookupError, TypeError, AttributeError) as error:
            raise DataError(
                f"the state's source {name!r} is damaged ({error!r}). Load an earlier state."
            ) from None
        if differing := differences_between(identity, sources[name].source.identity()):
            raise DataError(
                f"{view_of(corpus).name}: does not give the saved run's rows: "
                f"{'; '.join(differing)}. "
                "Give the mixture file, with the arguments that the run opened it with."
            )
    return sources


def _remake(opened: Corpus, identity: Mapping[str, Any]) -> OpenedSource:
    """The reverse of `TokenSource.identity`."""
    if "boundaries" in identity:
        boundaries = boundaries_from_stored(identity["boundaries"])
        if isinstance(boundaries, FromSeparator):
            opened = reopened_with(opened, boundaries)
    corpus = opened
    for stored in identity.get("subsets", []):
        corpus = subset_of(corpus, subset_from_stored(stored))
    # Shuffled documents have no length of their own: they are given each step's.
    source = token_source(corpus, identity.get("length", 1), kind_from_stored(identity))
    return OpenedSource(source, view_of(opened))


def endless_run(
    sources: Mapping[str, TokenSource], recipe: Recipe, step_rows: int, seed: int
) -> Run:
    curriculum = Curriculum(sources, recipe, {0: step_rows}, across_epochs=True, drop_last=False)
    return new_run(curriculum, Shuffle(), seed)


def forecast(sources: Mapping[str, TokenSource], recipe: Recipe, tokens: int) -> dict[str, Any]:
    """What each source gives towards a budget, which counts padding as the model's work does."""
    run = endless_run(sources, recipe, step_rows=1, seed=0)
    rows = min(find_step(0, lambda rows: run.lengths.tokens_at(rows) >= tokens), run.end())
    progress, with_padding = run.progress(sources, rows), run.lengths.tokens_at(rows)
    given = sum(each["tokens"] for each in progress.values())
    return {
        "rows": rows,
        "tokens": given,
        "padding": with_padding - given,
        "ends_early": with_padding < tokens,
        "sources": {
            name: {
                "available_tokens": sources[name].native.num_tokens,
                "rows": each["rows"],
                "tokens": each["tokens"],
                "share": each["tokens"] / max(1, given),
                "epochs": each["epochs"] + each["percent"] / 100,
            }
            for name, each in progress.items()
        },
    }


def length_histogram(view: CorpusView) -> list[dict[str, int]]:
    """Documents by length, in bins that double."""
    indexed, counts = view.indexed, np.zeros(65, np.int64)
    for first in range(0, indexed.num_documents, _DOCUMENTS_AT_A_TIME):
        count = min(_DOCUMENTS_AT_A_TIME, indexed.num_documents - first)
        bit_lengths = np.frexp(np.diff(indexed.document_starts(first, count)))[1]
        counts += np.bincount(bit_lengths, minlength=65)
    used = np.flatnonzero(counts).tolist()
    return [
        {"shortest": 2**bits // 2, "longest": 2**bits - 1, "documents": int(counts[bits])}
        for bits in (range(used[0], used[-1] + 1) if used else ())
    ]


def waste(corpus: Corpus, length: int, with_documents: bool) -> dict[str, dict[str, Any]]:
    """For each kind of rows: the share that is padding, and the share of tokens left out."""
    # A corpus that is too short for one window is reported here, and not refused.
    kinds = {"windows": Windows().native_rows(view_of(corpus).native, length, pad_id=0)}
    if with_documents and corpus.num_tokens:
        kinds["padded, truncated"] = token_source(corpus, length, Padded()).native
        kinds["padded, split"] = token_source(corpus, length, Padded(overflow="split")).native
        kinds["packed"] = token_source(corpus, length, Packed()).native
    return {
        kind: {
            "rows": rows.size,
            "padding": 1 - rows.num_tokens / (rows.size * length) if rows.size else 0.0,
            "tokens_lost": 1 - rows.num_tokens / corpus.num_tokens if corpus.num_tokens else 0.0,
        }
        for kind, rows in kinds.items()
    }
