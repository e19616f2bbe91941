"""Cleans, filters and tokenises the documents in chunks, and counts those that are left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError, warn
from torchshards.text import masking
from torchshards.text.chat import ChatTemplate
from torchshards.text.documents import Documents, Kept, Masked
from torchshards.text.read.chunks import (
    OVERSIZED,
    TOO_LARGE,
    Chunk,
    Malformed,
    MissingField,
    Oversized,
    Place,
    Repaired,
    WithFields,
    is_oversized,
    not_a_document,
    oversized,
)
from torchshards.text.read.decoding import BUFFER_BYTES
from torchshards.text.read.options import MAX_DOCUMENT_BYTES, TextOptions
from torchshards.text.tokenizers.base import Encoded
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of, ids_to_add
from torchshards.tokens.formats.base import WIDTHS, as_ids, dtype_for
from torchshards.tokens.formats.prepared_columns import Origin

Bundle = list[Chunk]
COUNTS = ("skipped_empty", "skipped_short", "skipped_filtered", "skipped_malformed", "repaired")
UNTRAINED = "skipped_nothing_to_train_on"  # It is counted too where there are loss masks.
_Record = tuple[Any, Origin, Kept | None]  # The first is the text, the ids or a Masked.
_Cleaned = str | NDArray[Any] | Masked | Malformed | None  # None was left out, and counted.
_NO_FIELDS: Mapping[str, Any] = {}
_NONE_KEPT = Kept({})


def bundles(chunks: Iterable[Chunk]) -> Iterator[Bundle]:
    """Groups small chunks, so that each job for a worker is large enough to be worth sending.

    A task's saved progress and a stream's state count bundles, and a stream's workers take them by
    turns. So the same chunks must always give the same bundles: never change the sizes here.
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


def warn_of_repairs(name: str, repaired: int) -> None:
    if repaired:
        warn(
            f"{name}: {repaired:,} documents held invalid Unicode, which is now U+FFFD. "
            'If the text is in a Windows encoding, pass encoding="cp1252" (--encoding cp1252).'
        )


