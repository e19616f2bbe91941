"""The expand rule of csrc/expand.h in torch operators, for when the kernel cannot be used.

Like the kernel, it never waits for the device.
"""

from functools import cached_property

import torch

from torchshards.device.feed import Staged
from torchshards.fields import Batch, BatchSpec

_IGNORE_INDEX = -100
_ROW_BYTES, _SPAN_BYTES = 24, 32
_ROW_INT32_COLUMNS = {"source_ids": 2, "lengths": 3, "prompt_lengths": 4}


def widen(tokens: torch.Tensor, index: torch.Tensor, token_bytes: int) -> torch.Tensor:
    """tokens[index] as int64. Unsigned types lack most operators, so this masks signed ones."""
    signed = tokens.view(torch.int16 if token_bytes == 2 else torch.int32)
    picked = signed.index_select(0, index.flatten()).view(index.shape)
    return picked.long().bitwise_and_(256**token_bytes - 1)


def expand_with_torch(spec: BatchSpec, staged: Staged, out: Batch) -> Batch:
    fields = _Fields(spec, staged)
    batch = {name: fields.make(name) for name in spec.fields}
    return batch | {name: tensor.copy_(batch[name]) for name, tensor in out.items()}


class _Fields:
    def __init__(self, spec: BatchSpec, staged: Staged) -> None:
        self._spec, self._staged = spec, staged
        self._rows = staged.data[staged.rows_at :][: spec.batch_size * _ROW_BYTES]
        spans = staged.data[staged.spans_at : staged.segment_starts_at]
        self._sources, self._nexts = (
            spans.view(torch.int64).view(-1, _SPAN_BYTES // 8).T[:2].unbind()
        )
        columns = spans.view(torch.int32).view(-1, _SPAN_BYTES // 4).T[4:].long().contiguous()
        self._starts, self._positions, self._documents, self._unscored = columns.unbind()

    def make(self, name: str) -> torch.Tensor | int:
        staged, count = self._staged, self._spec.batch_size
        if name == "max_seqlen":
            return staged.max_seqlen
        if name == "cu_seqlens":
            table = staged.data[staged.segment_starts_at :].view(torch.int32)
            return table[: staged.num_segments + 1].clone()
        if name == "row_ids":
            return self._rows.view(torch.int64)[:: _ROW_BYTES // 8].clone().contiguous()
        if name in _ROW_INT32_COLUMNS:
            return self._rows.view(torch.int32)[_ROW_INT32_COLUMNS[name] :: _ROW_BYTES // 4].long()
        return self._per_token(name).view(count, staged.width)

    def _per_token(self, name: str) -> torch.Tensor:
        span, i = self._places
        if name == "position_ids":
            return self._positions[span] + i
        if name == "document_ids":
            return self._documents[span]
        real = self._source >= 0
        if name == "attention_mask":
            return real
        if name == "input_ids":
            return self._load(self._source + i, real, self._nexts[span])  # for padding, the pad id
        if name == "labels":
            return self._load(self._source + i, real & (i >= self._unscored[span]), _IGNORE_INDEX)
        is_last = i + 1 == self._starts.diff()[span]
        index = torch.where(is_last, self._nexts[span], self._source + i + 1)
        scored = real & (index >= 0) & (i + 1 >= self._unscored[span])
        return self._load(index, scored, _IGNORE_INDEX)

    @cached_property
    def _places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each element's span, and its place in that span."""
        flat = torch.arange(self._spec.batch_size * self._staged.width, device=self._starts.device)
        span = torch.searchsorted(self._starts, flat, right=True) - 1
        return span, flat - self._starts[span]

    @cached_property
    def _source(self) -> torch.Tensor:
        return self._sources[self._places[0]]

    def _load(
        self, index: torch.Tensor, valid: torch.Tensor, fill: torch.Tensor | int
    ) -> torch.Tensor:
        return widen(self._staged.tokens, index * valid, self._spec.token_bytes).where(valid, fill)
