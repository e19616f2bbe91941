"""Getting batches to where the model is."""

import torch

from torchshards.device.feed import DeviceFeed, Feed, HostFeed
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


def make_feed(spec: BatchSpec, device: torch.device, threads: int, out: Batch) -> Feed:
    if device.type == "cpu":
        return HostFeed(spec, threads, out)
    link = CudaLink(device)
    spec.check_out(out, link.device)  # now that a plain "cuda" has an index
    return DeviceFeed(spec, threads, out, link, expand_with(checked_kernels(link.device), link))
