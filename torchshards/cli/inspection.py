"""Looking inside rows and runs, without torch."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common.errors import DataError, warn
from torchshards.order.changing import new_run
from torchshards.order.curriculum import Curriculum
from torchshards.order.recipe import Recipe
from torchshards.order.run import Run
from torchshards.order.shuffles import Shuffle
from torchshards.order.timeline import find_step
from torchshards.order.tracing import rows_of_step
from torchshards.tokens import columns
from torchshards.tokens.boundaries import FromSeparator, boundaries_from_stored
from torchshards.tokens.corpus import Corpus, reopened_with, subset_of
from torchshards.tokens.row_kinds import Packed, Padded, Windows, kind_from_stored
from torchshards.tokens.source import TokenSource, differences_between, has_files_of, token_source
from torchshards.tokens.subsets import subset_from_stored
from torchshards.tokens.view import CorpusView, view_of

_DOCUMENTS_AT_A_TIME = 1 << 20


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


def add_metadata(whole: CorpusView, origins: list[dict[str, Any]]) -> None:
    """Gives each origin the metadata of its documents, if there is any."""
    ranges = [
        range(o["documents"][0], o["documents"][1] + 1) if o["documents"] else () for o in origins
    ]
    found = iter(metadata_of(whole, [number for numbers in ranges for number in numbers]))
    for origin, numbers in zip(origins, ranges, strict=True):
        if listed := [{"document": n, **values} for n in numbers if (values := next(found))]:
            origin["metadata"] = listed


def metadata_of(whole: CorpusView, numbers: list[int]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = [{} for _ in numbers]
    try:
        for name in columns.column_names(whole) if numbers else ():
            values = columns.values_of(whole, name, np.array(numbers)).to_pylist()
            for metadata, value in zip(found, values, strict=True):
                metadata[name] = value
    except ImportError as error:
        warn(f"metadata is not shown. {error}")
    return found


def _describe_row(
    source: TokenSource, parts: list[tuple[int, int]], excluded: NDArray[np.int64]
) -> dict[str, Any]:
    """The ids of a row with these parts, and where they are in the corpus as it was opened."""
    view, whole = source.view, source.view.whole
    has_numbers = source.kind.needs_documents or view.subsets or whole.has_index or len(excluded)
    stored = whole.indexed if has_numbers else whole.native
    origins = []
    ids: list[int] = []
    for start, count in parts:
        while count:
            length, first = (
                _adjacent_tokens(view.native, start, count),
                view.native.stored_position(start),
            )
            if len(excluded):  # Each document is then a piece of its own.
                length = min(
                    length, int(stored.document_starts(stored.document_at(first), 1)[1]) - first
                )
            origins.append(origin := origin_of(whole, stored, first, length))
            if len(excluded) and origin["documents"][0] in excluded:
                origin["excluded"] = True
            ids += (
                [source.pad_id] * length
                if "excluded" in origin
                else stored.tokens(first, length).tolist()
            )
            start, count = start + length, count - length
    return {"pieces": origins, "ids": ids}


def _adjacent_tokens(native: _C.Corpus, start: int, most: int) -> int:
    """How many tokens from `start` come before a file's end, or a document that is left out."""
    shard, token = native.place_of(start)
    # A selection may come back to the same place, so a bisection could pass over the first jump.
    stop = most
    if native.has_index:
        first, last = native.document_at(start), native.document_at(start + most - 1)
        jumps = np.flatnonzero(np.diff(_C.stored_numbers(native, first, last - first + 1)) != 1)
        if len(jumps):
            stop = int(native.document_starts(first + int(jumps[0]), 1)[1]) - start
    return bisect_left(
        range(stop), True, key=lambda n: native.place_of(start + n) != (shard, token + n)
    )


