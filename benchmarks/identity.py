"""What it costs to mask, select, find, trace and exclude documents.

    python benchmarks/identity.py [masks] [exclusions] [select] [find] [steps]

It needs 6 GiB of disk under build/bench (or TORCHSHARDS_BENCH_DATA), and a machine left alone.
"""

import re
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.feather
from shuffled_documents import random_documents

import torchshards as ts

import harness
from loading import BATCH, LENGTH, MILLION_TOKENS_A_STEP

TOKENS, TURN_TOKENS = 2**28, 150
KINDS = {
    "windows": lambda corpus: corpus.windows(LENGTH),
    "shuffled documents": lambda corpus: corpus.windows(LENGTH, shuffle_documents=True),
    "packed": lambda corpus: corpus.packed(LENGTH),
}


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    _result = work()  # Freeing it is not timed.
    return time.perf_counter() - start


def compare_loaders(title: str, loaders: Mapping[str, ts.Loader], target: str) -> None:
    """The first loader is the baseline."""

    def measure(step: Callable[[], object]) -> float:
        return harness.steps_per_second(step, 0.6) * MILLION_TOKENS_A_STEP

    cases = {name: partial(measure, iter(loader).__next__) for name, loader in loaders.items()}
    harness.interleave(cases, 1)  # so that no case pays for first page faults
    samples = harness.interleave(cases, 11)
    harness.show(f"{title}, input_ids and targets, cached, M tokens/s", samples)
    baseline, *others = samples
    for name in others:
        harness.compare(f"{name} over {baseline}", samples[name], samples[baseline], target)


