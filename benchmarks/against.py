"""This checkout against another one that has been built in place, such as the last release.

python benchmarks/against.py OTHER_CHECKOUT [CASE...]

Each runs in a process of its own, and the two take turns. The corpus is a prepared one, so every
check that a build makes of tokens as it reads them is paid for here. Only the public interface
is used, since that is all that two versions share. All the cases together need 8 GiB of disk.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

import torchshards as ts

import harness
import records
import series

TOKENS, ROUNDS, SECONDS = 2**28, 41, 0.2
MEAN_DOCUMENT_TOKENS = 600
CORPUS = harness.DATA / "prepared-random"
DOCUMENT_FIELDS = ("input_ids", "targets", "position_ids", "cu_seqlens")

Measure = Callable[[], float]


def prepare_corpus() -> None:
    if not (CORPUS / "manifest.json").exists():
        tokens = np.memmap(harness.random_tokens(TOKENS), np.uint16, "r")
        ends = np.random.default_rng(0).integers(0, TOKENS, TOKENS // MEAN_DOCUMENT_TOKENS)
        ts.prepare(iter(np.split(np.asarray(tokens), np.unique(ends))), CORPUS, "gpt2")
    harness.settle(CORPUS)


def throughput(size: int, length: int, **options: Any) -> Measure:
    rows = ts.open(CORPUS).windows(length)
    batches = iter(ts.Loader(rows, size, epochs=None, **options))
    for _ in range(len(rows) // size):  # one epoch, so that no round pays for first page faults
        next(batches)
    return lambda: harness.steps_per_second(batches.__next__, SECONDS) * size * length / 1e6


def uncached() -> Measure:
    """Opening is timed too. Each round reads about a tenth of the file, in an order of its own."""
    path, seeds, steps = harness.random_tokens(2**31), count(), 3200

    def measure() -> float:
        harness.evict(path)
        start, rows = time.perf_counter(), ts.open(path).windows(2048)
        with ts.Loader(rows, 32, seed=next(seeds), fields=["input_ids"]) as loader:
            deque(islice(loader, steps), maxlen=1)
        return steps * 32 * 2048 / 1e6 / (time.perf_counter() - start)

    return measure


def time_in_next() -> Measure:
    """With 2 ms between steps, so that the batch is ready."""
    batches = iter(ts.Loader(ts.open(CORPUS).windows(2048), 32, epochs=None))

    def measure() -> float:
        seconds = []
        for _ in range(200):
            time.sleep(0.002)
            start = time.perf_counter()
            _batch = next(batches)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds) * 1e6

    return measure


def rows_a_second(rows: Any, size: int, **options: Any) -> Measure:
    batches = iter(ts.Loader(rows, size, epochs=None, **options))
    deque(islice(batches, len(rows) // size), maxlen=1)
    return lambda: harness.steps_per_second(batches.__next__, SECONDS) * size


@cache
def record_cache() -> Any:
    filled = ts.RecordCache(harness.DATA / "records")
    for key in range(len(filled), records.COUNT):
        filled.put(key, records.RECORD)
    return filled


def record_gets() -> Measure:
    get, keys = (
        record_cache().get,
        cycle(np.random.default_rng(0).permutation(records.COUNT).tolist()),
    )
    return lambda: harness.steps_per_second(lambda: get(next(keys)), SECONDS)


def record_puts() -> float:
    with tempfile.TemporaryDirectory(dir=harness.DATA) as folder:
        put, keys = ts.RecordCache(folder).put, count()
        return harness.steps_per_second(lambda: put(next(keys), records.RECORD), SECONDS)


def plain_series() -> Measure:
    rows = ts.open_series(series.written(32, None)).padded(series.LENGTH, channels=series.CHANNELS)
    return rows_a_second(rows, series.BATCH, fields=series.FIELDS)


def lz4_series() -> Measure:
    """A whole epoch, of four times as much as may be held in memory."""
    folder = series.written(160, "lz4", 3)

    def measure() -> float:
        start = time.perf_counter()
        series.epoch(folder, "512MiB")
        return 160 * series.ROWS_A_FILE / (time.perf_counter() - start)

    return measure


TOKEN_SPEED, ROW_SPEED, DURATION = "M tokens/s", "rows a second", "microseconds"
# Each case's unit, and the function that sets its measure up.
CASES: dict[str, tuple[str, Callable[[], Measure]]] = {
    "input_ids": (TOKEN_SPEED, partial(throughput, 32, 2048, fields=["input_ids"])),
    "default": (TOKEN_SPEED, partial(throughput, 32, 2048)),
    "documents": (TOKEN_SPEED, partial(throughput, 32, 2048, fields=DOCUMENT_FIELDS)),
    "short": (TOKEN_SPEED, partial(throughput, 512, 128, fields=["input_ids"])),
    "next": (DURATION, time_in_next),
    "uncached": (TOKEN_SPEED, uncached),
    "records": (ROW_SPEED, lambda: rows_a_second(record_cache().rows(), 32)),
    "record_get": (ROW_SPEED, record_gets),
    "record_put": (ROW_SPEED, lambda: record_puts),
    "series": (ROW_SPEED, plain_series),
    "series_lz4": (ROW_SPEED, lz4_series),
}


def serve() -> None:
    print(Path(ts.__file__).parents[1], flush=True)
    measure_of = cache(lambda case: CASES[case][1]())
    for line in sys.stdin:
        print(measure_of(line.strip())(), flush=True)


def start(checkout: Path) -> Callable[[str], float]:
    process = subprocess.Popen(
        [sys.executable, __file__, "--serve"],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert process.stdout.readline().strip() == str(checkout), f"{checkout} was not imported"

    def measure(case: str) -> float:
        print(case, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return measure


def main(other: str, *cases: str) -> None:
    print(harness.describe_machine())
    prepare_corpus()
    for case, arguments in (("series", (32, None)), ("series_lz4", (160, "lz4", 3))):
        if case in (cases or CASES):
            harness.settle(series.written(*arguments))
    builds = {
        "this": start(Path(__file__).resolve().parents[1]),
        "other": start(Path(other).resolve()),
    }
    for case in cases or CASES:
        samples = harness.interleave({k: partial(v, case) for k, v in builds.items()}, ROUNDS)
        unit = CASES[case][0]
        harness.show(f"{case}, {unit}", samples, digits=int(unit == DURATION))
        target = "at most 1.05" if unit == DURATION else "at least 0.95"
        harness.compare("this over the other", samples["this"], samples["other"], target)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main(*sys.argv[1:])
