"""Whole epochs of data that is not cached: on the local disk, and on a simulated shared one.

    python benchmarks/cold.py [local] [shared] [true_shuffle] [machines] [checked]

Batches are [32, 2048] with the default fields, and opening is included. It needs 5 GiB of disk,
and FUSE for all but `local` and `checked`.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from large_corpora import prepared_documents
from slow_file_system import mounted

import torchshards as ts

import harness
from loading import BATCH, LENGTH, MILLION_TOKENS_A_STEP

TOKENS, ROUNDS, MEBIBYTE = 2**31, 3, 1 << 20
ORDERS: dict[str, tuple[bool, Any]] = {
    "block shuffle": (False, "block"),
    "shuffled documents": (True, True),
}
Read = tuple[int, int, int]  # a file's number, an offset and a size


def open_loader(folder: Path, order: tuple[bool, Any], reads: str = "auto", **options: Any) -> Any:
    rows = ts.open(folder, reads=reads).windows(LENGTH, shuffle_documents=order[0])
    return ts.Loader(rows, BATCH, shuffle=order[1], **options)


def epoch(folder: Path, order: tuple[bool, Any], **options: Any) -> None:
    with open_loader(folder, order, **options) as loader:
        for _batch in loader:
            pass


def token_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.bin"))


def read_in_threads(folder: Path, reads: Sequence[Read], threads: int) -> None:
    left, guard = iter(reads), threading.Lock()

    def work(descriptors: list[int]) -> None:
        buffer = memoryview(bytearray(MEBIBYTE))
        while True:
            with guard:
                if (read := next(left, None)) is None:
                    return
            os.preadv(descriptors[read[0]], [buffer[: read[2]]], read[1])

    with ExitStack() as files, ThreadPoolExecutor(threads) as pool:
        descriptors = [files.enter_context(p.open("rb")).fileno() for p in token_files(folder)]
        for descriptor in descriptors:  # or the kernel would read more than is asked for
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        list(pool.map(work, [descriptors] * threads))


def large_reads(folder: Path) -> dict[str, Callable[[Path], None]]:
    sizes = [path.stat().st_size for path in token_files(folder)]
    reads = [(n, at, MEBIBYTE) for n, size in enumerate(sizes) for at in range(0, size, MEBIBYTE)]
    return {
        f"1 MiB reads, {threads} threads": partial(read_in_threads, reads=reads, threads=threads)
        for threads in (8, 64)
    }


@contextmanager
def evicted(folder: Path) -> Iterator[Path]:
    for path in (*token_files(folder), *folder.glob("*.ends")):
        harness.evict(path)
    yield folder


@contextmanager
def far_away(folder: Path, kernel_reads_ahead: bool = True) -> Iterator[Path]:
    with mounted(folder, kernel_reads_ahead=kernel_reads_ahead) as mount:
        yield mount.path


def race(
    title: str, tokens: int, cold: Callable[[], Any], cases: dict[str, Callable[[Path], None]]
) -> dict[str, list[float]]:
    def speed(case: Callable[[Path], None]) -> float:
        with cold() as folder:
            start = time.perf_counter()
            case(folder)
            return tokens / 1e6 / (time.perf_counter() - start)

    samples = harness.interleave({name: partial(speed, c) for name, c in cases.items()}, ROUNDS)
    harness.show(f"{title}, M tokens/s", samples)
    return samples


def against_large_reads(title: str, cold: Callable[[Path], Any], **more: Any) -> None:
    folder = prepared_documents(TOKENS)
    ours = {name: partial(epoch, order=order) for name, order in ORDERS.items()} | more
    samples = race(title, TOKENS, partial(cold, folder), large_reads(folder) | ours)
    best = harness.best(samples, "1 MiB")
    for name in ours:
        harness.compare(f"{name} over {best}", samples[name], samples[best], "0.7")


def local() -> None:
    against_large_reads("4 GiB on the local disk", evicted)


def shared() -> None:
    harness.settle(prepared_documents(TOKENS))
    block = partial(epoch, order=ORDERS["block shuffle"])

    def without_read_ahead(_: Path) -> None:
        with far_away(prepared_documents(TOKENS), kernel_reads_ahead=False) as folder:
            block(folder)

    more = {
        "block shuffle, unmapped": partial(block, reads="unmapped"),
        "block shuffle, the kernel's read-ahead off": without_read_ahead,
    }
    against_large_reads("4 GiB at 2 ms a request", far_away, **more)


def true_shuffle() -> None:
    tokens, order = 2**28, (False, True)
    harness.settle(folder := prepared_documents(tokens))
    rows = np.concatenate([b["row_ids"] for b in open_loader(folder, order, fields=["row_ids"])])
    firsts = np.cumsum([0, *(path.stat().st_size // 2 // LENGTH for path in token_files(folder))])
    files = np.searchsorted(firsts, rows, side="right") - 1
    offsets = 2 * LENGTH * (rows - firsts[files])
    reads = [(file, at, 2 * LENGTH + 2) for file, at in np.stack([files, offsets], 1).tolist()]
    cases = {
        "pread of the same rows, 64 threads": partial(read_in_threads, reads=reads, threads=64),
        "torchshards": partial(epoch, order=order),
        "torchshards by rows, as for a corpus over 8 GiB": partial(
            epoch, order=order, read_memory=0
        ),
    }
    samples = race("512 MiB at 2 ms a request", tokens, partial(far_away, folder), cases)
    baseline, *ours = cases
    for name in ours:
        harness.compare(f"{name} over pread", samples[name], samples[baseline], "1.5")


def machines(count: int = 16) -> None:
    """Each machine is a mount of its own, which its ranks read in step with one another."""
    folder = prepared_documents(TOKENS)
    size = sum(path.stat().st_size for path in token_files(folder))
    print(f"\nBytes that {count} machines read in an epoch, over the corpus's size")
    for local_ranks in (8, 1):
        for name, order in ORDERS.items():
            read = 0
            for machine in range(count):
                variables = {"LOCAL_WORLD_SIZE": str(local_ranks)}
                with mounted(folder, 0) as mount, patch.dict(os.environ, variables):
                    job = {"world_size": count * local_ranks, "assign": "locality"}
                    loaders = [
                        open_loader(mount.path, order, rank=machine * local_ranks + rank, **job)
                        for rank in range(local_ranks)
                    ]
                    for _batches in zip(*loaders, strict=True):
                        pass
                    while loaders:
                        loaders.pop().close()
                    read += mount.counts()["bytes"]
            target = "1.2" if order[0] else "2"
            print(
                f"  {name}, {local_ranks} ranks each: {read / size:.2f}; target {target}",
                flush=True,
            )


def checked() -> None:
    harness.settle(folder := prepared_documents(2**28))

    def speed(shuffle_documents: bool, verify_reads: bool) -> float:
        corpus = ts.open(folder, verify_reads=verify_reads)
        rows = corpus.windows(LENGTH, shuffle_documents=shuffle_documents)
        with ts.Loader(rows, BATCH, epochs=None) as loader:
            harness.steps_per_second(step := iter(loader).__next__, 1)
            return harness.steps_per_second(step, 1) * MILLION_TOKENS_A_STEP

    for name, shuffle_documents in (("windows", False), ("shuffled documents", True)):
        cases = {f"verify_reads={v}": partial(speed, shuffle_documents, v) for v in (True, False)}
        samples = harness.interleave(cases, ROUNDS)
        harness.show(f"Cached {name}, M tokens/s", samples)
        harness.compare("checked over unchecked", *samples.values(), "none")


if __name__ == "__main__":
    print(harness.describe_machine())
    ts.Loader  # noqa: B018 (imported before any clock starts)
    benchmarks = {f.__name__: f for f in (local, shared, true_shuffle, machines, checked)}
    for chosen in sys.argv[1:] or benchmarks:
        benchmarks[chosen]()
