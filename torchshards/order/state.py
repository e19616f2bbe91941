"""Loader states. A state holds a run, its next step, and the cursor before that step."""

import json
from typing import Any

from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.order import packed_plan
from torchshards.order.run import ORDER_VERSION_WITH_GROWTH, Run
from torchshards.order.state_checksum import MAX_CHARACTERS, StateFormat
from torchshards.order.timeline import Cursor
from torchshards.storage.paths import PathLike, absolute
from torchshards.storage.reading import read_bytes

_FORMAT = StateFormat(
    "torchshards-loader-state", "loader state", ("step", "epoch", "offset", "position", "run")
)
_MAX_RUN_VALUES = 2_000_000
_MAX_FILE_BYTES = 2 * MAX_CHARACTERS  # in a file, the quotes of `run` are escaped


def save(run: Run, step: int, cursor: Cursor) -> dict[str, Any]:
    # The run is one string, so that the keys never vary. torch.distributed.checkpoint loads only
    # the keys that a fresh loader's state has, and would drop any others in silence.
    text = json.dumps(run.to_json(), separators=(",", ":"), sort_keys=True)
    if excess := _excess(text) or (run.plan and packed_plan.excess(run.plan)):
        warn(
            f"this state cannot be loaded again: {excess}. "
            "Use fewer sources, stages, skips or exclusions."
        )
    place = {"epoch": cursor.epoch, "offset": cursor.offset, "position": cursor.position}
    return _FORMAT.seal({"step": step, **place, "run": text})


def load(state: Any) -> tuple[Run, int, Cursor]:
    """The saved run, its next step, and its place in the order."""
    with _FORMAT.opened(state) as contents:
        if not isinstance(contents["run"], str):
            raise TypeError("its run is not a string")
        if excess := _excess(contents["run"]):
            raise ValueError(excess)
        saved = json.loads(contents["run"])
        if (
            arguments.integer("order_version", saved["order_version"], 1)
            > ORDER_VERSION_WITH_GROWTH
        ):
            raise _FORMAT.from_newer_release()
        run = Run.from_json(saved)
        step, epoch, offset, position = (
            arguments.integer(key, contents[key]) for key in ("step", "epoch", "offset", "position")
        )
        cursor = Cursor(epoch=epoch, offset=offset, position=position)
        if cursor not in (run.timeline.after(step), run.timeline.start_of(step)):
            raise ValueError(f"its position is not that of step {step}")
        return run, step, cursor


def load_file(path: PathLike) -> tuple[Run, int, Cursor]:
    """Loads a state that was written to a file as JSON."""
    file = absolute(path)
    data = read_bytes(file, _MAX_FILE_BYTES + 1)
    try:
        if len(data) > _MAX_FILE_BYTES or sum(map(data.count, b",[{")) > 2 * _MAX_RUN_VALUES:
            raise ValueError("it is too large")
        return load(json.loads(data))
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{file}: is not a state in JSON ({error}). Give json.dumps(loader.state_dict())."
        ) from None


def _excess(run_text: str) -> str | None:
    """Says which limit the text is past, if any. Parsing it first could use up the memory."""
    if len(run_text) > MAX_CHARACTERS:
        return f"its run has more than {MAX_CHARACTERS:,} characters"
    if sum(map(run_text.count, ",[{")) > _MAX_RUN_VALUES:
        return f"its run has more than {_MAX_RUN_VALUES:,} values"
    return None
