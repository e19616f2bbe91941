"""Bulk encoding with gigatoken (the `fast` extra), wherever it gives the tokenizer's own ids.

The engines' Unicode tables differ in age, so they split text around the newest letters differently.
Each character is therefore tried on both when first met, and a document with one on which they
might disagree goes to the tokenizer's own engine. So does a document that NFC would change, since
the engines order and compose the newest combining marks differently.
"""

import os
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.text.tokenizers.base import Encoded, Tokenizer

Encode = Callable[[Sequence[str]], Encoded]

_PROBES = [
    "Hello, world! It's 12345.678 o'clock; they'LL don'T we've I'm\r\n\r\n  x\t\ty  \n z   ",
    " def f(x):\n    return {'a': [1, 22, 333, 4444]}  # camelCaseHTTPServer/path\n\n\n",
    "na\xefve e\u0301 \ufb01 \u4f60\u597d \u041f\u0440\u0438 \U0001f469\u200d\U0001f4bb\xa0\u2028",
    "a" * 300 + " " * 70 + "!" * 41 + "9" * 23,
    "",
]
_UNTRIED, _AGREES, _DIFFERS = 0, 1, 2
# gigatoken remembers every word that it has seen. Starting afresh now and then bounds its memory.
_TOKENS_PER_ENGINE = 1 << 26


class AcceleratedTokenizer(Tokenizer):
    """One that a library's engine runs, and in bulk perhaps a faster one."""

    _bulk: Encode | None = None
    # What is pickled, in this order. A filter that names a tokenizer is hashed through its pickle,
    # so these names and the class's own are part of such a corpus's key.
    _state_names: tuple[str, ...]

    @abstractmethod
    def _encode_exactly(self, texts: Sequence[str]) -> Encoded: ...

    @abstractmethod
    def _fastest(self) -> Encode: ...

    def _prepare_for_bulk(self) -> None:
        if not self._bulk:
            self._encode_exactly([""])  # loads the engine
            self._bulk = self._fastest()

    def _encode_batch(self, texts: Sequence[str]) -> Encoded:
        return (self._bulk or self._encode_exactly)(texts)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._state_names if name in vars(self)}

    def __copy__(self) -> "AcceleratedTokenizer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def accelerate(
    make_engine: Callable[[Any], Any],
    exact: Encode,
    specials: Sequence[str],
    normalises: bool = False,
) -> Encode:
    """`exact`, or something faster with the same results. `make_engine` is given the module."""
    if os.environ.get("TORCHSHARDS_FAST_TOKENIZER") == "0":
        return exact
    probes = _PROBES + [f"a{special}b {special} " for special in specials[:300]]
    try:
        gigatoken = import_module("gigatoken")
        fast = _Fast(lambda: make_engine(gigatoken), exact, normalises)
        agrees = fast.agrees_on([*probes, *(_around(chr(code)) for code in range(128))])
    except BaseException as error:  # absent, or not a kind that it supports
        if not _is_failure(error):
            raise
        return exact
    return fast.encode if all(agrees) else exact


def _is_failure(error: BaseException) -> bool:
    """A Rust panic is no Exception, and each extension has a class of its own for it."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def _around(character: str) -> str:
    return f"a{character}'s {character}{character}'t 1{character}\n\n{character}  {character}"


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


class _Fast:
    def __init__(self, make_engine: Callable[[], Any], exact: Encode, normalises: bool) -> None:
        self._make_engine, self._exact, self._normalises = make_engine, exact, normalises
        self._engine, self._tokens_left = make_engine(), _TOKENS_PER_ENGINE
        self._verdicts = np.zeros(0x110000, np.uint8)
        self._has_failed = False

    def encode(self, texts: Sequence[str]) -> Encoded:
        if not self._has_failed:
            try:
                return self._encode_checked(texts)
            except BaseException as error:
                if not _is_failure(error):
                    raise
                self._has_failed, self._engine = True, None
        return self._exact(texts)

    def _encode_checked(self, texts: Sequence[str]) -> Encoded:
        encoded = self._encode_unchecked(texts)
        doubtful = [
            i for i, text in enumerate(texts) if not (text.isascii() or self._is_safe(text))
        ]
        if not doubtful:
            return encoded
        documents = encoded.split()
        for i, ids in zip(doubtful, self._exact([texts[i] for i in doubtful]).split(), strict=True):
            documents[i] = ids
        return Encoded.join(documents)

    def agrees_on(self, texts: Sequence[str]) -> list[bool]:
        both = zip(self._encode_unchecked(texts).split(), self._exact(texts).split(), strict=True)
        return [np.array_equal(fast, exact) for fast, exact in both]

    def _encode_unchecked(self, texts: Sequence[str]) -> Encoded:
        if self._tokens_left <= 0:
            self._engine = None  # frees it before the next is made
            self._engine, self._tokens_left = self._make_engine(), _TOKENS_PER_ENGINE
        # Not encode_batch, whose result type takes 0.4 s to import and is no faster on one thread.
        encoded = Encoded.join(map(self._engine.encode, texts))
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
            agrees = self.agrees_on([_around(chr(code)) for code in untried])
            for code, agreed in zip(untried, agrees, strict=True):
                assigned = unicodedata.category(chr(code)) != "Cn"
                self._verdicts[code] = _AGREES if agreed and assigned else _DIFFERS
            verdicts = self._verdicts[codes]
        return bool(verdicts.max() == _AGREES)
