"""Rows of tokens as a torch Dataset."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchshards.dataset import SourceDataset
from torchshards.tokens.row_kinds import TokenSource

if TYPE_CHECKING:
    from torchshards.tokens.corpus import Corpus


class Rows(SourceDataset[Any]):
    """A picklable Dataset of int64 [length] tensors, and what a Loader reads.

    Get one from `Corpus.windows`, `Corpus.padded` or `Corpus.packed`.
    """

    _source: TokenSource

    def __init__(self, cut: TokenSource) -> None:
        super().__init__(cut)

    @property
    def corpus(self) -> Corpus:
        return self._source.corpus

    @property
    def pad_id(self) -> int:
        return self._source.pad_id

    @property
    def num_tokens(self) -> int:
        """The tokens in all rows, without padding."""
        return self._source.native.num_tokens

    @property
    def fill(self) -> float:
        """The share of all rows that is tokens and not padding."""
        return self.num_tokens / (len(self) * self.length)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._source,)

    def __repr__(self) -> str:
        return f"<Rows: {len(self):,} x {self.length:,}, {self._source.kind}, {self.fill:.2%} full>"
