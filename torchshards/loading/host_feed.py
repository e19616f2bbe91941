"""The host feed: the native pipeline, ending in tensors in ordinary memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshards import _C
from torchshards.source import Batch, copy_to_out

RING_BYTES = 4 << 20


def ring_depth(step_bytes: int, threads: int) -> int:
    """Deep enough to keep the threads busy and wake them rarely; small enough to stay cached.

    `step_bytes` is 0 where the size of a step is not known before its rows are read.
    """
    if not step_bytes:
        return 2 * threads + 2
    return max(threads + 3, min(16, RING_BYTES // step_bytes))


class HostFeed:
    """Reader threads write each field to a buffer of its own, which its tensor then owns."""

    def __init__(self, request: _C.Request, threads: int, out: Batch) -> None:
        self._request, self._threads, self._out = request, threads, out
        self._conversions = [_conversion(dtype or "uint8") for dtype in request.outputs().values()]
        self._pipeline: _C.Pipeline | None = None

    def start(self, schedule: _C.Schedule) -> Callable[[], Batch]:
        """Starts reading ahead. Each call of the result gives the schedule's next step."""
        no_staging = [None] * ring_depth(self._request.usual_step_bytes, self._threads)
        pipeline = self._pipeline = _C.Pipeline(
            self._request, schedule, self._threads, no_staging, self._conversions
        )
        if out := self._out:
            return lambda: copy_to_out(pipeline.next(), out)
        return pipeline.next

    def stop(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            pipeline.close()


def _conversion(dtype_name: str) -> tuple[np.dtype[Any], Callable[[Any], torch.Tensor]]:
    """The NumPy type that a buffer is handed over as, and the function that makes its tensor."""
    dtype = getattr(torch, dtype_name)
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype, torch.from_numpy
    except TypeError:  # NumPy has no such type: bfloat16, for example
        return np.dtype(f"i{dtype.itemsize}"), lambda array: torch.from_numpy(array).view(dtype)