@dataclass
class Encoder:
    tokenizer: Tokenizer | None
    options: TextOptions
    dtype: str
    template: ChatTemplate | None = None
    urls: dict[str, str] = field(default_factory=dict)  # as in Inputs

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

    def encode(self, bundle: Bundle, limit: int | None = None) -> tuple[Documents, Counter[str]]:
        """Returns the documents and the counts. No record after the `limit`th document is read."""
        counts: Counter[str] = Counter()
        records = self._records(bundle, counts)
        parts = [self._tokenise(list(islice(records, limit)), counts)]
        while limit and (batch := list(islice(records, limit - sum(map(len, parts))))):
            parts.append(self._tokenise(batch, counts))
        return Documents.join(parts) if parts[1:] else parts[0], counts

    def _records(self, bundle: Bundle, counts: Counter[str]) -> Iterator[_Record]:
        options = self.options
        needs_no_cleaning = self.tokenizer and not (
            options.collapse_whitespace
            or options.min_characters
            or options.filter
            or options.makes_masks
        )
        for chunk in bundle:
            missing, malformed, has_field = None, None, False
            # Readers let a document that is slightly too large through, so it is measured here.
            # A character takes at most four bytes, so a small chunk needs no measuring.
            is_large = chunk.size > MAX_DOCUMENT_BYTES // 4
            place = self._with_url(chunk.place)
            for index, (number, value) in enumerate(chunk.records(options)):
                fields, kept = _NO_FIELDS, _NONE_KEPT if options.keep else None
                if isinstance(value, WithFields):
                    fields = value.fields
                    if options.keep:
                        wanted = {name: fields[name] for name in options.keep if name in fields}
                        kept = Kept(wanted, value.names, value.types)
                    value = value.value
                if is_large and isinstance(value, str) and is_oversized(value):
                    value = OVERSIZED
                if needs_no_cleaning and type(value) is str and value and not value.isspace():
                    has_field = True
                    yield value, place.origin_of(number, index), kept
                    continue
                if isinstance(value, Oversized):
                    value = oversized(chunk.place.at(number), options)
                elif isinstance(value, MissingField):
                    missing = missing or (number, value)
                elif isinstance(value, Malformed):
                    malformed = malformed or (number, value)
                has_field = has_field or not isinstance(value, Malformed)
                if (document := self._clean(chunk, number, value, fields, counts)) is not None:
                    yield document, place.origin_of(number, index), kept
            # on_error="skip" is for stray lines. A mistyped text_field must not skip a whole file.
            if missing and not has_field and chunk.first == 1:
                raise DataError(f"{chunk.place.at(missing[0])}: {missing[1].message}.")
            is_start = chunk.first == 1 and not chunk.place.start_byte
            if malformed and not has_field and is_start and malformed[1] != TOO_LARGE:
                warn(
                    f"{chunk.place.at(malformed[0])}: {malformed[1].cause}, and no record near it "
                    "can be read either, so they are all skipped. Check the input and format=."
                )

    def _with_url(self, place: Place) -> Place:
        """A downloaded file's documents came from its URL, and not from the cache."""
        for path, url in self.urls.items():
            if place.name.startswith(path):
                origin = place.origin and (url, place.origin[1])
                return replace(place, name=url + place.name.removeprefix(path), origin=origin)
        return place

    def _clean(
        self, chunk: Chunk, number: int, value: Any, fields: Mapping[str, Any], counts: Counter[str]
    ) -> Any:
        """Gives the record's text, its ids or a Masked, or None if the record is left out."""
        if value is None:
            counts["skipped_empty"] += 1
            return None
        if isinstance(value, Malformed):
            document: _Cleaned = value
        elif self.template:
            document = self._cleaned_conversation(self.template, value, fields, counts)
        elif isinstance(value, str):
            self._check_text_is_expected(chunk, number)
            document = self._cleaned_text(value, fields, counts)
        else:
            document = self._cleaned_ids(chunk, number, value, fields, counts)
        if not isinstance(document, Malformed):
            return document
        if self.options.on_error == "raise":
            raise DataError(
                f"{chunk.place.at(number)}: {document.message}. To count such records and go on, "
                'pass on_error="skip" (--on-error skip).'
            )
        counts["skipped_malformed"] += 1
        return None

    def _cleaned_conversation(
        self, template: ChatTemplate, value: Any, fields: Mapping[str, Any], counts: Counter[str]
    ) -> _Cleaned:
        found = masking.of_conversation(template, value, fields, self.options)
        if not isinstance(found, tuple):
            counts["skipped_empty"] += found is None
            return found
        document, text = found
        if (highest := int(document.ids.max(initial=0))) >= self._id_limit():
            raise self._too_high("what the chat template gave", highest)
        return document if self._passes_filters(text, counts) else None

    def _check_text_is_expected(self, chunk: Chunk, number: int) -> None:
        if self.tokenizer is None:
            raise DataError(f"{chunk.place.at(number)}: holds text. Pass a tokenizer.")
        if self.options.mask_field:
            raise DataError(
                f"{chunk.place.at(number)}: holds text, but mask_field= goes with ids. "
                "Name those with text_field=."
            )

    def _cleaned_text(
        self, value: str, fields: Mapping[str, Any], counts: Counter[str]
    ) -> _Cleaned:
        options = self.options
        prompt = masking.prompt_of(fields, options.prompt_field) if options.prompt_field else ""
        if isinstance(prompt, Malformed):
            return prompt
        text = " ".join(value.split()) if options.collapse_whitespace else str(value)
        if not text or text.isspace():
            counts[UNTRAINED if prompt else "skipped_empty"] += 1
            return None
        if not self._passes_filters(prompt + text, counts):
            return None
        counts["repaired"] += isinstance(value, Repaired) or isinstance(prompt, Repaired)
        if options.prompt_field:
            alone = self._tokenise_texts([prompt], is_whole=False)
            return masking.after_prompt(alone.tokens, self._tokenise_texts([prompt + text]).tokens)
        return text

    def _passes_filters(self, text: str, counts: Counter[str]) -> bool:
        if len(text) < self.options.min_characters:
            counts["skipped_short"] += 1
        elif self.options.filter and not self.options.filter(text):
            counts["skipped_filtered"] += 1
        else:
            return True
        return False

    def _cleaned_ids(
        self, chunk: Chunk, number: int, value: Any, fields: Mapping[str, Any], counts: Counter[str]
    ) -> _Cleaned:
        if self.options.prompt_field:
            return Malformed(
                f"has no text after its prompt, but {value!r:.60}. For messages, use chat="
            )
        # NumPy would pad every string in a list to the longest one, which can exhaust memory.
        if isinstance(value, list | tuple) and {str, bytes, list} & set(map(type, value)):
            return not_a_document(value)
        try:
            ids = as_ids(value, "")
        except (DataError, RecursionError):
            return not_a_document(value)
        if not len(ids):
            counts["skipped_empty"] += 1
            return None
        if ids.max() >= self._id_limit():
            raise self._too_high(chunk.place.at(number), int(ids.max()))
        if self.options.bos and not (self.tokenizer and ids[0] == self.tokenizer.bos_id):
            raise DataError(
                f"{chunk.place.at(number)}: holds ids, which are taken as they are, so bos=True "
                "cannot add to them. Leave it out, or start each with the tokenizer's bos_id."
            )
        if self.options.filter or self.options.min_characters:
            warn(
                f"{chunk.place.name}: holds ids, which filter= and min_characters= do not apply "
                "to. Use min_tokens=, or prepare them all and call Corpus.select."
            )
        mask_field = self.options.mask_field
        return masking.with_stored_mask(ids, fields, mask_field) if mask_field else ids

    def _id_limit(self) -> int:
        return self.tokenizer.vocab_size if self.tokenizer else 256 ** WIDTHS[self.dtype]

    def _too_high(self, where: str, highest: int) -> DataError:
        if self.tokenizer is None:
            return DataError(f"{where}: the id {highest} does not fit {self.dtype}. Use uint32.")
        return DataError(
            f"{where}: holds the id {highest}, but {self.tokenizer.name} has a vocab_size of "
            f"{self.tokenizer.vocab_size:,}. Pass the tokenizer that made the ids, or None."
        )

    def _tokenise(self, records: list[_Record], counts: Counter[str]) -> Documents:
        values, flags = [record[0] for record in records], None
        if self.options.makes_masks:
            flags = np.concatenate([np.zeros(0, bool), *(value.flags for value in values)])
            values = [value.ids for value in values]
        texts = [value for value in values if isinstance(value, str)]
        encoded = self._tokenise_texts(texts) if texts else Encoded.join([])
        if len(texts) < len(values):  # Documents that are already ids get no BOS or EOS.
            from_text = iter(encoded.split())
            encoded = Encoded.join(next(from_text) if isinstance(v, str) else v for v in values)
        documents = Documents(
            Encoded(encoded.tokens.astype(self.dtype, copy=False), encoded.lengths),
            flags,
            [record[1] for record in records],
            [kept for _, _, kept in records if kept is not None],
        )
        keep = encoded.lengths >= max(1, self.options.min_tokens)
        counts["skipped_short"] += len(keep) - int(keep.sum())
        if flags is not None:
            is_trained = np.array([record[0].flags.any() for record in records], bool)
            counts[UNTRAINED] += int((keep & ~is_trained).sum())
            keep &= is_trained
        return documents.select(keep)

    def _tokenise_texts(self, texts: list[str], is_whole: bool = True) -> Encoded:
        """Only the text of a whole document gets an EOS."""
        assert self.tokenizer is not None
        backend, has_specials = backend_of(self.tokenizer), self.options.special_tokens
        tokens, lengths = (
            backend.encode_with_special_tokens(texts)
            if has_specials
            else backend.encode_batch(texts)
        )
        if (highest := int(tokens.max(initial=0))) >= self._id_limit():
            raise self._too_high(f"what {self.tokenizer.name} gave", highest)
        tokens = tokens.astype(self.dtype)
        before, after = ids_to_add(self.tokenizer, self.options.bos, self.options.eos and is_whole)
        for id_, is_last in ((before, False), (after, True)):
            if id_ is not None:
                places = np.cumsum(lengths) - (0 if is_last else lengths)
                lacks_it = np.ones(len(lengths), bool)
                if has_specials and len(tokens):  # The text may spell it already.
                    ends = tokens[np.minimum(places - is_last, len(tokens) - 1)]
                    lacks_it = (ends != id_) | (lengths == 0)
                tokens, lengths = np.insert(tokens, places[lacks_it], id_), lengths + lacks_it
        return Encoded(tokens, lengths)
