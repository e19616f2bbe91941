"""Looking inside rows and runs, without torch."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchshards import _C, cuts
from torchshards.corpus import Corpus
from torchshards.cuts import Cut
from torchshards.errors import DataError
from torchshards.mixing.plan import Plan
from torchshards.state import Run, differences_between

_DOCUMENTS_AT_A_TIME = 1 << 20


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


def describe_row(cut: Cut, row: int) -> dict[str, Any]:
    corpus = cut.corpus
    native = corpus._native if cut.kind == "windows" else corpus._indexed
    file_starts = native.file_starts()
    pieces, ids = [], []
    for start, count in cut.native.pieces(row):
        ids += native.tokens(start, count).tolist()
        end = start + count
        while start < end:
            stop = min(end, file_starts[bisect_right(file_starts, start)])
            pieces.append(origin_of(corpus, native, start, stop - start))
            start = stop
    return {"row": row, "pieces": pieces, "ids": ids}


def rows_of_step(run: Run, sources: Mapping[str, Cut], step: int) -> Iterator[dict[str, Any]]:
    """The step's rows on all ranks together, without fillers."""
    names = list(sources)
    for source, row in zip(*run.schedule(sources, step, 0, 1).draw(0), strict=True):
        yield {"source": names[source], **describe_row(sources[names[source]], row)}


def remake_sources(run: Run, corpora: list[Corpus]) -> dict[str, Cut]:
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
        if not (boundaries := identity.get("boundaries", "index")).startswith("index"):
            side, eos_id = boundaries.split()
            unindexed = {"use_index": False} if corpus._has_index else {}
            corpus = corpus._reopen(eos_id=int(eos_id), eos_first=side == "before", **unindexed)
        for subset in identity.get("subsets", []):
            corpus = corpus._subset(*subset)
        options = {key: identity[key] for key in cuts.IDENTIFYING_OPTIONS if key in identity}
        sources[name] = cuts.KINDS[identity["kind"]](corpus, identity["length"], **options)
        if differing := differences_between(identity, sources[name].identity()):
            raise DataError(
                f"{corpus._name}: does not give the saved run's rows: {'; '.join(differing)}. "
                "Give the mixture file, with the arguments that the run opened it with."
            )
    return sources


def forecast(sources: Mapping[str, Cut], plan: Plan, tokens: int) -> dict[str, Any]:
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
