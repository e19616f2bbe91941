"""Checks of arguments, which raise at once and name the argument."""

import operator
import re
from collections.abc import Collection, Mapping
from typing import Any

MAX_TOKEN_ID = 2**32 - 1


def integer(name: str, value: Any, low: int | None = 0, high: int | None = 2**63 - 1) -> int:
    """`value` as a plain int. NumPy and torch integers pass; bools and floats do not."""
    try:
        # Before NumPy 2.3, its bools passed for 0 and 1 too.
        if isinstance(value, bool) or getattr(value, "dtype", None) == "bool":
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low:,}, not {number:,}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high:,}, not {number:,}")
    return number


def amount(name: str, value: Any, low: int = 0) -> int:
    """Like `integer`, but also accepts a whole float such as 1e9."""
    return integer(
        name, int(value) if isinstance(value, float) and value.is_integer() else value, low
    )


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. Text such as "false" is refused, since bool() would make it True."""
    if isinstance(value, str) and value.strip().lower() in ("false", "no", "off", "0", "none"):
        raise TypeError(f"{name} must be True or False, not the string {value!r}")
    return bool(value)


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


def by_tokens(name: str, schedule: Mapping[Any, Any]) -> dict[int, Any]:
    """Checks a schedule whose keys are counts of tokens, and sorts it."""
    if not isinstance(schedule, Mapping):
        raise TypeError(f"{name} must map a number of tokens to what holds from there on")
    checked = {amount(f"a key of {name}", key): value for key, value in schedule.items()}
    return dict(sorted(checked.items()))


def check_rows_apart(name: str, schedule: Mapping[int, Any], row_length: int) -> None:
    if len({-(-tokens // row_length) for tokens in schedule}) < len(schedule):
        raise ValueError(f"two keys of {name} fall in one row. They count tokens, not steps.")


def byte_count(name: str, value: Any) -> int:
    """A number of bytes, or text such as "200GB" or "1.5 TiB"."""
    if not isinstance(value, str):
        return amount(name, value, 1)
    found = re.fullmatch(r"([0-9]+\.?[0-9]*) ?(?:([KMGT])(I?))?B?", value.strip().upper())
    if not found:
        raise ValueError(
            f'{name} must be a number of bytes, or text such as "200GB", not {value!r}'
        )
    scale = (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")
    return integer(name, int(float(found[1]) * scale), 1)
