"""A task tokenises some files, a part of a file, or a spool, into shards of its own.

Tasks are planned from the inputs and the options alone, so the bytes written never depend on how
many workers or machines ran them.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage.atomic import PendingFile
from torchshards.text.encoder import bundles
from torchshards.text.prepare.digests import stamp_of
from torchshards.text.prepare.entries import TaskProgress, TaskResult, count_documents
from torchshards.text.prepare.folder import Folder
from torchshards.text.prepare.spool import Spool
from torchshards.text.read.chunks import Chunk
from torchshards.text.read.readers import Part, read_part
from torchshards.text.tokenizers.base import Encoded
from torchshards.text.workers import Workers
from torchshards.tokens.formats.base import WIDTHS
from torchshards.tokens.formats.prepared import ShardEntry


@dataclass(frozen=True)
class Task:
    key: str  # A hash of the inputs' content, the tokenizer and the options.
    number: int
    parts: list[Part] | Spool
    size: int  # The number of input bytes.
    shard_size: int
    limit: int | None
    former_key: str  # The key that the first release gave the same work.
    # Whether the corpus that is being appended to already holds this input, with other options.
    was_read_before: bool

    @property
    def name(self) -> str:
        return self.parts.place.name if isinstance(self.parts, Spool) else str(self.parts[0].path)


def run_task(
    task: Task, folder: Folder, workers: Workers, on_bytes: Callable[[int], object]
) -> TaskResult:
    """Saves its progress after each shard, and continues from there if it was interrupted."""
    done = folder.load_progress(task.key)
    width = WIDTHS[workers.encoder.dtype]
    if done is None or not all(folder.holds(shard, width) for shard in done["shards"]):
        done = TaskProgress(key=task.key, shards=[], summary={}, bundle=0, documents=0)
    if "bundle" not in done:
        on_bytes(task.size)
        return done

    shards = list(done["shards"])
    summary: Counter[str] = Counter(done["summary"])
    # The interrupted bundle is encoded again from its start, so its documents count again.
    limit = None if task.limit is None else task.limit - count_documents(shards) + done["documents"]
    remaining = islice(bundles(_chunks(task, workers, on_bytes)), done["bundle"], None)
    writer = _ShardWriter(folder, task, workers.encoder.dtype, shards)
    try:
        for bundle, (encoded, counts) in enumerate(
            workers.encode(remaining, limit), done["bundle"]
        ):
            taken = done["documents"] if bundle == done["bundle"] else 0
            while (taken := taken + writer.write(encoded.slice(taken))) < len(encoded.lengths):
                writer.finish_shard()
                _check_inputs_are_unchanged(task)
                progress = TaskProgress(
                    key=task.key, shards=shards, summary=summary, bundle=bundle, documents=taken
                )
                folder.save_progress(progress)
            summary.update(counts)
        writer.finish_shard()
    finally:
        writer.discard()
    _check_inputs_are_unchanged(task)
    result = TaskResult(key=task.key, shards=shards, summary=dict(sorted((+summary).items())))
    folder.save_progress(result)
    return result


def _check_inputs_are_unchanged(task: Task) -> None:
    """The tokens of a changed file must never be saved under the key of its old content."""
    for part in () if isinstance(task.parts, Spool) else task.parts:
        # Only the size and mtime are compared, because a Ray node may see other inode numbers.
        if part.stamp and stamp_of(part.path)[:2] != part.stamp[:2]:
            raise DataError(f"{part.path}: changed while it was being read. Run again.")


def _chunks(task: Task, workers: Workers, on_bytes: Callable[[int], object]) -> Iterator[Chunk]:
    if isinstance(task.parts, Spool):
        yield from task.parts.chunks(on_bytes)
    else:
        for part in task.parts:
            yield from read_part(part, workers.encoder.options, on_bytes)


class _ShardWriter:
    def __init__(self, folder: Folder, task: Task, dtype: str, shards: list[ShardEntry]) -> None:
        self._folder, self._task, self._dtype, self._shards = folder, task, dtype, shards
        self._files: list[PendingFile] = []  # The tokens, and then the document ends.
        self._tokens = self._documents = 0

    def write(self, encoded: Encoded) -> int:
        """Writes the documents that fit in this shard, and returns how many.

        An empty shard takes one document however long it is.
        """
        ends: Any = self._tokens + np.cumsum(encoded.lengths)
        count = int(np.searchsorted(ends, self._task.shard_size, side="right"))
        count = min(len(ends), count if self._documents else max(1, count))
        if count:
            while len(self._files) < 2:
                self._files.append(self._folder.new_file())
            self._files[0].write(encoded.tokens[: ends[count - 1] - self._tokens].data)
            self._files[1].write(ends[:count].astype("<u8").data)
            self._tokens, self._documents = int(ends[count - 1]), self._documents + count
        return count

    def finish_shard(self) -> None:
        if not self._documents:
            return
        stem = f"shard-{self._task.number:05}-{len(self._shards):03}"
        self._shards.append(
            {
                "num_tokens": self._tokens,
                "num_documents": self._documents,
                "tokens": self._folder.add(self._files[0], stem, f".{self._dtype}.bin"),
                "ends": self._folder.add(self._files[1], stem, ".ends"),
            }
        )
        self._files, self._tokens, self._documents = [], 0, 0

    def discard(self) -> None:
        for file in self._files:
            file.discard()
