"""Tokenizers in the tokenizer.json format, run by `tokenizers` 0.x or 1.x."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from torchshards.common import fingerprint
from torchshards.common.errors import DataError
from torchshards.text.tokenizers import config as configs
from torchshards.text.tokenizers import files, hub, special
from torchshards.text.tokenizers.base import Correction, Encoded, check_ids_can_be_listed
from torchshards.text.tokenizers.definition import Definition
from torchshards.text.tokenizers.fast import AcceleratedBackend, Encode, accelerate, is_failure
from torchshards.text.tokenizers.pieces import pieces_of
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of, set_special_ids

_MATCHING_FLAGS = ("lstrip", "rstrip", "single_word")


class HuggingFaceBackend(AcceleratedBackend):
    kind = "huggingface"

    def __init__(
        self,
        name: str,
        data: bytes,
        by_config: Correction | None = None,
        parsed: Definition | None = None,
    ) -> None:
        """Keeps the definition. The tokenizers library loads it at first use.

        Args:
            data: the bytes of a tokenizer.json, including any changes that its config made.
            by_config: what those changes corrected, if they left ordinary text as it was.
            parsed: `data`, if the caller has already parsed it.
        """
        parsed = parsed or Definition(name, data)
        self.name, self.data, self.ids = name, data, parsed.ids
        self._by_config = by_config
        self._specials_in_model = parsed.specials_in_model()
        self._is_unigram = parsed.is_unigram
        self._states_model_type = "type" in parsed.settings["model"]

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFaceBackend, (self.name, self.data, self._by_config)

    def _for_decoding(self) -> Definition:
        """The definition without truncation, padding or dropout, which would alter documents."""
        parsed = Definition(self.name, self.data)
        parsed.settings |= {"truncation": None, "padding": None}
        if parsed.settings["model"].get("dropout"):
            parsed.settings["model"]["dropout"] = None
        return parsed

    def _for_encoding(self) -> Definition:
        """Like `_for_decoding`, but text that spells a special token cannot give its id."""
        parsed = self._for_decoding()
        if self._spellable_specials:
            parsed.hide(self._spellable_specials)
            parsed.settings["post_processor"] = None
        return parsed

    @cached_property
    def _spellable_specials(self) -> list[str]:
        """The special tokens that the model itself makes out of text that spells them."""
        if self._is_unigram:
            return self._specials_in_model
        # Most pre-tokenizers break such text up before the model sees it, so each one is tried.
        return list(filter(self._can_be_spelled, self._specials_in_model))

    def _can_be_spelled(self, token: str) -> bool:
        texts = [token, f"a {token} b", f"a{token}b", f"1\n{token}\n1"]
        try:
            return self.ids[token] in _encode(self._decoder, texts).tokens
        except DataError:
            raise
        except Exception:  # A vocabulary with no UNK fails on any word that it lacks.
            return False

    @cached_property
    def _encoder(self) -> Any:
        return self._load(self._for_encoding())

    @cached_property
    def _decoder(self) -> Any:
        return self._load(self._for_decoding())

    def _load(self, definition: Definition, specials_are_text: bool = True) -> Any:
        import tokenizers

        try:
            loaded: Any = tokenizers.Tokenizer.from_str(definition.to_bytes().decode())
            if hasattr(loaded, "compile"):  # Only tokenizers 1.x has this.
                return loaded.compile()
        except BaseException as error:  # tokenizers 0.x raises plain Exception, or panics.
            if not is_failure(error):
                raise
            raise DataError(
                f"{self.name}: tokenizers {tokenizers.__version__} cannot load it ({error}). "
                "Check the file, or upgrade tokenizers."
            ) from None
        loaded.encode_special_tokens = specials_are_text
        return loaded

    def reference_encode(self, texts: Sequence[str]) -> Encoded:
        return self._encode_with(self._encoder, texts)

    def _encode_with(
        self, loaded: Any, texts: Sequence[str], specials_are_text: bool = True
    ) -> Encoded:
        try:
            return _encode(loaded, texts, specials_are_text)
        except BaseException as error:  # tokenizers 0.x raises plain Exception, or panics.
            if isinstance(error, MemoryError) or not is_failure(error):
                raise
            raise DataError(
                f"{self.name}: cannot encode a text ({error}). Use a tokenizer that has an unknown "
                "token or a token for each byte, or restore this one's file."
            ) from error

    def fastest_encode(self) -> Encode:
        definition = self._for_encoding()
        settings = definition.settings
        added = settings.get("added_tokens") or []
        normalizer = settings.get("normalizer")
        if not definition.is_byte_level or normalizer not in (None, {"type": "NFC"}):
            return self.reference_encode
        ordinary = [token for token in added if not token.get("special")]
        # gigatoken gives other ids for an added token that absorbs spaces or matches whole words.
        if any(token.get(flag) for token in ordinary for flag in _MATCHING_FLAGS):
            return self.reference_encode
        settings["added_tokens"] = ordinary
        settings["post_processor"] = None
        data = definition.to_bytes()
        return accelerate(
            lambda gigatoken: gigatoken.Tokenizer.from_json(data),
            self.reference_encode,
            [token["content"] for token in added],
            normalises=normalizer is not None,
        )

    def decode(self, ids: list[int], eos_id: int | None) -> str:
        return str(self._decoder.decode(ids, skip_special_tokens=False))

    def pieces(self) -> list[bytes]:
        parsed = Definition(self.name, self.data)
        check_ids_can_be_listed(self.name, parsed.vocab_size)
        return pieces_of(parsed)

    @cached_property
    def _special_encoder(self) -> Any:
        return self._load(self._for_decoding(), specials_are_text=False)

    def encode_with_special_tokens(self, texts: Sequence[str]) -> Encoded:
        return self._encode_with(self._special_encoder, texts, specials_are_text=False)

    def fingerprint(self) -> str:
        checksum = hashlib.sha256(self.data).hexdigest()
        if self._ids_formerly_in_text():
            return fingerprint.of_json([checksum, "special pieces hidden"])
        return checksum

    def _ids_formerly_in_text(self) -> set[int]:
        """The special ids that the first release let the model make out of ordinary text."""
        if self._is_unigram and self._states_model_type:  # It already hid them from such models.
            return set()
        return {self.ids[token] for token in self._spellable_specials}

    def correction(self) -> Correction | None:
        ids = self._ids_formerly_in_text()
        if by_config := self._by_config:
            return Correction(by_config.former_fingerprint, by_config.special_ids | ids)
        return Correction(hashlib.sha256(self.data).hexdigest(), ids) if ids else None

    def stored_file(self) -> bytes:
        return self.data


class HuggingFaceTokenizer(Tokenizer):
    def __hashed_state__(self) -> dict[str, Any]:
        backend = cast(HuggingFaceBackend, backend_of(self))
        return {
            "name": self.name,
            "_definition": backend.data,
            "_ids": backend.ids,
            "vocab_size": self.vocab_size,
            "bos_id": self.bos_id,
            "eos_id": self.eos_id,
            "pad_id": self.pad_id,
        }


def from_definition(name: str, parsed: Definition, config: configs.Config) -> Tokenizer:
    """Applies `config` to a tokenizer.json, and finds its BOS, EOS and PAD."""
    added = configs.add_tokens(parsed, config)
    special_ids = special.of_definition(parsed, config)
    flagged = configs.flag_specials(parsed, config, special_ids)
    data, correction = parsed.original, None
    if added or flagged:
        if set(added) <= set(parsed.specials):  # Ordinary text is then split as it was before.
            ids = {parsed.ids[token] for token in flagged}
            ids |= {parsed.model_ids[token] for token in added if token in parsed.model_ids}
            correction = Correction(hashlib.sha256(data).hexdigest(), ids)
        data = parsed.to_bytes()
    tokenizer = HuggingFaceTokenizer(HuggingFaceBackend(name, data, correction, parsed))
    tokenizer.name, tokenizer.vocab_size = name, parsed.vocab_size
    set_special_ids(tokenizer, special_ids)
    return tokenizer


def from_stored(name: str, data: bytes) -> Tokenizer:
    """A corpus's stored tokenizer.json. The caller sets the size and ids from the manifest."""
    tokenizer = HuggingFaceTokenizer(HuggingFaceBackend(name, data))
    tokenizer.name = name
    return tokenizer


def load_gpt2() -> Tokenizer:
    """This function's name is in the stored hash of a filter that holds a compact vocabulary."""
    data = files.read(hub.require(hub.GPT2, "tokenizer.json"))
    return from_definition("gpt2", Definition("gpt2", data), {})


def _encode(loaded: Any, texts: Sequence[str], specials_are_text: bool = True) -> Encoded:
    # Texts go one at a time, because encode_batch would start a thread pool in every worker.
    encode = loaded.encode
    if hasattr(loaded, "encode_special_tokens"):  # tokenizers 0.x
        return Encoded.join(encode(text, add_special_tokens=False).ids for text in texts)
    return Encoded.join(
        np.from_dlpack(
            encode(
                text, add_special_tokens=False, encode_special_tokens=specials_are_text
            ).ids_dlpack
        )
        for text in texts
    )
