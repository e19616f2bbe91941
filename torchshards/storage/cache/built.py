"""Large tables that one process builds, and that every rank then maps from the cache.

A file is its table, the table's block checksums, and the table's size as a uint64. Unlike pieces,
these files are synced to disk, so they outlast a reboot, and machines may share them.
"""

import hashlib
import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchshards import _C
from torchshards.common.errors import warn
from torchshards.storage.atomic import PendingFile, remove_abandoned
from torchshards.storage.block_checksums import table_bytes
from torchshards.storage.cache.folder import Cache
from torchshards.storage.cache.turns import take_turn
from torchshards.storage.lock import if_unused, mark_in_use

Write = Callable[[bytes], object]
_TABLE_NAME = re.compile(r"[0-9a-f]{32}")  # Nothing else is ever evicted.
_SIZE = struct.Struct("<Q")


class Table(NamedTuple):
    file: _C.File
    lease: object = None  # The file is not evicted while this is alive.
    path: Path | None = None  # of the file that starts with the table, unless that is in memory


def in_memory(name: str, build: Callable[[Write], None]) -> Table:
    content = bytearray()
    build(content.extend)
    return Table(_C.File.in_memory(os.fsencode(name), np.frombuffer(content, np.uint8)))


def in_cache(
    cache: Cache, name: str, key: str, build: Callable[[Write], None], may_map: bool
) -> Table:
    """Like `stored`, but where the cache cannot be written, the table is built in memory."""
    try:
        return stored(cache, name, key, build, may_map)
    except OSError as error:
        warn(
            f"{cache.root}: cannot hold {name} ({error.strerror or error}), so every process "
            "builds it in memory. Choose another folder with cache_dir= (or TORCHSHARDS_CACHE)."
        )
    return in_memory(name, build)


def stored(
    cache: Cache, name: str, key: str, build: Callable[[Write], None], may_map: bool
) -> Table:
    """`key` must change with anything that changes the table. `name` is for messages."""
    path = cache.root / "tables-v1" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if table := _opened(path, may_map):
        return table
    work = path.with_suffix(".work")
    work.mkdir(parents=True, exist_ok=True)
    with take_turn(work / "lock", f"building {name}") as turn:
        if table := _opened(path, may_map):
            return table
        # Only the lock's holder can know that nobody is writing these.
        if turn.descriptor is not None:
            remove_abandoned(work)
        _store(path, work, build)
        table = _opened(path, may_map)
    with suppress(OSError):  # Another user's tables may not be ours to delete.
        _evict(path.parent, cache.limit)
    if not table:
        raise OSError("the file vanished")
    return table


def _store(path: Path, work: Path, build: Callable[[Write], None]) -> None:
    pending = PendingFile(work)
    try:
        build(pending.write)
        pending.write(pending.block_checksums + _SIZE.pack(pending.size))
        pending.commit(path)
    finally:
        pending.discard()


def _opened(path: Path, may_map: bool) -> Table | None:
    """None if the file is missing or has the wrong size."""
    lease = mark_in_use(path)
    try:
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            end = os.pread(file.fileno(), _SIZE.size, max(0, file_size - _SIZE.size))
    except FileNotFoundError:
        return None
    size = int.from_bytes(end, "little")
    if file_size != size + table_bytes(size) + _SIZE.size:
        return None
    with suppress(OSError):  # Another user's file can be read all the same.
        os.utime(path.with_suffix(".work"))
    name = os.fsencode(path)
    whole = (
        _C.File.pinned(name)
        if may_map
        else _C.File(_C.KnownFile(name, file_size), False, _C.Reads.unmapped)
    )
    way_out = "This file of the cache is damaged. Delete it, and it is built again."
    return Table(whole.checked(size, whole, size, _C.CheckedBlocks.once, "", way_out), lease, path)


def _evict(folder: Path, limit: int) -> None:
    """Deletes the tables that were opened longest ago, until the rest fit. Open ones stay."""
    tables = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if _TABLE_NAME.fullmatch(path.name):
                last_opened = path.with_suffix(".work").stat().st_mtime_ns
                tables.append((last_opened, path, path.stat().st_size))
    used = sum(size for *_, size in tables)
    for _, path, size in sorted(tables):
        if used <= limit:
            break
        with if_unused(path) as unused:
            if unused:
                path.unlink(missing_ok=True)
                used -= size
