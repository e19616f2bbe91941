"""Turning what the user typed into files, in an order that never changes."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

PathLike = str | os.PathLike[str]
Named = TypeVar("Named")


def absolute(path: PathLike) -> Path:
    """Pins a path down, so that a later chdir changes nothing."""
    return Path(os.path.expanduser(path)).absolute()


def in_natural_order(paths: Iterable[Named]) -> list[Named]:
    """Sorted by name, with part-2 before part-10."""

    def key(path: Named) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", str(path))
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], str(path)

    return sorted(paths, key=key)


def stays_inside(name: str) -> bool:
    """Whether it can only lead down from a folder, on any kind of server."""
    return (
        not name.startswith(("/", "\\"))
        and "://" not in name
        and ".." not in re.split(r"[/\\]", name)
    )


def is_pattern(path: PathLike) -> bool:
    return bool(re.search(r"[*?[]", os.fspath(path)))


def absolute_pattern(pattern: PathLike) -> str:
    return os.path.join(glob.escape(os.getcwd()), os.path.expanduser(pattern))


def matches(pattern: PathLike) -> list[Path]:
    return in_natural_order(map(Path, set(glob.glob(absolute_pattern(pattern), recursive=True))))
