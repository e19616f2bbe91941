"""A folder of fetched pieces, with a size limit, which the processes on a machine share.

Pieces are not synced to disk, since most are evicted before the kernel would write them. So none
is trusted after a reboot: names depend on the boot id, and old pieces are evicted in time.
"""

import errno
import hashlib
import os
import re
import secrets
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import DataError
from torchshards.storage import paths
from torchshards.storage.atomic import commit_file
from torchshards.storage.cache.turns import Turn, take_turn
from torchshards.storage.deadline import Stopwatch, notice, notice_seconds, time_limit
from torchshards.storage.lock import if_unused, lock_file, try_lock

_PIECE_NAME = re.compile(r"[0-9a-f]{32}-[0-9]+(\.part)?")  # nothing else is ever deleted
_DISK_BLOCK, _MOST_PARTS = 4096, os.sysconf("SC_IOV_MAX")
_LOCKS = 512  # lock files can never be deleted, so pieces share them
# This is hashed into every name, so that pieces in another layout are never read.
_PIECE_FORMAT = "crc32c-1536"
_LARGEST_DEFAULT = 64 << 30
_WAY_OUT = "Raise cache_size= (or TORCHSHARDS_CACHE_SIZE)"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchshards"
    return Path(os.environ.get("TORCHSHARDS_CACHE") or default).absolute()


@cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


