"""The kinds of rows: a corpus as windows, padded documents or packed documents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.source import BatchOptions, CacheUse, Collation, RowReader, RowSource
from torchshards.tokens.collation import TokenCollation, token_row_reader

if TYPE_CHECKING:
    from torchshards.tokens.corpus import Corpus

MAX_LENGTH = 2**24
_UNUSED_SHARE_TO_WARN_OF = 0.01
# The options that decide which tokens a row number stands for.
IDENTIFYING_OPTIONS = ("across_files", "overflow", "min_length")
# Keys of an identity that the first release did not save. A state without them still loads.
LATER_KEYS = ("document_lengths",)


@dataclass(frozen=True, eq=False)
class TokenSource(RowSource):
    corpus: Corpus
    kind: str
    length: int
    pad_id: int
    options: dict[str, Any]

    def __len__(self) -> int:
        return self.native.size

    @property
    def name(self) -> str:
        return self.corpus._name

    @property
    def stored_tokens(self) -> int:
        return self.corpus.num_tokens

    @cached_property
    def native(self) -> _C.Rows:
        if self.kind == "windows":
            return self._over(self.corpus._native)
        return self._over(self.corpus._checked_index())

    def tokens_in(self, rows: int) -> int:
        """Without padding. Exact for windows and for whole epochs; else from the mean row."""
        return rows * self.native.num_tokens // len(self)

    @property
    def token_bytes(self) -> int:
        return self.corpus._native.width

    @property
    def largest_id(self) -> int:
        """That the corpus may hold. Some writers number their special tokens past `vocab_size`."""
        corpus = self.corpus
        if not corpus.vocab_size:
            return arguments.MAX_TOKEN_ID
        largest = max(corpus.vocab_size - 1, corpus.eos_id or 0, corpus.pad_id or 0)
        return min(arguments.MAX_TOKEN_ID, largest)

    @property
    def is_trimmed(self) -> bool:
        return bool(self.options.get("trim_to_multiple"))

    @property
    def fetch_ahead_bytes(self) -> int:
        return self.corpus._shards.fetch_ahead_bytes

    @property
    def cache_use(self) -> CacheUse | None:
        shards = self.corpus._shards
        if not shards.fetched_bytes:
            return None
        remark = "packed rows need 65,536 documents at a time" if self.kind == "packed" else ""
        return CacheUse(shards, shards.fetched_bytes, shards.cache.limit, remark)

    def check_boundaries(self) -> None:
        self.corpus._check_boundaries()

    def with_boundaries(self, *, from_index: bool) -> _C.Rows:
        """The same rows, able to tell where documents start.

        Windows do that by looking for separators, unless there is an index or one is asked for.
        """
        if self.kind == "windows" and (from_index or self.corpus._shards.has_unread_indexes):
            return self._over(self.corpus._indexed)
        return self.native

    def doubt_about_mixing(self, sources: Sequence[TokenSource]) -> str | None:
        if len(sizes := {source.corpus.vocab_size for source in sources} - {None}) > 1:
            return f"the sources of this Mix have different vocabularies, of sizes {sizes}."
        if len(ids := {source.corpus.eos_id for source in sources} - {None}) > 1:
            return (
                f"the sources of this Mix part documents with the ids {ids}. "
                "Is the tokenizer the same?"
            )
        return None

    def collation(self, sources: Sequence[TokenSource], options: BatchOptions) -> Collation:
        return TokenCollation(sources, options)

    def row_reader(self, sources: Sequence[TokenSource]) -> RowReader:
        return token_row_reader(sources)

    @cached_property
    def blocks(self) -> _C.Blocks:
        return self.native.blocks()

    def identity(self) -> dict[str, Any]:
        """What a saved position depends on: enough to make these rows again from the files."""
        corpus = self.corpus
        uses_documents = self.kind != "windows" or corpus._subsets
        return {
            "num_tokens": corpus.num_tokens,
            "fingerprint": corpus._shards.fingerprint,
            **({"boundaries": corpus._boundaries()} if uses_documents else {}),
            **({"subsets": corpus._subsets} if corpus._subsets else {}),
            "kind": self.kind,
            "length": self.length,
            **{key: self.options[key] for key in IDENTIFYING_OPTIONS if key in self.options},
            "num_rows": len(self),
            **self._lengths_identity(),
        }

    def _lengths_identity(self) -> dict[str, str]:
        """The fingerprint only samples a side index, or the tokens that separators are found in.

        Any other index is hashed in full, or has a checksum that has been checked.
        """
        if self.kind == "windows" or self.corpus._boundaries() == "index":
            return {}
        return {"document_lengths": f"{self.native.lengths_hash:016x}"}

    def _over(self, corpus: _C.Corpus) -> _C.Rows:
        options = self.options
        if self.kind == "windows":
            return _C.windows(corpus, self.length, self.pad_id, options["across_files"])
        if self.kind == "packed":
            return _C.packed(corpus, self.length, self.pad_id)
        return _C.padded(
            corpus,
            self.length,
            self.pad_id,
            options["overflow"] == "split",
            options["min_length"],
            options["trim_to_multiple"] or 0,
            _C.Prompt(*options["prompt"]),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSource, (self.corpus, self.kind, self.length, self.pad_id, self.options)


def windows(corpus: Corpus, length: int, *, across_files: bool = False) -> TokenSource:
    options = {"across_files": arguments.flag("across_files", across_files)}
    source = TokenSource(corpus, "windows", *_check_shape(corpus, length, None), options)
    length = source.length
    joining_helps = not across_files and corpus.num_tokens // length > len(source)
    way_out = "Use a shorter length" + (", or across_files=True." if joining_helps else ".")
    if not len(source):
        raise DataError(
            f"{corpus._name}: no file holds a window of {length:,} tokens "
            f"({corpus.num_tokens:,} in all). {way_out}"
        )
    unused = corpus.num_tokens - source.native.num_tokens
    if unused > _UNUSED_SHARE_TO_WARN_OF * corpus.num_tokens:
        warn(
            f"{corpus._name}: windows of {length:,} leave {unused:,} tokens "
            f"({unused / corpus.num_tokens:.1%}) unused at the ends of files. {way_out}"
        )
    return source


def padded(
    corpus: Corpus,
    length: int,
    *,
    pad_id: int | None = None,
    overflow: str = "truncate",
    min_length: int = 0,
    trim_to_multiple: int | None = None,
    prompt_lengths: int | tuple[int, int] = 0,
    min_completion: int = 1,
    mask_prompt: bool = False,
) -> TokenSource:
    if trim_to_multiple is not None:
        trim_to_multiple = arguments.integer("trim_to_multiple", trim_to_multiple, 1, MAX_LENGTH)
    options = {
        "overflow": arguments.choice("overflow", overflow, ("truncate", "split")),
        "min_length": arguments.integer("min_length", min_length),
        "trim_to_multiple": trim_to_multiple,
        "prompt": _check_prompt(
            prompt_lengths, min_completion, arguments.flag("mask_prompt", mask_prompt)
        ),
    }
    source = TokenSource(corpus, "padded", *_check_shape(corpus, length, pad_id), options)
    if not len(source):
        raise DataError(
            f"{corpus._name}: has no document of min_length={min_length:,} tokens or more. "
            "Lower it, or check the data."
        )
    return source


def packed(corpus: Corpus, length: int, *, pad_id: int | None = None) -> TokenSource:
    source = TokenSource(corpus, "packed", *_check_shape(corpus, length, pad_id), {})
    if not len(source):
        raise DataError(f"{corpus._name}: holds no tokens to pack. Check the data.")
    return source


KINDS: dict[str, Any] = {"windows": windows, "padded": padded, "packed": packed}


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
    return shortest, longest, min_completion, masked
