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
from torchshards.source import BatchOptions, CacheUse, Collation, LocalUse, RowReader, RowSource
from torchshards.tokens.collation import TokenCollation, token_row_reader
from torchshards.tokens.row_kinds import MAX_LENGTH, RowKind
from torchshards.tokens.view import CorpusFront, CorpusView, view_of

# Keys of an identity that the first release did not save. A state without them still loads.
LATER_KEYS = ("document_lengths",)
# This key may change within a run, since loss masks move no row.
HAS_MASKS = "loss_masks"
# How many blocks of each file went into SAMPLED_KEYS, if not the usual number. It may change too.
PROBES, SAMPLED_KEYS = "probes", ("fingerprint", "boundaries")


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
        return self.kind.native_rows(self.view, self.length, self.pad_id)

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
            shards.files.piece_bytes,
            self.kind.cache_remark,
        )

    @property
    def local_use(self) -> LocalUse | None:
        view, shards = self.view, self.view.shards
        if not shards.local_bytes:
            return None
        is_reordered = not view.native.is_in_stored_order
        used_share = min(1, self.native.num_tokens / max(1, view.whole.num_tokens))
        return LocalUse(
            shards, shards.local_bytes, used_share, is_reordered, shards.files.are_all_hinted
        )

    def check_boundaries(self) -> None:
        self.view.check_boundaries()

    def with_boundaries(self, *, from_index: bool) -> _C.Rows:
        """The same rows, able to tell where documents start.

        Windows do that by looking for separators, unless there is an index or one is asked for.
        """
        is_unread = self.view.shards.has_unread_indexes and not self.shuffles_documents
        if not self.kind.needs_documents and (from_index or is_unread):
            return self.kind.native_rows(self.view, self.length, self.pad_id, with_index=True)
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

    @property
    def sampled_files(self) -> int:
        return len(self.view.shards.counts)

    def identity(self) -> dict[str, Any]:
        return self._identity(None)

    def identity_among(self, files_in_run: int) -> dict[str, Any]:
        return self._identity(self.view.shards.fingerprints.probes_among(files_in_run))

    def identity_like(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return self._identity(saved.get(PROBES))

    def take_local_samples(self, files_in_run: int) -> None:
        shards = self.view.shards
        if shards.are_local and shards.paths:
            probes = shards.fingerprints.probes_among(files_in_run)
            shards.fingerprints.of_tokens(probes)
            if self._depends_on_documents:
                self.view.boundaries_sampled_with(probes)

    @property
    def _depends_on_documents(self) -> bool:
        return self.kind.needs_documents or self.shuffles_documents or bool(self.view.subsets)

    def _identity(self, probes: int | None) -> dict[str, Any]:
        """Enough to make these rows again from the files, which `torchshards show` does."""
        view, kind, fingerprints = self.view, self.kind, self.view.shards.fingerprints
        identity: dict[str, Any] = {
            "num_tokens": view.num_tokens,
            "fingerprint": fingerprints.of_tokens(probes),
        }
        if probes is not None:
            identity[PROBES] = probes
        if self._depends_on_documents:
            identity["boundaries"] = view.boundaries_sampled_with(probes).to_stored()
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
        if kind.needs_documents and (fingerprints.side_indexes or not view.has_index):
            identity["document_lengths"] = f"{self.native.lengths_hash:016x}"
        return identity

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSource, (self.corpus, self.kind, self.length, self.pad_id, self.later_lengths)


def differences_between(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """In words, how two identities differ in what decides their rows."""
    names = {
        "fingerprint": "the content's fingerprint",
        "document_lengths": "the hash of the documents' lengths",
    }
    saved, wanted = (
        {"keep_eos": True, **each} for each in (saved, wanted)
    )  # Only False is stored.
    return [
        f"{names.get(key, key)} was {saved.get(key)} and is now {wanted.get(key)}"
        for key in dict.fromkeys([*wanted, *saved])
        if saved.get(key) != wanted.get(key)
        and (key in saved or key not in LATER_KEYS)
        and key != HAS_MASKS
    ]


def has_files_of(view: CorpusView, identity: Mapping[str, Any]) -> bool:
    """Whether a saved source was of the files of this view."""
    return bool(view.shards.fingerprints.of_tokens(identity.get(PROBES)) == identity["fingerprint"])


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
