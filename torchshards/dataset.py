"""Row sources as torch Datasets, which is the form in which users hold them."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import Dataset

from torchshards.common import arguments
from torchshards.source import ArraySource, RowSource

Row = TypeVar("Row")


class SourceDataset(Dataset[Row]):
    """The rows of one source, in their stored order."""

    def __init__(self, source: RowSource) -> None:
        self.length = source.length
        self._source, self._size = source, len(source)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(self._size))


def source_of(rows: SourceDataset[Any]) -> RowSource:
    return rows._source


class ArrayRows(SourceDataset[dict[str, Any]]):
    """Rows of records or series, for a Loader or a Mix.

    Get one from `RecordCache.rows`, `Series.padded` or `Series.windows`.

    As a Dataset, it gives each row's dict as it is stored, with no padding.
    """

    _source: ArraySource

    def __init__(self, cut: ArraySource) -> None:
        super().__init__(cut)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._source.item(arguments.index("row", index, self._size))

    def __repr__(self) -> str:
        return f"<ArrayRows: {len(self):,} of {self._source.name}>"


class RecordsFront(Dataset[dict[str, Any]]):
    """The part of `RecordCache` that rows of tokens call, since they cannot import records."""

    def _attached_to(self, rows: RowSource, **options: Any) -> RowSource:
        raise NotImplementedError


def with_records(rows: RowSource, cache: RecordsFront, **options: Any) -> RowSource:
    if not isinstance(cache, RecordsFront):
        raise TypeError(f"attach takes a ts.RecordCache, not {type(cache).__name__}")
    return cache._attached_to(rows, **options)
