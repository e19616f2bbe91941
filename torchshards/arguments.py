"""Checks that refuse a bad argument at once, by name."""

import operator
from collections.abc import Collection
from typing import Any

MAX_TOKEN_ID = 2**32 - 1


def integer(name: str, value: Any, low: int | None = 0, high: int | None = 2**63 - 1) -> int:
    """`value` as a plain int. NumPy and torch integers pass; bools and floats do not."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low:,}, not {number:,}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high:,}, not {number:,}")
    return number


def token_id(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, 0, MAX_TOKEN_ID)


def seed(value: Any) -> int:
    """Any integer, taken modulo 2**64."""
    return integer("seed", value, None, None) % 2**64


def index(what: str, value: Any, size: int) -> int:
    """A position in a sequence; negative ones count from its end."""
    number = integer(f"a {what} number", value, None, None)
    if not -size <= number < size:
        raise IndexError(f"{what} {number:,} is out of range: there are {size:,}")
    return number % size


def choice(name: str, value: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value
