"""Batches on the GPU: the kernel and its fallback, against our CPU loader and a pinned copy.

python benchmarks/gpu.py [--quick]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader

import torchshards as ts
from torchshards.loading import feeds

import harness

SHAPES = [(32, 2048), (8, 8192), (512, 4096)]
FIELDS = ("input_ids", "targets", "position_ids", "cu_seqlens")
BASELINE = "CPU loader, .pin_memory().to()"
MEAN_DOCUMENT_TOKENS = 600

Step = Callable[[], Any]


class MemmapRows(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, corpus: ts.Corpus, length: int) -> None:
        self.tokens, self.length = np.memmap(corpus.files[0], np.uint16, "r"), length

    def __len__(self) -> int:
        return len(self.tokens) // self.length

    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.from_numpy(self.tokens[row * self.length :][: self.length].astype(np.int64))


def make_corpus(count: int) -> ts.Corpus:
    tokens = np.fromfile(harness.random_tokens(count), np.uint16)
    ends = np.random.default_rng(0).integers(0, count, count // MEAN_DOCUMENT_TOKENS)
    tokens[ends] = harness.EOS_ID
    tokens.tofile(path := harness.DATA / "with-documents.bin")
    return ts.open(path, eos_id=harness.EOS_ID, vocab_size=harness.VOCAB_SIZE)


def on_the_device(rows: ts.Rows, size: int, fallback: bool = False, **options: Any) -> Step:
    """An endless loader whose first batch has been checked against the CPU's."""
    loader = partial(ts.Loader, rows, size, epochs=None, **options)
    batches = iter(loader(device="cuda"))
    kernels = None if fallback else feeds.checked_kernels(torch.device("cuda", 0))
    assert fallback or kernels, "the kernel is not usable: see `torchshards doctor`"
    with mock.patch.object(feeds, "checked_kernels", return_value=kernels):
        found = next(batches)
    assert all(torch.equal(found[k].cpu(), v) for k, v in next(iter(loader())).items())
    return batches.__next__


def moved_by_hand(rows: ts.Rows, size: int) -> Iterator[dict[str, torch.Tensor]]:
    for batch in ts.Loader(rows, size, epochs=None, fields=FIELDS):
        yield {name: v.pin_memory().to("cuda", non_blocking=True) for name, v in batch.items()}


def from_a_dataloader(rows: MemmapRows, size: int) -> Iterator[torch.Tensor]:
    sampler = torch.utils.data.RandomSampler(rows, num_samples=10**9)
    workers = min(8, len(os.sched_getaffinity(0)))
    for ids in DataLoader(rows, size, sampler=sampler, num_workers=workers, pin_memory=True):
        yield ids.to("cuda", non_blocking=True)


def host_microseconds(step: Step, seconds: float) -> float:
    """The median time in the call, with a pause for the model's work, in which readers catch up."""
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        began = time.perf_counter()
        _batch = step()
        times.append(time.perf_counter() - began)
        torch.cuda.synchronize()
        time.sleep(0.01)
    return statistics.median(times) * 1e6


class Benchmark:
    def __init__(self, tokens: int, seconds: float, rounds: int) -> None:
        self.corpus, self.seconds, self.rounds = make_corpus(tokens), seconds, rounds

    def run(
        self, title: str, steps: dict[str, Step], measure: Callable[[Step], float]
    ) -> dict[str, list[float]]:
        cases = {name: partial(measure, step) for name, step in steps.items()}
        harness.interleave(cases, 1)
        samples = harness.interleave(cases, self.rounds)
        harness.show(title, samples, 1)
        return samples

    def rate(self, per_step: float, step: Step) -> float:
        return harness.steps_per_second(step, self.seconds, torch.cuda.synchronize) * per_step

    def compare_loaders(self, size: int, length: int, is_largest: bool) -> None:
        rows, title = self.corpus.windows(length), f"[{size}, {length}], {', '.join(FIELDS)}"
        steps = {
            "kernel": on_the_device(rows, size, fields=FIELDS),
            "kernel, resident corpus": on_the_device(rows, size, fields=FIELDS, resident=True),
            "fallback": on_the_device(rows, size, fallback=True, fields=FIELDS),
            BASELINE: moved_by_hand(rows, size).__next__,
        }
        times = self.run(
            f"{title}, host µs a step", steps, partial(host_microseconds, seconds=self.seconds)
        )
        harness.compare("kernel over the CPU loader", times["kernel"], times[BASELINE], "under 0.5")
        plain = from_a_dataloader(MemmapRows(self.corpus, length), size)
        steps["pinned DataLoader (input_ids only)"] = plain.__next__
        rates = self.run(f"{title}, M tokens/s", steps, partial(self.rate, size * length / 1e6))
        target = "2" if is_largest else "none"
        harness.compare("kernel over the CPU loader", rates["kernel"], rates[BASELINE], target)
        harness.compare("kernel over the fallback", rates["kernel"], rates["fallback"], target)

    def compare_with_the_bus(self, size: int, length: int) -> None:
        rows, cpus = self.corpus.windows(length), len(os.sched_getaffinity(0))
        pinned = torch.zeros(size * length * 2, dtype=torch.uint8).pin_memory()
        steps: dict[str, Step] = {"bare copy": partial(pinned.to, "cuda", non_blocking=True)}
        for threads in sorted({1, 4, max(1, cpus - 2)}):
            steps[f"loader, {threads} threads"] = on_the_device(rows, size, threads=threads)
        title = f"[{size}, {length}], uint16 over the bus, GB/s"
        rates = self.run(title, steps, partial(self.rate, len(pinned) / 1e9))
        ours = harness.best(rates, "loader")
        harness.compare(f"{ours} over the bare copy", rates[ours], rates["bare copy"], "0.8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="a toy size, whose figures mean nothing"
    )
    quick = parser.parse_args().quick
    name = torch.cuda.get_device_name()
    print(f"{harness.describe_machine()}, torch {torch.__version__}, {name}")
    benchmark = Benchmark(2**16, 0.01, 1) if quick else Benchmark(2**28, 0.3, 7)
    shapes = [(4, 64)] if quick else SHAPES
    for shape in shapes:
        benchmark.compare_loaders(*shape, is_largest=shape == shapes[-1])
    benchmark.compare_with_the_bus(*(shapes[0] if quick else (4096, 2048)))


if __name__ == "__main__":
    main()
