"""A corpus: immutable tokens, with the ends of their documents where those are known."""

from __future__ import annotations

import copy
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from torchshards import _C, arguments, cuts, formats
from torchshards.errors import DataError, warn
from torchshards.formats.base import WIDTHS, Description, Hints, TokenFile, dtype_for
from torchshards.shards import open_shards
from torchshards.storage import paths

if TYPE_CHECKING:
    import torch

    from torchshards.rows import Rows


class Corpus:
    """Tokens in files or in memory. Get one from `open`, `prepare` or `from_tokens`.

    Attributes:
        eos_id, pad_id, vocab_size, tokenizer_name: None where they are not known.
        fingerprint: identifies the content. Moving or copying the files does not change it.
    """

    def __init__(
        self,
        name: str,
        descriptions: list[Description],
        eos_id: int | None,
        eos_first: bool,
        reopen: Callable[..., Corpus],
    ) -> None:
        self.eos_id: int | None = _agreed(name, "eos_id", descriptions, eos_id)
        self.pad_id: int | None = _agreed(name, "pad_id", descriptions)
        self.vocab_size: int | None = _agreed(name, "vocab_size", descriptions)
        self.tokenizer_name: str | None = descriptions[0].tokenizer
        if len({description.tokenizer for description in descriptions} - {None}) > 1:
            warn(f"{name}: these corpora name different tokenizers. Check that their ids agree.")
        self._name = name
        self._descriptions = descriptions
        self._files = [file for description in descriptions for file in description.files]
        self._eos_first = eos_first
        self._reopen = reopen
        self._separator_was_sought = False
        shards, self.fingerprint = open_shards(self._files)
        self._files_fingerprint = self.fingerprint
        self._subsets: list[list[Any]] = []  # the calls of `_subset` that led here
        self._native = _C.Corpus(shards, self.eos_id, eos_first)

    @property
    def num_tokens(self) -> int:
        return self._native.num_tokens

    @property
    def num_documents(self) -> int | None:
        """None unless the files say. `len(document_lengths())` counts by reading them."""
        if self._native.has_index:
            return self._native.num_documents
        stated = [description.stated_documents for description in self._descriptions]
        return None if None in stated else sum(filter(None, stated))

    @property
    def dtype(self) -> str:
        """How the tokens are stored: "uint16" or "uint32"."""
        return f"uint{8 * self._native.width}"

    @property
    def files(self) -> list[Path]:
        """The token files, in order."""
        return [file.source for file in self._files if isinstance(file.source, Path)]

    @property
    def summary(self) -> dict[str, int]:
        """What `prepare` skipped or repaired, by reason. Empty for other tools' files."""
        counts: Counter[str] = Counter()
        for description in self._descriptions:
            counts.update(description.summary)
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
        count = self._indexed.num_documents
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
        recipe = f"{self.fingerprint} {self._boundaries()} {which} {count} {seed}"
        subset.fingerprint = hashlib.sha256(recipe.encode()).hexdigest()[:32]
        return subset

    def _boundaries(self) -> str:
        """Where document boundaries come from. Raises if from nowhere."""
        if all(file.ends is not None for file in self._files):
            return "index"
        if self.eos_id is None:
            raise DataError(
                f"{self._name}: has no document index, so where documents end is not known. "
                "Pass eos_id= to ts.open (50256 for GPT-2), and eos_first=True if that id comes "
                "before each document."
            )
        return f"{'before' if self._eos_first else 'after'} {self.eos_id}"

    @cached_property
    def _indexed(self) -> _C.Corpus:
        """The native corpus with an index. Files that have none are read once, in full."""
        self._check_boundaries()
        return self._native.indexed()

    def _check_boundaries(self) -> None:
        if self._boundaries() != "index" and not self._separator_was_sought:
            self._separator_was_sought = True
            sample = self._native.tokens(0, min(self._native.num_tokens, 1 << 21))
            if not any(file.ends is not None for file in self._files) and self.eos_id not in sample:
                warn(
                    f"{self._name}: eos_id={self.eos_id} is not among its first {len(sample):,} "
                    "tokens. Is it the right id?"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._reopen, self.fingerprint)

    def __repr__(self) -> str:
        documents = "" if self.num_documents is None else f", {self.num_documents:,} documents"
        return f"<Corpus {self._name}: {self.num_tokens:,} {self.dtype} tokens{documents}>"


