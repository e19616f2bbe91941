"""One file of series, wherever it lies and whichever format it has."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.series import converting
from torchshards.series.columns import NotSeriesError
from torchshards.series.listing import JSON_ENDINGS
from torchshards.storage import arrow_ipc, json_files, signatures
from torchshards.storage.cache.folder import Cache
from torchshards.storage.file_systems import checked_reads, reads_for
from torchshards.storage.pieces.fetching import FetchedFile
from torchshards.storage.reading import AnyPath, is_file, read_bytes, size_of
from torchshards.storage.remote.path import RemotePath
from torchshards.tokens.files import sample_of

_PROBES = 4  # samples of each file in the fingerprint; saved states depend on this number
PIECE_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class OpenedFile:
    path: AnyPath  # as the user knows it
    stamp: str  # its size and a sample, which a copy shares
    arrow_path: AnyPath  # `path`, or the file in the cache that it was converted to
    arrow_bytes: int
    headers: arrow_ipc.Headers
    native: _C.File
    identity: _C.FileIdentity | None = None  # of a local Arrow file
    keeper: object = None  # `native` can be read for as long as this lives

    @property
    def is_remote(self) -> bool:
        return isinstance(self.arrow_path, RemotePath)

    def check_unchanged(self) -> None:
        """Only a local Arrow file needs it. A store itself refuses another version."""
        if self.identity:
            _C.check_unchanged(os.fsencode(str(self.path)), self.identity)

    def for_pyarrow(self, pyarrow: Any) -> Any:
        """It is not mapped, since truncating it under pyarrow would crash the process."""
        self.check_unchanged()
        if isinstance(self.arrow_path, Path):
            return pyarrow.OSFile(os.fsencode(self.arrow_path))
        return pyarrow.PythonFile(self.arrow_path.open("rb"), "r")


def open_file(path: AnyPath, column: str, frequency: str | None, cache: Cache) -> OpenedFile:
    identity = None
    if isinstance(path, Path):
        identity = _C.identify(os.fsencode(path), _PROBES)
        stamp, version = f"{identity.size} {identity.sample}", f"{path} {identity.stamp}"
    else:
        stamp, version = f"{size_of(path)} {sample_of(path, _PROBES)}", path.cache_key
    head = read_bytes(path, signatures.HEAD_BYTES)
    is_arrow = head.startswith((arrow_ipc.FILE_MAGIC, arrow_ipc.STREAM_MAGIC))
    is_parquet = head.startswith(converting.PARQUET_MAGIC)
    if is_parquet or (path.name.lower().endswith(JSON_ENDINGS) and not is_arrow):
        frequency = "" if is_parquet else frequency or frequency_beside(path.parent)
        table = converting.as_arrow(
            path, f"{version} {stamp}", is_parquet, column, frequency, cache
        )
        assert table.path is not None
        headers = arrow_ipc.read_headers(table.path, table.file.size)
        return OpenedFile(
            path, stamp, table.path, table.file.size, headers, table.file, None, table
        )
    try:
        headers = arrow_ipc.read_headers(path)
    except DataError as error:
        raise error if is_arrow else NotSeriesError(error) from None
    if sum(batch.rows for batch in headers.batches) > 2**40:
        raise DataError(f"{path}: claims an impossible number of rows. Restore it.")
    if isinstance(path, RemotePath):
        fetched = FetchedFile(path, size_of(path), PIECE_BYTES, PIECE_BYTES // 32, cache)
        return OpenedFile(path, stamp, path, fetched.size, headers, fetched.native, None, fetched)
    assert identity is not None
    known = _C.KnownFile(os.fsencode(path), identity)
    mapped = _C.File(known, True, reads_for(path, checked_reads(None)))
    return OpenedFile(path, stamp, path, identity.size, headers, mapped, identity)


def frequency_beside(folder: AnyPath) -> str:
    """GluonTS saves a metadata.json beside a dataset's folders train and test."""
    for place in (folder, folder.parent) if folder.name in ("train", "test") else (folder,):
        with suppress(DataError):  # A file of that name may be anything.
            if is_file(place / "metadata.json"):
                content: Mapping[str, Any] = json_files.load(place / "metadata.json").content
                return found if isinstance(found := content.get("freq"), str) else ""
    return ""
