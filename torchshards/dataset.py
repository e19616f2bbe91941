"""What records and series have in common: rows of arrays, which a Loader and a Mix take."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from torchshards import _C
from torchshards.common import arguments
from torchshards.tokens.fields import Batch
from torchshards.tokens.row_kinds import RowSource

ORIGIN_FIELDS = ("row_ids", "source_ids")


class Collation(ABC):
    """How rows of one kind become batches with certain fields."""

    @abstractmethod
    def request(self, for_device: bool) -> _C.ArrayRequest: ...

    @abstractmethod
    def finish(self, found: Batch) -> Batch:
        """From what the native side made, which may be on a device by now."""


@dataclass(frozen=True)
class ArraySpec:
    cuts: tuple["ArrayCut", ...]
    batch_size: int
    fields: tuple[str, ...] | None  # None for the usual ones

    def collation(self) -> Collation:
        return self.cuts[0].collation(self.cuts, self.fields)


class ArrayCut(RowSource):
    @abstractmethod
    def item(self, row: int) -> dict[str, Any]:
        """One row, as it is stored."""

    @abstractmethod
    def collation(self, cuts: Sequence[Any], fields: tuple[str, ...] | None) -> Collation:
        """For all the sources of a loader, of which this is the first."""

    def tokens_in(self, rows: int) -> int:
        return rows * self.length


class ArrayRows(Dataset[dict[str, Any]]):
    """Rows for a Loader or a Mix, from `RecordCache.rows` or `Series.padded`.

    As a Dataset, it gives each row's dict as it is stored, with no padding.
    """

    def __init__(self, cut: ArrayCut) -> None:
        self._cut = cut
        self.length = cut.length

    def __len__(self) -> int:
        return len(self._cut)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._cut.item(arguments.index("row", index, len(self)))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._cut.item, range(len(self)))

    def __repr__(self) -> str:
        return f"<ArrayRows: {len(self):,} of {self._cut.name}>"


def field_names(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    return (fields,) if isinstance(fields, str) else tuple(dict.fromkeys(fields))


def choose_fields(wanted: tuple[str, ...] | None, usual: list[str], more: list[str]) -> list[str]:
    known = list(dict.fromkeys([*usual, *more, *ORIGIN_FIELDS]))
    if unknown := [name for name in wanted or () if name not in known]:
        raise ValueError(f"unknown field {unknown[0]!r}. The fields are {', '.join(known)}.")
    if wanted == ():
        raise ValueError(f"fields is empty. Choose from {', '.join(known)}.")
    return list(wanted or dict.fromkeys(usual))
