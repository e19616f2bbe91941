"""Shuffled int64 [32, 2048] batches of input_ids on the CPU, from uint16 files.

    python benchmarks/loading.py [cached] [costs] [uncached] [scale] [memory]

It needs 4.5 GiB of disk under build/bench (or TORCHSHARDS_BENCH_DATA), and a machine left alone.
"""

import itertools
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import torchshards as ts
from torchshards.cli import measure as timing

import harness

BATCH, LENGTH = 32, 2048
MILLION_TOKENS_A_STEP = BATCH * LENGTH / 1e6


def numpy_batches(
    path: Path, seed: int = 0, shape: tuple[int, int] = (BATCH, LENGTH)
) -> Iterator[torch.Tensor]:
    matrix = np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, shape[1])
    order = np.random.default_rng(seed).permutation(len(matrix)).reshape(-1, shape[0])
    while True:
        for rows in order:
            yield torch.from_numpy(matrix[rows].astype(np.int64))


def our_batches(
    path: Path, seed: int = 0, shape: tuple[int, int] = (BATCH, LENGTH)
) -> Iterator[dict[str, torch.Tensor]]:
    rows = ts.open(path).windows(shape[1])
    return iter(ts.Loader(rows, shape[0], seed=seed, epochs=None, fields=["input_ids"]))


def check_batches(path: Path) -> None:
    matrix = np.memmap(path, np.uint16, "r").reshape(-1, LENGTH)
    with ts.Loader(ts.open(path).windows(LENGTH), BATCH, fields=["input_ids", "row_ids"]) as loader:
        for batch in loader:
            assert np.array_equal(batch["input_ids"], matrix[batch["row_ids"].numpy()])


def cached() -> None:
    path = harness.random_tokens(2**28)
    check_batches(path)
    harness.settle(path)
    sources = {
        "NumPy": numpy_batches(path),
        "torchshards": our_batches(path),
        "NumPy, [512, 128]": numpy_batches(path, shape=(512, 128)),
        "torchshards, [512, 128]": our_batches(path, shape=(512, 128)),
    }
    for batches in sources.values():  # one epoch, so that no case pays for first page faults
        for _ in range(2**28 // (BATCH * LENGTH)):
            next(batches)

    def measure(batches: Iterator[object]) -> float:
        return harness.steps_per_second(batches.__next__, 1.0) * MILLION_TOKENS_A_STEP

    samples = harness.interleave({name: partial(measure, b) for name, b in sources.items()}, 9)
    harness.show("Cached, 512 MiB, M tokens/s", samples)
    for shape in ("", ", [512, 128]"):
        harness.compare(
            f"times NumPy{shape}", samples[f"torchshards{shape}"], samples[f"NumPy{shape}"], "2"
        )


def costs() -> None:
    """What the training thread and the machine pay when the loader is not the bottleneck."""
    harness.settle(path := harness.random_tokens(2**28))
    sources = {"NumPy": numpy_batches(path), "torchshards": our_batches(path)}
    sources["the floor: one tiny tensor"] = (
        torch.from_numpy(np.zeros(1)) for _ in itertools.count()
    )
    facts: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def measure(name: str) -> float:
        cpu = timing.speed(sources[name], BATCH * LENGTH, 2, 0.5)["cpu_nanoseconds_a_token"]
        time.sleep(0.01)  # for the ring to fill
        before = time.process_time()
        time.sleep(0.2)
        facts["CPU while idle for 0.2 s, microseconds"][name].append(
            (time.process_time() - before) * 1e6
        )
        for which, value in timing.time_in_next(sources[name], 1000).items():
            facts[f"Microseconds in next() at 2 ms a step, {which}"][name].append(value)
        return cpu

    facts["CPU nanoseconds a token"] = harness.interleave(
        {n: partial(measure, n) for n in sources}, 7
    )
    for title, samples in facts.items():
        harness.show(title, samples, 2)
        if "idle" not in title:
            target = "at most 0.25" if "next" in title else "under 1"
            harness.compare("over NumPy's", samples["torchshards"], samples["NumPy"], target)


def bytes_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def uncached() -> None:
    path = harness.random_tokens(2**31)
    amplification: dict[str, list[float]] = {"NumPy": [], "torchshards": []}

    def measure(name: str, make: Callable[[Path, int], Iterator[object]], steps: int) -> float:
        harness.evict(path)
        before, start = bytes_read(), time.perf_counter()
        batches = make(path, len(amplification[name]))  # opening is timed too
        for _ in range(steps):
            next(batches)
        seconds = time.perf_counter() - start
        del batches
        amplification[name].append((bytes_read() - before) / (steps * BATCH * LENGTH * 2))
        return steps * MILLION_TOKENS_A_STEP / seconds

    program = harness.DATA / "deep_queue"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(
        ["c++", *flags, Path(__file__).with_name("deep_queue.cpp"), "-o", program], check=True
    )

    def deep_queue(depth: int) -> float:
        sizes = map(str, (2 * LENGTH, depth, 3200 * BATCH))
        return float(subprocess.check_output([program, path, *sizes])) / 2

    # Each stops when it has pulled about a tenth of the file into the cache. Run on, NumPy's
    # read-ahead would soon cache all 4 GiB, which cannot happen with a corpus larger than RAM.
    cases = {
        "NumPy": partial(measure, "NumPy", numpy_batches, 32),
        "torchshards": partial(measure, "torchshards", our_batches, 3200),
        **{f"O_DIRECT, {depth} in flight": partial(deep_queue, depth) for depth in (128, 512)},
    }
    samples = harness.interleave(cases, 7)
    harness.show("Uncached, 4 GiB, M tokens/s", samples, 1)
    harness.compare("times NumPy", samples["torchshards"], samples["NumPy"], "20")
    disk = harness.best(samples, "O_DIRECT")
    harness.compare(f"over {disk}", samples["torchshards"], samples[disk], "0.8")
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


def memory() -> None:
    """Rows from all over a sparse 2 TB file: each needs a page of page tables to itself."""
    print("\nPeak anonymous memory and page tables, MB")
    with tempfile.TemporaryDirectory(dir=harness.DATA) as folder:
        with Path(folder, "a.bin").open("wb") as file:
            file.truncate(2 * 10**12)
        peak = 0
        for step, _batch in enumerate(our_batches(Path(folder)), 1):
            sizes = re.findall(r"(?:RssAnon|VmPTE):\s*(\d+)", Path("/proc/self/status").read_text())
            peak = max(peak, sum(map(int, sizes)) * 1024)
            if step in (1, 1000, 10_000):
                print(f"  after {step * BATCH:,} rows: {peak / 1e6:,.0f}")
            if step == 10_000:
                break


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first-batches"]:
        first_batches(sys.argv[2])
    else:
        print(harness.describe_machine())
        benchmarks = {
            "cached": cached,
            "costs": costs,
            "uncached": uncached,
            "scale": scale,
            "memory": memory,
        }
        for chosen in sys.argv[1:] or benchmarks:
            benchmarks[chosen]()
