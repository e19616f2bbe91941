"""A corpus's rows, as the order and the loader see them. This much needs no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common import arguments
from torchshards.source import BatchOptions, CacheUse, Collation, RowReader, RowSource
from torchshards.tokens.boundaries import FromIndex
from torchshards.tokens.collation import TokenCollation, token_row_reader
from torchshards.tokens.row_kinds import MAX_LENGTH, RowKind
from torchshards.tokens.view import CorpusFront, CorpusView, view_of

# Keys of an identity that the first release did not save. A state without them still loads.
LATER_KEYS = ("document_lengths",)
# This key may change within a run, since loss masks move no row.
HAS_MASKS = "loss_masks"


@dataclass(frozen=True, eq=False)
class TokenSource(RowSource):
    """Get one from `token_source`, which checks its arguments."""

    corpus: CorpusFront
    kind: RowKind
    length: int
    pad_id: int
    later_lengths: tuple[tuple[int, int], ...] = ()  # each with the run's tokens before it

    def __len__(self) -> int:
        return self.native.size

    @property
    def view(self) -> CorpusView:
        return view_of(self.corpus)

    @property
    def name(self) -> str:
        return self.view.name

    @property
    def stored_tokens(self) -> int:
        return self.view.num_tokens

    @cached_property
    def native(self) -> _C.Rows:
        return self.kind.native_rows(self.kind.corpus_of(self.view), self.length, self.pad_id)

    @property
    def shuffles_documents(self) -> bool:
        return self.kind.shuffles_documents

    @property
    def lengths(self) -> Mapping[int, int]:
        return {0: self.length, **dict(self.later_lengths)}

    def at_length(self, length: int) -> TokenSource:
        if length == self.length or not self.shuffles_documents:
            return self
        return replace(self, length=length, later_lengths=())

    def tokens_in(self, rows: int) -> int:
        """Padding does not count. This is exact for windows and whole epochs, and else a mean."""
        return rows * self.native.num_tokens // max(1, len(self))

    @property
    def token_bytes(self) -> int:
        return self.view.native.width

    @property
    def largest_id(self) -> int:
        """The largest id that is allowed. Some writers number special tokens past `vocab_size`."""
        view = self.view
        if not view.vocab_size:
            return arguments.MAX_TOKEN_ID
        largest = max(view.vocab_size - 1, view.eos_id or 0, view.pad_id or 0)
        return min(arguments.MAX_TOKEN_ID, largest)

    @property
    def is_trimmed(self) -> bool:
        return self.kind.trim_to_multiple is not None

    @property
    def fetch_ahead_bytes(self) -> int:
        return self.view.shards.fetch_ahead_bytes

    @property
    def cache_use(self) -> CacheUse | None:
        shards = self.view.shards
        if not shards.fetched_bytes:
            return None
        return CacheUse(
            shards,
            shards.fetched_bytes,
            shards.cache.limit,
            shards.piece_bytes,
            self.kind.cache_remark,
        )

    def check_boundaries(self) -> None:
        self.view.check_boundaries()

    def with_boundaries(self, *, from_index: bool) -> _C.Rows:
        """The same rows, able to tell where documents start.

        Windows do that by looking for separators, unless there is an index or one is asked for.
        """
        knows_documents = self.kind.needs_documents or self.shuffles_documents
        if not knows_documents and (from_index or self.view.shards.has_unread_indexes):
            return self.kind.native_rows(self.view.indexed, self.length, self.pad_id)
        return self.native

    def exclusions(self, numbers: NDArray[np.int64]) -> _C.Exclusions:
        return _C.Exclusions(self.view.whole.indexed, numbers)

    def doubt_about_mixing(self, sources: Sequence[TokenSource]) -> str | None:
        if len(sizes := {source.view.vocab_size for source in sources} - {None}) > 1:
            return f"the sources of this Mix have different vocabularies, of sizes {sizes}."
        if len(ids := {source.view.eos_id for source in sources} - {None}) > 1:
            return (
                f"the sources of this Mix part documents with the ids {ids}. "
                "Is the tokenizer the same?"
            )
        return None

    def collation(self, sources: Sequence[TokenSource], options: BatchOptions) -> Collation:
        return TokenCollation(sources, options)

    def row_reader(self, sources: Sequence[TokenSource]) -> RowReader:
        return token_row_reader(sources, self.length)

    @cached_property
    def blocks(self) -> _C.Blocks:
        return self.native.blocks()

    def identity(self) -> dict[str, Any]:
        """Enough to make these rows again from the files, which `torchshards show` does."""
        view, kind = self.view, self.kind
        identity: dict[str, Any] = {
            "num_tokens": view.num_tokens,
            "fingerprint": view.shards.fingerprint,
        }
        if kind.needs_documents or kind.shuffles_documents or view.subsets:
            identity["boundaries"] = view.boundaries.to_stored()
        if view.subsets:
            identity["subsets"] = view.stored_subsets
        if view.native.has_loss_masks:
            identity[HAS_MASKS] = True
        if kind.shuffles_documents:
            return identity | {"kind": kind.name}  # The length is the run's, and may change.
        identity |= {"kind": kind.name, "length": self.length, **kind.stored_options()}
        identity["num_rows"] = len(self)
        # Fingerprints only sample a side index, or the tokens that separators are found in. Any
        # other index is hashed in full, or has a checksum that has been checked.
        if kind.needs_documents and view.boundaries != FromIndex(side_fingerprint=""):
            identity["document_lengths"] = f"{self.native.lengths_hash:016x}"
        return identity

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSource, (self.corpus, self.kind, self.length, self.pad_id, self.later_lengths)


def token_source(
    corpus: CorpusFront, length: int | Mapping[float, int], kind: RowKind
) -> TokenSource:
    """The rows of one kind and length that a corpus gives. Raises if it gives none."""
    view = view_of(corpus)
    pad_id = next(id_ for id_ in (kind.pad_id, view.pad_id, view.eos_id, 0) if id_ is not None)
    (_, first), *later = _lengths(length, kind).items()
    pad_id = arguments.integer("pad_id", pad_id, -(2**63))
    source = TokenSource(corpus, kind, first, pad_id, tuple(later))
    longest = source.at_length(max(source.lengths.values()))
    kind.check(view, longest.length, longest.native)
    return source


def _lengths(length: int | Mapping[float, int], kind: RowKind) -> dict[int, int]:
    given = arguments.by_tokens("length", length) if isinstance(length, Mapping) else {0: length}
    if 0 not in given:
        raise ValueError("a schedule of lengths must start at 0 tokens")
    if len(given) > 1 and not kind.shuffles_documents:
        raise ValueError(
            f"{kind.name} rows cannot change their length. For a schedule of lengths, take "
            "windows with shuffle_documents."
        )
    lengths = {at: arguments.integer("length", each, 1, MAX_LENGTH) for at, each in given.items()}
    arguments.check_rows_apart("length", lengths, lengths[0])
    return lengths
