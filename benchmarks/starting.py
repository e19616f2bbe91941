"""What starting a rank costs, as the data grows.

    python benchmarks/starting.py [shards] [sources] [plans] [states]

`shards` and `sources` need FUSE, and `plans` needs 12 GiB of disk.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from large_corpora import prepared_documents
from shuffled_documents import MEAN_DOCUMENT_TOKENS, document_ends
from slow_file_system import mounted

import torchshards as ts
from torchshards.storage.reading import in_parallel

import harness
from loading import BATCH, LENGTH

SOURCES = 2000


def count_start(title: str, folder: Path, make_rows: Callable[[Path], object]) -> None:
    with mounted(folder) as mount:
        start = time.perf_counter()
        with ts.Loader(make_rows(mount.path), BATCH) as loader:
            loader.state_dict()
        seconds, megabytes = time.perf_counter() - start, mount.counts()["bytes"] / 1e6
        print(f"  {title:<44}{mount.requests():7,} requests{megabytes:8.1f} MB{seconds:7.2f} s")


def bare_files(count: int) -> Path:
    folder = harness.DATA / f"bare-{count}"
    if not folder.exists():
        folder.mkdir()
        with harness.random_tokens(2**31).open("rb") as tokens:
            for number in range(count):
                (folder / f"{number}.bin").write_bytes(tokens.read(1 << 20))
    return folder


def shards() -> None:
    print("\nOpening and taking a state, at 2 ms a request (target: 100 for 1,000 of our shards)")
    for count in (1, 8, 10, 100, 1000):
        folder = prepared_documents(2**26, count)
        count_start(f"{count:,} of our shards", folder, lambda at: ts.open(at).windows(128))


def sources() -> None:
    def mix_of(folder: Path, each: Callable[..., list[ts.Corpus]]) -> ts.Mix:
        corpora = each(ts.open, [folder / f"{number}.bin" for number in range(SOURCES)])
        return ts.Mix({str(n): corpus.windows(LENGTH) for n, corpus in enumerate(corpora)})

    print(f"\nThe same for {SOURCES:,} bare files of 1 MiB")
    folder = bare_files(SOURCES)
    count_start("as one corpus", folder, lambda at: ts.open(at).windows(LENGTH))
    count_start("as a Mix, opened in threads", folder, partial(mix_of, each=in_parallel))


_RANK = """
import json, re, sys, time, torchshards as ts
def private():
    status = open("/proc/self/status").read()
    return sum(map(int, re.findall(r"(?:RssAnon|VmPTE):\\s*(\\d+)", status))) / 1e3
ts.Loader
before, start = private(), time.perf_counter()
corpus = ts.open(sys.argv[1], cache_dir=sys.argv[2])
batches = iter(ts.Loader(eval(sys.argv[3]), 32))
next(batches)
seconds = time.perf_counter() - start
for _ in range(100):
    next(batches)
print(json.dumps([seconds, private() - before]))
"""


def sparse_documents(count: int, files: int = 100) -> Path:
    """datatrove's layout, with real indexes and token files that are holes."""
    folder = harness.DATA / f"sparse-documents-{count}"
    if not folder.exists():
        folder.mkdir()
        ends = document_ends(int(1.1 * count / files * MEAN_DOCUMENT_TOKENS), MEAN_DOCUMENT_TOKENS)
        ends = ends[: count // files].astype("<u8")
        for number in range(files):
            ends.tofile(folder / f"{number}.ds.index")
            with (folder / f"{number}.ds").open("wb") as file:
                file.truncate(2 * int(ends[-1]))
    return folder


def plans() -> None:
    folder = sparse_documents(10**9)
    print("\nOpening, rows and a first batch over 10^9 documents; private memory 100 batches later")
    for rows in (
        f"corpus.packed({LENGTH})",
        f"corpus.padded({LENGTH})",
        f"corpus.padded({LENGTH}, overflow='split')",
    ):
        with tempfile.TemporaryDirectory(dir=harness.DATA) as cache:
            command = [sys.executable, "-W", "ignore", "-c", _RANK, folder, cache, rows]
            (built, memory), *later = (
                json.loads(subprocess.check_output(command)) for _ in range(4)
            )
            size = sum(path.stat().st_size for path in Path(cache).rglob("*")) / 1e6
        seconds, memories = zip(*later, strict=True)
        print(
            f"  {rows}: the first takes {built:.1f} s and {memory:.0f} MB, and stores "
            f"{size:,.0f} MB.\n    Later ones take {harness.spread(seconds, 2)} s, which is "
            f"1/{built / np.median(seconds):.0f} (target 1/20), and {harness.spread(memories)} MB "
            "(target 100)",
            flush=True,
        )


def states(changes: int = 500) -> None:
    generator = np.random.default_rng(0)
    rows = {f"source-{n}": ts.from_tokens([range(n, n + 64)]).windows(8) for n in range(SOURCES)}
    draws = {
        "whole weights": lambda count: generator.integers(1, 1000, count),
        "weights of 16 digits": generator.random,
    }
    print(f"\nThe state of {SOURCES:,} sources with {changes} changes of weights")
    for (kind, draw), changed in ((each, n) for each in draws.items() for n in (10, SOURCES)):
        weights, stages = draw(SOURCES), {}
        for change in range(changes + 1):
            weights[generator.choice(SOURCES, changed, replace=False)] = draw(changed)
            stages[8000 * change] = weights.tolist()
        loader = ts.Loader(ts.Mix(rows, stages=stages), 8, epochs=None)
        start = time.perf_counter()
        state = loader.state_dict()
        saved = time.perf_counter()
        loader.load_state_dict(state)
        print(
            f"  {kind}, {changed:,} changed each time: {len(json.dumps(state)) / 1e6:.2f} MB; "
            f"first saved in {saved - start:.1f} s, loaded in {time.perf_counter() - saved:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    print(harness.describe_machine())
    ts.Loader  # noqa: B018 (imported before any clock starts)
    benchmarks = {each.__name__: each for each in (shards, sources, plans, states)}
    for chosen in sys.argv[1:] or benchmarks:
        benchmarks[chosen]()
