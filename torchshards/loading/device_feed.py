"""Feeds: the native ring, ending in host memory or on a device."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from torchshards import _C
from torchshards.loading.link import Link
from torchshards.tokens.fields import FIELD_NUMBERS, Batch, BatchSpec

RING_BYTES = 4 << 20


class Feed(Protocol):
    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        """Starts reading ahead. Each call of the result gives the schedule's next step."""

    def stop(self) -> None: ...


def ring_depth(slot_bytes: int, threads: int) -> int:
    """Deep enough to keep the threads busy and wake them rarely; small enough to stay cached."""
    return max(threads + 3, min(16, RING_BYTES // slot_bytes))


class HostFeed:
    def __init__(self, spec: BatchSpec, threads: int, out: Batch) -> None:
        self._request = spec.request()
        self._fields = {name: FIELD_NUMBERS.get(name) for name in spec.fields}
        self._threads, self._out = threads, out
        slot_bytes = 8 * sum(
            int(np.prod(spec.shape_of(name, spec.length, 0))) for name in spec.fields
        )
        self._depth = ring_depth(slot_bytes, threads)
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


class StagingRing(Protocol):
    """A native ring whose threads write each step to a slot of pinned memory."""

    def take(self) -> tuple[int, NDArray[np.uint8] | None, int, Any]:
        """The slot's number, the step's bytes if they did not fit, their count, and the layout."""

    def set_staging(self, staging: NDArray[np.uint8], /) -> None: ...
    def release(self) -> None: ...
    def close(self) -> None: ...


class Transfer(Protocol):
    """How one kind of step gets from a slot to a batch on the device."""

    def make_slots(self) -> list[torch.Tensor]: ...

    def start_ring(self, schedule: _C.Schedule, slots: list[torch.Tensor]) -> StagingRing: ...

    def send(self, slot: torch.Tensor, size: int, layout: Any, stream: Any) -> Batch:
        """Queues the work on `stream`, which is the current one, and does not wait for it."""


@dataclass
class DeviceWaits:
    """How long the host has waited for the device to catch up. That is the model's time."""

    seconds: float = 0.0


class DeviceFeed:
    """Sends each step on the caller's stream, and refills a slot only once it has been copied."""

    def __init__(self, link: Link, transfer: Transfer, waits: DeviceWaits) -> None:
        self._link, self._transfer, self._waits = link, transfer, waits
        self._slots = transfer.make_slots()
        self._depth = len(self._slots)
        self._events = [link.event() for _ in self._slots]  # each behind its slot's last copy
        self._taken = self._released = 0  # steps since the ring started
        self._ring: StagingRing | None = None

    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        with self._link.setting_up():
            self._wait_for_copies()  # a new ring starts by filling every slot
        self._taken = self._released = 0
        self._ring = self._transfer.start_ring(schedule, self._slots)
        return self._next

    def stop(self) -> None:
        """Asks nothing of the device, since it also follows an error in a graph capture."""
        ring, self._ring = self._ring, None
        if ring is not None:
            ring.close()

    def _wait_for_copies(self) -> None:
        began = perf_counter()
        for step in range(self._released, self._taken):
            self._events[step % self._depth].synchronize()
        self._waits.seconds += perf_counter() - began

    def _next(self) -> Batch:
        if (stream := self._link.current_stream()) is None:
            with self._link.guard():
                return self._next()
        ring, events, depth = self._ring, self._events, self._depth
        assert ring is not None
        if self._taken - self._released == depth:  # the host is a whole ring ahead of the device
            began = perf_counter()
            events[self._released % depth].synchronize()
            self._waits.seconds += perf_counter() - began
            ring.release()
            self._released += 1
        while self._released < self._taken and events[self._released % depth].query():
            ring.release()
            self._released += 1

        number, overflow, size, layout = ring.take()
        if overflow is not None:
            self._grow(ring, number, overflow)
        try:
            return self._transfer.send(self._slots[number], size, layout, stream)
        finally:  # after an interrupt too: a kernel may be queued, and it trusts the slot's tables
            events[number].record(stream)
            self._taken += 1

    def _grow(self, ring: StagingRing, number: int, step: NDArray[np.uint8]) -> None:
        slot = self._slots[number] = self._link.pinned(power_of_two_from(len(step)))
        slot.numpy()[: len(step)] = step
        ring.set_staging(slot.numpy())


def power_of_two_from(size: int) -> int:
    """What torch's pinned allocator takes for a request of this size."""
    return 1 << (size - 1).bit_length()
