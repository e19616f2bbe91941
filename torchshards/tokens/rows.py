"""Rows of tokens as a torch Dataset."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from torchshards import _C
from torchshards.common import arguments
from torchshards.dataset import RecordsFront, SourceDataset, with_records
from torchshards.source import PadLengths
from torchshards.tokens.source import TokenSource

# Shuffled documents need an epoch to have rows at all. A Dataset has a Loader's first, at seed 0.
_FIRST_EPOCH_KEY = _C.Order(1, _C.Shuffle.none, seed=0).key(0)


class Rows(SourceDataset[Any]):
    """A picklable Dataset of int64 [length] tensors, and what a Loader reads.

    Get one from `Corpus.windows`, `Corpus.padded` or `Corpus.packed`.
    """

    _source: TokenSource

    def __init__(self, cut: TokenSource) -> None:
        super().__init__(cut)
        self._read_rows = cut.row_reader([cut])

    @property
    def corpus(self) -> Any:
        """The `Corpus` that these rows were made from."""
        return self._source.corpus

    @property
    def pad_id(self) -> int:
        """The id that padding has in `input_ids`."""
        return self._source.pad_id

    @property
    def num_tokens(self) -> int:
        """The tokens in all rows, without padding."""
        return self._source.native.num_tokens

    @property
    def fill(self) -> float:
        """The share of all rows that is tokens and not padding."""
        return self.num_tokens / (len(self) * self.length)

    def attach(
        self,
        cache: RecordsFront,
        *,
        rename: Mapping[str, str] | None = None,
        pad_values: Mapping[str, Any] | None = None,
        pad_lengths: PadLengths | None = None,
    ) -> "Rows":
        """The same rows, whose batches also have the fields of the records under their row_ids.

        As a Dataset, each row is then a dict of its `input_ids` and its record.

        Args:
            cache: a RecordCache with a record for every row, as `fill_cache` makes.
            rename: other names for fields in the batches, by their stored names.
            pad_values, pad_lengths: by stored name, as for `RecordCache.rows`.
        """
        options = {"rename": rename, "pad_values": pad_values, "pad_lengths": pad_lengths}
        given = {name: value or {} for name, value in options.items()}
        return Rows(cast(TokenSource, with_records(self._source, cache, **given)))

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A DataLoader calls this once for a whole batch."""
        rows = [arguments.index("row", index, self._size) for index in indices]
        return self._read_rows([0] * len(rows), rows, [_FIRST_EPOCH_KEY] * len(rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._source,)

    def __repr__(self) -> str:
        kind = self._source.kind.name
        return f"<Rows: {len(self):,} x {self.length:,}, {kind}, {self.fill:.2%} full>"
