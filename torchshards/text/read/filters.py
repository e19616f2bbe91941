"""What tells one `filter` function from another."""

import copyreg
import hashlib
import io
from collections.abc import Callable
from typing import Any

from torchshards.common import fingerprint

_INCOMPLETE = "incomplete "
_PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict)


def identity_of(function: Callable[[str], object]) -> str:
    """A hash of its code and state, marked as incomplete if some of that cannot be pickled.

    An open file, a connection or a model in C++ then counts by its type alone. That is enough to
    recognise an append that is run again, but not to reuse tokens.
    """
    complete = fingerprint.of_object(function)
    if complete == fingerprint.of_object(function):  # a failure gives a random result
        return complete
    data = io.BytesIO()
    try:
        _LenientPickler(data).dump(function)
    except Exception:
        return _INCOMPLETE + complete
    return _INCOMPLETE + hashlib.sha256(data.getbuffer()).hexdigest()


def is_incomplete(identity: str | None) -> bool:
    return identity is not None and identity.startswith(_INCOMPLETE)


class _LenientPickler(fingerprint._CodePickler):
    def persistent_id(self, value: Any) -> Any:
        found = super().persistent_id(value)
        if found is not None or type(value) in _PLAIN or type(value) in copyreg.dispatch_table:
            return found
        try:
            value.__reduce_ex__(4)
        except Exception:
            return [type(value).__qualname__]
        return None
