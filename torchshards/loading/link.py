"""Everything that the loader asks of an accelerator. Tests put a double in its place.

All work goes on the caller's current stream. Device memory is then allocated, written, read and
freed in one order, which is right under any allocator. A side stream would need `record_stream`,
and that does nothing under a pluggable one.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

from torchshards.common.errors import warn


class Event(Protocol):
    def record(self, stream: Any) -> None: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, device.index
        self._backend = torch.get_device_module(device)
        self._is_cuda = device.type == "cuda"
        # The back end's own object for the caller's stream takes several times as long to get as
        # the stream's id, so it is kept until that changes.
        self._stream_id: int | None = None
        self._stream: Any = None

    def pinned(self, size: int) -> torch.Tensor:
        """torch does not reuse it while a copy from it is pending, even after it has been freed."""
        with self.guard():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def upload(self, pinned: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Queues a copy. `pinned` must not change until an event behind it has completed."""
        if out is None:
            return pinned.to(self.device, non_blocking=True)
        return out.copy_(pinned, non_blocking=True)

    def event(self) -> Event:
        """torch.Event would save a call at each use, but it makes a context on another device."""
        event: Event = self._backend.Event()
        return event

    def guard(self) -> AbstractContextManager[Any]:
        """Makes this device the current one."""
        guard: AbstractContextManager[Any] = self._backend.device(self.index)
        return guard

    def is_capturing(self) -> bool:
        with self.guard():
            return self._is_cuda and torch.cuda.is_current_stream_capturing()

    def current_stream(self) -> Any:
        """The caller's stream, or None if another device is current."""
        if torch.accelerator.current_device_index() != self.index:
            return None
        if self._is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a batch cannot be loaded while a CUDA graph is being captured, since every replay "
                "would get that same batch. Give the Loader out= tensors, capture a step that "
                "reads those, and call next() before each replay."
            )
        if (stream_id := torch.accelerator.current_stream(self.index).stream_id) != self._stream_id:
            self._stream_id, self._stream = stream_id, self._backend.current_stream(self.device)
        return self._stream

    @contextmanager
    def setting_up(self) -> Iterator[Any]:
        """Gives the caller's stream. Waits are allowed, in programs that have made them errors."""
        with self.guard():
            stream = self.current_stream()
            if mode := self._is_cuda and torch.cuda.get_sync_debug_mode():
                torch.cuda.set_sync_debug_mode(0)
            try:
                yield stream
            finally:
                if mode:
                    torch.cuda.set_sync_debug_mode(mode)


class CurrentDevice:
    """Which device a name with no index, such as "cuda", stands for.

    The current device belongs to a thread, and is 0 in a new one. So a thread that prefetches
    batches, and has chosen no device, must go by the thread that set the Loader up.
    """

    def __init__(self, device_type: str) -> None:
        self._type, self._backend = device_type, torch.get_device_module(device_type)
        self._thread, self._index = threading.current_thread(), 0
        self.note()

    def note(self) -> None:
        """Starts no driver, so that the process can still fork."""
        if self._backend.is_initialized():
            thread, index = threading.current_thread(), torch.accelerator.current_device_index()
            if index or thread is self._thread:
                self._thread, self._index = thread, index

    def choose(self) -> torch.device:
        self.note()
        if not self._index and self._type == "cuda" and threading.current_thread() != self._thread:
            # That thread may have called set_device since it was noted, which makes a context.
            has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
            in_use = list(filter(has_context, range(torch.cuda.device_count())))
            if len(in_use) == 1:
                return torch.device("cuda", in_use[0])
            if in_use:
                warn(
                    'device="cuda" is taken to mean cuda:0, since the thread that takes the '
                    f"batches has chosen no other, but devices {in_use} are in use. Name one, as "
                    'in device="cuda:1".'
                )
        return torch.device(self._type, self._index)
