"""Tokenizers in the tokenizer.json format, run by `tokenizers` 0.x or 1.x."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import orjson

from torchshards.common import fingerprint
from torchshards.common.errors import DataError
from torchshards.text.tokenizers import config as configs
from torchshards.text.tokenizers import special
from torchshards.text.tokenizers.base import Encoded
from torchshards.text.tokenizers.definition import Definition
from torchshards.text.tokenizers.fast import AcceleratedTokenizer, Encode, accelerate

_MATCHING_FLAGS = ("lstrip", "rstrip", "single_word")


class HuggingFaceTokenizer(AcceleratedTokenizer):
    """With a `config`, it finds its special tokens. A corpus's stored one is told them instead."""

    _kind = "huggingface"
    _state_names = ("name", "_definition", "_ids", "vocab_size", "bos_id", "eos_id", "pad_id")
    # Where the config changed the definition: the file's checksum, and the ids now kept from text.
    _unchanged: tuple[str, set[int]] | None = None

    def __init__(
        self, name: str, data: bytes, parsed: Definition, config: configs.Config | None
    ) -> None:
        self.name, self._definition = name, data
        if config is not None:
            self._apply(parsed, config)
        self._ids, self.vocab_size = parsed.ids, parsed.vocab_size
        self._reachable = _Reachable.of(parsed)

    @classmethod
    def from_bytes(
        cls, name: str, data: bytes, config: configs.Config | None
    ) -> "HuggingFaceTokenizer":
        return cls(name, data, Definition(name, data), config)

    def _apply(self, parsed: Definition, config: configs.Config) -> None:
        added = configs.add_tokens(parsed, config)
        chosen = special.of_definition(parsed, config)
        chosen.give_to(self)
        marked = configs.mark_specials(parsed, config, chosen)
        if not added and not marked:
            return
        if set(added) <= set(parsed.specials):  # ordinary text is split as it was
            kept_from_text = {parsed.ids[token] for token in marked}
            kept_from_text |= {parsed.pieces[token] for token in added if token in parsed.pieces}
            self._unchanged = hashlib.sha256(self._definition).hexdigest(), kept_from_text
        self._definition = orjson.dumps(parsed.settings)

    def _plain(self) -> Definition:
        """Without what a saved tokenizer may carry that would cut, pad or randomise documents."""
        parsed = Definition(self.name, self._definition)
        parsed.settings |= {"truncation": None, "padding": None}
        if parsed.settings["model"].get("dropout"):
            parsed.settings["model"]["dropout"] = None
        return parsed

    def _for_text(self) -> Definition:
        """One whose model cannot make a special token out of text that spells it."""
        parsed = self._plain()
        if self._spellable:
            parsed.hide(self._spellable)
            parsed.settings["post_processor"] = None
        return parsed

    @cached_property
    def _reachable(self) -> "_Reachable":
        return _Reachable.of(self._plain())  # only after unpickling

    @cached_property
    def _spellable(self) -> list[str]:
        """The special tokens that the model itself makes out of text that spells them."""
        if self._reachable.is_unigram:
            return self._reachable.tokens
        # Most pre-tokenizers break them up before the model sees them.
        return list(filter(self._can_be_spelled, self._reachable.tokens))

    def _can_be_spelled(self, token: str) -> bool:
        texts = [token, f"a {token} b", f"a{token}b", f"1\n{token}\n1"]
        try:
            return self._ids[token] in _encode(self._decoder, texts).tokens
        except DataError:
            raise
        except Exception:  # a vocabulary with no UNK, which lacks a word of those texts
            return False

    @cached_property
    def _engine(self) -> Any:
        return self._load(self._for_text().settings)

    @cached_property
    def _decoder(self) -> Any:
        return self._load(self._plain().settings)

    def _load(self, settings: dict[str, Any]) -> Any:
        import tokenizers

        try:
            engine: Any = tokenizers.Tokenizer.from_str(orjson.dumps(settings).decode())
            if hasattr(engine, "compile"):
                return engine.compile()
        except Exception as error:  # 0.x raises plain Exception
            raise DataError(
                f"{self.name}: tokenizers {tokenizers.__version__} cannot load it ({error}). "
                "Check the file, or upgrade tokenizers."
            ) from None
        engine.encode_special_tokens = True
        return engine

    def _encode_exactly(self, texts: Sequence[str]) -> Encoded:
        return _encode(self._engine, texts)

    def _fastest(self) -> Encode:
        settings = self._for_text().settings
        added = settings.get("added_tokens") or []
        is_byte_level = b'"ByteLevel"' in orjson.dumps(settings.get("pre_tokenizer"))
        if not is_byte_level or settings.get("normalizer") not in (None, {"type": "NFC"}):
            return self._encode_exactly
        ordinary = [token for token in added if not token.get("special")]
        # gigatoken differs where such a token takes in the space beside it, or only whole words.
        if any(token.get(flag) for token in ordinary for flag in _MATCHING_FLAGS):
            return self._encode_exactly
        settings["added_tokens"] = ordinary
        settings["post_processor"] = None
        plain = orjson.dumps(settings)
        return accelerate(
            lambda gigatoken: gigatoken.Tokenizer.from_json(plain),
            self._encode_exactly,
            [token["content"] for token in added],
            normalises=settings.get("normalizer") is not None,
        )

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        return str(self._decoder.decode(ids, skip_special_tokens=False))

    def _fingerprint(self) -> str:
        checksum = hashlib.sha256(self._definition).hexdigest()
        if self._ids_once_in_text():
            return fingerprint.of_json([checksum, "special pieces hidden"])
        return checksum

    def _ids_once_in_text(self) -> set[int]:
        """The special ids that the first release let the model make out of text."""
        if self._reachable.is_unigram and self._reachable.states_its_type:
            return set()
        return {self._ids[token] for token in self._spellable}

    def _earlier_fingerprint(self) -> tuple[str, set[int]] | None:
        if self._unchanged:
            return self._unchanged[0], self._unchanged[1] | self._ids_once_in_text()
        if ids := self._ids_once_in_text():
            return hashlib.sha256(self._definition).hexdigest(), ids
        return None

    def _stored(self) -> bytes:
        return self._definition


class _Reachable(NamedTuple):
    """The special tokens that a model holds as pieces of its own, and the kind of model."""

    tokens: list[str]
    is_unigram: bool
    states_its_type: bool

    @classmethod
    def of(cls, parsed: Definition) -> "_Reachable":
        return cls(
            parsed.reachable_specials(), parsed.is_unigram, "type" in parsed.settings["model"]
        )


def _encode(engine: Any, texts: Sequence[str]) -> Encoded:
    # A text at a time: encode_batch would start a thread pool in every worker.
    encode = engine.encode
    if hasattr(engine, "encode_special_tokens"):
        return Encoded.join(encode(text, add_special_tokens=False).ids for text in texts)
    return Encoded.join(
        np.from_dlpack(
            encode(text, add_special_tokens=False, encode_special_tokens=True).ids_dlpack
        )
        for text in texts
    )
