"""The device feed: the native pipeline, ending in pinned memory that is copied to a device."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import torch

from torchshards import _C
from torchshards.loading.host_feed import RING_BYTES, HostFeed, ring_depth
from torchshards.loading.link import Link
from torchshards.source import Batch, Collation, Target, out_shape_error

_SLOT_ALIGNMENT = 64


@dataclass
class DeviceWaits:
    """How long the host has waited for the device to catch up. That is the model's time."""

    seconds: float = 0.0


class DeviceFeed:
    """Sends each step on the caller's stream, and refills a slot only once it has been copied.

    Reader threads write a step to a slot of pinned memory. If the rows have a compact form, that
    is sent and then expanded on the device. Otherwise the finished fields are sent.
    """

    def __init__(
        self,
        collation: Collation,
        batch_size: int,
        threads: int,
        link: Link,
        target: Target,
        waits: DeviceWaits,
    ) -> None:
        self._link, self._threads, self._waits = link, threads, waits
        compact = collation.compact(batch_size, target)
        self._request = compact.request if compact else collation.request(batch_size)
        self._expand = compact.expand if compact else None
        self._out = {} if compact else target.out  # `expand` writes to these itself
        budget = (compact and compact.pinned_bytes) or RING_BYTES
        self._slots = _pin_slots(link, self._request.usual_step_bytes, threads, budget)
        self._arrays = list(map(self._arrays_in, self._slots))
        self._depth = len(self._slots)
        self._events = [link.event() for _ in self._slots]  # each behind its slot's last copy
        self._taken = self._released = 0  # steps since the pipeline started
        self._pipeline: _C.Pipeline | None = None

    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        """Starts reading ahead. Each call of the result gives the schedule's next step."""
        with self._link.setting_up():
            self._wait_for_copies()  # a new pipeline starts by filling every slot
        self._taken = self._released = 0
        stagings = [None if slot is None else slot.numpy() for slot in self._slots]
        self._pipeline = _C.Pipeline(self._request, schedule, self._threads, stagings, [])
        return self._next

    def stop(self) -> None:
        """Asks nothing of the device, since it also follows an error in a graph capture."""
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            pipeline.close()

    def _wait_for_copies(self) -> None:
        began = perf_counter()
        for step in range(self._released, self._taken):
            self._events[step % self._depth].synchronize()
        self._waits.seconds += perf_counter() - began

    def _next(self) -> Batch:
        if (stream := self._link.current_stream()) is None:
            with self._link.guard():
                return self._next()
        pipeline, events, depth = self._pipeline, self._events, self._depth
        assert pipeline is not None
        if self._taken - self._released == depth:  # the host is a whole ring ahead of the device
            began = perf_counter()
            events[self._released % depth].synchronize()
            self._waits.seconds += perf_counter() - began
            pipeline.release()
            self._released += 1
        while self._released < self._taken and events[self._released % depth].query():
            pipeline.release()
            self._released += 1

        slot, needed_bytes, outputs, sizes = pipeline.take()
        if needed_bytes:
            self._grow(pipeline, slot, needed_bytes)
        try:
            for name, items, slot_start, out in self._arrays[slot]:
                shape, strides, offset = outputs[name]
                if out is not None and out.shape != shape:  # copy_ would broadcast
                    raise out_shape_error(name, out.shape, shape)
                pinned = items.as_strided(shape, strides, slot_start + offset)
                outputs[name] = self._link.upload(pinned, out)
            return self._expand(outputs, sizes, stream) if self._expand else outputs
        finally:  # after an interrupt too: a kernel may be queued, and it trusts the slot's tables
            events[slot].record(stream)
            self._taken += 1

    def _grow(self, pipeline: _C.Pipeline, slot: int, needed_bytes: int) -> None:
        """Reader threads make no CUDA call, so a step that did not fit is moved here."""
        larger = self._link.pinned(_power_of_two_from(max(needed_bytes, _SLOT_ALIGNMENT)))
        self._slots[slot], self._arrays[slot] = larger, self._arrays_in(larger)
        pipeline.move_to(larger.numpy())

    def _arrays_in(
        self, slot: torch.Tensor | None
    ) -> list[tuple[str, torch.Tensor, int, torch.Tensor | None]]:
        """For each output that is an array: its name, the slot seen as items of its type, where
        those start in their storage, and its tensor in `out=`.

        These views are kept, because making one costs as much as queuing a copy.
        """
        views = {
            name: slot.view(getattr(torch, dtype))
            for name, dtype in self._request.outputs().items()
            if dtype and slot is not None
        }
        return [
            (name, view, int(view.storage_offset()), self._out.get(name))
            for name, view in views.items()
        ]


def first_batch(feed: HostFeed | DeviceFeed, order: _C.Order, rows: int, batch_size: int) -> Batch:
    """One batch of an order of that many rows, outside any run. Filler rows may complete it."""
    steps = _C.Steps(rows, batch_size, _C.Remainder.fill, (0, 0, 0))
    try:
        return feed.start(_C.Schedule(order, steps, 0, 1))()
    finally:
        feed.stop()


def _pin_slots(link: Link, step_bytes: int, threads: int, budget: int) -> list[torch.Tensor | None]:
    """The slots share one allocation, since torch would round each up to a power of two.

    Where the size of a step is not known beforehand, they start with no memory and grow.
    """
    if not step_bytes:
        return [None] * ring_depth(0, threads)
    needed = step_bytes + _SLOT_ALIGNMENT
    wanted = ring_depth(needed, threads)
    budget = max(budget, (threads + 2) * needed)
    largest_within_budget = 1 << (budget.bit_length() - 1)
    size = min(_power_of_two_from(wanted * needed), largest_within_budget)
    size = max(size, _power_of_two_from(3 * needed))  # one each to fill, send and copy
    depth = min(size // needed, max(wanted, 16))
    slot_bytes = size // depth // _SLOT_ALIGNMENT * _SLOT_ALIGNMENT
    memory = link.pinned(size)
    return [memory[number * slot_bytes :][:slot_bytes] for number in range(depth)]


def _power_of_two_from(size: int) -> int:
    """What torch's pinned allocator takes for a request of this size."""
    return 1 << (size - 1).bit_length()
