"""Tokenizers in the tokenizer.json format, run by `tokenizers` 0.x or 1.x."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from torchshards.errors import DataError
from torchshards.tokenizers.base import Encoded
from torchshards.tokenizers.fast import AcceleratedTokenizer, Encode, accelerate

# Tried in order where no tokenizer_config.json names the token.
_USUAL_NAMES = {
    "eos": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "bos": ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "[CLS]", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]"),
}


class HuggingFaceTokenizer(AcceleratedTokenizer):
    _kind = "huggingface"

    def __init__(self, name: str, definition: bytes, config: dict[str, Any]) -> None:
        self.name, self._definition = name, definition
        try:
            parsed = orjson.loads(definition)
            vocabulary = parsed["model"]["vocab"]
            if isinstance(vocabulary, list):  # Unigram
                vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
            added = {token["content"]: token["id"] for token in parsed.get("added_tokens") or []}
            self._ids: dict[str, int] = vocabulary | added
            self.vocab_size = max([*vocabulary.values(), *added.values()]) + 1
        except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            raise DataError(
                f"{name}: is not a tokenizer.json ({error!r}). Check the path."
            ) from None
        self.bos_id, self.eos_id, self.pad_id = (
            self._find_special(which, config, added) for which in ("bos", "eos", "pad")
        )

    def _find_special(
        self, which: str, config: dict[str, Any], added: dict[str, int]
    ) -> int | None:
        stated = config.get(f"{which}_token")
        stated = stated.get("content") if isinstance(stated, dict) else stated
        if stated in self._ids:
            return self._ids[stated]
        return next((added[name] for name in _USUAL_NAMES[which] if name in added), None)

    def _settings(self) -> dict[str, Any]:
        """Without what a saved tokenizer may carry that would cut, pad or randomise documents."""
        settings: dict[str, Any] = orjson.loads(self._definition)
        settings |= {"truncation": None, "padding": None}
        if settings["model"].get("dropout"):
            settings["model"]["dropout"] = None
        return settings

    @cached_property
    def _engine(self) -> Any:
        settings = self._settings()
        if settings["model"].get("type") == "Unigram":
            # Its model holds "</s>" as an ordinary piece, so that is renamed to what no text has.
            for token in settings.get("added_tokens") or []:
                if token.get("special") and token["id"] < len(settings["model"]["vocab"]):
                    token["content"] = f"\U0010fffe{token['id']}\U0010ffff"
                    settings["model"]["vocab"][token["id"]][0] = token["content"]
            settings["post_processor"] = None
        return self._load(settings)

    @cached_property
    def _decoder(self) -> Any:
        return self._load(self._settings())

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
        # A text at a time: encode_batch would start a thread pool in every worker.
        encode = self._engine.encode
        if hasattr(self._engine, "encode_special_tokens"):
            return Encoded.join(encode(text, add_special_tokens=False).ids for text in texts)
        return Encoded.join(
            np.from_dlpack(
                encode(text, add_special_tokens=False, encode_special_tokens=True).ids_dlpack
            )
            for text in texts
        )

    def _fastest(self) -> Encode:
        settings = self._settings()
        added = settings.get("added_tokens") or []
        is_byte_level = b'"ByteLevel"' in orjson.dumps(settings.get("pre_tokenizer"))
        if not is_byte_level or settings.get("normalizer") not in (None, {"type": "NFC"}):
            return self._encode_exactly
        settings["added_tokens"] = [token for token in added if not token.get("special")]
        settings["post_processor"] = None
        plain = orjson.dumps(settings)
        return accelerate(
            lambda gigatoken: gigatoken.Tokenizer.from_json(plain),
            self._encode_exactly,
            [token["content"] for token in added],
        )

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        return str(self._decoder.decode(ids, skip_special_tokens=False))

    def _fingerprint(self) -> str:
        return hashlib.sha256(self._definition).hexdigest()

    def _stored(self) -> bytes:
        return self._definition
