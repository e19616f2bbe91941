"""Keeps credentials out of the messages that libraries write."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


def without_secrets(text: str, options: Mapping[str, Any]) -> str:
    """Removes the logins and queries of URLs, and the values in `options`, from a message."""
    text = re.sub(r"\?\S*=[^'\"]*", "?...", re.sub(r"://\S*:\S*@", "://", text))
    for secret in sorted(_strings_in(options), key=len, reverse=True):
        text = text.replace(secret, "...") if len(secret) > 3 else text
    return text[:300]


def _strings_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _strings_in(value)
        elif isinstance(value, str) and "endpoint" not in name:
            yield from (value, value.strip())  # a token from a file may end in a newline
