"""The speed, the start-up and the quality of `windows(T, shuffle_documents=True)`.

    python benchmarks/shuffled_documents.py [speed] [start] [kinds] [cuts]

It needs 4 GiB of disk under build/bench (or TORCHSHARDS_BENCH_DATA), and a machine left alone.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import torchshards as ts

import harness
from loading import BATCH, LENGTH, MILLION_TOKENS_A_STEP, numpy_batches

MEAN_DOCUMENT_TOKENS = 700


def document_ends(tokens: int, mean: int) -> NDArray[np.int64]:
    """Lengths are log-normal, as those of web pages roughly are."""
    lengths = np.random.default_rng(0).lognormal(np.log(mean) - 0.5, 1, 2 * tokens // mean + 99)
    ends = np.cumsum(2 + lengths.astype(np.int64))
    return np.append(ends[ends < tokens - 1], tokens)


def write_documents(
    folder: Path, ids: NDArray[np.uint16], mean: int = MEAN_DOCUMENT_TOKENS
) -> None:
    """datatrove's layout is bare tokens and a list of ends, so NumPy can read the same file."""
    ends = document_ends(len(ids), mean)
    ids[ends - 1] = harness.EOS_ID
    folder.mkdir(parents=True)
    ids.tofile(folder / "0.ds")
    ends.astype("<u8").tofile(folder / "0.ds.index")
    (folder / "0.ds.metadata").write_text(f"gpt2|2\n{len(ids)}\n")


def documents_of_one_id(id_: int, tokens: int, mean: int = MEAN_DOCUMENT_TOKENS) -> Path:
    folder = harness.DATA / f"documents-{id_}-{tokens}-{mean}"
    if not folder.exists():
        write_documents(folder, np.full(tokens, id_, np.uint16), mean)
    return folder


def random_documents(tokens: int) -> Path:
    folder = harness.DATA / f"documents-{tokens}"
    if not folder.exists():
        write_documents(folder, np.fromfile(harness.random_tokens(tokens), np.uint16))
    return folder


def speed() -> None:
    tokens = 2**28
    harness.settle(folder := random_documents(tokens))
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


def linked(folder: Path, originals: Sequence[Path]) -> Path:
    """A large corpus that takes no room and stays cached: its files are links to a few others."""
    folder.mkdir()
    for number, original in enumerate(originals):
        for suffix in (".ds", ".ds.index", ".ds.metadata"):
            (folder / f"{number}{suffix}").hardlink_to(original / f"0{suffix}")
    return folder


def open_linked(folder: Path | str, by_index: bool = True) -> ts.Corpus:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It rightly says that the files are the same.
        return ts.open(folder, eos_id=harness.EOS_ID, use_index=by_index)


def first_batches(folder: str, boundaries: str) -> None:
    """Runs in a fresh process."""
    loader_type, _ = ts.Loader, ts.open  # imported before the clock starts
    times = [time.perf_counter()]
    rows = open_linked(folder, boundaries == "index").windows(LENGTH, shuffle_documents=True)
    loader = loader_type(rows, BATCH, epochs=None)
    times.append(time.perf_counter())
    next(iter(loader))
    times.append(time.perf_counter())
    loader.seek(10**9)
    next(iter(loader))
    print(json.dumps((np.diff([*times, time.perf_counter()]) * 1e3).tolist()))


def start() -> None:
    files, sizes = 1000, {"10^9 tokens": 10**9, "10^12 tokens": 10**12}
    with tempfile.TemporaryDirectory(dir=harness.DATA) as name:
        folders = {}
        for size, tokens in sizes.items():
            harness.settle(original := documents_of_one_id(7, tokens // files))
            folders[size] = linked(Path(name, size), [original] * files)
        for boundaries in ("index", "eos_id"):
            times: dict[str, list[list[float]]] = {size: [] for size in sizes}
            for _, size in product(range(7), sizes):
                command = [sys.executable, __file__, "--first-batches", folders[size], boundaries]
                times[size].append(json.loads(subprocess.check_output(command)))
            for column, title in enumerate(("Opening", "First batch", "seek(10**9) and its batch")):
                samples = {size: [row[column] for row in rows] for size, rows in times.items()}
                harness.show(f"{title}, by {boundaries}, {files:,} files, ms", samples, 1)
                harness.compare("10^12 over 10^9", *reversed(samples.values()), "at most 2")


def kinds() -> None:
    """A tenth of the corpus, in one stretch, is of another kind."""
    print("\nThat kind's share of a 1,024-row step, off by (rms points); target: ratio at most 1.5")
    for tokens, mean in product((10**8, 10**10, 10**12), (700, 20_000)):
        files = max(10, tokens // 10**8)
        usual, other = (documents_of_one_id(id_, tokens // files, mean) for id_ in (7, 8))
        with tempfile.TemporaryDirectory(dir=harness.DATA) as name:
            originals = [usual] * (files * 9 // 10) + [other] * (files // 10)
            corpus = open_linked(linked(Path(name, "sorted"), originals))
            true = share_error(corpus.windows(LENGTH, across_files=True))
            ours = share_error(corpus.windows(LENGTH, shuffle_documents=True))
        print(
            f"  {tokens:.0e} tokens in documents of {mean:,}: {ours:.2f}, and {true:.2f} for a "
            f"true shuffle; ratio {ours / true:.2f}",
            flush=True,
        )


def share_error(rows: ts.Rows) -> float:
    """Over steps from all parts of an epoch, with several seeds."""
    shares = []
    for seed in range(10):
        with ts.Loader(rows, 1024, seed=seed, fields=["input_ids"], threads=0) as loader:
            for step in np.random.default_rng(seed).integers(len(loader), size=20).tolist():
                loader.seek(step)
                ids = next(iter(loader))["input_ids"]
                shares.append(float((ids == 8).sum() / (ids != harness.EOS_ID).sum()))
    return 100 * float(np.sqrt(np.mean(np.square(np.array(shares) - 0.1))))


def cuts() -> None:
    """Each segment that does not end with the end-of-text id ends at a cut."""
    corpus = ts.open(documents_of_one_id(7, 10**9))
    print("\nCuts of documents in an epoch of 10^9 tokens")
    for length, target in ((4096, 1.05), (131072, 1.15)):
        counts = []
        for rows in (corpus.windows(length), corpus.windows(length, shuffle_documents=True)):
            batches = ts.Loader(rows, 1, fields=["input_ids", "cu_seqlens"])
            ends = (batch["input_ids"].numpy()[0, batch["cu_seqlens"][1:] - 1] for batch in batches)
            counts.append(sum(int(np.sum(last != harness.EOS_ID)) for last in ends))
        print(
            f"  rows of {length:,}: {counts[1]:,}, and {counts[0]:,} for plain windows; "
            f"ratio {counts[1] / counts[0]:.3f}; target at most {target}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first-batches"]:
        first_batches(*sys.argv[2:])
    else:
        print(harness.describe_machine())
        benchmarks = {"speed": speed, "start": start, "kinds": kinds, "cuts": cuts}
        for chosen in sys.argv[1:] or benchmarks:
            benchmarks[chosen]()