@dataclass(frozen=True)
class Cache:
    """The cache's folder and size limit. The folder is created only when it is first needed."""

    root: Path
    stated_limit: int | None = None

    @classmethod
    def of(cls, folder: paths.PathLike | None = None, size: int | str | None = None) -> "Cache":
        if size is None:
            size = os.environ.get("TORCHSHARDS_CACHE_SIZE") or None
        return cls(
            cache_folder() if folder is None else paths.absolute(folder),
            None if size is None else arguments.byte_count("cache_size", size),
        )

    @cached_property
    def folder(self) -> Path:
        folder = self.root / "pieces-v1"
        try:
            (folder / "locks").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unusable(error) from None
        return folder

    @cached_property
    def limit(self) -> int:
        return self.stated_limit or min(_LARGEST_DEFAULT, shutil.disk_usage(self.folder).total // 4)

    def prefix(self, key: str) -> str:
        """Returns the start of the paths of `key`'s pieces. Piece n is this prefix and then n."""
        digest = hashlib.sha256(os.fsencode(f"{_boot()}{_PIECE_FORMAT} {key}")).hexdigest()
        return f"{self.folder}/{digest[:32]}-"

    def fill(
        self, piece: Path, size: int, produce: Callable[[], list[bytes]], lock_set: str = ""
    ) -> None:
        """Stores a piece unless it is there. Of many processes that ask, only one produces it.

        `produce` runs under a lock that other pieces of the `lock_set` share, so it must not fill
        one of those.
        """
        if _charged(size) > self.limit:
            raise DataError(
                f"{self.root}: a cache of {self.limit:,} bytes cannot hold a piece of {size:,}. "
                f"{_WAY_OUT}."
            )
        lock = self.folder / "locks" / f"{lock_set}{zlib.crc32(piece.name.encode()) % _LOCKS}"
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)  # the user may have cleared the cache
            with ExitStack() as fetching:
                turn = fetching.enter_context(take_turn(lock, "fetching a piece"))
                with suppress(FileNotFoundError):
                    if piece.stat().st_size == size:
                        return
                if turn.waited > time_limit() / 2:
                    # The lock's holder failed slowly. Let the other waiters try now, so that they
                    # do not each wait out the deadline in turn.
                    fetching.close()
                parts = produce()
                assert sum(map(len, parts)) == size
                self._store(piece, size, parts)
        except OSError as error:
            raise self._unusable(error) from None

    def fill_with_checksums(
        self,
        prefix: str,
        number: int,
        size: int,
        produce: Callable[[], list[bytes]],
        lock_set: str = "",
    ) -> None:
        """Like `fill`, but appends the checksums that csrc/io/piece_checksums.h describes."""

        def produce_with_checksums() -> list[bytes]:
            parts = produce()
            return [*parts, _C.piece_checksums(os.fsencode(prefix), number, parts)]

        piece = Path(f"{prefix}{number}")
        self.fill(piece, _C.size_with_checksums(size), produce_with_checksums, lock_set)

    def remembered(self, key: str, size: int, produce: Callable[[], bytes]) -> bytes:
        """Caches something small, such as a header, that every rank would otherwise fetch.

        It has locks of its own, since the fetch of a piece uses it for that piece's checksums.
        """
        if size and _charged(size) <= self.limit // 16:
            prefix = self.prefix(key)
            piece = Path(f"{prefix}0")
            for _ in range(2):
                self.fill_with_checksums(prefix, 0, size, lambda: [produce()], "small-")
                with suppress(OSError):  # evicted already, or on a bad part of the disk
                    stored = piece.read_bytes()
                    data = stored[:size]
                    checksums = _C.piece_checksums(os.fsencode(prefix), 0, [data])
                    if len(data) == size and stored[size:] == checksums:
                        return data
                    piece.unlink()
        return produce()

    def _store(self, piece: Path, size: int, parts: list[bytes]) -> None:
        with ExitStack() as writing:
            watch = Stopwatch()
            while not (partial := self._claim(size, writing)):
                watch.lap()
                # Twice the limit, since the pieces in use may themselves be waiting for a server.
                if watch.total > 2 * time_limit():
                    raise DataError(f"{self.root}: is full of pieces that are in use. {_WAY_OUT}.")
                if watch.total > notice_seconds():
                    notice(f"{self.root}: waiting for room, since all its pieces are in use")
                _C.unmap_idle_pieces(False)
                time.sleep(0.002)
            with partial.open("r+b", buffering=0) as file:
                _write_all(file.fileno(), parts)
            # Without the lock, a process that is counting could miss the renamed file.
            with self._lock_usage_file():
                commit_file(partial, piece, durable=False)

    def _lock_usage_file(self) -> AbstractContextManager[Turn]:
        """Locks the file that holds the number of bytes in use.

        A killed process can leave that number too high, until the pieces are next counted.
        """
        return take_turn(self.folder / "locks" / "bytes", "making room in the cache")

    def _claim(self, size: int, writing: ExitStack) -> Path | None:
        """Makes room, and gives a file to write the piece to. None if there is no room yet."""
        room = self.limit - _charged(size)
        out_of_date = self.folder / "locks" / "count-again"
        with self._lock_usage_file() as (usage_file, _):
            if usage_file is None:
                # A stopped process holds the lock. Count the pieces, and mark the total as stale.
                out_of_date.touch()
                return self._new_partial(size, writing) if self._evict(room) <= room else None
            stated = os.pread(usage_file, 8, 0)
            used = int.from_bytes(stated, "little")
            if len(stated) < 8 or used > room or out_of_date.exists():
                out_of_date.unlink(missing_ok=True)
                used = self._evict(room)
            fits = used <= room
            os.pwrite(usage_file, (used + fits * _charged(size)).to_bytes(8, "little"), 0)
            return self._new_partial(size, writing) if fits else None

    def _new_partial(self, size: int, writing: ExitStack) -> Path | None:
        """Creates a locked file with a random name: a stopped process may be writing this piece."""
        partial = self.folder / f"{secrets.token_hex(16)}-0.part"
        descriptor = writing.enter_context(lock_file(partial))
        writing.callback(partial.unlink, missing_ok=True)
        if not try_lock(partial, descriptor) or not os.fstat(descriptor).st_nlink:
            return None  # eviction mistook the file for one that a killed writer left
        os.ftruncate(descriptor, size)
        return partial

    def _evict(self, room: int) -> int:
        """Counts the pieces, drops the least recently used, and says how many bytes are left."""
        found = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if _PIECE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        age = 0 if entry.name.endswith(".part") else status.st_mtime_ns
                        found.append((age, entry.path, _charged(status.st_size)))
        used = sum(size for *_, size in found)
        # A little further than needed, so that a large cache is not counted for every piece.
        goal = room - self.limit // 64 if used > room else room
        for age, path, size in sorted(found):
            if age and used <= goal:
                break
            with if_unused(Path(path)) as unused:
                if unused:
                    Path(path).unlink(missing_ok=True)
                    used -= size
        return used

    def _unusable(self, error: OSError) -> DataError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return DataError(
            f"{self.root}: cannot serve as the cache ({error.strerror}). "
            f"{'Lower cache_size=, or choose' if full else 'Choose'} another folder with "
            "cache_dir= (or TORCHSHARDS_CACHE)."
        )


def _write_all(descriptor: int, parts: list[bytes]) -> None:
    """Uses few system calls. Each releases the GIL, and small writes fragment the page cache."""
    left = deque(memoryview(part) for part in parts if part)
    while left:
        written = os.writev(descriptor, list(islice(left, _MOST_PARTS)))
        while left and written >= len(left[0]):
            written -= len(left.popleft())
        if written:
            left[0] = left[0][written:]


def _charged(size: int) -> int:
    """What a file counts for against the limit. Even a tiny one takes up a disk block."""
    return max(size, _DISK_BLOCK)
