"""Turning what the user typed into files, in an order that never changes.

glob, os.walk and Path.is_file take an error for absence, and a corpus would then lose files in
silence. The functions here raise DataError for anything that is there but cannot be read.
"""

import errno
import glob
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from torchshards.common.errors import DataError, warn

PathLike = str | os.PathLike[str]
Named = TypeVar("Named")
_DEEPEST_FOLDER = 128  # a server that follows a loop of links has folders without end
Item = TypeVar("Item")
Result = TypeVar("Result")
_FILES_WORTH_A_LISTING = 16
_listings: ContextVar[dict[str, set[str]] | None] = ContextVar("listings", default=None)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
_FILE_URL = re.compile(r"file:(?://localhost(?=/)|//|(?=/))(.*)", re.IGNORECASE | re.DOTALL)
_FILE_ENDING = re.compile(r"\.[A-Za-z][A-Za-z0-9]*\Z")


def absolute(path: PathLike) -> Path:
    """Expands ~ and makes the path absolute, so that a later chdir changes nothing."""
    return Path(os.path.expanduser(path)).absolute()


def in_file_url(name: str) -> str | None:
    """The path that a file: URL names, or None if `name` is no such URL."""
    url = _FILE_URL.fullmatch(name)
    return unquote(url[1]) if url else None


def in_natural_order(paths: Iterable[Named]) -> list[Named]:
    """Sorted by name, with part-2 before part-10."""

    def key(path: Named) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]+)", str(path))
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], str(path)

    return sorted(paths, key=key)


def stays_inside(name: str) -> bool:
    """Whether the relative path `name` stays inside its folder, on any kind of server."""
    return (
        not name.startswith(("/", "\\"))
        and "://" not in name
        and ".." not in re.split(r"[/\\]", name)
    )


def is_pattern(path: PathLike) -> bool:
    return bool(re.search(r"[*?[]", os.fspath(path)))


def absolute_pattern(pattern: PathLike) -> str:
    return os.path.join(glob.escape(os.getcwd()), os.path.expanduser(pattern))


def with_listings(
    work: Callable[[Item], Result], files: Iterable[object]
) -> Callable[[Item], Result]:
    """Gives `work`, in which `status` takes a name's absence from one listing of its folder.

    Formats ask for half a dozen names beside each file, and each is a request to a shared file
    system. Only folders that hold many of `files` are listed, since any other may be huge.
    """
    listings = dict(_listings.get() or {})
    for folder, count in Counter(str(f.parent) for f in files if isinstance(f, Path)).items():
        if count >= _FILES_WORTH_A_LISTING:
            with suppress(OSError):  # Looking names up works without a listing.
                listings[folder] = {"", ".", "..", *map(str.casefold, os.listdir(folder))}

    def work_with_listings(item: Item) -> Result:
        token = _listings.set(listings)
        try:
            return work(item)
        finally:
            _listings.reset(token)

    return work_with_listings


def status(path: PathLike) -> os.stat_result | None:
    """Follows links. None only if nothing has that name."""
    if listings := _listings.get():
        folder, name = os.path.split(path)
        if folder in listings and name.casefold() not in listings[folder]:
            return None
    try:
        return os.stat(path)
    except ValueError:  # no file name holds a NUL
        return None
    except OSError as error:
        if error.errno not in _ABSENT:
            raise DataError(
                f"{path}: cannot be read ({error.strerror}). Check it and the folders above it."
            ) from None
    if os.path.islink(path):
        raise DataError(f"{_dangling(path)}. Restore its target, or remove the link.")
    return None


def _dangling(link: PathLike) -> str:
    return f"{link}: cannot be read: it is a link to {os.readlink(link)}, which does not exist"


def is_folder(path: PathLike) -> bool:
    return (found := status(path)) is not None and stat.S_ISDIR(found.st_mode)


def entries(folder: PathLike) -> list[os.DirEntry[str]]:
    """Lists a folder by name. lost+found is left out, since only root can list it."""
    try:
        with os.scandir(folder) as listing:
            return sorted((e for e in listing if e.name != "lost+found"), key=lambda e: e.name)
    except OSError as error:
        raise DataError(f"{folder}: cannot be listed ({error.strerror}). Check it.") from None


def leads_to_folder(entry: os.DirEntry[str]) -> bool:
    """Whether the entry is a folder, or a link to one.

    A broken link is an error, since a whole folder of data may be missing. If its name has a file
    ending, it is only warned of.
    """
    if not entry.is_symlink():
        return entry.is_dir()
    if _FILE_ENDING.search(entry.name) and not os.path.exists(entry.path):
        warn(f"{_dangling(entry.path)}. Restore its target, or remove the link.")
        return False
    return is_folder(entry.path)


def check_depth(folder: object, depth: int) -> None:
    if depth > _DEEPEST_FOLDER:
        raise DataError(
            f"{str(folder)[:200]}...: lies more than {_DEEPEST_FOLDER} folders deep. Remove any "
            "loop of links, or use a glob without **."
        )


def matches(pattern: PathLike) -> list[Path]:
    """What glob.glob finds with recursive=True, but `**` never goes round a loop of links."""
    parts = absolute_pattern(pattern).split("/")
    found = set(_matches("/", [part for part in parts if part]))
    wants_folders = not parts[-1]
    return in_natural_order(Path(path) for path in found if not wants_folders or is_folder(path))


def _matches(folder: str, parts: list[str], above: tuple[str, ...] = ()) -> Iterator[str]:
    """`above` holds the real paths of the folders that `**` has come down through."""
    if not parts:
        yield folder
        return
    first, *rest = parts
    if not is_pattern(first):
        path = os.path.join(folder, first)
        if is_folder(path) if rest else status(path):
            yield from _matches(path, rest)
        return
    if first == "**":
        if (real := os.path.realpath(folder)) in above:
            return
        check_depth(folder, len(above))
        above = (*above, real)
        yield from _matches(folder, rest)
    for entry in entries(folder):
        is_hidden = entry.name.startswith(".") and not first.startswith(".")
        if is_hidden or not fnmatchcase(entry.name, first):
            continue
        if (rest or first == "**") and leads_to_folder(entry):
            yield from _matches(entry.path, parts if first == "**" else rest, above)
        elif not rest:
            yield entry.path
