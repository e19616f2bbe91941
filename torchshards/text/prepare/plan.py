"""Divides the inputs into tasks, and passes over those that an append has already added.

Small files share a task, and a large file is divided between several if its format allows. A task's
key is stored, so the same inputs and options must always give the same tasks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from torchshards.common import fingerprint
from torchshards.common.errors import warn
from torchshards.storage.remote.path import AnyPath
from torchshards.text.prepare.digests import Digests, MapJobs
from torchshards.text.prepare.folder import Folder
from torchshards.text.prepare.known_inputs import KnownInputs
from torchshards.text.prepare.spool import Spool
from torchshards.text.prepare.tasks import Task
from torchshards.text.read.detection import format_by_name, is_warc_name
from torchshards.text.read.inputs import SequentialInput
from torchshards.text.read.options import TextOptions
from torchshards.text.read.readers import Part, can_be_parted

_SMALLEST_TASK, _LARGEST_TASK, _LARGEST_SPOOL = 4 << 20, 1 << 30, 256 << 20


@dataclass
class Planner:
    folder: Folder
    options: TextOptions
    recipe_hash: str
    shard_size: int
    digests: Digests
    map_jobs: MapJobs
    is_writable: bool
    limit: int | None  # How many documents are still wanted. The caller lowers it as tasks finish.
    known: KnownInputs
    spool_folder: Path
    first_number: int = 0
    passed_over: int = 0  # How many inputs were found to be in the corpus already.

    def tasks(self, entries: list[AnyPath | SequentialInput]) -> Iterator[Task]:
        """Plans one task at a time, so that the inputs beyond a document limit are never read."""
        if self.limit is None:
            self._hash([entry for entry in entries if isinstance(entry, AnyPath)])
        groups = self._groups(entries)
        number = self.first_number
        while self.limit != 0 and (group := next(groups, None)) is not None:
            if isinstance(group, Spool):
                content = former_content = digests = [group.digest]
                size = group.size
            else:
                self._hash([part.path for part in group])
                digests = [self.digests[part.path] for part in group]
                content = [_content(part, self.digests[part.path]) for part in group]
                former_content = [_content(part, self.digests.former(part.path)) for part in group]
                size = sum(
                    (part.stop or self.digests.size(part.path)) - part.start for part in group
                )
            for digest in digests:
                self._add_input(digest)
            if self.limit is not None and number == self.first_number:
                # A call with a limit is recognised by its first task, as the rest may not be read.
                if any(
                    self.known.holds([start, self.limit]) for start in (content, former_content)
                ):
                    self.passed_over += 1
                    self.known.forget_new()
                    return
                self.known.add([content, self.limit])
            key, former_key = self._key(number, content), self._key(number, former_content)
            was_read = self.known.holds_with_other_options(digests[0])
            yield Task(key, number, group, size, self.shard_size, self.limit, former_key, was_read)
            number += 1

    def _key(self, number: int, content: list[str]) -> str:
        return fingerprint.of_json(
            [self.recipe_hash, self.shard_size, self.limit, number, content]
        )[:32]

    @property
    def _task_bytes(self) -> int:
        return min(max(16 * self.shard_size, _SMALLEST_TASK), _LARGEST_TASK)

    def _add_input(self, digest: str) -> None:
        if self.limit is None and self.known.holds_start_of(digest):
            warn(f"{self.folder.path}: already holds the start of an input that is being appended.")
        self.known.add_input(digest, in_full=self.limit is None)

    def _is_in_corpus(self, digest: str, former_digest: str) -> bool:
        """Counts the input if it is. One that only its former digest matches gets the new one."""
        is_in = self.known.holds(digest)
        if not is_in and former_digest != digest and self.known.holds(former_digest):
            self.known.add_input(digest, in_full=True)
            is_in = True
        self.passed_over += is_in
        return is_in

    def _hash(self, files: list[AnyPath]) -> None:
        self.digests.compute(files, self.map_jobs, save=self.is_writable)

    def _groups(self, entries: list[AnyPath | SequentialInput]) -> Iterator[list[Part] | Spool]:
        """Yields what each task reads."""
        group: list[Part] = []
        held, group_was_read = 0, False
        for entry in entries:
            was_read = False
            if isinstance(entry, AnyPath) and self.known.holds_any:
                self._hash([entry])
                if self._is_in_corpus(self.digests[entry], self.digests.former(entry)):
                    continue
                was_read = self.known.holds_with_other_options(self.digests[entry])
            size = self.digests.size(entry) if isinstance(entry, AnyPath) else None
            # Files that were read before stay apart, so that their documents can be compared.
            is_full = size is None or held + size > self._task_bytes
            if group and (is_full or was_read != group_was_read):
                yield group
                group, held = [], 0
            group_was_read = was_read
            if isinstance(entry, SequentialInput):
                yield from self._spools(entry)
            elif size and size > self._task_bytes and can_be_parted(entry, self.options):
                count = -(-size // self._task_bytes)
                for start, stop in pairwise(size * i // count for i in range(count + 1)):
                    yield [Part(entry, start, stop, self.digests.stamp(entry))]
            else:
                group.append(Part(entry, stamp=self.digests.stamp(entry)))
                held += size or 0
        if group:
            yield group

    def _spools(self, entry: SequentialInput) -> Iterator[Spool]:
        chunks = entry.chunks(self.options)
        largest = min(self._task_bytes, _LARGEST_SPOOL)
        # Under a limit, start small: the input may be slow, or endless.
        size = largest if self.limit is None else min(largest, 1024 * self.limit)
        while spool := Spool.write(self.spool_folder, chunks, size):
            if self._is_in_corpus(spool.digest, spool.digest):
                spool.path.unlink()
            else:
                yield spool
            size = min(largest, 2 * size)


def _content(part: Part, digest: str) -> str:
    """What stands for a part in its task's key."""
    # The first release read a WET file as one document, so that work must not be reused.
    kind = "warc" if is_warc_name(part.path.name) else format_by_name(part.path.name)
    return f"{digest} {kind} {part.start} {part.stop}"
