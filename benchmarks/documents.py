"""Document-aware fields, and packing, on a real corpus.

python benchmarks/documents.py TEXT.jsonl      (see real_text.py)
"""

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

import torchshards as ts
from torchshards.tokens.corpus import in_memory

import harness

BATCH, LENGTH = 32, 2048
FIELDS = ("input_ids", "targets", "position_ids", "cu_seqlens")
Batch = dict[str, torch.Tensor]


class Baselines:
    """The same four fields for given rows, with no Python loop over rows or documents."""

    def __init__(self, path: Path) -> None:
        tokens = np.asarray(np.memmap(path, np.uint16, "r"))
        self.windows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)[::LENGTH]
        self.flat = np.arange(BATCH * LENGTH)
        self.flat_tensor = torch.from_numpy(self.flat)

    def with_numpy(self, rows: NDArray[np.int64]) -> Batch:
        narrow = self.windows[rows]
        starts_document = np.ones((BATCH, LENGTH), bool)
        np.equal(narrow[:, :-2], harness.EOS_ID, out=starts_document[:, 1:])
        bounds = np.append(np.flatnonzero(starts_document), BATCH * LENGTH)
        positions = np.repeat(bounds[:-1], np.diff(bounds))
        np.subtract(self.flat, positions, out=positions)
        fields = (
            narrow[:, :-1].astype(np.int64),
            narrow[:, 1:].astype(np.int64),
            positions.reshape(BATCH, LENGTH),
            bounds.astype(np.int32),
        )
        return dict(zip(FIELDS, map(torch.from_numpy, fields), strict=True))

    def with_torch(self, rows: NDArray[np.int64]) -> Batch:
        narrow = torch.from_numpy(self.windows[rows])
        input_ids, targets = narrow[:, :-1].long(), narrow[:, 1:].long()
        starts_document = torch.ones(BATCH * LENGTH + 1, dtype=torch.bool)
        starts_document[:-1].view(BATCH, LENGTH)[:, 1:] = input_ids[:, :-1] == harness.EOS_ID
        bounds = starts_document.nonzero()[:, 0]
        positions = self.flat_tensor - bounds[:-1].repeat_interleave(bounds.diff())
        fields = (input_ids, targets, positions.view(BATCH, LENGTH), bounds.int())
        return dict(zip(FIELDS, fields, strict=True))

    def shuffled_rows(self) -> Iterator[NDArray[np.int64]]:
        generator, count = np.random.default_rng(0), len(self.windows) // BATCH * BATCH
        while True:
            yield from generator.permutation(count).reshape(-1, BATCH)


def fields(corpus: ts.Corpus) -> None:
    (path,) = corpus.files
    baselines = Baselines(path)
    by_index, by_eos = corpus.windows(LENGTH), ts.open(path, eos_id=harness.EOS_ID).windows(LENGTH)
    for rows in (by_index, by_eos):
        for batch in ts.Loader(rows, BATCH, fields=(*FIELDS, "row_ids")):
            if batch["row_ids"].max() < len(baselines.windows):
                for make in (baselines.with_numpy, baselines.with_torch):
                    expected = make(batch["row_ids"].numpy())
                    assert all(torch.equal(batch[name], expected[name]) for name in FIELDS)

    def ours(rows: ts.Rows) -> Iterator[Batch]:
        return iter(ts.Loader(rows, BATCH, fields=FIELDS, epochs=None))

    sources = {
        "baseline: NumPy": map(baselines.with_numpy, baselines.shuffled_rows()),
        "baseline: torch": map(baselines.with_torch, baselines.shuffled_rows()),
        "windows, boundaries from the index": ours(by_index),
        "windows, boundaries from eos_id": ours(by_eos),
        "packed rows": ours(corpus.packed(LENGTH)),
    }

    def measure(batches: Iterator[Batch]) -> float:
        return harness.steps_per_second(batches.__next__, 1.0) * BATCH * LENGTH / 1e6

    samples = harness.interleave({name: partial(measure, b) for name, b in sources.items()}, 9)
    harness.show(f"{', '.join(FIELDS)}, M tokens/s", samples)
    baseline = harness.best(samples, "baseline")
    for name in list(samples)[2:4]:
        harness.compare(f"{name}, over {baseline}", samples[name], samples[baseline], "3")


def packing(corpus: ts.Corpus) -> None:
    print(f"\nFill at {LENGTH} of {corpus}: {corpus.packed(LENGTH).fill:.3%}; target 99%")
    lengths = np.random.default_rng(0).choice(corpus.document_lengths(), 10_000_000)
    # Planning reads no token, so untouched zeros can stand in for 6 GB of them.
    large = in_memory(np.zeros(lengths.sum(), np.uint16), np.cumsum(lengths, dtype=np.uint64))

    def seconds(work: partial[object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    cases = {"np.argsort": partial(np.argsort, lengths), "packed": partial(large.packed, LENGTH)}
    samples = harness.interleave({name: partial(seconds, work) for name, work in cases.items()}, 7)
    harness.show("10 million documents with this corpus's lengths, seconds", samples, 3)
    harness.compare("over np.argsort", samples["packed"], samples["np.argsort"], "at most 5")


if __name__ == "__main__":
    print(harness.describe_machine())
    prepared = ts.prepare(sys.argv[1], harness.DATA / "documents", "gpt2")
    fields(prepared)
    packing(prepared)
