"""Tokenised documents, with what a corpus stores beside their tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards.text.tokenizers.base import Encoded
from torchshards.tokens.formats.prepared_columns import Origin


class Masked(NamedTuple):
    """One document's ids, and for each, whether predicting it counts in the loss."""

    ids: NDArray[Any]
    flags: NDArray[np.bool_]


class Kept(NamedTuple):
    """The fields of one record that were asked for. If it lacks any, the names of those it has."""

    values: Mapping[str, Any]
    other_fields: Sequence[str] = ()
    types: Mapping[str, Any] | None = None  # as in WithFields

    def type_of(self, name: str) -> Any:
        return self.types.get(name) if self.types else None


@dataclass(frozen=True)
class Documents:
    encoded: Encoded
    flags: NDArray[np.bool_] | None  # one for each token; None if the options make no masks
    origins: list[Origin]
    kept: list[Kept]  # empty if no field is kept

    @classmethod
    def join(cls, parts: Sequence["Documents"]) -> "Documents":
        """There must be at least one part."""
        tokens, lengths = map(np.concatenate, zip(*(part.encoded for part in parts), strict=True))
        flags = [part.flags for part in parts if part.flags is not None]
        return cls(
            Encoded(tokens, lengths),
            np.concatenate(flags) if flags else None,
            [origin for part in parts for origin in part.origins],
            [kept for part in parts for kept in part.kept],
        )

    def __len__(self) -> int:
        return len(self.origins)

    def select(self, keep: NDArray[np.bool_]) -> "Documents":
        if keep.all():
            return self
        flags = None if self.flags is None else self.flags[np.repeat(keep, self.encoded.lengths)]
        origins, kept = list(compress(self.origins, keep)), list(compress(self.kept, keep))
        return Documents(self.encoded.select(keep), flags, origins, kept)

    def slice(self, first: int, stop: int | None = None) -> "Documents":
        flags = self.flags
        if flags is not None:
            flags = Encoded(flags, self.encoded.lengths).slice(first, stop).tokens
        return Documents(
            self.encoded.slice(first, stop), flags, self.origins[first:stop], self.kept[first:stop]
        )
