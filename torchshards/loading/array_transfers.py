"""The feed of records and series: a step is one block of memory, and its fields are views of it."""

from collections.abc import Callable
from typing import Any

import torch

from torchshards import _C
from torchshards.dataset import ArraySpec
from torchshards.loading.device_feed import StagingRing
from torchshards.loading.link import Link
from torchshards.tokens.fields import Batch


def _ring_depth(threads: int) -> int:
    return 2 * threads + 2


class HostArrayFeed:
    def __init__(self, spec: ArraySpec, threads: int) -> None:
        self._collation, self._threads = spec.collation(), threads
        self._request = self._collation.request(for_device=False)
        self._batches: _C.ArrayBatches | None = None

    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        depth = _ring_depth(self._threads)
        self._batches = _C.ArrayBatches(self._request, schedule, depth, self._threads)
        return self._next

    def stop(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()

    def _next(self) -> Batch:
        batches = self._batches
        assert batches is not None
        _, memory, _, layout = batches.take()
        batches.release()
        return self._collation.finish(_Views(torch.from_numpy(memory), *layout))


class Arrays:
    """Sends a step to a device in one copy."""

    def __init__(self, spec: ArraySpec, threads: int, link: Link) -> None:
        self._collation, self._threads, self._link = spec.collation(), threads, link
        self._request = self._collation.request(for_device=True)

    def make_slots(self) -> list[torch.Tensor]:
        """Sizes are known only once rows have been read, so the slots start empty and grow."""
        return [torch.empty(0, device="cpu")] * _ring_depth(self._threads)

    def start_ring(self, schedule: _C.Schedule, slots: list[torch.Tensor]) -> StagingRing:
        return _C.ArrayBatches(self._request, schedule, len(slots), self._threads)

    def send(self, slot: torch.Tensor, size: int, layout: Any, stream: Any) -> Batch:
        return self._collation.finish(_Views(self._link.upload(slot[:size]), *layout))


class _Views(dict[str, object]):
    """Each tensor is made when it is first asked for."""

    def __init__(
        self,
        data: torch.Tensor,
        arrays: dict[str, tuple[str, tuple[int, ...], int, int]],
        texts: dict[str, list[str | None]],
    ) -> None:
        super().__init__(texts)
        self._data, self._arrays = data, arrays

    def __missing__(self, name: str) -> torch.Tensor:
        dtype, shape, offset, size = self._arrays[name]
        part = self._data[offset : offset + size]
        if 16 * size < len(self._data):  # so that keeping a batch's ids does not keep all of it
            part = part.clone()
        self[name] = tensor = part.view(getattr(torch, dtype)).view(shape)
        return tensor
