"""Turns the paths, folders and globs that are given to `open_series` into a list of files."""

from collections import Counter
from pathlib import Path

from torchshards.common.errors import DataError, warn
from torchshards.storage import paths
from torchshards.storage.listing import duplicates, selection
from torchshards.storage.local import local_name

_ENDINGS = (".arrow", ".feather", ".ipc")


def list_files(given: list[str]) -> list[Path]:
    if not given:
        raise ValueError("open_series needs a path on a file system")
    names = [local_name(name, "open_series") for name in given]
    found = {name: _list(name) for name in names}
    # A path that is simply given twice is taken to be intended, as in ts.open.
    counts = Counter(file for files in found.values() for file in files)
    if repeated := [file for file, count in counts.items() if count > 1]:
        warn(f"{repeated[0]}: is in more than one of the paths, so its series are read twice.")
    named = [files[0] for name, files in found.items() if files == [paths.absolute(name)]]
    for duplicate in duplicates.among(named):  # a shell may have expanded a glob into these
        warn(duplicate.message)
    return [file for name in names for file in found[name]]


def _list(name: str) -> list[Path]:
    found = selection.find(name, lambda file: file.endswith(_ENDINGS), recursive=False)
    if found is None or not found.files:
        raise DataError(
            f"{paths.absolute(name)}: has no .arrow or .feather files. Check the path. Subfolders "
            "are read only through a glob, such as '**/*.arrow'."
        )
    return [Path(str(file)) for file in found.files]
