"""Sending tokens to a device: narrow, for the kernel to expand, or expanded on the CPU."""

from types import ModuleType
from typing import Any

import torch

from torchshards import _C
from torchshards.loading.device_feed import RING_BYTES, StagingRing, power_of_two_from, ring_depth
from torchshards.loading.link import Link
from torchshards.tokens.fields import (
    FIELD_NUMBERS,
    FIELDS,
    Batch,
    BatchSpec,
    dtype_of,
    extent_of,
    shapes_by_extent,
)

_PINNED_BYTES_A_TOKEN = 32
_SLOT_ALIGNMENT = 64
_RESIDENT_CHUNK_TOKENS = 1 << 25


class ResidentCorpora:
    """The bytes of every source's tokens on the device, end to end and all of one width."""

    def __init__(self, spec: BatchSpec, link: Link) -> None:
        sources, counts = spec.sources(), [cut.corpus.num_tokens for cut in spec.cuts]
        size = max(1, sum(counts)) * spec.token_bytes
        with link.setting_up() as self.home_stream:
            self.tokens = rest = torch.empty(size, dtype=torch.uint8, device=link.device)
            for source, count in enumerate(counts):
                for start in range(0, count, _RESIDENT_CHUNK_TOKENS):
                    taken = min(_RESIDENT_CHUNK_TOKENS, count - start)
                    data = torch.from_numpy(sources.narrow_bytes(source, start, taken))
                    rest[: len(data)] = data  # a blocking copy, so that any stream may read it
                    rest = rest[len(data) :]

    def keep_until_read(self, stream: Any) -> None:
        """Once freed, the memory is reused on the stream that it came from. So that must wait."""
        self.home_stream.wait_stream(stream)


class _TokenTransfer:
    _is_narrow: bool

    def __init__(self, spec: BatchSpec, threads: int, out: Batch, link: Link) -> None:
        self._spec, self._threads, self._link = spec, threads, link
        self._request = spec.request()
        # Looked up once, since every call in `send` is paid for at every step.
        self._fields = [
            (name, FIELD_NUMBERS.get(name), dtype_of(name), extent_of(name), out.get(name))
            for name in spec.fields
        ]

    def make_slots(self) -> list[torch.Tensor]:
        """They share one block, since torch would round each up to a power of two."""
        needed = self._request.staging_bytes(self._is_narrow) + _SLOT_ALIGNMENT
        wanted = ring_depth(needed, self._threads)
        tokens = self._spec.batch_size * self._spec.length
        budget = _PINNED_BYTES_A_TOKEN * tokens if self._is_narrow else RING_BYTES
        budget = max(budget, (self._threads + 2) * needed)
        largest_within_budget = 1 << (budget.bit_length() - 1)
        size = min(power_of_two_from(wanted * needed), largest_within_budget)
        size = max(size, power_of_two_from(3 * needed))  # one each to fill, send and copy
        depth = min(size // needed, max(wanted, 16))
        slot_bytes = size // depth // _SLOT_ALIGNMENT * _SLOT_ALIGNMENT
        block = self._link.pinned(size)
        return [block[number * slot_bytes :][:slot_bytes] for number in range(depth)]

    def start_ring(self, schedule: _C.Schedule, slots: list[torch.Tensor]) -> StagingRing:
        buffers = [slot.numpy() for slot in slots]
        return _C.StagedBatches(self._request, schedule, self._is_narrow, buffers, self._threads)


class NarrowTokens(_TokenTransfer):
    """One copy of the tokens and their tables, then one kernel for every field."""

    _is_narrow = True

    def __init__(
        self,
        spec: BatchSpec,
        threads: int,
        out: Batch,
        link: Link,
        kernels: ModuleType,
        resident: ResidentCorpora | None = None,
    ) -> None:
        super().__init__(spec, threads, out, link)
        self._expand, self._resident = kernels.expand, resident
        self._resident_address = resident.tokens.data_ptr() if resident else 0
        self._overwritten = list(out.values())
        self._no_addresses = [0] * len(FIELDS)

    def send(self, slot: torch.Tensor, size: int, layout: Any, stream: Any) -> Batch:
        width, num_segments, max_seqlen, rows_at, spans_at, segment_starts_at = layout
        spec, link, resident = self._spec, self._link, self._resident
        staged = link.upload(slot[:size])
        shapes = shapes_by_extent(spec.batch_size, width, num_segments)
        batch: Batch = {}
        addresses = self._no_addresses[:]
        for name, number, dtype, extent, tensor in self._fields:
            if number is None:
                batch[name] = max_seqlen
                continue
            if tensor is None:
                tensor = torch.empty(shapes[extent], dtype=dtype, device=link.device)
            batch[name], addresses[number] = tensor, tensor.data_ptr()
        start = staged.data_ptr()
        self._expand(
            self._resident_address or start,
            start + rows_at,
            start + spans_at,
            start + segment_starts_at,
            spec.token_bytes,
            spec.batch_size,
            width,
            num_segments,
            addresses,
            link.index,
            stream.cuda_stream,
        )
        if resident and stream.cuda_stream != resident.home_stream.cuda_stream:
            resident.keep_until_read(stream)
        if self._overwritten:  # so that autograd refuses a batch that has been overwritten
            torch.autograd.graph.increment_version(self._overwritten)
        return batch


class ExpandedTokens(_TokenTransfer):
    """For a device without the kernel: reader threads write the fields, and each is one copy."""

    _is_narrow = False

    def __init__(self, spec: BatchSpec, threads: int, out: Batch, link: Link) -> None:
        super().__init__(spec, threads, out, link)
        self._offsets = self._request.staged_field_offsets()
        # By slot and field number. Making these views costs as much as queuing their copies.
        self._views: dict[torch.Tensor, dict[int, torch.Tensor]] = {}

    def make_slots(self) -> list[torch.Tensor]:
        slots, offsets = super().make_slots(), self._offsets
        for slot in slots:
            self._views[slot] = {
                number: slot[offsets[number] : offsets[number + 1]].view(dtype)
                for _, number, dtype, _, _ in self._fields
                if number is not None
            }
        return slots

    def send(self, slot: torch.Tensor, size: int, layout: Any, stream: Any) -> Batch:
        width, num_segments, max_seqlen, *_ = layout
        views, upload = self._views[slot], self._link.upload
        shapes = shapes_by_extent(self._spec.batch_size, width, num_segments)
        batch: Batch = {}
        for name, number, _, extent, out in self._fields:
            if number is None:
                batch[name] = max_seqlen
            else:
                strides = (width, 1) if extent == "tokens" else (1,)
                batch[name] = upload(views[number].as_strided(shapes[extent], strides), out)
        return batch
