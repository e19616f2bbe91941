"""Batches on the GPU: the kernel, its torch fallback, a pinned DataLoader, and the bus itself.

python benchmarks/gpu.py
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader

import torchshards as ts
from torchshards import device

import harness
from loading import LENGTH

TOKENS = 2**28
ALL_FIELDS = ("input_ids", "targets", "position_ids", "cu_seqlens")


class MemmapRows(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, path: Path) -> None:
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self) -> int:
        return len(self.tokens) // LENGTH

    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.from_numpy(self.tokens[row * LENGTH : (row + 1) * LENGTH].astype(np.int64))


def make_rows() -> ts.Rows:
    tokens = np.fromfile(harness.random_tokens(TOKENS), np.uint16)
    tokens[np.random.default_rng(0).integers(0, TOKENS, TOKENS // 600)] = harness.EOS_ID
    tokens.tofile(harness.DATA / "with-documents.bin")
    return ts.open(harness.DATA / "with-documents.bin", eos_id=harness.EOS_ID).windows(LENGTH)


def started(
    rows: ts.Rows, batch: int, fallback: bool = False, **options: object
) -> Iterator[object]:
    """An endless loader whose first batch has been checked against the CPU's."""
    loader = partial(ts.Loader, rows, batch, epochs=None, **options)
    batches = iter(loader(device="cuda"))
    kernels = None if fallback else device.checked_kernels(torch.device("cuda", 0))
    assert fallback or kernels, "the kernel is not usable: see `torchshards doctor`"
    with mock.patch.object(device, "checked_kernels", return_value=kernels):
        found = next(batches)
    assert all(torch.equal(found[k].cpu(), v) for k, v in next(iter(loader())).items())
    return batches


def dataloader_batches(batch: int) -> Iterator[torch.Tensor]:
    rows = MemmapRows(harness.random_tokens(TOKENS))
    sampler = torch.utils.data.RandomSampler(rows, num_samples=10**9)
    workers = min(8, len(os.sched_getaffinity(0)))
    for ids in DataLoader(rows, batch, sampler=sampler, num_workers=workers, pin_memory=True):
        yield ids.to("cuda", non_blocking=True)


def run(
    title: str, steps: dict[str, Callable[[], object]], per_step: float
) -> dict[str, list[float]]:
    def measure(step: Callable[[], object]) -> float:
        return harness.steps_per_second(step, 0.4, torch.cuda.synchronize) * per_step

    cases = {name: partial(measure, step) for name, step in steps.items()}
    harness.interleave(cases, 1)
    samples = harness.interleave(cases, 7)
    harness.show(title, samples, 1)
    return samples


def fields(rows: ts.Rows, batch: int) -> None:
    steps = {
        "kernel": started(rows, batch, fields=ALL_FIELDS).__next__,
        "kernel, resident corpus": started(rows, batch, fields=ALL_FIELDS, resident=True).__next__,
        "torch fallback": started(rows, batch, fallback=True, fields=ALL_FIELDS).__next__,
        "pinned DataLoader (input_ids only)": dataloader_batches(batch).__next__,
    }
    samples = run(
        f"[{batch}, {LENGTH}], {', '.join(ALL_FIELDS)}, M tokens/s", steps, batch * LENGTH / 1e6
    )
    harness.compare("kernel over fallback", samples["kernel"], samples["torch fallback"], "2")


def bandwidth(rows: ts.Rows, batch: int) -> None:
    pinned = torch.zeros(batch * LENGTH * 2, dtype=torch.uint8).pin_memory()
    cpus = len(os.sched_getaffinity(0))
    steps = {"bare pinned copy": partial(pinned.to, "cuda", non_blocking=True)}
    for threads in sorted({1, 4, max(1, cpus - 2)}):
        steps[f"loader, {threads} threads"] = started(rows, batch, threads=threads).__next__
    samples = run(f"[{batch}, {LENGTH}], uint16 over the bus, GB/s", steps, len(pinned) / 1e9)
    ours = harness.best(samples, "loader")
    harness.compare(f"{ours} over the bare copy", samples[ours], samples["bare pinned copy"], "0.8")


if __name__ == "__main__":
    print(
        f"{harness.describe_machine()}, torch {torch.__version__}, {torch.cuda.get_device_name()}"
    )
    windows = make_rows()
    fields(windows, 32)
    fields(windows, 512)
    bandwidth(windows, 4096)
