"""Looking inside rows and runs, without torch."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.order.mixture_plan import Plan
from torchshards.order.state import Run, differences_between
from torchshards.tokens import row_kinds as cuts
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.row_kinds import TokenSource

_DOCUMENTS_AT_A_TIME = 1 << 20


class Source(NamedTuple):
    """Rows, and the corpus that the user opened. Theirs may be a `split` or `head` of that one."""

    cut: TokenSource
    opened: Corpus


def origin_of(corpus: Corpus, native: _C.Corpus, start: int, count: int) -> dict[str, Any]:
    """Where some tokens of one file are. Documents are numbered through the corpus."""
    shard, token = native.place_of(start)
    ends = (start, start + count - 1)
    return {
        "file": str(corpus.files[shard]),
        "first_token": token,
        "num_tokens": count,
        "documents": [native.document_at(end) for end in ends] if native.has_index else None,
    }


def describe_row(source: Source, row: int) -> dict[str, Any]:
    """Its ids, and where they are in the opened corpus."""
    cut, opened = source
    has_documents = cut.kind != "windows"
    native = cut.corpus._indexed if has_documents else cut.corpus._native
    whole = opened._indexed if has_documents or cut.corpus is not opened else native
    pieces, ids = [], []
    for start, count in cut.native.parts(row):
        ids += native.tokens(start, count).tolist()
        while count:
            length = _adjacent_tokens(native, start, count)
            place = native.place_of(start)
            start_in_whole = bisect_left(range(whole.num_tokens), place, key=whole.place_of)
            pieces.append(origin_of(opened, whole, start_in_whole, length))
            start, count = start + length, count - length
    return {"row": row, "pieces": pieces, "ids": ids}


def _adjacent_tokens(native: _C.Corpus, start: int, most: int) -> int:
    """How many tokens from `start` come before a file's end, or a document that is left out."""
    shard, token = native.place_of(start)
    return bisect_left(
        range(most), True, key=lambda n: native.place_of(start + n) != (shard, token + n)
    )


def rows_of_step(run: Run, sources: Mapping[str, Source], step: int) -> Iterator[dict[str, Any]]:
    """The step's rows on all ranks together, without fillers."""
    names = list(sources)
    schedule, _ = run.schedule({name: source.cut for name, source in sources.items()}, step, 0, 1)
    for number, row in zip(*schedule.draw(0), strict=True):
        yield {"source": names[number], **describe_row(sources[names[number]], row)}


def remake_sources(run: Run, corpora: list[Corpus]) -> dict[str, Source]:
    """The run's sources that these corpora hold. States name no paths, so content decides."""
    by_content = {corpus.fingerprint: corpus for corpus in corpora}
    wanted = {identity["fingerprint"] for identity in run.sources.values()}
    if strangers := [corpus._name for corpus in corpora if corpus.fingerprint not in wanted]:
        raise DataError(
            f"{strangers[0]}: is not data of the saved run. Give each source as one path or quoted "
            "glob, or give the mixture file."
        )
    sources = {}
    for name, identity in run.sources.items():
        if (corpus := by_content.get(identity["fingerprint"])) is None:
            continue
        try:
            sources[name] = _remake(corpus, identity)
        except (LookupError, TypeError, AttributeError) as error:
            raise DataError(
                f"the state's source {name!r} is damaged ({error!r}). Load an earlier state."
            ) from None
        if differing := differences_between(identity, sources[name].cut.identity()):
            raise DataError(
                f"{corpus._name}: does not give the saved run's rows: {'; '.join(differing)}. "
                "Give the mixture file, with the arguments that the run opened it with."
            )
    return sources


def _remake(opened: Corpus, identity: Mapping[str, Any]) -> Source:
    if not (boundaries := identity.get("boundaries", "index")).startswith("index"):
        side, eos_id = boundaries.split()
        unindexed = {"use_index": False} if opened._has_index else {}
        opened = opened._reopen(eos_id=int(eos_id), eos_first=side == "before", **unindexed)
    corpus = opened
    for subset in identity.get("subsets", []):
        corpus = corpus._subset(*subset)
    options = {key: identity[key] for key in cuts.IDENTIFYING_OPTIONS if key in identity}
    return Source(cuts.KINDS[identity["kind"]](corpus, identity["length"], **options), opened)


def forecast(sources: Mapping[str, TokenSource], plan: Plan, tokens: int) -> dict[str, Any]:
    """What each source gives towards a budget, which counts padding as the model's work does."""
    length = next(iter(sources.values())).length
    rows = min(-(-tokens // length), plan.end)
    drawn = plan.drawn_at(rows)
    given = {name: cut.tokens_in(drawn.get(name, 0)) for name, cut in sources.items()}
    return {
        "rows": rows,
        "tokens": sum(given.values()),
        "padding": rows * length - sum(given.values()),
        "ends_early": rows * length < tokens,
        "sources": {
            name: {
                "available_tokens": cut.native.num_tokens,
                "rows": drawn.get(name, 0),
                "tokens": given[name],
                "share": given[name] / max(1, sum(given.values())),
                "epochs": drawn.get(name, 0) / len(cut),
            }
            for name, cut in sources.items()
        },
    }


def length_histogram(corpus: Corpus) -> list[dict[str, int]]:
    """Documents by length, in bins that double."""
    indexed, counts = corpus._indexed, np.zeros(65, np.int64)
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
    kinds = {"windows": _C.windows(corpus._native, length, 0, False)}
    if with_documents and corpus.num_tokens:
        kinds["padded, truncated"] = cuts.padded(corpus, length).native
        kinds["padded, split"] = cuts.padded(corpus, length, overflow="split").native
        kinds["packed"] = cuts.packed(corpus, length).native
    return {
        kind: {
            "rows": rows.size,
            "padding": 1 - rows.num_tokens / (rows.size * length) if rows.size else 0.0,
            "tokens_lost": 1 - rows.num_tokens / corpus.num_tokens if corpus.num_tokens else 0.0,
        }
        for kind, rows in kinds.items()
    }
