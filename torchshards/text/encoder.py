"""Cleans, filters and tokenises the documents in chunks, and counts those that are left out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchshards.common.errors import DataError, warn
from torchshards.text.read.chunks import (
    OVERSIZED,
    TOO_LARGE,
    Chunk,
    Malformed,
    MissingField,
    Oversized,
    Repaired,
    is_oversized,
    not_a_document,
    oversized,
)
from torchshards.text.read.decoding import BUFFER_BYTES
from torchshards.text.read.options import MAX_DOCUMENT_BYTES, TextOptions
from torchshards.text.tokenizers.base import Encoded
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of, ids_to_add
from torchshards.tokens.corpus import as_ids
from torchshards.tokens.formats.base import WIDTHS, dtype_for

Bundle = list[Chunk]
COUNTS = ("skipped_empty", "skipped_short", "skipped_filtered", "skipped_malformed", "repaired")


def bundles(chunks: Iterable[Chunk]) -> Iterator[Bundle]:
    """Groups small chunks, so that each job for a worker is large enough to be worth sending.

    A task's saved progress counts bundles, so the same chunks must always give the same bundles.
    """
    held: Bundle = []
    size = 0
    try:
        for chunk in chunks:
            held.append(chunk)
            size += chunk.size + 256
            if size >= BUFFER_BYTES // 2:
                yield held
                held, size = [], 0
    except DataError:
        if held:  # These chunks may reach a document limit, which makes the error irrelevant.
            yield held
        raise
    if held:
        yield held


@dataclass
class Encoder:
    tokenizer: Tokenizer | None
    options: TextOptions
    dtype: str

    @classmethod
    def of(
        cls, tokenizer: Tokenizer | None, options: TextOptions, dtype: str | None = None
    ) -> "Encoder":
        if tokenizer is None:
            return cls(None, options, dtype or "uint32")
        ids_to_add(tokenizer, options.bos, options.eos)  # Refuses an unknown id before any work.
        needed = dtype_for(tokenizer.vocab_size - 1)
        if dtype is not None and WIDTHS[dtype] < WIDTHS[needed]:
            raise DataError(
                f"{tokenizer.name}: has ids up to {tokenizer.vocab_size - 1:,}, which do not fit "
                f"{dtype}. Leave dtype out, or use {needed}."
            )
        return cls(tokenizer, options, dtype or needed)

    def encode(self, bundle: Bundle, limit: int | None = None) -> tuple[Encoded, Counter[str]]:
        """Returns the documents and the counts. No record after the `limit`th document is read."""
        counts: Counter[str] = Counter()
        documents = self._documents(bundle, counts)
        if limit is None:
            return self._tokenise(list(documents), counts), counts
        kept: list[Any] = []
        while batch := [d for _, d in zip(range(limit - len(kept)), documents, strict=False)]:
            kept += self._tokenise(batch, counts).split()
        tokens, lengths = Encoded.join(kept)
        return Encoded(tokens.astype(self.dtype), lengths), counts

    def _documents(self, bundle: Bundle, counts: Counter[str]) -> Iterator[Any]:
        options = self.options
        needs_no_cleaning = self.tokenizer and not (
            options.collapse_whitespace or options.min_characters or options.filter
        )
        for chunk in bundle:
            missing, malformed, has_field = None, None, False
            # Readers let a document that is slightly too large through, so it is measured here.
            # A character takes at most four bytes, so a small chunk needs no measuring.
            is_large = chunk.size > MAX_DOCUMENT_BYTES // 4
            for number, value in chunk.records(options):
                if is_large and isinstance(value, str) and is_oversized(value):
                    value = OVERSIZED
                if needs_no_cleaning and type(value) is str and value and not value.isspace():
                    has_field = True
                    yield value
                    continue
                if isinstance(value, Oversized):
                    value = oversized(chunk.place.at(number), options)
                elif isinstance(value, MissingField):
                    missing = missing or (number, value)
                elif isinstance(value, Malformed):
                    malformed = malformed or (number, value)
                has_field = has_field or not isinstance(value, Malformed)
                if (document := self._clean(chunk, number, value, counts)) is not None:
                    yield document
            # on_error="skip" is for stray lines. A mistyped text_field must not skip a whole file.
            if missing and not has_field and chunk.first == 1:
                raise DataError(f"{chunk.place.at(missing[0])}: {missing[1].cause}.")
            is_start = chunk.first == 1 and not chunk.place.start_byte
            if malformed and not has_field and is_start and malformed[1] != TOO_LARGE:
                warn(
                    f"{chunk.place.at(malformed[0])}: {malformed[1].cause}, and no record near it "
                    "can be read either, so they are all skipped. Check the input and format=."
                )

    def _clean(self, chunk: Chunk, number: int, value: Any, counts: Counter[str]) -> Any:
        """Gives the record's text or ids, or None if the record is left out."""
        options = self.options
        if isinstance(value, str):
            if self.tokenizer is None:
                raise DataError(f"{chunk.place.at(number)}: holds text. Pass a tokenizer.")
            text = " ".join(value.split()) if options.collapse_whitespace else str(value)
            if not text or text.isspace():
                counts["skipped_empty"] += 1
            elif len(text) < options.min_characters:
                counts["skipped_short"] += 1
            elif options.filter and not options.filter(text):
                counts["skipped_filtered"] += 1
            else:
                counts["repaired"] += isinstance(value, Repaired)
                return text
            return None
        if value is not None and not isinstance(value, Malformed):
            value = self._check_ids(chunk, number, value)
        if isinstance(value, Malformed):
            if options.on_error == "raise":
                raise DataError(
                    f"{chunk.place.at(number)}: {value.cause}. To count such records and go on, "
                    'pass on_error="skip" (--on-error skip).'
                )
            counts["skipped_malformed"] += 1
        elif value is None or not len(value):
            counts["skipped_empty"] += 1
        else:
            return value
        return None

    def _check_ids(self, chunk: Chunk, number: int, value: Any) -> Any:
        # NumPy would pad every string in a list to the longest one, which can exhaust memory.
        if isinstance(value, list | tuple) and {str, bytes, list} & set(map(type, value)):
            return not_a_document(value)
        try:
            ids = as_ids(value, "")
        except (DataError, RecursionError):
            return not_a_document(value)
        if len(ids) and ids.max() >= self._id_limit():
            raise self._too_high(chunk.place.at(number), int(ids.max()))
        return ids

    def _id_limit(self) -> int:
        return self.tokenizer.vocab_size if self.tokenizer else 256 ** WIDTHS[self.dtype]

    def _too_high(self, where: str, highest: int) -> DataError:
        if self.tokenizer is None:
            return DataError(f"{where}: the id {highest} does not fit {self.dtype}. Use uint32.")
        return DataError(
            f"{where}: holds the id {highest}, but {self.tokenizer.name} has a vocab_size of "
            f"{self.tokenizer.vocab_size:,}. Pass the tokenizer that made the ids, or None."
        )

    def _tokenise(self, documents: list[Any], counts: Counter[str]) -> Encoded:
        texts = [document for document in documents if isinstance(document, str)]
        encoded = self._tokenise_texts(texts) if texts else Encoded.join([])
        if len(texts) < len(documents):  # Documents that are already ids get no BOS or EOS.
            from_text = iter(encoded.split())
            encoded = Encoded.join(next(from_text) if isinstance(d, str) else d for d in documents)
        keep = encoded.lengths >= max(1, self.options.min_tokens)
        counts["skipped_short"] += len(keep) - int(keep.sum())
        tokens, lengths = encoded.select(keep)
        return Encoded(tokens.astype(self.dtype, copy=False), lengths)

    def _tokenise_texts(self, texts: list[str]) -> Encoded:
        assert self.tokenizer is not None
        tokens, lengths = backend_of(self.tokenizer).encode_batch(texts)
        if (highest := int(tokens.max(initial=0))) >= self._id_limit():
            raise self._too_high(f"what {self.tokenizer.name} gave", highest)
        tokens = tokens.astype(self.dtype)
        before, after = ids_to_add(self.tokenizer, self.options.bos, self.options.eos)
        if before is not None:
            tokens, lengths = np.insert(tokens, np.cumsum(lengths) - lengths, before), lengths + 1
        if after is not None:
            tokens, lengths = np.insert(tokens, np.cumsum(lengths), after), lengths + 1
        return Encoded(tokens, lengths)
