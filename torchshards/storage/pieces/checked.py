"""A remote file whose pieces are compared with its block checksums as they are fetched."""

from dataclasses import dataclass

from torchshards import _C
from torchshards.common.errors import DataError
from torchshards.storage.block_checksums import WAY_OUT, table_bytes
from torchshards.storage.remote.path import AnyPath, RemotePath

_TABLE_BYTES_AT_ONCE = 64 << 10  # One request then serves many pieces.


@dataclass(frozen=True)
class BlockTable:
    """Where a file's table is: from `offset` in a file of `file_size` bytes, among other tables."""

    path: AnyPath
    file_size: int
    offset: int


@dataclass(frozen=True)
class CheckedObject:
    """A remote file whose manifest gives its size and checksums, so no look-up is needed yet."""

    path: RemotePath
    size: int
    sha256: str
    table: BlockTable

    def __str__(self) -> str:
        return str(self.path)

    @property
    def cache_key(self) -> str:
        return f"checked {self.sha256}"

    def fetch_parts(self, start: int, stop: int) -> list[bytes]:
        """The range must be of whole blocks. One that does not match is fetched once more."""
        table = self.table.path
        assert isinstance(table, RemotePath) and start % _C.CHECKSUM_BLOCK_BYTES == 0
        for path, size in ((self.path, self.size), (table, self.table.file_size)):
            if not path.is_file():
                raise DataError(f"{path}: is missing, though its manifest lists it. Restore it.")
            if (found := path.stat().st_size) != size:
                raise DataError(
                    f"{path}: has {found:,} bytes, but its manifest describes {size:,}. "
                    "One of them is cut short or out of date: restore it."
                )
        first, end = (self.table.offset + table_bytes(at) for at in (start, stop))
        around = first - first % _TABLE_BYTES_AT_ONCE
        cached = table.read_bytes(end + -end % _TABLE_BYTES_AT_ONCE - around, around)
        parts = self.path.fetch_parts(start, stop)
        if _C.block_checksums(parts) == cached[first - around : end - around]:
            return parts
        parts = self.path.fetch_parts(start, stop)
        if _C.block_checksums(parts) == table.fetch(first, end):
            return parts
        raise DataError(
            f"{self.path}: bytes {start:,} to {stop:,} do not match their checksums in "
            f"{table.name}. {WAY_OUT}"
        )
