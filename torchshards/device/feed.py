"""Feeds: the native ring, ending in host memory or on a device."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from torchshards import _C
from torchshards.device.link import CudaLink, Event
from torchshards.fields import FIELD_NUMBERS, Batch, BatchSpec

_RING_BYTES = 4 << 20
_RESIDENT_CHUNK_TOKENS = 1 << 25


class Feed(Protocol):
    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        """Starts reading ahead. Each call of the result gives the schedule's next step."""

    def stop(self) -> None: ...


def _ring_depth(slot_bytes: int, threads: int) -> int:
    """Deep enough to keep the threads busy and wake them rarely; small enough to stay cached."""
    return max(threads + 3, min(16, _RING_BYTES // slot_bytes))


class HostFeed:
    def __init__(self, spec: BatchSpec, threads: int, out: Batch) -> None:
        self._request = spec.request()
        self._fields = {name: FIELD_NUMBERS.get(name) for name in spec.fields}
        self._threads, self._out = threads, out
        slot_bytes = 8 * sum(
            int(np.prod(spec.shape_of(name, spec.length, 0))) for name in spec.fields
        )
        self._depth = _ring_depth(slot_bytes, threads)
        self._batches: _C.HostBatches | None = None

    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        batches = self._batches = _C.HostBatches(
            self._request, schedule, self._depth, self._threads, self._fields, torch.from_numpy
        )
        out = self._out

        def next_into_out() -> Batch:
            batch = batches.next()
            return batch | {name: tensor.copy_(batch[name]) for name, tensor in out.items()}

        return next_into_out if out else batches.next

    def stop(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()


class Staged(NamedTuple):
    """A slot's bytes on the device: narrow tokens, then the tables of csrc/expand.h."""

    data: torch.Tensor
    tokens: torch.Tensor  # bytes: `data` itself, or the resident corpus
    rows_at: int
    spans_at: int
    segment_starts_at: int
    width: int
    num_segments: int
    max_seqlen: int


# Makes the fields of a staged batch on the caller's stream, writing to `out` where it has them.
Expand = Callable[[BatchSpec, Staged, Batch], Batch]


class Uploads:
    """The copies in flight: one for each slot taken, oldest first."""

    def __init__(self, link: CudaLink, slots: int) -> None:
        self._link, self._slots = link, slots
        self._copies: deque[Event] = deque()

    def release_finished(self, release: Callable[[], None]) -> None:
        copies = self._copies
        if len(copies) == self._slots:
            copies[0].synchronize()  # the bus is behind; this never waits for the model's work
        while copies and copies[0].query():
            copies.popleft()
            release()

    def start(self, pinned: torch.Tensor) -> torch.Tensor:
        data, copied = self._link.upload(pinned)
        self._copies.append(copied)
        return data

    def finish(self) -> None:
        """Before the slots are filled again from the start."""
        while self._copies:
            self._copies.popleft().synchronize()


class DeviceFeed:
    """One copy a step on a side stream, then `expand` on the caller's stream.

    Outputs are made on the stream that uses them, so they need no events, even with `out`.
    """

    def __init__(
        self,
        spec: BatchSpec,
        threads: int,
        out: Batch,
        link: CudaLink,
        expand: Expand,
        resident: torch.Tensor | None = None,
    ) -> None:
        self._spec, self._threads, self._out = spec, threads, out
        self._link, self._expand = link, expand
        self._request = spec.request()
        size = self._request.max_slot_bytes
        self._slots = [link.pinned(size) for _ in range(_ring_depth(size, threads))]
        self._resident = resident
        self._uploads = Uploads(link, len(self._slots))
        self._batches: _C.StagedBatches | None = None

    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        buffers = [slot.numpy() for slot in self._slots]
        self._batches = _C.StagedBatches(self._request, schedule, buffers, self._threads)
        return self._next

    def stop(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()
        self._uploads.finish()

    def _next(self) -> Batch:
        batches = self._batches
        assert batches is not None
        self._uploads.release_finished(batches.release)
        slot, rows_at, spans_at, segment_starts_at, size, *shape = batches.take()
        data = self._uploads.start(self._slots[slot][:size])
        tokens = data
        if self._resident is not None:
            self._link.note_use(tokens := self._resident)
        staged = Staged(data, tokens, rows_at, spans_at, segment_starts_at, *shape)
        return self._expand(self._spec, staged, self._out)


def upload_corpora(spec: BatchSpec, device: torch.device) -> torch.Tensor:
    """The bytes of every source's tokens, end to end and all of one width."""
    corpora, width = [cut.corpus._native for cut in spec.cuts], spec.token_bytes
    size = max(1, sum(corpus.num_tokens for corpus in corpora)) * width
    resident = rest = torch.empty(size, dtype=torch.uint8, device=device)
    for corpus in corpora:
        for start in range(0, corpus.num_tokens, _RESIDENT_CHUNK_TOKENS):
            tokens = corpus.tokens(start, min(_RESIDENT_CHUNK_TOKENS, corpus.num_tokens - start))
            data = torch.from_numpy(tokens.astype(f"<u{width}", copy=False).view(np.uint8))
            rest[: len(data)] = data  # a blocking copy, so that any stream may read the result
            rest = rest[len(data) :]
    return resident
