"""Shuffled int64 [32, 2048] batches of input_ids on the CPU, from uint16 files.

    python benchmarks/loading.py [cached] [uncached] [scale]

It needs 4.5 GiB of disk under build/bench (or TORCHSHARDS_BENCH_DATA), and a machine left alone.
"""

import ctypes
import gc
import json
import mmap
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

import torchshards as ts

import harness

BATCH, LENGTH = 32, 2048
MILLION_TOKENS_A_STEP = BATCH * LENGTH / 1e6


class MemmapRows(Dataset[torch.Tensor]):
    def __init__(self, path: Path) -> None:
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self) -> int:
        return len(self.tokens) // LENGTH

    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.from_numpy(self.tokens[row * LENGTH : (row + 1) * LENGTH].astype(np.int64))


def dataloader_batches(path: Path, workers: int) -> Iterator[torch.Tensor]:
    rows = MemmapRows(path)
    sampler = RandomSampler(rows, num_samples=10**9)
    return iter(DataLoader(rows, BATCH, sampler=sampler, num_workers=workers))


def numpy_batches(path: Path, seed: int = 0) -> Iterator[torch.Tensor]:
    matrix = np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, LENGTH)
    generator = np.random.default_rng(seed)
    while True:
        for rows in generator.permutation(len(matrix)).reshape(-1, BATCH):
            yield torch.from_numpy(matrix[rows].astype(np.int64))


def our_batches(path: Path, seed: int = 0) -> Iterator[dict[str, torch.Tensor]]:
    rows = ts.open(path).windows(LENGTH)
    return iter(ts.Loader(rows, BATCH, seed=seed, epochs=None, fields=["input_ids"]))


def check_batches(path: Path) -> None:
    matrix = np.memmap(path, np.uint16, "r").reshape(-1, LENGTH)
    with ts.Loader(ts.open(path).windows(LENGTH), BATCH, fields=["input_ids", "row_ids"]) as loader:
        for batch in loader:
            assert np.array_equal(batch["input_ids"], matrix[batch["row_ids"].numpy()])


def cached() -> None:
    path = harness.random_tokens(2**28)
    check_batches(path)
    sources = {
        **{f"DataLoader, {n} workers": dataloader_batches(path, n) for n in (0, 1, 2, 4)},
        "NumPy": numpy_batches(path),
        "torchshards": our_batches(path),
    }
    for batches in sources.values():  # one epoch, so that no case pays for first page faults
        for _ in range(2**28 // (BATCH * LENGTH)):
            next(batches)

    def measure(batches: Iterator[object]) -> float:
        return harness.steps_per_second(batches.__next__, 1.0) * MILLION_TOKENS_A_STEP

    samples = harness.interleave({name: partial(measure, b) for name, b in sources.items()}, 9)
    harness.show("Cached, 512 MiB, M tokens/s", samples)
    for baseline, target in ((harness.best(samples, "DataLoader"), "6"), ("NumPy", "1.3")):
        harness.compare(f"times {baseline}", samples["torchshards"], samples[baseline], target)


def evict(path: Path) -> None:
    """Empties the page cache of `path`, and checks it: mapped pages would stay."""
    gc.collect()
    with path.open("r+b") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file.fileno(), 0) as mapped:
            pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
            address = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
            size, vector = ctypes.c_size_t(len(mapped)), ctypes.c_void_p(pages.ctypes.data)
            assert ctypes.CDLL(None).mincore(address, size, vector) == 0
    assert (pages & 1).mean() < 0.001, f"{path} is still cached: is it on a real disk?"


def bytes_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def uncached() -> None:
    path = harness.random_tokens(2**31)
    amplification: dict[str, list[float]] = {"NumPy": [], "torchshards": []}

    def measure(name: str, make: Callable[[Path, int], Iterator[object]], steps: int) -> float:
        evict(path)
        before, start = bytes_read(), time.perf_counter()
        batches = make(path, len(amplification[name]))  # opening is timed too
        for _ in range(steps):
            next(batches)
        seconds = time.perf_counter() - start
        del batches
        amplification[name].append((bytes_read() - before) / (steps * BATCH * LENGTH * 2))
        return steps * MILLION_TOKENS_A_STEP / seconds

    # Each stops when it has pulled about a tenth of the file into the cache. Run on, NumPy's
    # read-ahead would soon cache all 4 GiB, which cannot happen with a corpus larger than RAM.
    cases = {
        "NumPy": partial(measure, "NumPy", numpy_batches, 32),
        "torchshards": partial(measure, "torchshards", our_batches, 3200),
    }
    samples = harness.interleave(cases, 7)
    harness.show("Uncached, 4 GiB, M tokens/s", samples, 1)
    harness.compare("times NumPy", samples["torchshards"], samples["NumPy"], "15")
    harness.show("Bytes read for each byte used (target: at most 1.5)", amplification, 2)


def first_batches(folder: str) -> None:
    """Runs in a fresh process."""
    loader_type, open_corpus = ts.Loader, ts.open  # imported before the clock starts
    start = time.perf_counter()
    loader = loader_type(
        open_corpus(folder).windows(LENGTH), BATCH, epochs=None, fields=["input_ids"]
    )
    next(iter(loader))
    first = time.perf_counter()
    loader.seek(10**9)
    next(iter(loader))
    sought = time.perf_counter()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    memory = sum(int(status[key].split()[0]) for key in ("VmHWM", "VmPTE")) * 1024 / 1e6
    print(json.dumps([(first - start) * 1e3, (sought - first) * 1e3, memory]))


def scale() -> None:
    files, sizes = 100, {"10^8 tokens": 10**8, "10^12 tokens": 10**12}
    results: dict[str, list[list[float]]] = {name: [] for name in sizes}

    def measure(name: str) -> float:
        with tempfile.TemporaryDirectory(dir=harness.DATA) as folder:
            for number in range(files):
                with Path(folder, f"{number}.bin").open("wb") as file:
                    file.truncate(2 * sizes[name] // files)
            command = [sys.executable, __file__, "--first-batches", folder]
            results[name].append(json.loads(subprocess.check_output(command)))
        return 0.0

    harness.DATA.mkdir(parents=True, exist_ok=True)
    harness.interleave({name: partial(measure, name) for name in sizes}, 7)
    titles = ("Open and first batch, ms", "seek(10**9) and its batch, ms", "Peak memory, MB")
    for column, title in enumerate(titles):
        samples = {name: [row[column] for row in rows] for name, rows in results.items()}
        harness.show(f"{title}, {files} sparse files", samples, 1)
        small, large = samples.values()
        if column < 2:
            harness.compare("10^12 over 10^8", large, small, "at most 2")
        else:
            more = harness.spread((b - a for a, b in zip(small, large, strict=True)), 1)
            print(f"  => more memory: {more} MB; target under 100")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first-batches"]:
        first_batches(sys.argv[2])
    else:
        print(harness.describe_machine())
        benchmarks = {"cached": cached, "uncached": uncached, "scale": scale}
        for chosen in sys.argv[1:] or benchmarks:
            benchmarks[chosen]()