def write_masked(folder: Path) -> None:
    """The same tokens and mask in each layout. Every other turn counts."""
    source = random_documents(TOKENS)
    ids, ends = np.fromfile(source / "0.ds", np.uint16), np.fromfile(source / "0.ds.index", "<i8")
    turns = np.random.default_rng(0).geometric(1 / TURN_TOKENS, 2 * TOKENS // TURN_TOKENS)
    flags = np.repeat(np.arange(len(turns)) % 2 == 0, turns)[:TOKENS]
    flags[ends - 1] = True  # Or else `prepare` would leave some documents out.
    (folder / "bytes").mkdir(parents=True)
    for path in source.iterdir():
        (folder / "bytes" / path.name).hardlink_to(path)
    flags.tofile(folder / "bytes/0.ds.loss")
    offsets, labels = np.append(0, ends), np.where(flags, ids.astype(np.int32), -100)
    columns = [pa.LargeListArray.from_arrays(offsets, each) for each in (ids, labels)]
    table = pa.table(columns, ["input_ids", "labels"])
    pyarrow.feather.write_feather(table, folder / "a.arrow", "uncompressed", chunksize=1000)
    options = {"text_field": "input_ids", "mask_field": "labels", "dtype": "uint16"}
    ts.prepare(folder / "a.arrow", folder / "bits", None, **options)


def masks() -> None:
    if not (folder := harness.DATA / "masked").exists():
        write_masked(folder)
    harness.settle(folder)
    layouts = {"our bits": "bits", "a byte a token": "bytes", "int32 labels": "a.arrow"}
    for layout, name in layouts.items():
        for kind in KINDS if name == "bits" else ["packed"]:
            loaders = {
                title: ts.Loader(
                    KINDS[kind](ts.open(folder / name, loss_mask=is_on)), BATCH, epochs=None
                )
                for title, is_on in (("unmasked", False), ("masked", True))
            }
            compare_loaders(f"{layout}, {kind}", loaders, "0.8")


def exclusions() -> None:
    harness.settle(folder := random_documents(4 * TOKENS))
    corpus = ts.open(folder)
    numbers = np.random.default_rng(0).choice(corpus.num_documents, 100_000, replace=False)
    for kind, make in KINDS.items():
        loaders = {
            name: ts.Loader(make(corpus), BATCH, epochs=None) for name in ("none", "excluded")
        }
        loaders["excluded"].exclude(numbers)
        compare_loaders(f"100,000 of {corpus.num_documents:,} documents, {kind}", loaders, "0.9")


def sparse_corpus(documents: int) -> ts.Corpus:
    """Its index is real, and its tokens are never read."""
    if not (folder := harness.DATA / f"sparse-{documents}").exists():
        folder.mkdir(parents=True)
        lengths = np.random.default_rng(0).integers(1, 1400, documents)
        np.cumsum(lengths).tofile(folder / "0.ds.index")
        with (folder / "0.ds").open("wb") as file:
            file.truncate(2 * int(lengths.sum()))
    harness.settle(folder / "0.ds.index")
    return ts.open(folder)


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def select() -> None:
    corpus, random = sparse_corpus(10**8), np.random.default_rng(0)
    mask = random.random(10**8) < 0.5
    positions = np.flatnonzero(mask)
    choices = {
        "a random mask": mask,
        "its positions": positions,
        "every other": np.arange(10**8) % 2 == 0,
    }
    print("\nHalf of 100 M documents, bytes for each kept one; target at most 16")
    views = []  # They are kept, so that none reuses the memory of another.
    for name, which in (
        choices | {"the positions, shuffled": random.permutation(positions)}
    ).items():
        before = private_bytes()
        seconds = seconds_of(lambda which=which: views.append(corpus.select(which)))
        each = (private_bytes() - before) / views[-1].num_documents
        print(f"  {name:<52}{each:.1f}, in {seconds:.1f} s")
    views.clear()
    cases = {name: partial(corpus.select, which) for name, which in choices.items()}
    cases["np.flatnonzero"] = partial(np.flatnonzero, mask)
    samples = harness.interleave(
        {name: partial(seconds_of, work) for name, work in cases.items()}, 7
    )
    harness.show("Seconds", samples, 2)
    for name in choices:
        harness.compare(
            f"{name} over np.flatnonzero", samples[name], samples["np.flatnonzero"], "at most 5"
        )


def find() -> None:
    harness.settle(folder := random_documents(TOKENS))
    corpus, stored = ts.open(folder), np.memmap(folder / "0.ds", np.uint16, "r")
    parts, ids = np.split(np.asarray(stored), 1024), corpus.document(1000)[:8].tolist()
    assert 1000 in corpus.find(ids)
    cases: dict[str, Callable[[], Any]] = {
        "a bare scan: NumPy counts one id": lambda: sum(
            np.count_nonzero(p == ids[0]) for p in parts
        ),
        "8 ids": partial(corpus.find, ids),
        "an id that every document has": partial(corpus.find, [harness.EOS_ID]),
        "text": partial(corpus.find, "the quick brown fox", tokenizer="gpt2"),
    }
    timed = {
        name: lambda work=work: TOKENS / 1e6 / seconds_of(work) for name, work in cases.items()
    }
    harness.interleave(timed, 1)
    harness.show("Searching 512 MiB, cached, M tokens/s", samples := harness.interleave(timed, 9))
    bare, *others = samples
    for name in others[:2]:
        harness.compare(f"{name} over the bare scan", samples[name], samples[bare], "0.5")


def steps() -> None:
    corpus = sparse_corpus(10**8)
    shuffled, plain = KINDS["shuffled documents"](corpus), corpus.windows(LENGTH)
    for title, rows, source in (
        ("windows", plain, "rows"),
        ("shuffled documents", shuffled, "rows"),
        ("a mixture", ts.Mix({"a": shuffled, "b": plain}, [7, 3]), "a"),
    ):
        loader, cases = ts.Loader(rows, BATCH, epochs=None), {}
        for step in (10**3, 10**9):
            loader.seek(step + 1)
            epochs = loader.progress()["sources"][source]["epochs"] + 1
            work = partial(loader.steps_of, loader.documents_at(step)[source][0], source, step + 1)
            assert work()[-1] == step
            cases[f"step {step:,}, in epoch {epochs:,}"] = lambda w=work, n=epochs: (
                1e6 * seconds_of(w) / n
            )
        samples = harness.interleave(cases, 21)
        harness.show(f"steps_of, {title}, microseconds for each epoch", samples, 1)
        harness.compare("10^9 over 10^3", *reversed(samples.values()), "at most 3")


if __name__ == "__main__":
    print(harness.describe_machine())
    benchmarks = {each.__name__: each for each in (masks, exclusions, select, find, steps)}
    for chosen in sys.argv[1:] or benchmarks:
        benchmarks[chosen]()
