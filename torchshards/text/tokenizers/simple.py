"""The byte tokenizer, and the adapter for a user's own object."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchshards.common import arguments, fingerprint
from torchshards.text.tokenizers.base import Encoded, Tokenizer
from torchshards.tokens.corpus import as_ids


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes are ids 0 to 255. 256 is end-of-text, and serves as BOS."""

    _kind = name = "bytes"
    vocab_size = 257
    bos_id = eos_id = 256

    def _encode_batch(self, texts: Sequence[str]) -> Encoded:
        data = [text.encode() for text in texts]
        lengths = np.fromiter(map(len, data), np.int64, len(data))
        return Encoded(np.frombuffer(b"".join(data), np.uint8).astype(np.uint32), lengths)

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        pieces = (b"<|endoftext|>" if i == 256 else bytes([i]) for i in ids)
        return b"".join(pieces).decode(errors="replace")

    def _fingerprint(self) -> str:
        return "bytes"


class UserTokenizer(Tokenizer):
    """Any object with `encode(text)` and `vocab_size`. `decode` and special ids are optional."""

    _kind = "user"

    def __init__(self, wrapped: Any) -> None:
        size = _attribute(wrapped, "vocab_size", "n_vocab", "get_vocab_size")
        if not callable(getattr(wrapped, "encode", None)) or size is None:
            raise TypeError(
                "a tokenizer is a name, a path, or an object with encode(text) and vocab_size; "
                f"{wrapped!r:.60} is none of these"
            )
        self._wrapped = wrapped
        self.name = type(wrapped).__name__
        self.vocab_size = arguments.integer("vocab_size", size, 1, 2**32)
        self.bos_id, self.eos_id, self.pad_id = (
            _special_id(wrapped, which) for which in ("bos", "eos", "pad")
        )
        # Now, before use fills any cache or counter inside the object.
        self._state = fingerprint.of_object(wrapped)

    def _encode_batch(self, texts: Sequence[str]) -> Encoded:
        what = f"what {self.name}.encode gave"
        return Encoded.join(as_ids(self._wrapped.encode(text), what) for text in texts)

    def _decode(self, ids: list[int]) -> str:
        return str(self._wrapped.decode(ids))

    def _fingerprint(self) -> str:
        return self._state


def _attribute(wrapped: Any, *names: str) -> Any:
    for name in names:
        if (value := getattr(wrapped, name, None)) is not None:
            return value() if callable(value) else value
    return None


def _special_id(wrapped: Any, which: str) -> int | None:
    value = _attribute(wrapped, f"{which}_id", f"{which}_token_id")
    return None if value == -1 else arguments.token_id(f"{which}_id", value)  # -1: SentencePiece
