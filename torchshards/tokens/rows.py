"""Rows as torch Datasets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

from torchshards import _C
from torchshards.common import arguments
from torchshards.dataset import ArrayCut
from torchshards.tokens.fields import largest_id
from torchshards.tokens.row_kinds import RowSource, TokenSource

if TYPE_CHECKING:
    from torchshards.tokens.corpus import Corpus


class NativeDataset(Dataset[Any]):
    """Rows of one or more cuts. Tokens are int64 [length] tensors, and are read natively."""

    def __init__(self, cuts: Sequence[RowSource], size: int) -> None:
        self.length = cuts[0].length
        self._size = size
        self._array_cuts = [cut for cut in cuts if isinstance(cut, ArrayCut)]
        if not self._array_cuts:
            token_cuts = [cut for cut in cuts if isinstance(cut, TokenSource)]
            self._fetcher = _C.Fetcher(
                _C.Sources([cut.native for cut in token_cuts], list(map(largest_id, token_cuts)))
            )

    def _locate(self, numbers: list[int]) -> tuple[list[int], list[int]]:
        """The source and the row that each number stands for."""
        return [0] * len(numbers), numbers

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """One native read for a whole DataLoader batch."""
        numbers = [arguments.index("row", index, self._size) for index in indices]
        sources, rows = self._locate(numbers)
        if self._array_cuts:
            return [self._array_cuts[n].item(row) for n, row in zip(sources, rows, strict=True)]
        return list(torch.from_numpy(self._fetcher.fetch(sources, rows)).unbind())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._size))


class Rows(NativeDataset):
    """A picklable Dataset of int64 [length] tensors, and what a Loader reads.

    Get one from `Corpus.windows`, `Corpus.padded` or `Corpus.packed`.
    """

    def __init__(self, cut: TokenSource) -> None:
        super().__init__([cut], len(cut))
        self._cut = cut

    @property
    def corpus(self) -> Corpus:
        return self._cut.corpus

    @property
    def pad_id(self) -> int:
        return self._cut.pad_id

    @property
    def num_tokens(self) -> int:
        """The tokens in all rows, without padding."""
        return self._cut.native.num_tokens

    @property
    def fill(self) -> float:
        """The share of all rows that is tokens and not padding."""
        return self.num_tokens / (len(self) * self.length)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._cut,)

    def __repr__(self) -> str:
        return f"<Rows: {len(self):,} x {self.length:,}, {self._cut.kind}, {self.fill:.2%} full>"
