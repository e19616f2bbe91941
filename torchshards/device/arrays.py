"""The feed of records and series: a step is one block of memory, and its fields are views of it."""

from collections.abc import Callable

import torch

from torchshards import _C
from torchshards.arrays import ArraySpec
from torchshards.device.feed import Uploads
from torchshards.device.link import CudaLink
from torchshards.fields import Batch


class ArrayFeed:
    def __init__(self, spec: ArraySpec, threads: int, link: CudaLink | None) -> None:
        self._collation, self._threads, self._link = spec.collation(), threads, link
        self._request = self._collation.request(for_device=link is not None)
        self._depth = 2 * threads + 2
        self._uploads = link and Uploads(link, self._depth)
        self._pinned: dict[int, torch.Tensor] = {}
        self._batches: _C.ArrayBatches | None = None

    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        self._batches = _C.ArrayBatches(self._request, schedule, self._depth, self._threads)
        return self._next

    def stop(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()
        if self._uploads:
            self._uploads.finish()

    def _next(self) -> Batch:
        batches, link, uploads = self._batches, self._link, self._uploads
        assert batches is not None
        if uploads:
            uploads.release_finished(batches.release)
        slot, memory, size, arrays, texts = batches.take()
        if link and uploads:
            if memory is not None:  # sizes are not known ahead, so pinned slots grow to fit
                self._pinned[slot] = link.pinned(size + size // 4)
                self._pinned[slot].numpy()[:size] = memory
                batches.set_staging(self._pinned[slot].numpy())
            data = uploads.start(self._pinned[slot][:size])
        else:
            data = torch.from_numpy(memory)
            batches.release()
        return self._collation.finish(_Views(data, arrays, texts))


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
