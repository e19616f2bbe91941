"""The byte tokenizer, and the adapter for a user's own tokenizer object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from torchshards.common import arguments, fingerprint
from torchshards.text.tokenizers.base import Backend, Encoded
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of
from torchshards.tokens.formats.base import as_ids


class ByteBackend(Backend):
    kind = "bytes"

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        data = [text.encode() for text in texts]
        lengths = np.fromiter(map(len, data), np.int64, len(data))
        return Encoded(np.frombuffer(b"".join(data), np.uint8).astype(np.uint32), lengths)

    def decode(self, ids: list[int], eos_id: int | None) -> str:
        tokens = (b"<|endoftext|>" if i == 256 else bytes([i]) for i in ids)
        return b"".join(tokens).decode(errors="replace")

    def pieces(self) -> list[bytes]:
        return [bytes([byte]) for byte in range(256)]

    def fingerprint(self) -> str:
        return "bytes"


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes are ids 0 to 255. 256 is end-of-text, and serves as BOS."""

    name = "bytes"
    vocab_size = 257
    bos_id = eos_id = 256


@dataclass(eq=False)
class UserBackend(Backend):
    kind = "user"
    decodes_any_id = True

    wrapped: Any
    # The hash is taken on loading, before any use fills a cache or a counter inside the object.
    initial_hash: str

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        what = f"what {type(self.wrapped).__name__}.encode gave"
        return Encoded.join(as_ids(self.wrapped.encode(text), what) for text in texts)

    def decode(self, ids: list[int], eos_id: int | None) -> str:
        return str(self.wrapped.decode(ids))

    def fingerprint(self) -> str:
        return self.initial_hash

    def __reduce__(self) -> tuple[Any, ...]:
        return UserBackend, (self.wrapped, self.initial_hash)


class UserTokenizer(Tokenizer):
    def __hashed_state__(self) -> dict[str, Any]:
        backend = cast(UserBackend, backend_of(self))
        return {
            "_wrapped": backend.wrapped,
            **super().__hashed_state__(),
            "_state": backend.initial_hash,
        }


def wrap(given: Any) -> Tokenizer:
    """`given` needs `encode(text)` and `vocab_size`. `decode` and special ids are optional."""
    size = _first_attribute(given, "vocab_size", "n_vocab", "get_vocab_size")
    if not callable(getattr(given, "encode", None)) or size is None:
        raise TypeError(
            "a tokenizer is a name, a path, or an object with encode(text) and vocab_size; "
            f"{given!r:.60} is none of these"
        )
    size = arguments.integer("vocab_size", size, 1, 2**32)
    special_ids = [_special_id(given, role) for role in ("bos", "eos", "pad")]
    tokenizer = UserTokenizer(UserBackend(given, fingerprint.of_object(given)))
    tokenizer.name, tokenizer.vocab_size = type(given).__name__, size
    tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id = special_ids
    return tokenizer


def _first_attribute(given: Any, *names: str) -> Any:
    for name in names:
        if (value := getattr(given, name, None)) is not None:
            return value() if callable(value) else value
    return None


def _special_id(given: Any, role: str) -> int | None:
    value = _first_attribute(given, f"{role}_id", f"{role}_token_id")
    # SentencePiece gives -1 for an id that it does not have.
    return None if value == -1 else arguments.token_id(f"{role}_id", value)
