"""A corpus: immutable tokens, with the ends of their documents where those are known."""

from __future__ import annotations

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.storage.cache.folder import Cache
from torchshards.storage.reading import AnyPath
from torchshards.tokens import row_kinds as cuts
from torchshards.tokens.formats.base import Description, TokenFile, dtype_for
from torchshards.tokens.shards import Shards, path_of

if TYPE_CHECKING:
    import torch

    from torchshards.tokens.rows import Rows


class Corpus:
    """Tokens in files or in memory. Get one from `open`, `prepare` or `from_tokens`.

    Attributes:
        eos_id, pad_id, vocab_size, tokenizer_name: None where they are not known.
    """

    def __init__(
        self,
        name: str,
        descriptions: list[Description],
        eos_id: int | None,
        eos_first: bool,
        reopen: Callable[..., Corpus],
        cache: Cache | None = None,
        vocab_size: int | None = None,
    ) -> None:
        self.eos_id: int | None = _agreed(name, "eos_id", descriptions, eos_id)
        self.pad_id: int | None = _agreed(name, "pad_id", descriptions)
        self.vocab_size: int | None = _agreed(name, "vocab_size", descriptions, vocab_size)
        if vocab_size is None and any(d.vocab_size is None and d.files for d in descriptions):
            self.vocab_size = None  # one part's vocabulary says nothing of the ids in the others
        self.tokenizer_name: str | None = descriptions[0].tokenizer
        if len({description.tokenizer for description in descriptions} - {None}) > 1:
            warn(f"{name}: these corpora name different tokenizers. Check that their ids agree.")
        self._name = name
        files = [file for found in descriptions for file in found.files]
        self._shards = Shards(files, cache or Cache.of())
        self._descriptions = [replace(description, files=[]) for description in descriptions]
        self._eos_first = eos_first
        self._reopen = reopen
        self._separator_was_sought = False
        self._subsets: list[list[Any]] = []  # the calls of `_subset` that led here
        self._native = _C.Corpus(self._shards.native, self.eos_id, eos_first)

    @property
    def fingerprint(self) -> str:
        """Identifies the content. Moving or copying the files does not change it."""
        fingerprint = self._shards.fingerprint
        for which, count, seed in self._subsets:
            recipe = f"{fingerprint} {self._boundaries()} {which} {count} {seed}"
            fingerprint = hashlib.sha256(recipe.encode()).hexdigest()[:32]
        return fingerprint

    @property
    def num_tokens(self) -> int:
        return self._native.num_tokens

    @property
    def num_documents(self) -> int | None:
        """None unless the files say. `len(document_lengths())` counts by reading them."""
        if self._has_index or self._subsets:
            return self._indexed.num_documents
        stated = [description._details.stated_documents for description in self._descriptions]
        return None if None in stated else sum(filter(None, stated))

    @property
    def dtype(self) -> str:
        """How the tokens are stored, such as "uint16". The widest, if the files differ."""
        return self._shards.dtype

    @property
    def files(self) -> list[AnyPath]:
        """The token files, in order."""
        return [path_of(source) for source in self._shards.sources]

    @property
    def summary(self) -> dict[str, int]:
        """What `prepare` skipped or repaired, by reason. Empty for other tools' files."""
        counts: Counter[str] = Counter()
        for description in self._descriptions:
            counts.update(description._details.summary)
        return dict(counts)

    def tokens(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Tokens [start, stop) as int64, counted through all files."""
        start = arguments.integer("start", start, None)
        stop = self.num_tokens if stop is None else arguments.integer("stop", stop, None)
        if not 0 <= start <= stop <= self.num_tokens:
            raise IndexError(
                f"tokens {start:,} to {stop:,} are out of range: there are {self.num_tokens:,}"
            )
        import torch

        return torch.from_numpy(self._native.tokens(start, stop - start).astype(np.int64))

    def document(self, number: int) -> torch.Tensor:
        """One document as int64, with its end-of-text id."""
        number = arguments.index("document", number, self._indexed.num_documents)
        return self.tokens(*self._indexed.document_starts(number, 1))

    def document_lengths(self) -> NDArray[np.int64]:
        """Every document's length in tokens."""
        count = self._checked_index().num_documents
        starts = self._indexed.document_starts(0, count) if count else np.zeros(1, np.uint64)
        return np.diff(starts).view(np.int64)

    def windows(self, length: int, *, across_files: bool = False) -> Rows:
        """Consecutive rows of `length` tokens, which run across documents.

        A file of N tokens gives N // length rows. With `across_files`, the files count as one.
        """
        return _as_rows(cuts.windows(self, length, across_files=across_files))

    def padded(
        self,
        length: int,
        *,
        pad_id: int | None = None,
        overflow: Literal["truncate", "split"] = "truncate",
        min_length: int = 0,
        trim_to_multiple: int | None = None,
        prompt_lengths: int | tuple[int, int] = 0,
        min_completion: int = 1,
        mask_prompt: bool = False,
    ) -> Rows:
        """A document a row, padded on the right.

        Args:
            pad_id: defaults to the corpus's own, then its end-of-text id, then 0.
            overflow: cut a long document short, keeping its end-of-text id, or split it into rows.
            min_length: shorter documents give no row.
            trim_to_multiple: narrow each Loader batch to its longest row, rounded up to this.
            prompt_lengths: a number, or an inclusive range to draw from by (seed, epoch, row).
            min_completion: prompts are shortened to leave this many tokens to predict.
            mask_prompt: leave the prompt out of `targets` and `labels`.
        """
        cut = cuts.padded(
            self,
            length,
            pad_id=pad_id,
            overflow=overflow,
            min_length=min_length,
            trim_to_multiple=trim_to_multiple,
            prompt_lengths=prompt_lengths,
            min_completion=min_completion,
            mask_prompt=mask_prompt,
        )
        return _as_rows(cut)

    def packed(self, length: int, *, pad_id: int | None = None) -> Rows:
        """Whole documents, best-fit packed. Only those longer than a row are split."""
        return _as_rows(cuts.packed(self, length, pad_id=pad_id))

    def head(self, documents: int) -> Corpus:
        """The first `documents` documents, or all if there are fewer. Nothing is copied."""
        count = min(arguments.integer("documents", documents, 1), self._indexed.num_documents)
        return self._subset("head", count)

    def split(self, validation: int | float, *, seed: int = 0) -> tuple[Corpus, Corpus]:
        """(train, validation), by document. Nothing is copied, and both keep the corpus's order.

        `validation` is a number of documents, or a fraction of them. With the same seed, a larger
        validation set contains every smaller one.
        """
        total = self._indexed.num_documents
        if isinstance(validation, float | np.floating):
            if not 0 < validation < 1:
                raise ValueError(f"a validation fraction lies between 0 and 1, not {validation}")
            count = max(1, round(float(validation) * total))
        else:
            count = arguments.integer("validation", validation, 1)
        if count >= total:
            raise ValueError(
                f"{self._name}: holding out {count:,} of {total:,} documents leaves no others"
            )
        seed = arguments.seed(seed)
        return self._subset("train", count, seed), self._subset("validation", count, seed)

    def _subset(self, which: str, count: int, seed: int = 0) -> Corpus:
        firsts, counts = np.array([0]), np.array([count])
        if which != "head":
            total = self._indexed.num_documents
            # Its own source number, so that the split is unrelated to any loader's shuffle.
            order = _C.Order(total, _C.Shuffle.feistel, seed, source=2**64 - 1)
            held_out = np.sort(order.rows(0, 0, count)).view(np.int64)
            firsts = held_out if which == "validation" else np.append(0, held_out + 1)
            counts = (
                np.ones_like(firsts)
                if which == "validation"
                else np.append(held_out, total) - firsts
            )
        subset = object.__new__(Corpus)
        subset.__dict__ = copy.copy(self.__dict__)
        subset._native = subset._indexed = self._indexed.select(firsts, counts)
        subset._reopen = partial(Corpus._subset, self, which, count, seed)
        subset._subsets = [*self._subsets, [which, count, seed]]
        return subset

    @property
    def _has_index(self) -> bool:
        return all(self._shards.indexed)

    def _boundaries(self) -> str:
        """Where document boundaries come from."""
        if self._has_index:
            return f"index {self._shards.side_fingerprint}".strip()
        return f"{'before' if self._eos_first else 'after'} {self.eos_id}"

    @cached_property
    def _indexed(self) -> _C.Corpus:
        """The native corpus with an index. Files that have none are read once, in full."""
        self._check_boundaries()
        if self._shards.has_unread_indexes:
            return self._native.with_indexes(self._shards.read_indexes()).indexed()
        return self._native.indexed()

    def _checked_index(self) -> _C.Corpus:
        """`_indexed`, for callers that read all of it, and so can afford a full check."""
        self._shards.check_indexes()
        return self._indexed

    def _check_boundaries(self) -> None:
        if self._has_index:
            return
        if self.eos_id is None:
            raise DataError(
                f"{self._name}: has no document index, so where documents end is not known. "
                "Pass eos_id= to ts.open (50256 for GPT-2), and eos_first=True if that id comes "
                "before each document."
            )
        if not self._separator_was_sought and not any(self._shards.indexed):
            self._separator_was_sought = True
            sample = self._native.tokens(0, min(self._native.num_tokens, 1 << 21))
            if self.eos_id not in sample:
                warn(
                    f"{self._name}: eos_id={self.eos_id} is not among its first {len(sample):,} "
                    "tokens. Is it the right id?"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._reopen, self._shards.stamp)

    def __repr__(self) -> str:
        count = None if self._shards.has_unread_indexes else self.num_documents
        documents = "" if count is None else f", {count:,} documents"
        return f"<Corpus {self._name}: {self.num_tokens:,} {self.dtype} tokens{documents}>"


def from_tokens(documents: Iterable[Sequence[int] | Any], *, eos_id: int | None = None) -> Corpus:
    """A corpus in memory, from each document's ids, taken as given: no end-of-text id is added."""
    arrays = [as_ids(document, f"document {number}") for number, document in enumerate(documents)]
    tokens = np.concatenate(arrays) if arrays else np.zeros(0, np.uint32)
    ends = np.cumsum([len(array) for array in arrays], dtype=np.uint64)
    narrow = tokens.astype(dtype_for(tokens.max(initial=0)), copy=False)
    return in_memory(narrow, ends, eos_id=arguments.token_id("eos_id", eos_id))


def in_memory(tokens: NDArray[Any], ends: NDArray[np.uint64], **known: Any) -> Corpus:
    """`known` holds fields of Description."""
    file = TokenFile(tokens, tokens.dtype.name, [len(tokens)], ends=ends)
    reopen = partial(in_memory, tokens, ends, **known)
    return Corpus("tokens in memory", [Description("memory", [file], **known)], None, False, reopen)


def as_ids(values: Any, what: str) -> NDArray[np.uint32]:
    """Token ids from a list, array or tensor. Nothing is rounded or wrapped."""
    try:
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise DataError(
            f"{what}: is not a flat sequence of integer ids but {values!r:.60}. "
            "Give one list of ids for each document."
        )
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not 0 <= extreme <= arguments.MAX_TOKEN_ID:
            raise DataError(f"{what}: holds the id {extreme}. Ids must be from 0 to 2**32 - 1.")
    return array.astype(np.uint32, copy=False)


def _as_rows(cut: cuts.TokenSource) -> Rows:
    from torchshards.tokens.rows import Rows

    return Rows(cut)


def _agreed(name: str, key: str, descriptions: list[Description], given: int | None = None) -> Any:
    values = {given, *(getattr(description, key) for description in descriptions)} - {None}
    if len(values) > 1:
        way_out = f"Drop {key}=" if given is not None else "Open one tokenizer's files at a time"
        raise DataError(f"{name}: has conflicting values of {key}: {values}. {way_out}.")
    return values.pop() if values else None


def _restore(reopen: Callable[[], Corpus], stamp: str) -> Corpus:
    corpus = reopen()
    if corpus._shards.stamp != stamp:
        raise DataError(f"{corpus._name}: changed after it was first opened. Open it again.")
    return corpus
