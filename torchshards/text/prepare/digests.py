"""Hashes the content of input files, and saves the hashes so that a file is not read twice."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.atomic import write_atomically
from torchshards.storage.reading import unreadable
from torchshards.storage.remote.path import AnyPath, RemotePath, is_in_hub_repository

# A file is hashed in sections, so that one huge file keeps every core busy.
Section = tuple[Path, int]  # A file, and the offset at which the section starts.
Job = list[Section]
MapJobs = Callable[[Callable[[Job], list[bytes]], list[Job]], Iterable[list[bytes]]]

_Saved = dict[str, tuple[int, int, int, int, str]]  # A file's stamp and then its digest, by path.

_SECTION_BYTES = 16 << 20  # Stored digests depend on this size, so it must not change.
_SECTIONS_PER_JOB = 256
# A file written within one tick of its timestamp could change again and keep that timestamp.
_SETTLED_NANOSECONDS = 2 * 10**9


def stamp_of(path: AnyPath) -> list[int]:
    """The file's size, and then other numbers that change whenever its content does."""
    try:
        if isinstance(path, RemotePath):
            return [path.stat().st_size, int(path.version, 16)]
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return [status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns]


def hash_sections(sections: list[Section]) -> list[bytes]:
    digests = []
    buffer = memoryview(bytearray(1 << 18))
    for path, offset in sections:
        digest, left = hashlib.sha256(), _SECTION_BYTES
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(offset)
                while left and (count := file.readinto(buffer[:left])):
                    digest.update(buffer[:count])
                    left -= count
        except OSError as error:
            raise unreadable(path, error) from None
        digests.append(digest.digest())
    return digests


def _of_address(path: RemotePath) -> str:
    return hashlib.sha256(f"{path} {path.version}".encode()).hexdigest()


class Digests:
    def __init__(self, saved_at: Path) -> None:
        self._saved_at = saved_at
        self._stamps: dict[AnyPath, list[int]] = {}
        self._digests: dict[AnyPath, str] = {}
        self._saved: dict[str, Any] = {}
        with suppress(DataError):  # The files are then hashed again.
            self._saved = json_files.decode(saved_at, json_files.read_json(saved_at), _Saved)

    def stamp(self, path: AnyPath) -> list[int]:
        if path not in self._stamps:
            self._stamps[path] = stamp_of(path)
        return self._stamps[path]

    def size(self, path: AnyPath) -> int:
        return self.stamp(path)[0]

    def __getitem__(self, path: AnyPath) -> str:
        return self._digests[path]

    def former(self, path: AnyPath) -> str:
        """The digest that the first release stored. For a hub file, it changed at every commit."""
        return _of_address(path) if isinstance(path, RemotePath) else self[path]

    def compute(self, files: Iterable[AnyPath], map_jobs: MapJobs, save: bool) -> None:
        unknown = []
        for path in dict.fromkeys(file for file in files if file not in self._digests):
            *stamp, digest = self._saved.get(str(path), [None])
            if isinstance(path, RemotePath):
                # The server's version stands for the content, so the file is downloaded only once.
                # The hub's versions are hashes. Others may be a time, and need the address too.
                is_content = is_in_hub_repository(path)
                self._digests[path] = path.version if is_content else _of_address(path)
            elif stamp == self.stamp(path):
                self._digests[path] = digest
            else:
                unknown.append(path)
        if not unknown:
            return
        settled_before = time.time_ns() - _SETTLED_NANOSECONDS
        hashed = (d for job in map_jobs(hash_sections, list(self._jobs(unknown))) for d in job)
        for path in unknown:
            sections = b"".join(next(hashed) for _ in self._offsets(path))
            self._digests[path] = hashlib.sha256(sections).hexdigest()
            if self._stamps[path][-1] < settled_before:
                self._saved[str(path)] = [*self._stamps[path], self._digests[path]]
        if save:
            write_atomically(self._saved_at, json.dumps(self._saved).encode())

    def _offsets(self, path: AnyPath) -> range:
        return range(0, self.size(path), _SECTION_BYTES)

    def _jobs(self, files: list[Path]) -> Iterator[Job]:
        job: Job = []
        size = 0
        for path in files:
            for offset in self._offsets(path):
                job.append((path, offset))
                size += min(_SECTION_BYTES, self.size(path) - offset)
                if size >= _SECTION_BYTES or len(job) == _SECTIONS_PER_JOB:
                    yield job
                    job, size = [], 0
        if job:
            yield job