def open(
    path: paths.PathLike | Iterable[paths.PathLike],
    *,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    eos_first: bool = False,
    metadata: paths.PathLike | None = None,
) -> Corpus:
    """Opens token files in place: a folder, file, prefix or glob, or a list of those.

    The other arguments say what the files do not, and must agree with what they do say.

    Args:
        dtype: "uint16" (the default) or "uint32", for files with no header.
        eos_id: the id that parts documents.
        eos_first: that id comes before each document instead of after it.
        metadata: the path of a single file's JSON sidecar.
    """
    sources = [os.fsdecode(p) for p in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not sources or not all(sources):
        raise ValueError("ts.open needs a path, and was given an empty one or an empty list")
    hints = Hints(
        None if dtype is None else dtype_name(dtype),
        None if metadata is None else paths.absolute(metadata),
    )
    eos_id = arguments.token_id("eos_id", eos_id)
    found = [formats.describe(source, hints) for source in sources]
    descriptions = [description for group in found for description in group]
    for file in (file for description in descriptions for file in description.files):
        if hints.dtype not in (None, file.dtype):
            raise DataError(f"{file.source}: holds {file.dtype}, not {hints.dtype}. Drop dtype=.")
        if file.ends is None and eos_id is not None and eos_id >= 256 ** WIDTHS[file.dtype]:
            raise DataError(
                f"{file.source}: is read as {file.dtype}, which cannot hold eos_id={eos_id}. "
                'Check the id, or pass dtype="uint32".'
            )
    if eos_first and any(description.eos_id is not None for description in descriptions):
        raise DataError(f"{sources[0]}: says itself where its documents end. Drop eos_first=.")
    if suspicion := next(filter(None, (d.suspicion for d in descriptions)), None):
        warn(suspicion)

    pinned = [
        pin for source, group in zip(sources, found, strict=True) for pin in _pin(source, group)
    ]
    reopen = partial(
        open, pinned, dtype=dtype, eos_id=eos_id, eos_first=eos_first, metadata=hints.metadata
    )
    name = sources[0] + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
    return Corpus(name, descriptions, eos_id, bool(eos_first), reopen)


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


def _as_rows(cut: cuts.Cut) -> Rows:
    from torchshards.rows import Rows  # only now, since it imports torch

    return Rows(cut)


def dtype_name(dtype: Any) -> str:
    try:
        resolved = np.dtype(str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype)
        name = resolved.name if resolved.isnative else resolved.str
    except TypeError:
        name = str(dtype)
    return arguments.choice("dtype", name, WIDTHS)


def _pin(source: str, descriptions: list[Description]) -> list[str]:
    """Paths that mean the same files in another process, after a chdir or a rebuild."""
    if all(description.stable_path for description in descriptions):
        return [str(description.stable_path) for description in descriptions]
    is_glob = paths.is_pattern(source) and not paths.absolute(source).exists()
    return [paths.absolute_pattern(source) if is_glob else str(paths.absolute(source))]


def _agreed(name: str, key: str, descriptions: list[Description], given: int | None = None) -> Any:
    values = {given, *(getattr(description, key) for description in descriptions)} - {None}
    if len(values) > 1:
        way_out = f"Drop {key}=" if given is not None else "Open one tokenizer's files at a time"
        raise DataError(f"{name}: has conflicting values of {key}: {values}. {way_out}.")
    return values.pop() if values else None


def _restore(reopen: Callable[[], Corpus], fingerprint: str) -> Corpus:
    corpus = reopen()
    if corpus.fingerprint != fingerprint:
        raise DataError(f"{corpus._name}: changed after it was first opened. Open it again.")
    return corpus
