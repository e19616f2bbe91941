"""A loader's feeds: one at a time, for its present shape of batch, on the host or on a device."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch

from torchshards import _C
from torchshards.common.errors import warn
from torchshards.common.process import this_process
from torchshards.loading.device_feed import DeviceFeed, DeviceWaits
from torchshards.loading.host_feed import HostFeed
from torchshards.loading.kernel import checked_kernels
from torchshards.loading.link import CurrentDevice, Link
from torchshards.order.exclusions import Exclusion, numbers_in
from torchshards.source import Batch, Collation, Target

# What a child inherited through fork. Freeing it could call into CUDA, which a child must not do.
_inherited: list[object] = []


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


class Feeds:
    """Makes a feed when it is first needed, and keeps it until the shape or exclusions change."""

    def __init__(
        self,
        collation: Collation,
        names: Sequence[str],
        device: torch.device,
        threads: int,
        out: Batch,
    ) -> None:
        """`names` are those of the collation's sources."""
        self._names = names
        self._collation: Collation | None = collation  # None once closed
        self._device, self._threads, self._out = device, threads, out
        self._feed: HostFeed | DeviceFeed | None = None
        self._made_for: tuple[int, int, tuple[Exclusion, ...]] = 0, 0, ()  # as `start` takes them
        is_unchosen = device.type != "cpu" and device.index is None
        self._current = CurrentDevice(device.type) if is_unchosen else None
        self.waits = DeviceWaits()
        self.pid = this_process.pid  # of the process whose threads the feed has

    def check(self, shapes: Iterable[tuple[int, int]]) -> None:
        """Refuses now what would otherwise fail only when a schedule reaches that shape."""
        assert self._collation is not None
        shapes = sorted(shapes, reverse=True)
        if self._out and len({length for _, length in shapes}) > 1:
            raise ValueError("out= has tensors of one shape, so the length cannot have a schedule")
        for batch_size, length in shapes:
            collation = self._collation.at_length(length)
            collation.check_batch_size(batch_size)
            _check_out(self._out, collation, batch_size, self._device)

    def warn_if_out_overlaps(self) -> None:
        """It is no error, since two fields can be equal, as input_ids and labels often are."""
        by_address = sorted(self._out.items(), key=lambda item: item[1].data_ptr())
        for (first, lower), (second, upper) in pairwise(by_address):
            if lower.data_ptr() + lower.nbytes > upper.data_ptr():
                warn(
                    f"out[{first!r}] and out[{second!r}] share memory, so one field overwrites "
                    "the other. Give each its own tensor."
                )

    def note_current_device(self) -> None:
        """Call it from each thread that handles the loader before its first batch."""
        if self._current:
            self._current.note()

    def start(
        self, schedule: _C.Schedule, batch_size: int, length: int, excluded: tuple[Exclusion, ...]
    ) -> Callable[[], Batch]:
        """Starts reading ahead. Each call of the result gives the schedule's next step."""
        assert self._collation is not None
        if self._feed is None or self._made_for != (batch_size, length, excluded):
            self._feed = None  # frees its buffers before the next feed takes its own
            if self._current:
                self._device, self._current = self._current.choose(), None
            self.check([(batch_size, length)])
            collation = self._collation.at_length(length)
            if excluded:
                collation = collation.excluding(
                    [numbers_in(excluded, name) for name in self._names]
                )
            self._feed = self.make_feed(collation, batch_size)
            self._made_for = batch_size, length, excluded
        return self._feed.start(schedule)

    def make_feed(self, collation: Collation, batch_size: int) -> HostFeed | DeviceFeed:
        device = self._device
        if device.type == "cpu":
            return HostFeed(collation.request(batch_size), self._threads, self._out)
        link = Link(device)
        with link.setting_up() as stream:
            target = Target(device, stream, lambda: checked_kernels(device), self._out)
            return DeviceFeed(collation, batch_size, self._threads, link, target, self.waits)

    def stop(self) -> None:
        """Ends the threads, and keeps the buffers."""
        if self.pid != this_process.pid:
            _inherited.append((self._feed, self._collation))
            self._feed, self.pid = None, this_process.pid
        elif self._feed is not None:
            self._feed.stop()

    def close(self) -> None:
        """Also frees the buffers, and whatever the collation keeps on the device."""
        self.stop()
        self._feed = self._collation = None


def _check_out(out: Batch, collation: Collation, batch_size: int, device: torch.device) -> None:
    """`out` holds tensors that fields are written to, at fixed addresses."""
    dtype_names = collation.request(batch_size).outputs() if out else {}
    for name, tensor in out.items():
        if name not in dtype_names:
            raise ValueError(f"out= has {name!r}, which is not in fields={collation.fields}")
        shape = collation.shape_for_out(name, batch_size)
        if (dtype_name := dtype_names[name]) is None:
            raise ValueError(f"out= cannot take {name!r}, which is a list of strings.")
        dtype = getattr(torch, dtype_name)
        if not (
            isinstance(tensor, torch.Tensor)
            and (tensor.shape == shape if shape else tensor.shape[:1] == (batch_size,))
            and tensor.dtype == dtype
            and tensor.device.type == device.type
            and device.index in (None, tensor.device.index)
            and tensor.is_contiguous()
        ):
            raise ValueError(
                f"out[{name!r}] must be a contiguous {dtype} tensor of shape "
                f"{shape or f'({batch_size}, ...)'} on {device}"
            )
