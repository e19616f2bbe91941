"""The checksum of a saved state, which loaders and streams share.

A state of version 2 has the keys of version 1, because torch.distributed.checkpoint fails if a
fresh state has a key that the checkpoint lacks. The checksum therefore follows the name in
`format`. Damage would have to remove it and also change `version` for a state to go unchecked.
"""

import operator
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from torchshards.common import fingerprint
from torchshards.common.errors import DataError

_UNCHECKED_VERSION, _VERSION = 1, 2
_CHECKSUM_DIGITS = 16
MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 16, 10_000, 2**25
# What reading a value of the wrong type or range raises.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class StateFormat:
    """One kind of state. The checksum covers `keys`, so a trainer may store others beside them."""

    name: str  # as it is stored, such as "torchshards-loader-state"
    what: str  # for messages, such as "loader state"
    keys: tuple[str, ...]  # all but `format` and `version`

    def seal(self, contents: Mapping[str, Any]) -> dict[str, Any]:
        """The state to hand out: `contents`, with a format, a checksum and a version."""
        covered = {key: contents[key] for key in self.keys}
        return {"format": self._with_checksum(covered), "version": _VERSION, **covered}

    @contextmanager
    def opened(self, state: Any) -> Iterator[dict[str, Any]]:
        """Checks a state, and gives its contents as plain JSON values.

        A state of version 1 has no checksum, so parse the contents inside the `with` block. There,
        an error from a missing key or a wrong value becomes a DataError.
        """
        stored = state.get("format") if isinstance(state, Mapping) else None
        if not isinstance(stored, str) or not stored.startswith(self.name):
            raise DataError(
                f"{reprlib.repr(state):.80} is not a {self.what}. Pass what state_dict() returned."
            )
        try:
            yield self._checked(state)
        except DataError:
            raise
        except _MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise DataError(
                f"the {self.what} is damaged ({cause:.200}). Load an earlier one."
            ) from None

    def from_newer_release(self) -> DataError:
        return DataError(f"the {self.what} is from a newer torchshards. Upgrade it.")

    def _checked(self, state: Mapping[str, Any]) -> dict[str, Any]:
        version = operator.index(state["version"])
        if version > _VERSION:
            raise self.from_newer_release()
        contents: dict[str, Any] = as_plain({key: state[key] for key in self.keys})
        if (version, state["format"]) == (_UNCHECKED_VERSION, self.name):
            return contents
        if (version, state["format"]) != (_VERSION, self._with_checksum(contents)):
            raise ValueError("its checksum does not match")
        return contents

    def _with_checksum(self, contents: Mapping[str, Any]) -> str:
        return f"{self.name} sha256:{fingerprint.of_json(contents)[:_CHECKSUM_DIGITS]}"


def as_plain(value: Any) -> Any:
    """A copy within the limits. Checkpoint libraries may return tuples, or NumPy's integers."""
    return _as_plain(value, 0, count())


def _as_plain(value: Any, depth: int, values_seen: Iterator[int]) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if next(values_seen) > MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES:,} values")
    if isinstance(value, Mapping):
        return {key: _as_plain(item, depth + 1, values_seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain(item, depth + 1, values_seen) for item in value]
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        raise ValueError(f"it has a string of more than {MAX_CHARACTERS:,} characters")
    if value is None or isinstance(value, str | bool | float):
        return value
    return operator.index(value)
