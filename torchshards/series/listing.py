"""Turns the paths, folders, globs and URLs that `open_series` is given into a list of files."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchshards.common.errors import warn
from torchshards.series.columns import NotSeriesError
from torchshards.storage import arrow_ipc
from torchshards.storage.cache.folder import Cache
from torchshards.storage.listing import duplicates, selection
from torchshards.storage.local import local_name, locate_data
from torchshards.storage.reading import AnyPath

JSON_ENDINGS = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
# A folder gives its files of the first kind that it has, since the others may be copies.
_KINDS = (arrow_ipc.ENDINGS, (".parquet",), JSON_ENDINGS)


def list_files(
    given: list[str], storage_options: Mapping[str, Any] | None, cache: Cache
) -> list[AnyPath]:
    if not given:
        raise ValueError("open_series needs a path, and was given an empty list")
    places = {name: locate_data(name, "open_series", storage_options, cache) for name in given}
    found = {name: _list(name, place) for name, place in places.items()}
    # A path that is simply given twice is taken to be intended, as in ts.open.
    counts = Counter(file for files in found.values() for file in files)
    if repeated := [file for file, count in counts.items() if count > 1]:
        warn(f"{repeated[0]}: is in more than one of the paths, so its series are read twice.")
    named = [p for name, p in places.items() if isinstance(p, Path) and found[name] == [p]]
    for duplicate in duplicates.among(named):  # a shell may have expanded a glob into these
        warn(duplicate.message)
    return [file for name in given for file in found[name]]


def _list(name: str, place: AnyPath) -> list[AnyPath]:
    # A local glob is taken as it was typed, since the working folder's name is no pattern.
    sought = local_name(name, "open_series") if isinstance(place, Path) else place
    for endings in _KINDS:

        def is_data(file: str, endings: tuple[str, ...] = endings) -> bool:
            return file.endswith(endings) and file != "metadata.json"

        if (found := selection.find(sought, is_data, recursive=False)) and found.files:
            stems = {file.name.partition(".")[0] for file in found.files}
            for file in found.ignored:
                if file.suffix == ".parquet" and file.name.partition(".")[0] not in stems:
                    warn(f"{file}: is left out, since its folder has Arrow files. Use a glob.")
                    break
            return found.files
    raise NotSeriesError(
        f"{place}: has no .arrow or .feather files, nor Parquet or JSON Lines. Check the path. "
        "Subfolders are read only through a glob, such as '**/*.arrow'."
    )