def describe_step(run: Run, sources: Mapping[str, TokenSource], step: int) -> list[dict[str, Any]]:
    excluded = {name: run.exclusions.numbers_at(name, step) for name in sources}
    rows = [
        {"source": name, "row": number, **_describe_row(sources[name], parts, excluded[name])}
        for name, number, parts in rows_of_step(run, sources, step)
    ]
    for name, source in sources.items():
        origins = [origin for row in rows if row["source"] == name for origin in row["pieces"]]
        add_metadata(source.view.whole, origins)
    return rows


def saved_names_of(run: Run, corpus: Corpus) -> list[str]:
    """The run's sources that are of this corpus's files."""
    return [name for name, each in run.identities.items() if has_files_of(view_of(corpus), each)]


def remake_sources(
    run: Run, corpora: list[Corpus], listed: Mapping[str, TokenSource]
) -> dict[str, TokenSource]:
    """The run's sources that these corpora hold. States name no paths, so content decides.

    `listed` has those of a mixture file. Nothing else can say which documents a selection has.
    """
    matches = [(corpus, saved_names_of(run, corpus)) for corpus in corpora]
    by_name = {name: corpus for corpus, names in matches for name in names}
    if unused := [view_of(corpus) for corpus, names in matches if not names]:
        raise DataError(
            f"{unused[0].name}: is not data of the saved run. Give each source as one path or "
            "quoted glob, or give the mixture file."
        )
    sources = {}
    for name, identity in run.identities.items():
        if (corpus := by_name.get(name)) is None:
            continue
        if name in listed and not differences_between(
            identity, listed[name].identity_like(identity)
        ):
            sources[name] = listed[name]
            continue
        try:
            if any(stored[0] == "select" for stored in identity.get("subsets", [])):
                reason = (
                    f"the state's source {name!r} is a selection of documents, and a state does "
                    "not say which. List it in a mixture file with its where=, if only with a "
                    "weight of 0, or use loader.steps_of and loader.documents_at in Python."
                )
                if not listed:
                    raise DataError(reason)
                warn(f"one source is left out: {reason}")
                continue
            # Plain windows do not record how documents are found, but their exclusions do.
            stated = [each.boundaries for each in run.exclusions if each.source == name]
            numbering = {"boundaries": stated[0]} if stated else {}
            sources[name] = _remake(corpus, numbering | identity)
        except DataError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise DataError(
                f"the state's source {name!r} is damaged ({error!r}). Load an earlier state."
            ) from None
        if differing := differences_between(identity, sources[name].identity_like(identity)):
            raise DataError(
                f"{view_of(corpus).name}: does not give the saved run's rows: "
                f"{'; '.join(differing)}. "
                "Give the mixture file, with the arguments that the run opened it with."
            )
    return sources


def _remake(opened: Corpus, identity: Mapping[str, Any]) -> TokenSource:
    """The reverse of `TokenSource.identity`."""
    if "boundaries" in identity:
        boundaries = boundaries_from_stored(identity["boundaries"])
        if isinstance(boundaries, FromSeparator):
            opened = reopened_with(opened, boundaries)
    corpus = opened
    for stored in identity.get("subsets", []):
        corpus = subset_of(corpus, subset_from_stored(stored))
    # Shuffled documents have no length of their own: they are given each step's.
    return token_source(corpus, identity.get("length", 1), kind_from_stored(identity))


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


def schedule(sources: Mapping[str, TokenSource], recipe: Recipe, rows: int) -> dict[str, Any]:
    """The run's tokens, and each source's tokens and epochs, at even distances in its `rows`."""
    run, count = endless_run(sources, recipe, step_rows=1, seed=0), min(400, -(-rows // 64))
    positions = [rows * number // count for number in range(count + 1)]
    progress = [run.progress(sources, position) for position in positions]
    return {
        "tokens": list(map(run.lengths.tokens_at, positions)),
        "sources": {
            name: {
                "tokens": [each[name]["tokens"] for each in progress],
                "epochs": [each[name]["epochs"] + each[name]["percent"] / 100 for each in progress],
            }
            for name in sources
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
    kinds = {"windows": Windows().native_rows(view_of(corpus), length, pad_id=0)}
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
