"""Checks the footer of a Parquet file before its columns' metadata is asked for.

pyarrow's `RowGroupMetaData.column` lets a C++ exception escape if that metadata is damaged, which
aborts the process. Its readers build the same objects, and do report the error.
"""

import io
from collections.abc import Sequence
from typing import Any

from torchshards.common import extras


class _NoPages(io.RawIOBase):
    """Has a file's size, but stops a reader at its first page, which may unpack to any size."""

    def __init__(self, size: int) -> None:
        self._size, self.was_read = size, False

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._size

    def read(self, size: int = -1, /) -> bytes:
        self.was_read = True
        raise OSError("only the footer is checked")


class Footer:
    def __init__(self, metadata: Any, file_size: int) -> None:
        parquet = extras.require("pyarrow.parquet", "Reading Parquet")
        self._metadata, self._source = metadata, _NoPages(file_size)
        # With a buffer, every column's reader is made before any of them reads.
        self._file = parquet.ParquetFile(
            self._source, metadata=metadata, buffer_size=64, pre_buffer=False
        )

    def row_group(self, number: int, columns: Sequence[str] | None = None) -> Any:
        """A row group's metadata, in which these columns, or all, are safe to ask for.

        Damage raises OSError or one of pyarrow's errors.
        """
        self._source.was_read = False
        try:
            next(self._file.iter_batches(1, [number], columns, use_threads=False), None)
        except OSError:
            if not self._source.was_read:
                raise
        return self._metadata.row_group(number)
