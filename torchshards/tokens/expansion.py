"""Expanding narrow tokens on a GPU. csrc/tokens/expand.h has the rule, which the CPU shares."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from torchshards import _C
from torchshards.source import Batch, Target
from torchshards.tokens.fields import FIELDS, shapes

_TOKENS_AN_UPLOAD = 1 << 25


class ResidentCorpora:
    """The bytes of every source's tokens on the device, end to end and all of one width."""

    def __init__(
        self, sources: _C.Sources, token_counts: Sequence[int], token_bytes: int, target: Target
    ) -> None:
        size = max(1, sum(token_counts)) * token_bytes
        self.home_stream = target.stream
        self.tokens = rest = torch.empty(size, dtype=torch.uint8, device=target.device)
        for source, count in enumerate(token_counts):
            for start in range(0, count, _TOKENS_AN_UPLOAD):
                taken = min(_TOKENS_AN_UPLOAD, count - start)
                data = torch.from_numpy(sources.narrow_bytes(source, start, taken))
                rest[: len(data)] = data  # a blocking copy, so that any stream may read it
                rest = rest[len(data) :]

    def keep_until_read(self, stream: Any) -> None:
        """Once freed, the memory is reused on the stream that it came from. So that must wait."""
        self.home_stream.wait_stream(stream)


class KernelExpansion:
    """Launches the one kernel that writes every field of a batch."""

    def __init__(
        self,
        kernels: ModuleType,
        fields: Sequence[str],
        batch_size: int,
        token_bytes: int,
        target: Target,
        resident: ResidentCorpora | None,
    ) -> None:
        self._launch, self._batch_size, self._token_bytes = kernels.expand, batch_size, token_bytes
        self._device, self._device_index = target.device, target.device.index or 0
        self._resident = resident
        self._resident_address = resident.tokens.data_ptr() if resident else 0
        # These are looked up once, since every call in `expand` is paid for at every step.
        self._fields = [
            (
                name,
                FIELDS[name].number,
                int(FIELDS[name].per),
                getattr(torch, FIELDS[name].dtype),
                target.out.get(name),
            )
            for name in fields
        ]
        self._overwritten = list(target.out.values())
        self._no_addresses = [0] * len(FIELDS)

    def expand(self, uploaded: Batch, sizes: tuple[int, ...], stream: Any) -> Batch:
        """`uploaded["staged"]` holds the tokens, and then the tables that describe the rows."""
        width, num_segments, rows_at, spans_at, segment_starts_at, flags_at = sizes
        shape_per = shapes(self._batch_size, width, num_segments)
        batch: Batch = {}
        addresses = self._no_addresses[:]
        for name, number, per, dtype, tensor in self._fields:
            if name in uploaded:  # a plain number, which the host has computed
                batch[name] = uploaded[name]
                continue
            if tensor is None:
                tensor = torch.empty(shape_per[per], dtype=dtype, device=self._device)
            batch[name], addresses[number] = tensor, tensor.data_ptr()
        start = uploaded["staged"].data_ptr()
        self._launch(
            self._resident_address or start,
            start + rows_at,
            start + spans_at,
            start + segment_starts_at,
            flags_at and start + flags_at,
            self._token_bytes,
            self._batch_size,
            width,
            num_segments,
            addresses,
            self._device_index,
            stream.cuda_stream,
        )
        resident = self._resident
        if resident and stream.cuda_stream != resident.home_stream.cuda_stream:
            resident.keep_until_read(stream)
        if self._overwritten:  # so that autograd refuses a batch that has been overwritten
            torch.autograd.graph.increment_version(self._overwritten)
        return batch
