"""The public `Corpus`: immutable tokens, with the ends of their documents where those are known.

It checks arguments and makes tensors. The work is done by its `CorpusView`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.storage.cache.folder import Cache
from torchshards.storage.reading import AnyPath
from torchshards.tokens import columns
from torchshards.tokens.boundaries import FromSeparator
from torchshards.tokens.files import ReadOptions
from torchshards.tokens.formats import masks
from torchshards.tokens.formats.base import (
    Description,
    Details,
    LossMask,
    TokenFile,
    as_ids,
    dtype_for,
    with_details,
    with_loss_masks,
)
from torchshards.tokens.row_kinds import Packed, Padded, RowKind, windows
from torchshards.tokens.source import token_source
from torchshards.tokens.subsets import Head, Selected, Subset, Train, Validation
from torchshards.tokens.view import CorpusFront, CorpusView, view_of

if TYPE_CHECKING:
    import torch

    from torchshards.tokens.rows import Rows


class Corpus(CorpusFront):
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
        *,
        _view: CorpusView | None = None,
        _options: ReadOptions | None = None,
    ) -> None:
        # A subset brings its own view, so that the files are not opened again.
        super().__init__(
            _view
            or CorpusView.of_files(
                name,
                descriptions,
                eos_id,
                eos_first,
                cache or Cache.of(),
                vocab_size,
                _options or ReadOptions(),
            )
        )
        self._reopen = reopen  # It makes this corpus again, in the process that unpickles it.
        self._whole: Corpus | None = None  # the corpus as it was opened, if this is a view of it

    @property
    def fingerprint(self) -> str:
        """Identifies the content. Moving or copying the files does not change it."""
        return self._view.fingerprint

    @property
    def num_tokens(self) -> int:
        """All the tokens of this view, end-of-text ids included."""
        return self._view.num_tokens

    @property
    def num_documents(self) -> int | None:
        """None unless the files say. `len(document_lengths())` counts by reading them."""
        return self._view.known_num_documents

    @property
    def dtype(self) -> str:
        """How the tokens are stored, such as "uint16". The widest, if the files differ."""
        return self._view.shards.dtype

    @property
    def files(self) -> list[AnyPath]:
        """The token files, in order."""
        return list(self._view.shards.paths)

    @property
    def summary(self) -> dict[str, int]:
        """What `prepare` skipped or repaired, by reason. Empty for other tools' files."""
        return self._view.summary

    def tokens(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Tokens [start, stop) as int64, counted through all files."""
        native = self._view.native
        start, total = arguments.integer("start", start, None), native.num_tokens
        stop = total if stop is None else arguments.integer("stop", stop, None)
        if not 0 <= start <= stop <= total:
            raise IndexError(f"tokens {start:,} to {stop:,} are out of range: there are {total:,}")
        import torch

        return torch.from_numpy(native.tokens(start, stop - start).astype(np.int64))

    def document(self, number: int) -> torch.Tensor:
        """The document at place `number` of this view, as int64, with its end-of-text id."""
        indexed = self._view.indexed
        number = arguments.index("document", number, indexed.num_documents)
        return self.tokens(*indexed.document_starts(number, 1))

    def document_lengths(self) -> NDArray[np.int64]:
        """Every document's length in tokens."""
        return self._view.document_lengths()

    def document_numbers(self) -> NDArray[np.int64]:
        """Each document's number: its place in the corpus as it was opened, whatever the view."""
        return self._view.document_numbers()

    def column(self, name: str) -> Any:
        """A pyarrow array of metadata, with a value for each document, or null if it has none.

        Args:
            name: a field that `prepare` kept, a column of the files, or a field within one, such
                as "meta.score". "input_file" and "input_record" say where `prepare` read each.
        """
        if not isinstance(name, str):
            raise TypeError(f"column takes one name, not {name!r}")
        return columns.column(self._view, name)

    def find(
        self, sought: str | Sequence[int] | Any, *, tokenizer: Any = None
    ) -> NDArray[np.int64]:
        """The sorted numbers of the documents that hold some ids, or text however it was tokenised.

        Args:
            sought: a text, or a sequence of ids.
            tokenizer: the one that made the ids, to find text where none is stored with them.
        """
        from torchshards.tokens import search  # Opening a corpus needs no tokenizers.

        return search.find(self._view, sought, tokenizer)

    def windows(
        self,
        length: int | Mapping[float, int],
        *,
        across_files: bool = False,
        shuffle_documents: bool = False,
    ) -> Rows:
        """Rows of `length` tokens, which run across documents. N tokens give N // length rows.

        Args:
            length: with `shuffle_documents`, it may map the run's tokens so far to a length, as in
                {0: 2048, 9e9: 8192}.
            across_files: count the files as one, where each would leave its last tokens over.
            shuffle_documents: have a Loader put the documents of all files in a new order each
                epoch, and cut new rows from that. A saved run then resumes at any length.
        """
        kind = windows(across_files=across_files, shuffle_documents=shuffle_documents)
        return self._rows(length, kind)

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
        keep_eos: bool = True,
        prompt_within_row: bool = False,
    ) -> Rows:
        """A row of `length` tokens for each document, padded on the right.

        Args:
            pad_id: defaults to the corpus's own, then its end-of-text id, then 0.
            overflow: cut a long document short, or split it into rows.
            min_length: shorter documents give no row.
            trim_to_multiple: narrow each Loader batch to its longest row, rounded up to this.
            prompt_lengths: a number, or an inclusive range to draw from by (seed, epoch, row).
            min_completion: prompts are shortened to leave this many tokens to predict.
            mask_prompt: leave the prompt out of `targets` and `labels`.
            keep_eos: a document that is cut short still ends with its end-of-text id. That teaches
                an ending in mid-sentence, which False avoids.
            prompt_within_row: draw evenly from the prompt lengths that fit each row. By default, a
                draw that is too long is shortened, so short rows mostly get their longest prompt.
        """
        kind = Padded(
            pad_id=pad_id,
            overflow=overflow,
            min_length=min_length,
            trim_to_multiple=trim_to_multiple,
            prompt_lengths=prompt_lengths,
            min_completion=min_completion,
            mask_prompt=mask_prompt,
            keep_eos=keep_eos,
            prompt_within_row=prompt_within_row,
        )
        return self._rows(length, kind)

    def packed(
        self,
        length: int,
        *,
        pad_id: int | None = None,
        pad_to_multiple: int | None = None,
        max_documents: int | None = None,
    ) -> Rows:
        """Rows of `length` tokens, filled with whole documents. Only longer ones are split.

        Args:
            pad_id: as for `padded`.
            pad_to_multiple: pad each document to a multiple of this, within its own segment.
                Context parallelism needs twice its number of ranks.
            max_documents: the most documents in one row.
        """
        kind = Packed(pad_id=pad_id, pad_to_multiple=pad_to_multiple, max_documents=max_documents)
        return self._rows(length, kind)

    def select(self, which: Any) -> Corpus:
        """Some of the documents, as a corpus. No token is copied.

        Args:
            which: a boolean mask with a flag for each document, or positions in this view. Those
                may repeat, and give the order.
        """
        return subset_of(self, Selected.checked(which, self._view.indexed.num_documents))

    def head(self, documents: int) -> Corpus:
        """The first `documents` documents, or all if there are fewer. Nothing is copied."""
        count = arguments.integer("documents", documents, 1)
        return subset_of(self, Head(min(count, self._view.indexed.num_documents)))

    def split(self, validation: int | float, *, seed: int = 0) -> tuple[Corpus, Corpus]:
        """(train, validation), by document. Nothing is copied, and both keep the corpus's order.

        `validation` is a number of documents, or a fraction of them. With the same seed, a larger
        validation set contains every smaller one.
        """
        total = self._view.indexed.num_documents
        if isinstance(validation, float | np.floating):
            if not 0 < validation < 1:
                raise ValueError(f"a validation fraction lies between 0 and 1, not {validation}")
            count = max(1, round(float(validation) * total))
        else:
            count = arguments.integer("validation", validation, 1)
        if count >= total:
            raise ValueError(
                f"{self._view.name}: holding out {count:,} of {total:,} documents leaves no others"
            )
        seed = arguments.seed(seed)
        return subset_of(self, Train(count, seed)), subset_of(self, Validation(count, seed))

    def _rows(self, length: int | Mapping[float, int], kind: RowKind) -> Rows:
        source = token_source(self, length, kind)
        from torchshards.tokens.rows import Rows  # It imports torch, which opening does not need.

        return Rows(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._reopen, self._view.shards.fingerprints.stamp)

    def __repr__(self) -> str:
        count = None if self._view.shards.has_unread_indexes else self.num_documents
        documents = "" if count is None else f", {count:,} documents"
        return f"<Corpus {self._view.name}: {self.num_tokens:,} {self.dtype} tokens{documents}>"


