"""Finds which layout a folder's records have, or creates a cache in it."""

import errno
import os
import re
from pathlib import Path

from torchshards.common.errors import DataError
from torchshards.records import append_log, npz
from torchshards.records.layout import Layout
from torchshards.records.remote import RemoteLayout
from torchshards.storage import paths
from torchshards.storage.lock import exclusive
from torchshards.storage.reading import AnyPath, exists
from torchshards.storage.remote.path import RemotePath

_DEFAULT_SHARDS = 16
_DATA_FILES = {append_log.META: r"records-([0-9]+)\.data", npz.META: r"data-([0-9]+)\.bin"}


def open_layout(folder: AnyPath, num_shards: int | None, readonly: bool) -> Layout:
    if isinstance(folder, RemotePath):
        return _remote_layout(folder)
    if exists(folder) and not folder.is_dir():
        raise DataError(f"{folder}: is a file. Give the cache's folder.")
    if exists(folder / append_log.META):
        return _with_all_shards(folder, append_log.AppendLogLayout.load(folder), append_log.META)
    if exists(folder / npz.META):
        return _with_all_shards(folder, npz.NpzLayout(folder), npz.META)
    for meta in _DATA_FILES if exists(folder) else ():
        # The second look is for a cache that another process has made and written to meanwhile.
        if _data_file_with_records(folder, meta, 0) and not exists(folder / meta):
            raise DataError(f"{folder}: has records but no {meta}. Restore that file.")
    try:
        if not readonly:
            folder.mkdir(parents=True, exist_ok=True)
            with exclusive(folder / append_log.CREATE_LOCK):
                if not exists(folder / append_log.META):
                    append_log.AppendLogLayout(folder, num_shards or _DEFAULT_SHARDS).create()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise DataError(
            f"{folder}: holds no record cache, and cannot be written to. Check the path."
        ) from None
    if not exists(folder / append_log.META):
        raise DataError(f"{folder}: holds no record cache. Check the path.")
    return append_log.AppendLogLayout.load(folder)


def _remote_layout(folder: RemotePath) -> Layout:
    if exists(folder / append_log.META):
        return RemoteLayout.load(folder)
    if exists(folder / npz.META):
        raise DataError(
            f"{folder}: is an NPZ cache, which is not read from object storage. Download it, or "
            "upload what `convert` makes of it."
        )
    raise DataError(
        f"{folder}: holds no record cache. Check the URL. To make one, write it to a folder and "
        "upload that."
    )


def _with_all_shards(folder: Path, layout: Layout, meta: str) -> Layout:
    """With too low a count of shards, the keys in the others would read as missing."""
    if os.access(folder, os.R_OK) and (
        name := _data_file_with_records(folder, meta, layout.num_shards)
    ):
        raise DataError(
            f"{folder / meta}: says that there are {layout.num_shards} shards, but {name} "
            "holds records too. Restore it, or move that file away if it is another cache's."
        )
    return layout


def _data_file_with_records(folder: Path, meta: str, first_shard: int) -> str | None:
    for name in (entry.name for entry in paths.entries(folder)):
        if (found := re.fullmatch(_DATA_FILES[meta], name)) and int(found[1]) >= first_shard:
            status = paths.status(folder / name)
            if status is not None and status.st_size:
                return name
    return None
