"""Finds the documents that hold some text or ids. csrc/tokens/search.cpp does the scanning."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common import machine
from torchshards.text.tokenizers.base import NOT_TEXT
from torchshards.text.tokenizers.tokenizer import Tokenizer
from torchshards.tokens.formats.base import as_ids
from torchshards.tokens.spelling import tokenizer_and_pieces
from torchshards.tokens.view import CorpusView

_TOKENS_IN_A_JOB, _MOST_DOCUMENTS_IN_A_JOB = 1 << 23, 1 << 18
_JOBS_AT_A_TIME, _TOKENS_TO_SAMPLE = 256, 1 << 16


def find(view: CorpusView, sought: Any, tokenizer: Any = None) -> NDArray[np.int64]:
    """The sorted numbers of the view's documents that hold `sought`."""
    if isinstance(sought, str):
        search = _for_text(sought, *tokenizer_and_pieces(view, tokenizer))
    else:
        search = _for_ids(view, as_ids(sought, "what is to be found"))
    indexed = view.indexed
    total = indexed.num_documents
    in_job = _TOKENS_IN_A_JOB * total // max(1, indexed.num_tokens)
    in_job = max(1, min(in_job, _MOST_DOCUMENTS_IN_A_JOB))

    def run(first: int) -> NDArray[np.uint64]:
        count = min(in_job, total - first)
        found: NDArray[np.int64] = search.run(indexed, first, count).view(np.int64) - first
        return _C.stored_numbers(indexed, first, count)[found]

    firsts, found = range(0, total, in_job), [np.zeros(0, np.uint64)]
    with ThreadPoolExecutor(machine.usable_cpus()) as pool:
        for start in range(0, len(firsts), _JOBS_AT_A_TIME):
            found += pool.map(run, firsts[start : start + _JOBS_AT_A_TIME])
    numbers = np.concatenate(found).view(np.int64)
    return np.unique(numbers) if view.is_selection else numbers


def _for_ids(view: CorpusView, ids: NDArray[np.uint32]) -> _C.Search:
    if not len(ids):
        raise ValueError("find needs at least one id")
    sample = np.sort(view.native.tokens(0, min(view.num_tokens, _TOKENS_TO_SAMPLE)))
    counts = np.searchsorted(sample, ids, "right") - np.searchsorted(sample, ids, "left")
    return _C.Search.for_ids(ids.tolist(), int(counts.argmin()))


def _for_text(text: str, tokenizer: Tokenizer, pieces: list[bytes]) -> _C.Search:
    """Text is sought as its own tokens spell it, so it is normalised just as the corpus was."""
    spelled = b"".join(pieces[id_] for id_ in tokenizer.encode(text))
    if NOT_TEXT in spelled:
        raise ValueError(
            f"{tokenizer.name} has no tokens for some of {text!r:.80}, so the corpus cannot say "
            "where it was. Look for a part without the rare characters."
        )
    # Some tokenizers put a space before every text, where a document need not have one.
    if not text[:1].isspace() or not text.encode(errors="replace").startswith(spelled[:2]):
        spelled = spelled.removeprefix(b" ")
    if not spelled:
        raise ValueError(f"find needs some text, and {tokenizer.name} makes none of {text!r}")
    return _C.Search.for_bytes(spelled, pieces)
