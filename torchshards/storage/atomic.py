"""The one way that files are written: in full under a temporary name, then renamed."""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from torchshards.storage.block_checksums import BlockChecksums

_TEMPORARY = re.compile(r"\.torchshards-[0-9a-f]{16}\.tmp")


class PendingFile:
    """A file being written. It gets its real name only at `commit`, once it is whole on disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f".torchshards-{secrets.token_hex(8)}.tmp"
        self._file = self._path.open("xb")
        self._hash = hashlib.sha256()
        self._blocks = BlockChecksums()
        self._kept = False
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self.size += self._file.write(data)
        self._hash.update(data)
        self._blocks.update(data)

    @property
    def block_checksums(self) -> bytes:
        return self._blocks.table()

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def commit(self, target: Path) -> None:
        self._file.close()
        commit_file(self._path, target)

    def keep_temporary(self) -> Path:
        """Finishes it under its temporary name, for the caller or `remove_abandoned` to delete."""
        self._file.close()
        self._kept = True
        return self._path

    def discard(self) -> None:
        """Deletes the unfinished file. It does nothing after `commit` or `keep_temporary`."""
        if self._kept:
            return
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()
        self._path.unlink(missing_ok=True)


def commit_file(finished: Path, target: Path, durable: bool = True) -> None:
    if not durable:
        os.replace(finished, target)
        return
    with finished.open("rb") as file:
        os.fsync(file.fileno())
    os.replace(finished, target)
    _sync_folder(target.parent)


def write_atomically(target: Path, data: bytes) -> None:
    pending = PendingFile(target.parent)
    try:
        pending.write(data)
        pending.commit(target)
    finally:
        pending.discard()


def remove_abandoned(folder: Path) -> None:
    """Deletes what killed writers left. The caller must hold the folder's lock."""
    for path in folder.iterdir():
        if _TEMPORARY.fullmatch(path.name):
            path.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