def subset_of(corpus: Corpus, subset: Subset | Selected) -> Corpus:
    view = view_of(corpus).select(subset)
    if isinstance(subset, Selected):
        reopen = partial(Corpus.select, whole_of(corpus), _NumbersOf(view))
    else:
        reopen = partial(subset_of, corpus, subset)
    chosen = Corpus(view.name, view.descriptions, view.eos_id, view.eos_first, reopen, _view=view)
    vars(chosen).update(vars(corpus) | vars(chosen))  # It keeps attributes that the user has added.
    chosen._whole = whole_of(corpus)
    return chosen


def whole_of(corpus: Corpus) -> Corpus:
    return corpus._whole or corpus


@dataclass
class _NumbersOf:
    """Stands for a view's document numbers, which take memory only while it is being copied."""

    view: CorpusView

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.int64]:
        return self.view.document_numbers()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.view.document_numbers(),)


def reopened_with(corpus: Corpus, separator: FromSeparator) -> Corpus:
    """The files of a corpus that `open` gave, with their documents found by this separator."""
    without_index = {"use_index": False} if view_of(corpus).has_index else {}
    return corpus._reopen(eos_id=separator.eos_id, eos_first=separator.eos_first, **without_index)


def from_tokens(
    documents: Iterable[Sequence[int] | Any],
    *,
    eos_id: int | None = None,
    loss_masks: Iterable[Any] | None = None,
) -> Corpus:
    """A corpus in memory, from each document's ids, taken as given: no end-of-text id is added.

    Args:
        documents: lists, arrays or tensors of ids.
        eos_id: the id that ends them, if they have one. It is also the default for padding.
        loss_masks: for each document, a flag for each token, set if predicting that token counts in
            the loss. A document whose mask is None counts in full.
    """
    arrays = [as_ids(document, f"document {number}") for number, document in enumerate(documents)]
    tokens = np.concatenate(arrays) if arrays else np.zeros(0, np.uint32)
    ends = np.cumsum([len(array) for array in arrays], dtype=np.uint64)
    narrow = tokens.astype(dtype_for(tokens.max(initial=0)), copy=False)
    eos_id = arguments.token_id("eos_id", eos_id)
    if loss_masks is None:
        return in_memory(narrow, ends, eos_id=eos_id)
    flags = _flags_of(arrays, list(loss_masks))
    if untrained := sum(not each.any() for each in flags if len(each)):
        warn(f"{untrained:,} of the documents have nothing to train on: their masks are all false.")
    bits = np.packbits(np.concatenate([np.zeros(0, bool), *flags]), bitorder="little")
    return in_memory(narrow, ends, {"nothing_to_train_on": untrained}, bits, eos_id=eos_id)


