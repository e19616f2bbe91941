"""Which rows of tokens a cache was filled from. `fill_cache` notes that in a file of the cache."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchshards.common.errors import DataError
from torchshards.records.append_log import CREATE_LOCK
from torchshards.source import RowSource
from torchshards.storage import json_files
from torchshards.storage.atomic import write_atomically
from torchshards.storage.lock import exclusive
from torchshards.storage.reading import AnyPath, exists
from torchshards.tokens.source import TokenSource, differences_between

FILE, FORMAT, VERSION = "rows.json", "torchshards-record-rows", 1


@dataclass
class Origin:
    name: str  # what messages call the rows
    identity: dict[str, Any]  # as a loader's state has it


def origin_of(rows: RowSource) -> Origin:
    """Refuses rows whose numbers do not stand for the same thing in every epoch."""
    assert isinstance(rows, TokenSource)
    if change := rows.kind.change_between_epochs:
        raise ValueError(
            f"{rows.name}: these rows change each epoch, so a record could not stay with its row. "
            f"{change}"
        )
    return Origin(rows.name, rows.identity())


def load(folder: AnyPath) -> Origin | None:
    """None for a cache that was written with `put` alone."""
    if not exists(folder / FILE):
        return None
    file = json_files.load(folder / FILE)
    if (file.content.get("format"), file.content.get("version")) != (FORMAT, VERSION):
        raise DataError(
            f"{file.path}: is not version {VERSION} of a cache's note of its rows. Upgrade "
            "torchshards, or move the file away if it is your own."
        )
    return json_files.decode(file.path, file.content, Origin)


def check_same(folder: AnyPath, noted: Origin, wanted: Origin) -> None:
    if differences := differences_between(noted.identity, wanted.identity):
        raise DataError(
            f"{folder}: was filled from other rows than these of {wanted.name}: "
            f"{'; '.join(differences)}. Use the rows of {noted.name} that it was filled from, or "
            "fill a new cache."
        )


def claim(folder: Path, wanted: Origin | None, count_records: Callable[[], int]) -> None:
    """Notes where an empty cache's records will come from. Refuses a cache that has others."""
    with exclusive(folder / CREATE_LOCK):
        if (noted := load(folder)) and wanted:
            check_same(folder, noted, wanted)
        elif noted or count_records():
            raise DataError(
                f"{folder}: already holds records that may be of other rows. Use a new folder."
            )
        elif wanted:
            content = {"format": FORMAT, "version": VERSION}
            content |= {"name": wanted.name, "identity": wanted.identity}
            write_atomically(folder / FILE, json.dumps(content, indent=1).encode() + b"\n")
