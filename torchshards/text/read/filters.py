"""Hashes a `filter` function, so that a corpus or a stream state can tell if it has changed."""

import copyreg
import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchshards.common import fingerprint

_INCOMPLETE = "incomplete "  # A corpus stores this prefix as part of the hash.
_PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict)


def identity_of(function: Callable[[str], object]) -> str:
    """A hash of the function's code and state, marked incomplete if some cannot be pickled.

    An open file, a connection or a model in C++ then counts by its type alone. That is enough to
    recognise an append that is run again, but not to reuse tokens.
    """
    complete = fingerprint.of_object(function)
    if complete == fingerprint.of_object(function):  # A failure gives a random result.
        return complete
    data = io.BytesIO()
    try:
        _LenientPickler(data).dump(function)
    except Exception:
        return _INCOMPLETE + complete
    return _INCOMPLETE + hashlib.sha256(data.getbuffer()).hexdigest()


def is_incomplete(identity: str | None) -> bool:
    return identity is not None and identity.startswith(_INCOMPLETE)


def uses_torchshards_objects(function: Callable[[str], object]) -> bool:
    """Whether its hash covers one of our objects, such as a tokenizer or a corpus.

    The pickle of such an object may change between releases, and the hash then changes with it.
    """
    pickler = _LenientPickler(io.BytesIO())
    with suppress(Exception):
        pickler.dump(function)
    return "torchshards" in pickler.packages


class _LenientPickler(fingerprint.CodePickler):
    """Records what cannot be pickled by its type alone."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.packages: set[str] = set()  # The packages that define the types of the objects met.

    def persistent_id(self, value: Any) -> Any:
        self.packages.add(str(type(value).__module__).partition(".")[0])
        found = super().persistent_id(value)
        if found is not None or type(value) in _PLAIN or type(value) in copyreg.dispatch_table:
            return found
        try:
            value.__reduce_ex__(4)
        except Exception:
            return [type(value).__qualname__]
        return None
