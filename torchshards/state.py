"""Saved loader states. See docs/formats.md."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchshards import arguments
from torchshards.errors import DataError
from torchshards.order import ORDER_VERSION
from torchshards.rows import Rows

_FORMAT = "torchshards-loader-state"
_VERSION = 1


class Position(NamedTuple):
    """`offset` rows of `epoch` have been handed out, on all ranks together, in `step` steps."""

    epoch: int
    offset: int
    step: int


def describe_run(rows: Rows, shuffle: str, seed: int) -> dict[str, Any]:
    """Everything that must be equal for a position to mean the same rows."""
    return {
        "order_version": ORDER_VERSION,
        "shuffle": shuffle,
        "seed": str(seed),  # many JSON readers round integers above 2**53
        "num_tokens": rows.corpus.num_tokens,
        "fingerprint": rows.corpus.fingerprint,
        "length": rows.length,
        **rows._identity,
        "num_rows": len(rows),
    }


def save(run: dict[str, Any], position: Position) -> dict[str, Any]:
    return {"format": _FORMAT, "version": _VERSION, **position._asdict(), "run": dict(run)}


def load(run: dict[str, Any], state: Any, corpus_name: str) -> Position:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise DataError(f"{state!r:.80} is not a loader state. Pass what state_dict() returned.")
    if state.get("version") != _VERSION:
        raise DataError(
            f"the loader state has version {state.get('version')}, and this torchshards reads "
            f"version {_VERSION}. Upgrade torchshards."
        )
    try:
        saved = dict(state["run"])
        position = Position(*(arguments.integer(key, state[key]) for key in Position._fields))
        differences = [_difference(key, saved, run) for key in run if saved.get(key) != run[key]]
        if not differences:
            arguments.integer("offset", position.offset, 0, run["num_rows"])
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"the loader state is damaged ({error!r}). Load an earlier one.") from None
    if differences:
        raise DataError(
            f"{corpus_name}: the state was saved by a different run: {'; '.join(differences)}. "
            "Resuming would repeat some rows and lose others. Use the data and settings of the "
            "saved run, or start a new one without the state."
        )
    return position


def _difference(key: str, saved: dict[str, Any], run: dict[str, Any]) -> str:
    name = "the content's fingerprint" if key == "fingerprint" else key
    return f"{name} was {saved.get(key)} and is now {run[key]}"
