"""Rows: a corpus cut into windows, padded documents or packed documents."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

from torchshards import _C, arguments
from torchshards.errors import DataError, warn

if TYPE_CHECKING:
    from torchshards.corpus import Corpus

MAX_LENGTH = 2**24
_UNUSED_SHARE_TO_WARN_OF = 0.01


class Rows(Dataset[torch.Tensor]):
    """A picklable Dataset of int64 [length] tensors, and what a Loader reads.

    Get one from `Corpus.windows`, `Corpus.padded` or `Corpus.packed`.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        pad_id: int,
        cut: Callable[[], _C.Rows],
        identity: dict[str, Any],
        trims: bool = False,
    ) -> None:
        self.corpus = corpus
        self.length = length
        self.pad_id = pad_id
        self._cut = cut
        self._identity = identity  # what decides which tokens a row number stands for
        self._trims = trims
        self._native = cut()
        self._fetcher = _C.Fetcher(self._native)

    @property
    def num_tokens(self) -> int:
        """The tokens in all rows, without padding."""
        return self._native.num_tokens

    @property
    def fill(self) -> float:
        """The share of all rows that is tokens and not padding."""
        return self.num_tokens / (len(self) * self.length)

    def __len__(self) -> int:
        return self._native.size

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self._fetcher.fetch([arguments.index("row", index, len(self))])[0])

    def __getitems__(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """One native read for a whole DataLoader batch."""
        size = len(self)
        numbers = [arguments.index("row", index, size) for index in indices]
        return list(torch.from_numpy(self._fetcher.fetch(numbers)).unbind())

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(len(self)))

    def _with_index(self) -> _C.Rows:
        """The same rows over an indexed corpus. Only windows can be without one."""
        if self._identity["kind"] != "windows":
            return self._native
        across_files = self._identity["across_files"]
        return _C.windows(self.corpus._indexed, self.length, self.pad_id, across_files)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.corpus, self.length, self.pad_id, self._cut, self._identity, self._trims)

    def __repr__(self) -> str:
        kind = self._identity["kind"]
        return f"<Rows: {len(self):,} x {self.length:,}, {kind}, {self.fill:.2%} full>"


def windows(corpus: Corpus, length: int, across_files: bool) -> Rows:
    length, pad_id = _check_shape(corpus, length, None)
    cut = partial(_cut_windows, corpus, length, pad_id, bool(across_files))
    rows = Rows(
        corpus, length, pad_id, cut, {"kind": "windows", "across_files": bool(across_files)}
    )
    joining_helps = not across_files and corpus.num_tokens // length > len(rows)
    way_out = "Use a shorter length" + (", or across_files=True." if joining_helps else ".")
    if not len(rows):
        raise DataError(
            f"{corpus._name}: no file holds a window of {length:,} tokens "
            f"({corpus.num_tokens:,} in all). {way_out}"
        )
    unused = corpus.num_tokens - rows.num_tokens
    if unused > _UNUSED_SHARE_TO_WARN_OF * corpus.num_tokens:
        warn(
            f"{corpus._name}: windows of {length:,} leave {unused:,} tokens "
            f"({unused / corpus.num_tokens:.1%}) unused at the ends of files. {way_out}"
        )
    return rows


def padded(
    corpus: Corpus,
    length: int,
    pad_id: int | None,
    overflow: str,
    min_length: int,
    trim_to_multiple: int | None,
    prompt_lengths: int | tuple[int, int],
    min_completion: int,
    mask_prompt: bool,
) -> Rows:
    length, pad_id = _check_shape(corpus, length, pad_id)
    split = arguments.choice("overflow", overflow, ("truncate", "split")) == "split"
    min_length = arguments.integer("min_length", min_length)
    trim = 0
    if trim_to_multiple is not None:
        trim = arguments.integer("trim_to_multiple", trim_to_multiple, 1, MAX_LENGTH)
    prompt = _check_prompt(prompt_lengths, min_completion, mask_prompt)
    cut = partial(_cut_padded, corpus, length, pad_id, split, min_length, trim, prompt)
    identity = {
        "kind": "padded",
        "boundaries": corpus._boundaries(),
        "overflow": overflow,
        "min_length": min_length,
    }
    rows = Rows(corpus, length, pad_id, cut, identity, trims=bool(trim))
    if not len(rows):
        raise DataError(
            f"{corpus._name}: has no document of min_length={min_length:,} tokens or more. "
            "Lower it, or check the data."
        )
    return rows


def packed(corpus: Corpus, length: int, pad_id: int | None) -> Rows:
    length, pad_id = _check_shape(corpus, length, pad_id)
    identity = {"kind": "packed", "boundaries": corpus._boundaries()}
    if not corpus.num_tokens:
        raise DataError(f"{corpus._name}: holds no tokens to pack. Check the data.")
    return Rows(corpus, length, pad_id, partial(_cut_packed, corpus, length, pad_id), identity)


def _check_shape(corpus: Corpus, length: int, pad_id: int | None) -> tuple[int, int]:
    if pad_id is None:
        pad_id = next(known for known in (corpus.pad_id, corpus.eos_id, 0) if known is not None)
    return (
        arguments.integer("length", length, 1, MAX_LENGTH),
        arguments.integer("pad_id", pad_id, -(2**63)),
    )


def _check_prompt(lengths: Any, min_completion: int, masked: bool) -> tuple[int, int, int, bool]:
    bounds = lengths if isinstance(lengths, tuple | list) else (lengths, lengths)
    if len(bounds) != 2:
        raise ValueError(f"prompt_lengths must be a number or (shortest, longest), not {lengths}")
    shortest = arguments.integer("prompt_lengths", bounds[0], 0, MAX_LENGTH)
    longest = arguments.integer("the longest of prompt_lengths", bounds[1], shortest, MAX_LENGTH)
    if masked and not longest:
        raise ValueError("mask_prompt=True needs prompt_lengths=")
    min_completion = arguments.integer("min_completion", min_completion, 1, MAX_LENGTH)
    return shortest, longest, min_completion, bool(masked)


# Module-level, so that a pickle can name them.


def _cut_windows(corpus: Corpus, length: int, pad_id: int, across_files: bool) -> _C.Rows:
    return _C.windows(corpus._native, length, pad_id, across_files)


def _cut_padded(
    corpus: Corpus,
    length: int,
    pad_id: int,
    split: bool,
    min_length: int,
    trim: int,
    prompt: tuple[int, int, int, bool],
) -> _C.Rows:
    return _C.padded(corpus._indexed, length, pad_id, split, min_length, trim, _C.Prompt(*prompt))


def _cut_packed(corpus: Corpus, length: int, pad_id: int) -> _C.Rows:
    return _C.packed(corpus._indexed, length, pad_id)
