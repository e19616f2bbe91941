"""A task tokenises some files, a part of a file, or a spool, into shards of its own.

Tasks are planned from the inputs and the options alone, so the bytes written never depend on how
many workers or machines ran them.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from torchshards.common.errors import DataError
from torchshards.text.encoder import bundles
from torchshards.text.prepare.digests import stamp_of
from torchshards.text.prepare.entries import TaskProgress, TaskResult, count_documents
from torchshards.text.prepare.folder import Folder
from torchshards.text.prepare.shard_writer import ShardWriter
from torchshards.text.prepare.spool import Spool
from torchshards.text.read.chunks import Chunk
from torchshards.text.read.readers import Part, read_part
from torchshards.text.workers import Workers
from torchshards.tokens.formats.base import WIDTHS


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
        return (
            self.parts.places[-1].name if isinstance(self.parts, Spool) else str(self.parts[0].path)
        )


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
    lines: list[int] = []
    remaining = islice(
        bundles(_chunks(task, workers, on_bytes, lines.append)), done["bundle"], None
    )

    def next_writer() -> ShardWriter:
        stem, encoder = f"shard-{task.number:05}-{len(shards):03}", workers.encoder
        return ShardWriter(folder, stem, encoder.dtype, task.shard_size, encoder.options.keep)

    writer = next_writer()
    try:
        for bundle, (documents, counts) in enumerate(
            workers.encode(remaining, limit), done["bundle"]
        ):
            taken = done["documents"] if bundle == done["bundle"] else 0
            while (taken := taken + writer.write(documents.slice(taken))) < len(documents):
                shards.append(writer.finish())
                writer = next_writer()
                _check_inputs_are_unchanged(task)
                progress = TaskProgress(
                    key=task.key, shards=shards, summary=summary, bundle=bundle, documents=taken
                )
                folder.save_progress(progress)
            summary.update(counts)
        if writer.num_documents:
            shards.append(writer.finish())
    finally:
        writer.discard()
    _check_inputs_are_unchanged(task)
    result = TaskResult(key=task.key, shards=shards, summary=dict(sorted((+summary).items())))
    if lines:
        result["lines"] = sum(lines)
    folder.save_progress(result)
    return result


def _check_inputs_are_unchanged(task: Task) -> None:
    """The tokens of a changed file must never be saved under the key of its old content."""
    for part in () if isinstance(task.parts, Spool) else task.parts:
        # Only the size and mtime are compared, because a Ray node may see other inode numbers.
        if part.stamp and stamp_of(part.path)[:2] != part.stamp[:2]:
            raise DataError(f"{part.path}: changed while it was being read. Run again.")


def _chunks(
    task: Task,
    workers: Workers,
    on_bytes: Callable[[int], object],
    on_lines: Callable[[int], object],
) -> Iterator[Chunk]:
    if isinstance(task.parts, Spool):
        yield from task.parts.chunks(on_bytes)
    else:
        for part in task.parts:
            yield from read_part(part, workers.encoder.options, on_bytes, on_lines)
