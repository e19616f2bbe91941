"""Inputs -> tasks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchshards.common import fingerprint
from torchshards.common.errors import warn
from torchshards.storage.remote.path import AnyPath
from torchshards.text.prepare.digests import Digests, MapJobs
from torchshards.text.prepare.folder import Folder
from torchshards.text.prepare.marks import Marks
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
    recipe: str
    shard_size: int
    digests: Digests
    map_jobs: MapJobs
    writable: bool
    limit: int | None  # documents still wanted; the caller lowers it as tasks finish
    marks: Marks
    spool_folder: Path
    first_number: int = 0
    passed_over: int = 0

    def tasks(self, sources: list[AnyPath | SequentialInput]) -> Iterator[Task]:
        """Lazy, so that with a document limit the inputs beyond it are never read."""
        if self.limit is None:
            self._hash([source for source in sources if isinstance(source, AnyPath)])
        groups = self._groups(sources)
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
                self._take(digest)
            if self.limit is not None and number == self.first_number:
                # A limited call is known by how it starts, since the rest may never be read.
                if any(
                    self.marks.holds([start, self.limit]) for start in (content, former_content)
                ):
                    self.passed_over += 1
                    self.marks.forget_new()
                    return
                self.marks.add([content, self.limit])
            key, former_key = self._key(number, content), self._key(number, former_content)
            was_read = self.marks.holds_with_other_options(digests[0])
            yield Task(key, number, group, size, self.shard_size, self.limit, former_key, was_read)
            number += 1

    def _key(self, number: int, content: list[str]) -> str:
        return fingerprint.of_json([self.recipe, self.shard_size, self.limit, number, content])[:32]

    @property
    def _task_bytes(self) -> int:
        return min(max(16 * self.shard_size, _SMALLEST_TASK), _LARGEST_TASK)

    def _take(self, digest: str) -> None:
        if self.limit is None and self.marks.holds_start_of(digest):
            warn(f"{self.folder.path}: already holds the start of an input that is being appended.")
        self.marks.add_input(digest, in_full=self.limit is None)

    def _is_in_already(self, digest: str, former_digest: str) -> bool:
        is_in = self.marks.holds(digest)
        if not is_in and former_digest != digest and self.marks.holds(former_digest):
            self.marks.add_input(digest, in_full=True)
            is_in = True
        self.passed_over += is_in
        return is_in

    def _hash(self, files: list[AnyPath]) -> None:
        self.digests.compute(files, self.map_jobs, remember=self.writable)

    def _groups(self, sources: list[AnyPath | SequentialInput]) -> Iterator[list[Part] | Spool]:
        group: list[Part] = []
        held, group_was_read = 0, False
        for source in sources:
            was_read = False
            if isinstance(source, AnyPath) and self.marks:
                self._hash([source])
                if self._is_in_already(self.digests[source], self.digests.former(source)):
                    continue
                was_read = self.marks.holds_with_other_options(self.digests[source])
            size = self.digests.size(source) if isinstance(source, AnyPath) else None
            # Files that were read before stay apart, so that their documents can be compared.
            is_full = size is None or held + size > self._task_bytes
            if group and (is_full or was_read != group_was_read):
                yield group
                group, held = [], 0
            group_was_read = was_read
            if isinstance(source, SequentialInput):
                yield from self._spools(source)
            elif size and size > self._task_bytes and can_be_parted(source, self.options):
                count = -(-size // self._task_bytes)
                for i in range(count):
                    yield [
                        Part(
                            source,
                            size * i // count,
                            size * (i + 1) // count,
                            self.digests.stamp(source),
                        )
                    ]
            else:
                group.append(Part(source, stamp=self.digests.stamp(source)))
                held += size or 0
        if group:
            yield group

    def _spools(self, feed: SequentialInput) -> Iterator[Spool]:
        chunks = feed.chunks(self.options)
        largest = min(self._task_bytes, _LARGEST_SPOOL)
        # Under a limit, start small: the feed may be slow, or endless.
        size = largest if self.limit is None else min(largest, 1024 * self.limit)
        while spool := Spool.write(self.spool_folder, chunks, size):
            if self._is_in_already(spool.digest, spool.digest):
                spool.path.unlink()
            else:
                yield spool
            size = min(largest, 2 * size)


def _content(part: Part, digest: str) -> str:
    """The first release read a WET file as one document, so that work must not be reused."""
    kind = "warc" if is_warc_name(part.path.name) else format_by_name(part.path.name)
    return f"{digest} {kind} {part.start} {part.stop}"
