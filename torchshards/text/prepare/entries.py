"""What a corpus's manifest and the saved progress say about the tasks that made the shards.

The field names in these schemas are stored keys, so they must never change.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import Any, TypedDict, cast

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.json_files import JsonFile
from torchshards.tokens.formats.prepared import ShardEntry

# A recipe is everything but the inputs that decides the tokens: the tokenizer and the options.
Recipe = dict[str, Any]


class _Lines(TypedDict, total=False):
    lines: json_files.Count  # how many the task read, if it had a part of a text file


class TaskResult(_Lines):
    key: str
    shards: list[ShardEntry]
    summary: dict[str, json_files.Count]


class TaskProgress(TaskResult, total=False):
    """What a task has done so far. A finished task has neither of these two keys."""

    bundle: json_files.Count  # The task continues in this bundle,
    documents: json_files.Count  # after this many of its documents.


class _ListedTask(_Lines):
    key: str
    shards: json_files.Count  # The task wrote this many of the manifest's shards, in order.
    summary: dict[str, json_files.Count]


@dataclass
class _Tasks:
    shards: list[ShardEntry]
    tasks: list[_ListedTask]


@dataclass
class _FirstCall:
    first_call_tasks: json_files.Count


def tasks_in(manifest: JsonFile) -> list[TaskResult]:
    listed = json_files.decode(manifest.path, manifest.content, _Tasks)
    if sum(task["shards"] for task in listed.tasks) > len(listed.shards):
        raise DataError(f"{manifest.path}: its tasks name more shards than it lists. Restore it.")
    shards = iter(listed.shards)
    return [
        cast(TaskResult, {**t, "shards": list(islice(shards, t["shards"]))}) for t in listed.tasks
    ]


def first_call_tasks(manifest: JsonFile) -> int:
    """How many of the tasks come from the call that made the corpus. The others were appended."""
    return json_files.decode(manifest.path, manifest.content, _FirstCall).first_call_tasks


def shards_of(tasks: list[TaskResult]) -> list[ShardEntry]:
    return [shard for task in tasks for shard in task["shards"]]


def count_documents(shards: list[ShardEntry]) -> int:
    return sum(shard["num_documents"] for shard in shards)
