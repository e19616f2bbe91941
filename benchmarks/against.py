"""This checkout against another one that has been built in place, such as the last release.

python benchmarks/against.py OTHER_CHECKOUT [CASE...]

Each runs in a process of its own, and the two take turns. The corpus is a prepared one, so every
check that a build makes of tokens as it reads them is paid for here.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import torchshards as ts

import harness

TOKENS, ROUNDS, SECONDS = 2**28, 15, 0.4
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


# Each makes a measure in M tokens/s.
CASES: dict[str, Callable[[], Measure]] = {
    "input_ids": partial(throughput, 32, 2048, fields=["input_ids"]),
    "default": partial(throughput, 32, 2048),
    "documents": partial(throughput, 32, 2048, fields=DOCUMENT_FIELDS),
    "short": partial(throughput, 512, 128, fields=["input_ids"]),
}


def serve() -> None:
    print(Path(ts.__file__).parents[1], flush=True)
    measure_of = cache(lambda case: CASES[case]())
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
    builds = {
        "this": start(Path(__file__).resolve().parents[1]),
        "other": start(Path(other).resolve()),
    }
    for case in cases or CASES:
        samples = harness.interleave({k: partial(v, case) for k, v in builds.items()}, ROUNDS)
        harness.show(f"{case}, M tokens/s", samples)
        harness.compare("this over the other", samples["this"], samples["other"], "0.95")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main(*sys.argv[1:])
