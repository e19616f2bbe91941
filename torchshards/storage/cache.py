"""A folder of fetched pieces, with a size limit, which the processes on a machine share.

Pieces are not synced to disk, since most are gone again before the kernel would write them. In
return, none is trusted after a reboot: their names depend on the boot, and old ones age out.
"""

import errno
import hashlib
import os
import re
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from torchshards import _C, arguments
from torchshards.errors import DataError
from torchshards.storage import paths
from torchshards.storage.atomic import commit_file
from torchshards.storage.lock import exclusive, if_unused

_OURS = re.compile(r"[0-9a-f]{32}-[0-9]+(\.part)?")  # nothing else is ever deleted
_DISK_BLOCK, _MOST_PARTS = 4096, os.sysconf("SC_IOV_MAX")
_LOCKS = 512  # lock files can never be deleted, so pieces share them
_PATIENCE_SECONDS = 60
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
    """Nothing is created until something is stored."""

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
        """Piece n of whatever `key` stands for is the file of this name, followed by n."""
        digest = hashlib.sha256(os.fsencode(f"{_boot()}{key}")).hexdigest()
        return f"{self.folder}/{digest[:32]}-"

    def fill(self, piece: Path, size: int, produce: Callable[[], list[bytes]]) -> None:
        """Unless it is there. However many processes ask at once, one of them produces it."""
        if _on_disk(size) > self.limit:
            raise DataError(
                f"{self.root}: a cache of {self.limit:,} bytes cannot hold a piece of {size:,}. "
                f"{_WAY_OUT}."
            )
        lock = self.folder / "locks" / str(zlib.crc32(piece.name.encode()) % _LOCKS)
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)  # the user may have cleared the cache
            with exclusive(lock):
                with suppress(FileNotFoundError):
                    if piece.stat().st_size == size:
                        return
                parts = produce()
                assert sum(map(len, parts)) == size
                self._store(piece, size, parts)
        except OSError as error:
            raise self._unusable(error) from None

    def remembered(self, key: str, size: int, produce: Callable[[], bytes]) -> bytes:
        """Something small, such as a header, that every rank would otherwise fetch."""
        if not 0 < _on_disk(size) <= self.limit // 16:
            return produce()
        piece = Path(f"{self.prefix(key)}0")
        while True:
            self.fill(piece, size, lambda: [produce()])
            with suppress(FileNotFoundError):  # evicted already
                return piece.read_bytes()

    def _store(self, piece: Path, size: int, parts: list[bytes]) -> None:
        partial = piece.with_suffix(".part")
        with ExitStack() as writing:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not self._claim(partial, size, writing):
                if time.monotonic() > deadline:
                    raise DataError(f"{self.root}: is full of pieces that are in use. {_WAY_OUT}.")
                _C.unmap_idle_pieces(False)
                time.sleep(0.002)
            writing.callback(partial.unlink, missing_ok=True)
            with partial.open("r+b", buffering=0) as file:
                _write_all(file.fileno(), parts)
            with exclusive(self._ledger):  # or a count in progress could miss it
                commit_file(partial, piece, durable=False)

    @property
    def _ledger(self) -> Path:
        """Holds the bytes in use. A killed process leaves that too high, until the next count."""
        return self.folder / "locks" / "bytes"

    def _claim(self, partial: Path, size: int, writing: ExitStack) -> bool:
        room = self.limit - _on_disk(size)
        with exclusive(self._ledger) as ledger:
            stated = os.pread(ledger, 8, 0)
            used = int.from_bytes(stated, "little")
            if len(stated) < 8 or used > room:
                used = self._evict(room)
            fits = used <= room
            os.pwrite(ledger, (used + fits * _on_disk(size)).to_bytes(8, "little"), 0)
            if fits:
                os.ftruncate(writing.enter_context(exclusive(partial)), size)
            return fits

    def _evict(self, room: int) -> int:
        """Counts the pieces, drops the least recently used, and says how many bytes are left."""
        found = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        age = 0 if entry.name.endswith(".part") else status.st_mtime_ns
                        found.append((age, entry.path, _on_disk(status.st_size)))
        used = sum(size for *_, size in found)
        # A little further than needed, so that a large cache is not counted for every piece.
        goal = room - self.limit // 64 if used > room else room
        for age, path, size in sorted(found):
            if age and used <= goal:
                break
            with if_unused(Path(path)) as unused:
                if unused:
                    os.unlink(path)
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
    """In few calls: each gives up the GIL, and small ones fill the page cache with small pages."""
    left = deque(memoryview(part) for part in parts if part)
    while left:
        written = os.writev(descriptor, list(islice(left, _MOST_PARTS)))
        while left and written >= len(left[0]):
            written -= len(left.popleft())
        if written:
            left[0] = left[0][written:]


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK
