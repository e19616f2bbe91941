"""The speed, the start-up and the quality of `windows(T, shuffle_documents=True)`.

    python benchmarks/shuffled_documents.py [speed] [start] [kinds] [cuts]

It needs 4 GiB of disk under build/bench (or TORCHSHARDS_BENCH_DATA), and a machine left alone.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import torchshards as ts

import harness
from loading import BATCH, LENGTH, MILLION_TOKENS_A_STEP, numpy_batches

MEAN_DOCUMENT_TOKENS = 700


def document_ends(tokens: int, mean: int = MEAN_DOCUMENT_TOKENS) -> NDArray[np.int64]:
    """Lengths are log-normal, as those of web pages roughly are."""
    lengths = np.random.default_rng(0).lognormal(np.log(mean) - 0.5, 1, 2 * tokens // mean + 99)
    ends = np.cumsum(2 + lengths.astype(np.int64))
    return np.append(ends[ends < tokens - 1], tokens)


def write_datatrove(folder: Path, ids: NDArray[np.uint16], ends: NDArray[np.int64]) -> None:
    """That layout is bare tokens and a list of ends, so NumPy can read the same file."""
    folder.mkdir(parents=True)
    ids.tofile(folder / "0.ds")
    ends.astype("<u8").tofile(folder / "0.ds.index")
    (folder / "0.ds.metadata").write_text(f"gpt2|2\n{len(ids)}\n")


def speed() -> None:
    tokens, folder = 2**28, harness.DATA / "documents"
    if not folder.exists():
        ids, ends = np.fromfile(harness.random_tokens(tokens), np.uint16), document_ends(tokens)
        ids[ends - 1] = harness.EOS_ID
        write_datatrove(folder, ids, ends)
    harness.settle(folder)
    indexed, bare = ts.open(folder), ts.open(folder, eos_id=harness.EOS_ID, use_index=False)
    rows = {
        "plain windows": indexed.windows(LENGTH),
        "shuffled documents, by index": indexed.windows(LENGTH, shuffle_documents=True),
        "shuffled documents, by eos_id": bare.windows(LENGTH, shuffle_documents=True),
    }

    def measure(batches: Iterator[object]) -> float:
        """Whole epochs, so that the shuffling at the start of each is counted in full."""
        steps, start = 8 * tokens // (BATCH * LENGTH), time.perf_counter()
        for _batch in islice(batches, steps):
            pass
        return steps * MILLION_TOKENS_A_STEP / (time.perf_counter() - start)

    for fields in (["input_ids"], ["input_ids", "targets"]):
        sources: dict[str, Iterator[object]] = {
            name: iter(ts.Loader(each, BATCH, epochs=None, fields=fields))
            for name, each in rows.items()
        }
        if fields == ["input_ids"]:
            sources["NumPy"] = numpy_batches(folder / "0.ds")
        cases = {name: partial(measure, batches) for name, batches in sources.items()}
        harness.interleave(cases, 1)  # so that no case pays for first page faults
        samples = harness.interleave(cases, 9)
        harness.show(f"Cached, 512 MiB, {' and '.join(fields)}, M tokens/s", samples)
        for name in list(rows)[1:]:
            for other, target in (("plain windows", "0.6"), ("NumPy", "over 1")):
                if other in samples:
                    harness.compare(f"{name} over {other}", samples[name], samples[other], target)


def first_batches(folder: str) -> None:
    """Runs in a fresh process."""
    loader_type, open_corpus = ts.Loader, ts.open  # imported before the clock starts
    times = [time.perf_counter()]
    rows = open_corpus(folder, eos_id=0, dtype="uint16").windows(LENGTH, shuffle_documents=True)
    loader = loader_type(rows, BATCH, epochs=None)
    times.append(time.perf_counter())
    next(iter(loader))
    times.append(time.perf_counter())
    loader.seek(10**9)
    next(iter(loader))
    print(json.dumps((np.diff([*times, time.perf_counter()]) * 1e3).tolist()))


def start() -> None:
    """Links to one file stand for the corpus, so both sizes have real documents and are cached."""
    files, sizes = 1000, {"10^9 tokens": 10**9, "10^12 tokens": 10**12}
    results: dict[str, list[list[float]]] = {name: [] for name in sizes}
    raise NotImplementedError


if __name__ == "__main__":
    speed()
