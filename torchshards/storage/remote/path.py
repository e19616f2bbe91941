"""Paths in object storage, with as much of pathlib.Path as formats and text readers use."""

from __future__ import annotations

import errno
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from torchshards.common.errors import DataError
from torchshards.storage import paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.remote.store import AccessError, Info, Store

_LARGEST_READ_AHEAD = 16 << 20


class _Status(NamedTuple):
    st_size: int


@dataclass(frozen=True, repr=False)
class RemotePath:
    store: Store = field(compare=False)
    key: str
    _shown: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_shown", self.store.show(self.key))

    def __str__(self) -> str:
        return self._shown

    def __repr__(self) -> str:
        return f"RemotePath({self._shown!r})"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.store, self.key.rpartition("/")[0])

    def __truediv__(self, name: str | PurePosixPath) -> RemotePath:
        """Refuses a name that leaves this folder, since names come from others' manifests."""
        if not paths.stays_inside(str(name)):
            raise DataError(f"{self}: a manifest names {name}, which is outside it. Correct that.")
        return RemotePath(self.store, f"{self.key}/{PurePosixPath(name)}")

    def with_name(self, name: str) -> RemotePath:
        return RemotePath(self.store, self.key.removesuffix(self.name) + name)

    def with_suffix(self, suffix: str) -> RemotePath:
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    def exists(self) -> bool:
        return self.store.info(self.key) is not None

    def is_dir(self) -> bool:
        return (info := self.store.info(self.key)) is not None and info.is_folder

    def is_file(self) -> bool:
        return (info := self.store.info(self.key)) is not None and not info.is_folder

    def iterdir(self) -> Iterator[RemotePath]:
        try:
            listing = self.store.listing(self.key)
        except AccessError as error:
            raise PermissionError(errno.EACCES, error.cause) from None
        if listing is None:
            raise OSError(errno.EACCES, "the server gives no list of files")
        return (RemotePath(self.store, f"{self.key}/{name}") for name in listing)

    def stat(self) -> _Status:
        return _Status(self._info.size)

    @property
    def _info(self) -> Info:
        info = self.store.info(self.key)
        if info is None or info.is_folder:
            raise FileNotFoundError(errno.ENOENT, "no such object")
        return info

    @property
    def version(self) -> str:
        """A hash of the size and the server's version. A copy elsewhere may have another."""
        info = self._info
        return hashlib.sha256(f"{info.size} {info.version}".encode()).hexdigest()

    @property
    def cache_key(self) -> str:
        return f"{self.store.identify(self.key)} {self.version}"

    def fetch_parts(self, start: int, stop: int) -> list[bytes]:
        return self.store.read(self.key, self._info, start, stop)

    def fetch(self, start: int, stop: int) -> bytes:
        return b"".join(self.fetch_parts(start, stop))

    def read_bytes(self, count: int = -1, offset: int = 0) -> bytes:
        """Reads through the cache, so that the ranks on a machine share one request."""
        size = self._info.size
        start, stop = min(offset, size), size if count < 0 else min(offset + count, size)
        return self.store.cache.remembered(
            f"{self.cache_key} bytes {start} {stop}", stop - start, lambda: self.fetch(start, stop)
        )

    def open(self, mode: str = "rb") -> io.BufferedReader:
        """Opens a stream that does not use the cache."""
        if mode != "rb":
            raise ValueError(f"{self}: opens only with mode 'rb'")
        return io.BufferedReader(_Stream(self))

    def matches(self) -> list[RemotePath]:
        """Expands this path as a glob. A folder on the way that cannot be listed is an error."""
        parts = self.key.split("/")
        fixed = next(number for number, part in enumerate(parts) if paths.is_pattern(part))
        top = RemotePath(self.store, "/".join(parts[:fixed]))
        return paths.in_natural_order(set(top._matches(parts[fixed:])))

    def _matches(self, parts: list[str]) -> Iterator[RemotePath]:
        if not parts:
            yield self
            return
        first, *rest = parts
        if first == "**":
            yield from self._matches(rest)
        for name in self.store.listing(self.key) or ():
            child = RemotePath(self.store, f"{self.key}/{name}")
            if name.startswith(".") > first.startswith(".") or not fnmatchcase(name, first):
                continue
            if not rest:
                yield child
            if (rest or first == "**") and child.is_dir():
                child._check_can_be_searched()
                yield from child._matches(parts if first == "**" else rest)

    def _check_can_be_searched(self) -> None:
        paths.check_depth(self, self.key.count("/"))
        # A web server can link to a folder and then give no page for it.
        if self.store.listing(self.key) is None and not self.store.lists_everything:
            raise DataError(
                f"{self}: is a folder, but the server gives no list of its files. Check the "
                "server, or use a glob that leaves it out."
            )


AnyPath = Path | RemotePath


def is_remote(location: object) -> bool:
    return isinstance(location, str) and bool(
        re.match(r"(?!file:)([a-z]+::)*[a-z][a-z0-9+]*://", location)
    )


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def is_in_hub_repository(path: AnyPath) -> bool:
    """A path in a repository is pinned to a commit. The hub's buckets have no commits."""
    return str(path).startswith("hf://") and not str(path).startswith("hf://buckets/")


def locate(location: paths.PathLike, options: Mapping[str, Any] | None, cache: Cache) -> AnyPath:
    """Turns a URL into a RemotePath, and a path into an absolute one, which survives a chdir."""
    location = os.fspath(location)
    if not is_remote(location):
        # With one slash, "file:/a" is a relative path, and corpora may have been written there.
        meant = paths.in_file_url(location) if location.startswith("file://") else None
        return paths.absolute(location if meant is None else meant)
    store: Store
    if is_http(location):
        from torchshards.storage.remote.http_store import HttpStore

        store = HttpStore(location, options or {}, cache)
    else:
        from torchshards.storage.remote.fsspec_store import FsspecStore

        store = FsspecStore(location, options or {}, cache)
    return RemotePath(store, store.start)


class _Stream(io.RawIOBase):
    """A seekable stream. While reads are sequential, each request is twice as large as the last."""

    def __init__(self, path: RemotePath) -> None:
        self._path, self._size = path, path.stat().st_size
        self._position = self._held_from = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        skipped = self._position - self._held_from
        if not 0 <= skipped < len(self._held):
            ahead = min(2 * skipped, _LARGEST_READ_AHEAD) if skipped == len(self._held) else 0
            stop = min(self._size, self._position + max(len(buffer), ahead))
            self._held = memoryview(self._path.fetch(self._position, stop))
            self._held_from, skipped = self._position, 0
        part = self._held[skipped : skipped + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
