"""A mix of 256 sources beside one source over the same bytes, and the cost of resuming.

python benchmarks/mixing.py
"""

import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import torchshards as ts

import harness

BATCH, LENGTH, SOURCES, TOKENS = 32, 2048, 256, 2**28


def make_files() -> list[Path]:
    parts = np.memmap(harness.random_tokens(TOKENS), np.uint16, "r").reshape(SOURCES, -1)
    paths = [harness.DATA / f"source-{number}.bin" for number in range(SOURCES)]
    for path, part in zip(paths, parts, strict=True):
        if not path.exists():
            part.tofile(path)
    return paths


def loader(rows: ts.Rows | ts.Mix) -> ts.Loader:
    return ts.Loader(rows, BATCH, epochs=None, fields=["input_ids"])


def throughput(paths: list[Path], mix: ts.Mix) -> None:
    sources = {
        "one source, one file": iter(
            loader(ts.open(harness.random_tokens(TOKENS)).windows(LENGTH))
        ),
        "one source, the same 256 files": iter(loader(ts.open(paths).windows(LENGTH))),
        "mix of 256": iter(loader(mix)),
    }
    for batches in sources.values():
        for _ in range(2 * TOKENS // (BATCH * LENGTH)):
            next(batches)

    def measure(batches: Iterator[object]) -> float:
        return harness.steps_per_second(batches.__next__, 0.2) * BATCH * LENGTH / 1e6

    samples = harness.interleave({name: partial(measure, b) for name, b in sources.items()}, 45)
    harness.show("Cached, 512 MiB, M tokens/s", samples)
    for name in list(sources)[:2]:
        harness.compare(f"mix over {name}", samples["mix of 256"], samples[name], "0.85")


def resuming(mix: ts.Mix) -> None:
    def state_at(step: int) -> str:
        saved = loader(mix)
        saved.seek(step)
        return json.dumps(saved.state_dict())

    def measure(state: str) -> float:
        start = time.perf_counter()
        with loader(mix) as resumed:
            resumed.load_state_dict(json.loads(state))
            next(iter(resumed))
            return (time.perf_counter() - start) * 1e3

    cases = {f"step {step:,}": partial(measure, state_at(step)) for step in (1, 10**9)}
    samples = harness.interleave(cases, 45)
    harness.show("A new Loader of 256 sources, its state and its first batch, ms", samples, 2)
    harness.compare("step 10^9 over step 1", *reversed(samples.values()), "at most 2")


if __name__ == "__main__":
    print(harness.describe_machine())
    files = make_files()
    weights = np.random.default_rng(0).uniform(1, 2, SOURCES)
    mixed = ts.Mix({path.stem: ts.open(path).windows(LENGTH) for path in files}, weights)
    throughput(files, mixed)
    resuming(mixed)
