"""Getting batches to where the model is."""

from types import ModuleType

import torch

from torchshards.arrays import ArraySpec
from torchshards.device.arrays import ArrayFeed
from torchshards.device.feed import DeviceFeed, Feed, HostFeed, upload_corpora
from torchshards.device.kernel import checked_kernels, expand_with
from torchshards.device.link import CudaLink
from torchshards.fields import Batch, BatchSpec


def check_device(device: str | int | torch.device) -> torch.device:
    resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if resolved.type not in ("cpu", "cuda"):
        raise ValueError(
            f"device must be 'cpu' or 'cuda', not {device!r}. Load on the CPU and move each batch."
        )
    if resolved.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(
            f"device={device!r}, but torch {torch.__version__} sees no CUDA device. "
            "Use device='cpu', or run `torchshards doctor` to see why."
        )
    return torch.device("cpu") if resolved.type == "cpu" else resolved


class Destination:
    """Makes a loader's feeds, one for each batch size, and keeps what they share."""

    def __init__(self, device: torch.device, threads: int, out: Batch) -> None:
        self._device, self._threads, self._out = device, threads, out
        self._resident: torch.Tensor | None = None
        self._callers_index = 0
        self.note_current_device()

    def note_current_device(self) -> None:
        """The current device belongs to a thread, and another thread may take the batches."""
        if self._device.type == "cuda" and torch.cuda.is_initialized():
            self._callers_index = torch.cuda.current_device() or self._callers_index

    def make_feed(self, spec: BatchSpec | ArraySpec) -> Feed:
        if self._device.type == "cpu":
            if isinstance(spec, ArraySpec):
                return ArrayFeed(spec, self._threads, None)
            spec.check_out(self._out, self._device)
            return HostFeed(spec, self._threads, self._out)
        index = self._device.index
        if index is None:
            index = torch.cuda.current_device() or self._callers_index
        link = CudaLink(torch.device("cuda", index))
        self._device = link.device  # a plain "cuda" now has an index
        kernels = checked_kernels(link.device) if isinstance(spec, BatchSpec) else None
        return self.make_device_feed(spec, link, kernels)

    def make_device_feed(
        self, spec: BatchSpec | ArraySpec, link: CudaLink, kernels: ModuleType | None
    ) -> Feed:
        if isinstance(spec, ArraySpec):
            return ArrayFeed(spec, self._threads, link)
        spec.check_out(self._out, link.device)
        if spec.resident and self._resident is None:
            with link.waiting_allowed():
                self._resident = upload_corpora(spec, link.device)
        expand = expand_with(kernels, link)
        return DeviceFeed(spec, self._threads, self._out, link, expand, self._resident)
