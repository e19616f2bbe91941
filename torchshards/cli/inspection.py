"""Looking inside rows and runs, without torch."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.order.mixture_plan import Plan
from torchshards.order.resuming import differences_between
from torchshards.order.run import Run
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


def describe_row(source: TokenSource, opened: CorpusView, row: int) -> dict[str, Any]:
    """The row's ids, and where they are in the opened corpus."""
    view, has_documents = source.view, source.kind.needs_documents
    native = view.indexed if has_documents else view.native
    whole = opened.indexed if has_documents or view is not opened else native
    origins, ids = [], []
    for start, count in source.native.parts(row):
        ids += native.tokens(start, count).tolist()
        while count:
            length = _adjacent_tokens(native, start, count)
            place = native.place_of(start)
            start_in_whole = bisect_left(range(whole.num_tokens), place, key=whole.place_of)
            origins.append(origin_of(opened, whole, start_in_whole, length))
            start, count = start + length, count - length
    return {"row": row, "pieces": origins, "ids": ids}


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
    for number, row in zip(*schedule.draw(0), strict=True):
        yield {"source": names[number], **describe_row(*sources[names[number]], row)}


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
    source = token_source(corpus, identity["length"], kind_from_stored(identity))
    return OpenedSource(source, view_of(opened))


def forecast(sources: Mapping[str, TokenSource], plan: Plan, tokens: int) -> dict[str, Any]:
    """What each source gives towards a budget, which counts padding as the model's work does."""
    length = next(iter(sources.values())).length
    rows = min(-(-tokens // length), plan.end)
    drawn = plan.drawn_at(rows)
    given = {name: source.tokens_in(drawn.get(name, 0)) for name, source in sources.items()}
    return {
        "rows": rows,
        "tokens": sum(given.values()),
        "padding": rows * length - sum(given.values()),
        "ends_early": rows * length < tokens,
        "sources": {
            name: {
                "available_tokens": source.native.num_tokens,
                "rows": drawn.get(name, 0),
                "tokens": given[name],
                "share": given[name] / max(1, sum(given.values())),
                "epochs": drawn.get(name, 0) / len(source),
            }
            for name, source in sources.items()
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
