"""How rows of tokens become batches."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.source import (
    BatchOptions,
    Collation,
    CompactBatches,
    RowReader,
    Target,
    choose_fields,
)
from torchshards.tokens.fields import FIELDS, USUAL_FIELDS, shapes

_PINNED_BYTES_A_TOKEN = 32


class TokenRows(Protocol):
    """What a collation needs to know of a `TokenSource`."""

    @property
    def length(self) -> int: ...
    @property
    def native(self) -> _C.Rows: ...
    @property
    def stored_tokens(self) -> int: ...
    @property
    def token_bytes(self) -> int: ...
    @property
    def largest_id(self) -> int: ...
    @property
    def fetch_ahead_bytes(self) -> int: ...
    @property
    def is_trimmed(self) -> bool: ...
    def at_length(self, length: int) -> "TokenRows": ...
    def check_boundaries(self) -> None: ...
    def exclusions(self, numbers: NDArray[np.int64]) -> _C.Exclusions: ...
    def with_boundaries(self, *, from_index: bool) -> _C.Rows: ...


class TokenCollation(Collation):
    def __init__(self, sources: Sequence[TokenRows], options: BatchOptions) -> None:
        self.fields = choose_fields(options.fields, USUAL_FIELDS, FIELDS)
        self._sources, self._options, self._length = sources, options, sources[0].length
        self._needs_boundaries = (
            options.mask_boundaries
            or options.with_costs
            or any(FIELDS[name].needs_boundaries for name in self.fields)
        )
        if self._needs_boundaries:
            for source in sources:
                source.check_boundaries()
        # The corpora are uploaded once. This list holds them for every batch size and length.
        self._uploaded: list[Any] = []
        self._exclusions: list[_C.Exclusions | None] = []

    def at_length(self, length: int) -> "TokenCollation":
        other = copy.copy(self)
        other._sources = [source.at_length(length) for source in self._sources]
        other._length = length
        return other

    def excluding(self, documents: Sequence[NDArray[np.int64]]) -> "TokenCollation":
        other = copy.copy(self)
        other._exclusions = [
            source.exclusions(numbers) if len(numbers) else None
            for source, numbers in zip(self._sources, documents, strict=True)
        ]
        return other

    def check_batch_size(self, batch_size: int) -> None:
        if batch_size * self._length >= 2**31 - 1:
            raise ValueError(
                f"a batch of {batch_size:,} x {self._length:,} has too many tokens: "
                "it must stay under 2**31. batch_size counts rows on one rank."
            )
        max_segments = self._options.max_segments
        if max_segments is not None and max_segments < batch_size:
            raise ValueError(
                f"max_segments={max_segments} is too few for {batch_size} rows. It "
                "counts the segments of a whole batch, and each row has at least one."
            )

    def shape_for_out(self, field: str, batch_size: int) -> tuple[int, ...]:
        per, max_segments = FIELDS[field].per, self._options.max_segments
        if per == _C.Per.batch:
            way_out = " max_segments= fixes it." if field == "max_seqlen" else ""
            raise ValueError(f"out= cannot take {field!r}, an int.{way_out}")
        changes = f"out= cannot take {field!r}: its size changes from step to step."
        if per == _C.Per.segment and not max_segments:
            raise ValueError(f"{changes} Pass max_segments=.")
        drawn = (source for source in self._sources if source.length == self._length)
        if per == _C.Per.token and all(source.is_trimmed for source in drawn):
            raise ValueError(f"{changes} Drop trim_to_multiple=.")
        return shapes(batch_size, self._length, max_segments or 0)[int(per)]

    def request(self, batch_size: int) -> _C.Request:
        return self._request(self._native_sources(resident=False), batch_size, narrow=False)

    def compact(self, batch_size: int, target: Target) -> CompactBatches | None:
        """Tokens travel as they are stored, in 2 or 4 bytes, and one kernel writes every field."""
        if (kernels := target.kernels()) is None:
            return None
        from torchshards.tokens.expansion import KernelExpansion, ResidentCorpora  # imports torch

        sources = self._native_sources(self._options.resident)
        token_bytes = max(source.token_bytes for source in self._sources)
        if self._options.resident and not self._uploaded:
            counts = [source.stored_tokens for source in self._sources]
            self._uploaded.append(ResidentCorpora(sources, counts, token_bytes, target))
        resident = self._uploaded[0] if self._uploaded else None
        expansion = KernelExpansion(kernels, self.fields, batch_size, token_bytes, target, resident)
        return CompactBatches(
            self._request(sources, batch_size, narrow=True),
            expansion.expand,
            _PINNED_BYTES_A_TOKEN * batch_size * self._length,
        )

    def _native_sources(self, resident: bool) -> _C.Sources:
        # Separators are looked for in the tokens that pass through the host. With a resident
        # corpus none do. Costs and a step's targets are of other ranks' rows too. So those need
        # an index.
        counts_documents = self._options.mask_boundaries and "step_targets" in self.fields
        from_index = resident or self._options.with_costs or counts_documents
        rows = [
            source.with_boundaries(from_index=from_index)
            if self._needs_boundaries
            else source.native
            for source in self._sources
        ]
        largest_ids = [source.largest_id for source in self._sources if self._options.check_ids]
        return _C.Sources(rows, largest_ids, self._length)

    def _request(self, sources: _C.Sources, batch_size: int, *, narrow: bool) -> _C.Request:
        fetched = filter(None, (source.fetch_ahead_bytes for source in self._sources))
        return _C.token_request(
            sources,
            self.fields,
            batch_size,
            mask_boundaries=self._options.mask_boundaries,
            max_segments=self._options.max_segments or 0,
            fetch_ahead_bytes=min(fetched, default=0),
            narrow=narrow,
            resident=narrow and self._options.resident,
            exclusions=self._exclusions,
            in_chunks=self._options.in_chunks,
            chunk_memory=self._options.chunk_memory,
        )


def token_row_reader(sources: Sequence[TokenRows], length: int) -> RowReader:
    """Each row is an int64 [length] tensor. All the rows of a call are read in one native call."""
    import torch

    largest_ids = [source.largest_id for source in sources]
    fetcher = _C.Fetcher(_C.Sources([source.native for source in sources], largest_ids, length))
    return lambda *draws: list(torch.from_numpy(fetcher.fetch(*draws)).unbind())
