"""Getting batches to where the model is."""

from dataclasses import replace
from types import ModuleType

import torch

from torchshards.dataset import ArraySpec
from torchshards.loading.array_transfers import Arrays, HostArrayFeed
from torchshards.loading.device_feed import DeviceFeed, DeviceWaits, Feed, HostFeed, Transfer
from torchshards.loading.kernel import checked_kernels
from torchshards.loading.link import CurrentDevice, Link
from torchshards.loading.token_transfers import ExpandedTokens, NarrowTokens, ResidentCorpora
from torchshards.tokens.fields import Batch, BatchSpec


def check_device(device: str | int | torch.device) -> torch.device:
    resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"device={device!r}, but torch {torch.__version__} sees no CUDA device. "
                "Use device='cpu', or run `torchshards doctor` to see why."
            )
    elif not torch.accelerator.is_available() or (
        torch.accelerator.current_accelerator() != torch.device(resolved.type)
    ):
        raise ValueError(
            f"device must be 'cpu' or 'cuda', or the accelerator that torch finds here, not "
            f"{device!r}. Load on the CPU and move each batch."
        )
    return resolved


class Destination:
    """Makes a loader's feeds, one for each batch size, and keeps what they share."""

    def __init__(self, device: torch.device, threads: int, out: Batch) -> None:
        self._device, self._threads, self._out = device, threads, out
        self._resident: ResidentCorpora | None = None
        self.waits = DeviceWaits()
        is_unchosen = device.type != "cpu" and device.index is None
        self._current = CurrentDevice(device.type) if is_unchosen else None

    def note_current_device(self) -> None:
        """Call it from each thread that handles the loader before its first batch."""
        if self._current:
            self._current.note()

    def free_memory(self) -> None:
        self._resident = None

    def make_feed(self, spec: BatchSpec | ArraySpec) -> Feed:
        if self._device.type == "cpu":
            if isinstance(spec, ArraySpec):
                return HostArrayFeed(spec, self._threads)
            spec.check_out(self._out, self._device)
            return HostFeed(spec, self._threads, self._out)
        if self._current:
            self._device, self._current = self._current.choose(), None
        link = Link(self._device)
        with link.setting_up():
            has_kernel = self._device.type == "cuda" and isinstance(spec, BatchSpec)
            kernels = checked_kernels(self._device) if has_kernel else None
            return self.make_device_feed(spec, link, kernels)

    def make_device_feed(
        self, spec: BatchSpec | ArraySpec, link: Link, kernels: ModuleType | None
    ) -> Feed:
        return DeviceFeed(link, self._transfer(spec, link, kernels), self.waits)

    def _transfer(
        self, spec: BatchSpec | ArraySpec, link: Link, kernels: ModuleType | None
    ) -> Transfer:
        if isinstance(spec, ArraySpec):
            return Arrays(spec, self._threads, link)
        spec.check_out(self._out, link.device)
        if kernels is None:  # then nothing on the device could read a resident corpus
            return ExpandedTokens(replace(spec, resident=False), self._threads, self._out, link)
        if spec.resident and self._resident is None:
            self._resident = ResidentCorpora(spec, link)
        return NarrowTokens(spec, self._threads, self._out, link, kernels, self._resident)
