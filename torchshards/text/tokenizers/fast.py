"""Bulk encoding with gigatoken (the `fast` extra), wherever it gives the tokenizer's own ids.

The tokenizer's own library, `tokenizers` or tiktoken, is the reference. Its Unicode tables and
gigatoken's differ in age, so they split text around the newest letters differently. Each character
is therefore tried on both when it is first met, and a document with a character on which they
disagree goes to the reference. So does a document that NFC would change, since the two order and
compose the newest combining marks differently.
"""

import os
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.text.tokenizers.base import Backend, Encoded

Encode = Callable[[Sequence[str]], Encoded]

_PROBES = [
    "Hello, world! It's 12345.678 o'clock; they'LL don'T we've I'm\r\n\r\n  x\t\ty  \n z   ",
    " def f(x):\n    return {'a': [1, 22, 333, 4444]}  # camelCaseHTTPServer/path\n\n\n",
    "na\xefve e\u0301 \ufb01 \u4f60\u597d \u041f\u0440\u0438 \U0001f469\u200d\U0001f4bb\xa0\u2028",
    "a" * 300 + " " * 70 + "!" * 41 + "9" * 23,
    "",
]
_UNTRIED, _AGREES, _DIFFERS = 0, 1, 2
# gigatoken caches every word that it sees. Reloading it after this many tokens bounds its memory.
_TOKENS_BEFORE_RELOAD = 1 << 26


class AcceleratedBackend(Backend):
    """A backend that switches from its own library to gigatoken for bulk work, where it can."""

    bulk_encode: Encode | None = None

    @abstractmethod
    def reference_encode(self, texts: Sequence[str]) -> Encoded:
        """Encodes with the tokenizer's own library."""

    @abstractmethod
    def fastest_encode(self) -> Encode:
        """Calls `accelerate`, or returns `reference_encode` if gigatoken is known not to fit."""

    def prepare_for_bulk(self) -> None:
        if not self.bulk_encode:
            self.reference_encode([""])  # Loads the library, so that forked workers share it.
            self.bulk_encode = self.fastest_encode()

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        return (self.bulk_encode or self.reference_encode)(texts)


def accelerate(
    load: Callable[[Any], Any],
    reference: Encode,
    specials: Sequence[str],
    normalises: bool = False,
) -> Encode:
    """Returns a faster function with the same results as `reference`, or else `reference` itself.

    `load` takes the gigatoken module and returns a gigatoken tokenizer.
    """
    if os.environ.get("TORCHSHARDS_FAST_TOKENIZER") == "0":
        return reference
    probes = _PROBES + [f"a{special}b {special} " for special in specials[:300]]
    try:
        gigatoken = import_module("gigatoken")
        fast = _CheckedGigatoken(lambda: load(gigatoken), reference, normalises)
        agrees = fast.agrees_on([*probes, *(_in_context(chr(code)) for code in range(128))])
    except BaseException as error:  # gigatoken is absent, or does not support this tokenizer.
        if not is_failure(error):
            raise
        return reference
    return fast.encode if all(agrees) else reference


def is_failure(error: BaseException) -> bool:
    """A Rust panic is not an Exception. Each extension has its own class for it, of one name."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def _in_context(character: str) -> str:
    """A text that puts `character` beside letters, digits, spaces and contractions."""
    return f"a{character}'s {character}{character}'t 1{character}\n\n{character}  {character}"


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


class _CheckedGigatoken:
    """Encodes with gigatoken, and with the reference wherever gigatoken could be wrong."""

    def __init__(self, load: Callable[[], Any], reference: Encode, normalises: bool) -> None:
        self._load, self._reference, self._normalises = load, reference, normalises
        self._gigatoken, self._tokens_left = load(), _TOKENS_BEFORE_RELOAD
        self._verdicts = np.zeros(0x110000, np.uint8)
        self._has_failed = False

    def encode(self, texts: Sequence[str]) -> Encoded:
        if not self._has_failed:
            try:
                return self._encode_checked(texts)
            except BaseException as error:
                if not is_failure(error):
                    raise
                self._has_failed, self._gigatoken = True, None
        return self._reference(texts)

    def _encode_checked(self, texts: Sequence[str]) -> Encoded:
        encoded = self._encode_unchecked(texts)
        doubtful = [
            i for i, text in enumerate(texts) if not (text.isascii() or self._is_safe(text))
        ]
        if not doubtful:
            return encoded
        documents = encoded.split()
        for i, ids in zip(
            doubtful, self._reference([texts[i] for i in doubtful]).split(), strict=True
        ):
            documents[i] = ids
        return Encoded.join(documents)

    def agrees_on(self, texts: Sequence[str]) -> list[bool]:
        both = zip(
            self._encode_unchecked(texts).split(), self._reference(texts).split(), strict=True
        )
        return [np.array_equal(fast, expected) for fast, expected in both]

    def _encode_unchecked(self, texts: Sequence[str]) -> Encoded:
        if self._tokens_left <= 0:
            self._gigatoken = None  # Frees the old one before the new one is loaded.
            self._gigatoken, self._tokens_left = self._load(), _TOKENS_BEFORE_RELOAD
        # encode_batch is no faster on one thread, and its result type takes 0.4 s to import.
        encoded = Encoded.join(map(self._gigatoken.encode, texts))
        self._tokens_left -= len(encoded.tokens)
        return encoded

    def _is_safe(self, text: str) -> bool:
        if self._normalises and not unicodedata.is_normalized("NFC", text):
            return False
        codes = _code_points(text)
        codes = codes[codes >= 128]
        verdicts = self._verdicts[codes]
        if not verdicts.all():
            untried = np.unique(codes[verdicts == _UNTRIED]).tolist()
            agrees = self.agrees_on([_in_context(chr(code)) for code in untried])
            for code, agreed in zip(untried, agrees, strict=True):
                assigned = unicodedata.category(chr(code)) != "Cn"
                self._verdicts[code] = _AGREES if agreed and assigned else _DIFFERS
            verdicts = self._verdicts[codes]
        return bool(verdicts.max() == _AGREES)
