"""Checks that a corpus can be appended to, and keeps an append from repeating documents."""

from collections.abc import Iterator

from torchshards.common import progress
from torchshards.common.errors import DataError, warn
from torchshards.storage.json_files import JsonFile
from torchshards.storage.remote.path import RemotePath
from torchshards.text.prepare.entries import (
    Recipe,
    TaskResult,
    count_documents,
    first_call_tasks,
    shards_of,
    tasks_in,
)
from torchshards.text.prepare.folder import Folder
from torchshards.text.prepare.repeats import EarlierShards
from torchshards.text.prepare.spool import Spool
from torchshards.text.prepare.tasks import Task
from torchshards.text.tokenizers.simple import UserTokenizer
from torchshards.text.tokenizers.tokenizer import Tokenizer
from torchshards.tokens.formats import prepared

# The recipe's other keys say how inputs are read and filtered, which may differ between calls.
_KEYS_THAT_MUST_MATCH = ("tokenizer", "dtype", "bos_id", "eos_id", "bos", "eos")


def check_can_append(
    folder: Folder, manifest: JsonFile, recipe: Recipe, tokenizer: Tokenizer | None
) -> None:
    saved = prepared.recipe_of(manifest)
    if differing := [key for key in _KEYS_THAT_MUST_MATCH if saved.get(key) != recipe.get(key)]:
        message = (
            f"{folder.path}: cannot be appended to, since it was prepared with another "
            f"{' and '.join(differing)}. Use the same, or write to a new folder."
        )
        if differing == ["tokenizer"] and isinstance(tokenizer, UserTokenizer):
            message += (
                " An object that cannot be pickled, or whose state changed, is never the same."
            )
        raise DataError(message)
    prepared.examine_every_shard(manifest)


def was_appended_to(manifest: JsonFile, tasks: list[TaskResult]) -> bool:
    """Whether the corpus was first made from `tasks`, and has had more appended since.

    A script that prepares and then appends runs again at every restart. Its first call must not
    drop what its second call added.
    """
    held = tasks_in(manifest)
    return len(held) > len(tasks) and held[: first_call_tasks(manifest)] == tasks


def without_repeats(
    folder: Folder,
    done: list[tuple[Task, TaskResult]],
    earlier: list[TaskResult],
    dtype: str,
    has_other_filter: bool,
) -> Iterator[TaskResult]:
    """Yields the results of an append's tasks, without the documents of inputs that it repeats.

    Planning has already passed over every input whose hash is known. So documents are dropped here
    only if an old input's hash may have changed. Any other repeat is kept, with a warning.
    """
    held = EarlierShards(folder, shards_of(earlier), dtype)
    for task, result in done:
        repeated = held.repeated_documents(result["shards"])
        message = f"{task.name}: its first {repeated:,} documents are already in {folder.path}"
        if repeated and _may_be_old_input(task, result, repeated, has_other_filter):
            progress.notice(f"{message}, so they are passed over")
            result = {**result, "shards": held.without_first(result["shards"], repeated)}
        elif repeated:
            warn(
                f"{message}, and are added again. Append only what is new, or prepare all "
                "the inputs again with force=True in place of append=True."
            )
        if task.was_read_before and result["shards"]:
            warn(
                f"{task.name}: was added to {folder.path} before, with other options or "
                "another filter, so the documents that both keep are there twice. To replace "
                "them, prepare all the inputs again without append=True."
            )
        if result["shards"] or not (repeated or task.was_read_before):
            yield result


def _may_be_old_input(
    task: Task, result: TaskResult, repeated: int, has_other_filter: bool
) -> bool:
    """Whether repeated documents may come from an old input, rather than from a similar new one.

    A filter's hash changes with its state, and with the version of Python or of a library. A remote
    file's hash changes when the file is uploaded again.
    """
    if isinstance(task.parts, Spool):
        is_whole = repeated == count_documents(result["shards"])
        return task.was_read_before or (has_other_filter and is_whole)
    return task.was_read_before or has_other_filter or isinstance(task.parts[0].path, RemotePath)