def _flags_of(documents: list[NDArray[np.uint32]], given: list[Any]) -> list[NDArray[np.bool_]]:
    if len(given) != len(documents):
        raise DataError(f"there are {len(given):,} loss masks for {len(documents):,} documents")
    flags = []
    for number, (ids, mask) in enumerate(zip(documents, given, strict=True)):
        values = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
        if mask is not None and (fault := masks.misfit(values, ids, are_labels=False)):
            raise DataError(
                f"document {number}: its loss mask {fault}. Give a flag for each token."
            )
        flags.append(np.ones(len(ids), bool) if mask is None else values.astype(bool))
    return flags


def in_memory(
    tokens: NDArray[Any],
    ends: NDArray[np.uint64],
    summary: dict[str, int] | None = None,
    mask_bits: NDArray[np.uint8] | None = None,
    **known: Any,
) -> Corpus:
    """`known` holds fields of Description."""
    file = TokenFile(tokens, tokens.dtype.name, [len(tokens)], ends=ends)
    if mask_bits is not None:
        file = with_loss_masks(file, [LossMask(mask_bits, 1, [len(tokens)])])
    description = with_details(Description("memory", [file], **known), Details(summary or {}))
    reopen = partial(in_memory, tokens, ends, summary, mask_bits, **known)
    return Corpus("tokens in memory", [description], None, False, reopen)


def _restore(reopen: Callable[[], Corpus], stamp: str) -> Corpus:
    corpus = reopen()
    view = view_of(corpus)
    if view.shards.fingerprints.stamp != stamp:
        raise DataError(f"{view.name}: changed after it was first opened. Open it again.")
    return corpus
