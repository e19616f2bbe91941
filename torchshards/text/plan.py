"""Inputs -> tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torchshards import fingerprint
from torchshards.errors import warn
from torchshards.storage.remote import AnyPath
from torchshards.text.digests import Digests, MapJobs
from torchshards.text.folder import Folder
from torchshards.text.inputs import Feed
from torchshards.text.options import TextOptions
from torchshards.text.readers import Part, can_be_parted, format_by_name
from torchshards.text.spool import Spool
from torchshards.text.tasks import Task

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
    first_number: int = 0
    already_in: frozenset[str] = frozenset()  # marks of the inputs that an append must not repeat
    taken: list[str] = field(default_factory=list)  # marks of the inputs planned so far
    passed_over: int = 0

    def tasks(self, sources: list[AnyPath | Feed]) -> Iterator[Task]:
        """Lazy, so that with a document limit the inputs beyond it are never read."""
        if self.limit is None:
            self._hash([source for source in sources if isinstance(source, AnyPath)])
        groups = self._groups(sources)
        number = self.first_number
        while self.limit != 0 and (group := next(groups, None)) is not None:
            if isinstance(group, Spool):
                content, size = [group.digest], group.size
            else:
                self._hash([part.path for part in group])
                content = [self._content(part) for part in group]
                size = sum(
                    (part.stop or self.digests.size(part.path)) - part.start for part in group
                )
                for part in group:
                    self._take(self.digests[part.path])
            if self.limit is not None and number == self.first_number:
                # A limited call is known by how it starts, since the rest may never be read.
                self.taken.append(self._mark([content, self.limit]))
                if self.taken[-1] in self.already_in:
                    self.passed_over, self.taken = self.passed_over + 1, []
                    return
            key = fingerprint.of_json([self.recipe, self.shard_size, self.limit, number, content])
            yield Task(key[:32], number, group, size, self.shard_size, self.limit)
            number += 1

    @property
    def _task_bytes(self) -> int:
        return min(max(16 * self.shard_size, _SMALLEST_TASK), _LARGEST_TASK)

    def _mark(self, content: object) -> str:
        """The same bytes read with other options, such as another field, are another input."""
        return fingerprint.of_json([self.recipe, content])

    def _take(self, digest: str) -> None:
        partly = self._mark([digest, "perhaps only in part"])
        if partly in self.already_in and self.limit is None:
            warn(f"{self.folder.path}: already holds the start of an input that is being appended.")
        self.taken.append(self._mark(digest) if self.limit is None else partly)

    def _is_in_already(self, digest: str) -> bool:
        is_in = self._mark(digest) in self.already_in
        self.passed_over += is_in
        return is_in

    def _hash(self, files: list[AnyPath]) -> None:
        self.digests.compute(files, self.map_jobs, remember=self.writable)

    def _content(self, part: Part) -> str:
        return (
            f"{self.digests[part.path]} {format_by_name(part.path.name)} {part.start} {part.stop}"
        )

    def _groups(self, sources: list[AnyPath | Feed]) -> Iterator[list[Part] | Spool]:
        group: list[Part] = []
        held = 0
        for source in sources:
            if isinstance(source, AnyPath) and self.already_in:
                self._hash([source])
                if self._is_in_already(self.digests[source]):
                    continue
            size = self.digests.size(source) if isinstance(source, AnyPath) else None
            if group and (size is None or held + size > self._task_bytes):
                yield group
                group, held = [], 0
            if isinstance(source, Feed):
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

    def _spools(self, feed: Feed) -> Iterator[Spool]:
        chunks = feed.chunks(self.options)
        largest = min(self._task_bytes, _LARGEST_SPOOL)
        # Under a limit, start small: the feed may be slow, or endless.
        size = largest if self.limit is None else min(largest, 1024 * self.limit)
        while spool := Spool.write(self.folder, chunks, size):
            if self._is_in_already(spool.digest):
                spool.path.unlink()
            else:
                self._take(spool.digest)
                yield spool
            size = min(largest, 2 * size)
