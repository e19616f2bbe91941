"""The CUDA kernels: calling them, and checking them against the CPU before they are trusted."""

from functools import cache, partial
from importlib import import_module
from types import ModuleType

import torch

from torchshards import _C
from torchshards.corpus import from_tokens
from torchshards.device.fallback import expand_with_torch
from torchshards.device.feed import DeviceFeed, Expand, Feed, HostFeed, Staged, upload_corpora
from torchshards.device.link import CudaLink
from torchshards.errors import warn
from torchshards.fields import FIELD_NUMBERS, FIELDS, Batch, BatchSpec, dtype_of
from torchshards.order import make_order


def expand_with(kernels: ModuleType | None, link: CudaLink) -> Expand:
    return partial(_expand, kernels, link) if kernels else expand_with_torch


def _expand(
    kernels: ModuleType, link: CudaLink, spec: BatchSpec, staged: Staged, out: Batch
) -> Batch:
    batch: Batch = {}
    addresses = [0] * len(FIELDS)
    for name in spec.fields:
        if name == "max_seqlen":
            batch[name] = staged.max_seqlen
            continue
        if (tensor := out.get(name)) is None:
            shape = spec.shape_of(name, staged.width, staged.num_segments)
            tensor = torch.empty(shape, dtype=dtype_of(name), device=link.device)
        batch[name], addresses[FIELD_NUMBERS[name]] = tensor, tensor.data_ptr()
    base = staged.data.data_ptr()
    with link.guard():
        kernels.expand(
            staged.tokens.data_ptr(),
            base + staged.rows_at,
            base + staged.spans_at,
            base + staged.segment_starts_at,
            spec.token_bytes,
            spec.batch_size,
            staged.width,
            staged.num_segments,
            addresses,
            link.index,
            link.stream(),
        )
    for tensor in out.values():  # so that autograd refuses a batch that has been overwritten
        torch.autograd.graph.increment_version(tensor)
    return batch


def load_kernels(link: CudaLink) -> ModuleType:
    """The kernels, once they have matched the CPU on this device. Raises with the reason if not."""
    try:
        kernels = import_module("torchshards._cuda")
    except ModuleNotFoundError:
        raise RuntimeError(
            "it was not built. Put nvcc on PATH and reinstall with TORCHSHARDS_CUDA=1"
        ) from None
    with link.waiting_allowed():
        for highest in (2**16 - 1, 2**32 - 1):
            _check(kernels, link, highest)
    return kernels


@cache
def checked_kernels(device: torch.device) -> ModuleType | None:
    link = CudaLink(device)
    try:
        return load_kernels(link)
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError) as error:
        warn(f"torchshards falls back to slower torch operators on {device}. The kernel: {error}")
        return None


def _check(kernels: ModuleType, link: CudaLink, highest: int) -> None:
    lengths = (1, 300, 7, 64, 2, 129, 31, 106)
    documents = [[highest - 97 * i - length for i in range(length)] for length in lengths]
    corpus = from_tokens(documents)
    for rows in (
        corpus.windows(64),
        corpus.packed(100),
        corpus.padded(50, prompt_lengths=(1, 9), mask_prompt=True),
    ):
        spec = BatchSpec((rows._cut,), len(rows) + 1, (*FIELDS, "max_seqlen"), mask_boundaries=True)
        expected = _first_batch(HostFeed(spec, 0, {}), spec)
        found = _first_batch(DeviceFeed(spec, 0, {}, link, expand_with(kernels, link)), spec)
        for name in FIELDS:
            if not torch.equal(found[name].cpu(), expected[name]):
                raise RuntimeError(f"it gave wrong {name}")
    tokens, starts = upload_corpora(spec, link.device), torch.tensor([9, 300], device=link.device)
    out = starts.new_zeros(2, 300)
    source = (tokens.data_ptr(), spec.token_bytes, corpus.num_tokens)
    with link.guard():
        kernels.gather(
            *source, starts.data_ptr(), 2, 300, out.data_ptr(), link.index, link.stream()
        )
    if out.tolist() != [corpus.tokens(start, start + 300).tolist() for start in (9, 300)]:
        raise RuntimeError("it gathered wrong rows")


def _first_batch(feed: Feed, spec: BatchSpec) -> Batch:
    size = len(spec.cuts[0])
    steps = _C.Steps(size, spec.batch_size, _C.Tail.fill, (0, 0, 0))
    try:
        return feed.start(_C.Schedule(make_order(size, "feistel", 0), steps, 0, 1))()
    finally:
        feed.stop()
