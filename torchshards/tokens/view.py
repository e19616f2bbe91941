"""What stands behind a `Corpus`: the opened files, and which of their documents it holds.

Nothing here imports torch, or checks a user's arguments. `corpus.py` does both.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common.errors import DataError, warn
from torchshards.storage.cache.folder import Cache
from torchshards.tokens import tables
from torchshards.tokens.boundaries import Boundaries, FromIndex, FromSeparator
from torchshards.tokens.files import ReadOptions
from torchshards.tokens.formats.base import Description, Details, details_of
from torchshards.tokens.shards import Shards
from torchshards.tokens.subsets import Selected, Subset

_TOKENS_TO_SEARCH_FOR_A_SEPARATOR = 1 << 21


@dataclass(eq=False, repr=False)
class CorpusView:
    """Some or all of the documents of opened files. All views of those files share `shards`."""

    name: str
    shards: Shards
    descriptions: list[Description]  # without their files, whose tables can be large
    native: _C.Corpus  # this view's tokens; `indexed` also knows its documents
    eos_first: bool
    eos_id: int | None
    pad_id: int | None
    vocab_size: int | None
    tokenizer_name: str | None
    native_separator: str  # what `native` looks for, even if `eos_id` has been assigned since
    # The choices that led from all the documents to this view. None stands for a `Selected`.
    subsets: tuple[Subset | None, ...] = ()
    parent_whole: CorpusView | None = None
    separator_was_sought: bool = False

    @classmethod
    def of_files(
        cls,
        name: str,
        descriptions: list[Description],
        eos_id: int | None,
        eos_first: bool,
        cache: Cache,
        vocab_size: int | None,
        options: ReadOptions,
    ) -> CorpusView:
        """Opens the described files. `eos_id` and `vocab_size` are the user's, if they gave any."""
        eos_id = _agreed(name, "eos_id", descriptions, eos_id)
        pad_id = _agreed(name, "pad_id", descriptions)
        agreed_size = _agreed(name, "vocab_size", descriptions, vocab_size)
        # The vocabulary of some files says nothing about the ids in the others.
        if not any(found.vocab_size is None and found.files for found in descriptions):
            vocab_size = agreed_size
        if len({found.tokenizer for found in descriptions} - {None}) > 1:
            warn(f"{name}: these corpora name different tokenizers. Check that their ids agree.")
        shards = Shards([file for found in descriptions for file in found.files], cache, options)
        return cls(
            name,
            shards,
            [replace(found, files=[]) for found in descriptions],
            _C.Corpus(shards.native, eos_id, eos_first),
            eos_first,
            eos_id,
            pad_id,
            vocab_size,
            descriptions[0].tokenizer,
            FromSeparator(eos_id, eos_first).to_stored(),
        )

    def select(self, subset: Subset | Selected) -> CorpusView:
        """A view of some of this view's documents. No tokens are copied."""
        subsets = (*self.subsets, subset if isinstance(subset, Subset) else None)
        return replace(
            self, native=subset.of(self.indexed), subsets=subsets, parent_whole=self.whole
        )

    @property
    def whole(self) -> CorpusView:
        """The view of all the documents, whose places in it are their numbers."""
        return self.parent_whole or self

    @property
    def is_selection(self) -> bool:
        return None in self.subsets

    @cached_property
    def stored_subsets(self) -> list[list[Any]]:
        """What states hold of the choices. A selection is known by its documents, however made."""
        if not self.is_selection:
            return [subset.to_stored() for subset in self.subsets if subset]
        digest = "{:016x}{:016x}".format(*_C.selection_hash(self.native))
        return [["select", self.native.num_documents, digest]]

    def document_numbers(self) -> NDArray[np.int64]:
        return _C.stored_numbers(self.indexed, 0, self.indexed.num_documents).view(np.int64)

    @property
    def fingerprint(self) -> str:
        fingerprint = self.shards.fingerprints.of_tokens()
        for stored in self.stored_subsets:
            parts = [fingerprint, self.boundaries.to_stored(), *stored]
            fingerprint = hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:32]
        return fingerprint

    @property
    def details(self) -> list[Details]:
        return [details_of(description) for description in self.descriptions]

    @property
    def summary(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for details in self.details:
            counts.update(details.summary)
        return dict(counts)

    @property
    def num_tokens(self) -> int:
        return self.native.num_tokens

    @property
    def known_num_documents(self) -> int | None:
        """None where the documents could only be counted by reading all the tokens."""
        if self.has_index or self.subsets:
            return self.indexed.num_documents
        stated = [details.stated_documents for details in self.details]
        return None if None in stated else sum(filter(None, stated))

    def document_lengths(self) -> NDArray[np.int64]:
        self.shards.check_indexes()  # It reads all of the index anyway.
        indexed = self.indexed
        count = indexed.num_documents
        starts = indexed.document_starts(0, count) if count else np.zeros(1, np.uint64)
        return np.diff(starts).view(np.int64)

    @property
    def has_index(self) -> bool:
        """Whether every file comes with an index of its documents."""
        return all(self.shards.indexed)

    @property
    def boundaries(self) -> Boundaries:
        return self.boundaries_sampled_with(None)

    def boundaries_sampled_with(self, probes: int | None) -> Boundaries:
        if self.has_index:
            return FromIndex(self.shards.fingerprints.of_side_indexes(probes))
        return FromSeparator(self.eos_id, self.eos_first)

    @cached_property
    def indexed(self) -> _C.Corpus:
        """`native`, with an index of its documents. Files that have none are read once, in full."""
        if self.subsets:
            return self.native  # It was selected from an indexed corpus.
        self.check_boundaries()
        if self.has_index:
            return self.with_side_indexes
        return tables.with_found_indexes(
            self.name, self.shards, self.with_side_indexes, self.native_separator
        )

    @cached_property
    def with_side_indexes(self) -> _C.Corpus:
        """`native`, with the indexes that opening left unread because they have to be parsed."""
        if self.subsets or not self.shards.has_unread_indexes:
            return self.native
        return self.native.with_indexes(self.shards.read_indexes())

    def row_plan(self, rule: tables.RowRule) -> _C.File:
        """The plan of padded or packed rows."""
        separator = None if self.has_index else self.native_separator
        return tables.row_plan(
            self.name,
            self.shards,
            self.indexed,
            rule.native,
            lambda: [separator, self.shards.indexed, self.stored_subsets, *rule],
        )

    def check_boundaries(self) -> None:
        """Raises if documents cannot be told apart, and warns if `eos_id` looks wrong."""
        if self.has_index:
            return
        if self.eos_id is None:
            raise DataError(
                f"{self.name}: has no document index, so where documents end is not known. "
                "Pass eos_id= to ts.open (50256 for GPT-2), and eos_first=True if that id comes "
                "before each document."
            )
        if not self.separator_was_sought and not any(self.shards.indexed):
            self.separator_was_sought = True
            sample = self.native.tokens(0, min(self.num_tokens, _TOKENS_TO_SEARCH_FOR_A_SEPARATOR))
            if self.eos_id not in sample:
                warn(
                    f"{self.name}: eos_id={self.eos_id} is not among its first {len(sample):,} "
                    "tokens. Is it the right id?"
                )


class CorpusFront:
    """The part of `Corpus` that holds its view.

    Rows keep the corpus that they were made from, and `Corpus` imports the code of rows. So that
    code knows a corpus by this base class, which lets imports run one way.
    """

    def __init__(self, view: CorpusView) -> None:
        self._view = view
        self.eos_id: int | None = view.eos_id
        self.pad_id: int | None = view.pad_id
        self.vocab_size: int | None = view.vocab_size
        self.tokenizer_name: str | None = view.tokenizer_name

    def __setattr__(self, name: str, value: Any) -> None:
        """Users may assign to these attributes, as in `corpus.pad_id = 0`, and rows must see it."""
        super().__setattr__(name, value)
        if name in ("eos_id", "pad_id", "vocab_size", "tokenizer_name"):
            setattr(self._view, name, value)


def view_of(corpus: CorpusFront) -> CorpusView:
    return corpus._view


def _agreed(name: str, key: str, descriptions: list[Description], given: int | None = None) -> Any:
    """The one value of `key` that the descriptions and the user give, or None if none does."""
    values = {given, *(getattr(description, key) for description in descriptions)} - {None}
    if len(values) > 1:
        way_out = f"Drop {key}=" if given is not None else "Open one tokenizer's files at a time"
        raise DataError(f"{name}: has conflicting values of {key}: {values}. {way_out}.")
    return values.pop() if values else None
