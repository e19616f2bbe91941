"""Opens as much of a folder that is still being written as every rank can read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from torchshards.common import fingerprint
from torchshards.common.errors import DataError, warn
from torchshards.common.ranks import has_joined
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

    opened: list[OpenedFile] = []
    for found in in_parallel(attempt, paths):
        if isinstance(found, DataError):
            if not opened:
                raise found
            warn(
                f"{name}: the last {len(paths) - len(opened):,} of {len(paths):,} files are left "
                f"out, since the first of them seems unfinished. {found}"
            )
            break
        opened.append(found)
    if not has_joined():
        return opened
    opened = opened[: min(_from_every_rank(len(opened)))]
    if len(set(_from_every_rank(fingerprint.of_json([file.stamp for file in opened])))) > 1:
        raise DataError(
            f"{name}: the ranks found different files. Give all the same path, and give new files "
            "names that sort after the others."
        )
    return opened


def _from_every_rank(own: Any) -> list[Any]:
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered
