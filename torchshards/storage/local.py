"""Paths for record caches and series, which may be file: URLs."""

import os
import re
from collections.abc import Mapping
from typing import Any

from torchshards.common.errors import warn
from torchshards.storage import paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.remote.path import AnyPath, is_remote, locate

# pathlib turns "s3://bucket" into "s3:/bucket", so one slash counts too.
_URL = re.compile(r"(?:[a-z]+::)*[a-z][a-z0-9+]+:/", re.IGNORECASE)


def locate_data(
    given: paths.PathLike, caller: str, storage_options: Mapping[str, Any] | None, cache: Cache
) -> AnyPath:
    """For a caller that also reads object storage."""
    if is_remote(name := os.fsdecode(given)):
        return locate(name, storage_options, cache)
    return paths.absolute(local_name(name, caller))


def local_name(given: paths.PathLike, caller: str) -> str:
    """The path or pattern that `given` stands for. A file: URL is understood, and no other."""
    name = os.fsdecode(given)
    if (meant := paths.in_file_url(name)) is not None:
        name = _prefer_stored_data(name, meant)
    elif is_remote(name) or (_URL.match(name) and not os.path.exists(name)):
        raise ValueError(f"{caller} needs a path on a file system, not a URL")
    if not name:
        raise ValueError(f'{caller} needs a path, not an empty one. The working folder is ".".')
    return name


def _prefer_stored_data(url: str, meant: str) -> str:
    """Chooses between the path that a file: URL means and a stray folder named after the URL.

    The first release took such a URL for a relative path, and wrote below a folder named "file:".
    """
    if not meant or not os.path.isdir(url):
        return meant
    has_both = paths.status(meant) and (not paths.is_folder(meant) or paths.entries(meant))
    stray = paths.absolute(url)
    used = meant if has_both else str(stray)
    warn(
        f"{url} means {meant}, but an earlier torchshards made the folder {stray} for it. "
        f"{used} is used. Move what you need to {meant}, and delete the other folder."
    )
    return used
