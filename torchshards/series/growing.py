"""Opens as much of a folder that is still being written as every rank can read."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import cast

from torchshards.common import fingerprint
from torchshards.common.errors import DataError, warn
from torchshards.common.ranks import from_every_rank, has_joined
from torchshards.series.opened_file import OpenedFile
from torchshards.storage.reading import AnyPath, in_parallel


def finished_files(
    name: str, paths: Sequence[AnyPath], open_file: Callable[[AnyPath], OpenedFile]
) -> list[OpenedFile]:
    """Those before the first that cannot be read. A gap would renumber rows when it is filled."""

    def attempt(path: AnyPath) -> OpenedFile | DataError:
        if path == paths[-1] and path.name.endswith((".json", ".jsonl")):
            return DataError(
                f"{path}: is the newest file, and JSON Lines do not show whether they are "
                "finished. Write a later one, or leave out growing=True."
            )
        try:
            return open_file(path)
        except DataError as error:
            return error

    found = in_parallel(attempt, paths)
    opened = cast(
        "list[OpenedFile]", list(takewhile(lambda each: isinstance(each, OpenedFile), found))
    )
    # No rank may raise before this, or the others would wait for it.
    count = min(from_every_rank(len(opened))) if has_joined() else len(opened)
    if isinstance(found[0], DataError):
        raise found[0]
    if not count:
        raise DataError(
            f"{name}: another rank cannot read its first file yet. Open it again later."
        )
    if len(opened) < len(paths):
        warn(
            f"{name}: the last {len(paths) - len(opened):,} of {len(paths):,} files are left out, "
            f"since the first of them seems unfinished. {found[len(opened)]}"
        )
    stamps = fingerprint.of_json([file.stamp for file in opened[:count]])
    if has_joined() and len(set(from_every_rank(stamps))) > 1:
        raise DataError(
            f"{name}: the ranks found different files. Give all the same path, and give new files "
            "names that sort after the others."
        )
    return opened[:count]
