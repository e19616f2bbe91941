"""What a batch holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from torchshards import _C
from torchshards.tokens.row_kinds import TokenSource

Batch = dict[str, Any]

_PER_TOKEN = ("input_ids", "targets", "labels", "position_ids", "document_ids", "attention_mask")
_PER_ROW = ("lengths", "row_ids", "source_ids", "prompt_lengths")
# In the order of enum Field in csrc/tokens/expand.h.
FIELDS = (*_PER_TOKEN, *_PER_ROW, "cu_seqlens")
FIELD_NUMBERS = {name: number for number, name in enumerate(FIELDS)}
_NEED_BOUNDARIES = {"position_ids", "document_ids", "cu_seqlens", "max_seqlen"}
_DTYPES = {"attention_mask": torch.bool, "cu_seqlens": torch.int32}
_ANY_ID = 2**32 - 1


def check_fields(fields: Iterable[str]) -> tuple[str, ...]:
    names = (fields,) if isinstance(fields, str) else tuple(dict.fromkeys(fields))
    known = (*FIELDS, "max_seqlen")
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown field {unknown[0]!r}. The fields are {', '.join(known)}.")
    if not names:
        raise ValueError(f"fields is empty. Choose from {', '.join(known)}.")
    return names


def dtype_of(field: str) -> torch.dtype:
    return _DTYPES.get(field, torch.int64)


def extent_of(field: str) -> str:
    """What the field has an element for."""
    return "segments" if field == "cu_seqlens" else "tokens" if field in _PER_TOKEN else "rows"


def shapes_by_extent(rows: int, width: int, num_segments: int) -> dict[str, tuple[int, ...]]:
    return {"tokens": (rows, width), "rows": (rows,), "segments": (num_segments + 1,)}


def largest_id(cut: TokenSource) -> int:
    """That its corpus may hold. Some writers number their special tokens past `vocab_size`."""
    corpus = cut.corpus
    if not corpus.vocab_size:
        return _ANY_ID
    return min(_ANY_ID, max(corpus.vocab_size - 1, corpus.eos_id or 0, corpus.pad_id or 0))


@dataclass(frozen=True)
class BatchSpec:
    cuts: tuple[TokenSource, ...]
    batch_size: int
    fields: tuple[str, ...]
    mask_boundaries: bool = False
    resident: bool = False
    max_segments: int | None = None
    check_ids: bool = True

    def __post_init__(self) -> None:
        if self.batch_size * self.length >= 2**31 - 1:
            raise ValueError(
                f"a batch of {self.batch_size:,} x {self.length:,} has too many tokens: "
                "it must stay under 2**31. batch_size counts rows on one rank."
            )
        if self.max_segments is not None and self.max_segments < self.batch_size:
            raise ValueError(
                f"max_segments={self.max_segments} is too few for {self.batch_size} rows. It "
                "counts the segments of a whole batch, and each row has at least one."
            )
        if self._needs_boundaries():
            for cut in self.cuts:
                cut.corpus._check_boundaries()

    @property
    def length(self) -> int:
        return self.cuts[0].length

    @cached_property
    def token_bytes(self) -> int:
        return max(cut.corpus._native.width for cut in self.cuts)

    def _needs_boundaries(self) -> bool:
        return self.mask_boundaries or not _NEED_BOUNDARIES.isdisjoint(self.fields)

    def shape_of(self, field: str, width: int, num_segments: int) -> tuple[int, ...]:
        return shapes_by_extent(self.batch_size, width, num_segments)[extent_of(field)]

    def sources(self) -> _C.Sources:
        def rows_of(cut: TokenSource) -> _C.Rows:
            # A resident corpus sends no token through the host, where separators are looked for.
            needs_index = self.resident or cut.corpus._shards.has_unread_indexes
            return cut.with_index() if needs_index and self._needs_boundaries() else cut.native

        largest_ids = [largest_id(cut) for cut in self.cuts] if self.check_ids else []
        return _C.Sources([rows_of(cut) for cut in self.cuts], largest_ids)

    def request(self) -> _C.Request:
        return _C.Request(
            self.sources(),
            self.batch_size,
            [FIELD_NUMBERS[name] for name in self.fields if name != "max_seqlen"],
            max_seqlen="max_seqlen" in self.fields,
            mask_boundaries=self.mask_boundaries,
            resident=self.resident,
            fetch_ahead_bytes=min(
                (cut.corpus._shards.fetch_ahead_bytes for cut in self.cuts),
                key=lambda n: n or 2**63,
            ),
            max_segments=self.max_segments or 0,
        )

    def check_out(self, out: Batch, device: torch.device) -> None:
        """`out` holds tensors that fields are written to, at fixed addresses."""
        trims = all(cut.options.get("trim_to_multiple") for cut in self.cuts)
        for name, tensor in out.items():
            if name not in self.fields:
                raise ValueError(f"out= has {name!r}, which is not in fields={self.fields}")
            if name == "max_seqlen":
                raise ValueError("out= cannot take 'max_seqlen', an int. max_segments= fixes it.")
            if (name == "cu_seqlens" and not self.max_segments) or (trims and name in _PER_TOKEN):
                way_out = "Pass max_segments=" if name == "cu_seqlens" else "Drop trim_to_multiple="
                raise ValueError(
                    f"out= cannot take {name!r}: its size changes from step to step. {way_out}."
                )
            shape = self.shape_of(name, self.length, self.max_segments or 0)
            if not (
                isinstance(tensor, torch.Tensor)
                and (tensor.shape, tensor.dtype) == (shape, dtype_of(name))
                and tensor.device.type == device.type
                and device.index in (None, tensor.device.index)
                and tensor.is_contiguous()
            ):
                raise ValueError(
                    f"out[{name!r}] must be a contiguous {dtype_of(name)} tensor of shape {shape} "
                    f"on {device}"
                )
