"""Everything that the loader asks of a GPU. Tests put a double in its place."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class CudaLink:
    def __init__(self, device: torch.device) -> None:
        self.index: int = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", self.index)
        self._copy_stream: Any = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def pinned(self, size: int) -> torch.Tensor:
        with self.guard():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def upload(self, pinned: torch.Tensor) -> tuple[torch.Tensor, Event]:
        """Starts a copy that the caller's stream waits for. The host does not wait.

        `pinned` must not change until the event has completed.
        """
        consumer = torch.cuda.current_stream(self.device)
        # Without the guard, leaving the stream would create a context on the previous device.
        with self.guard(), torch.cuda.stream(self._copy_stream):
            copy = pinned.to(self.device, non_blocking=True)
        copied = self._copy_stream.record_event()
        consumer.wait_event(copied)
        copy.record_stream(consumer)  # else the next upload could reuse it while it is being read
        return copy, copied

    def note_use(self, tensor: torch.Tensor) -> None:
        """Keeps its memory from being reused before the caller's stream has caught up."""
        tensor.record_stream(torch.cuda.current_stream(self.device))

    @contextmanager
    def waiting_allowed(self) -> Iterator[None]:
        """For set-up, in programs that have made every wait for the device an error."""
        if mode := torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode(0)
        try:
            yield
        finally:
            if mode:
                torch.cuda.set_sync_debug_mode(mode)

    def guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.index)

    def stream(self) -> int:
        """The caller's current stream, as a raw handle."""
        return int(torch.cuda.current_stream(self.device).cuda_stream)
