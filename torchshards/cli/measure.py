"""Timing a Loader on the user's own files, beside plain NumPy where that can read them."""

import gc
import os
import resource
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchshards.loading.loader import Loader, settings_of
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.formats.base import WIDTHS
from torchshards.tokens.view import view_of

_STEP_SECONDS = 0.002
_LARGEST_TO_CACHE = 2 << 30


def measure(
    open_corpus: Callable[[], Corpus],
    length: int,
    batch_size: int,
    seconds: float,
    evict: bool,
    **options: Any,
) -> dict[str, Any]:
    if not seconds > 0:
        raise ValueError(f"--seconds must be above 0, not {seconds}")

    def loader_of(corpus: Corpus, seed: int = 0) -> Loader:
        rows = corpus.windows(length)
        place: dict[str, Any] = {"rank": 0, "world_size": 1}
        return Loader(
            rows, batch_size, seed=seed, epochs=None, fields=["input_ids"], **place, **options
        )

    started = time.perf_counter()
    corpus = open_corpus()
    facts: dict[str, Any] = {"open_ms": _since(started)}
    with loader_of(corpus) as loader:
        facts["reads"] = view_of(corpus).shards.files.describe_reads()
        facts["read_ahead"] = (
            "whole chunks" if any(settings_of(loader).in_chunks) else "single rows"
        )
        for name in ("first_batch_ms", "resume_at_step_10^9_ms"):
            started = time.perf_counter()
            loader.seek(0 if name == "first_batch_ms" else 10**9)
            next(iter(loader))
            facts[name] = _since(started)
    files, width = [path for path in corpus.files if isinstance(path, Path)], WIDTHS[corpus.dtype]
    size, is_bare = corpus.num_tokens * width, _is_bare(corpus, files, length)
    dtype, tokens = corpus.dtype, batch_size * length
    del corpus, loader  # mapped pages cannot be evicted

    makers: dict[str, Callable[[int], Iterator[object]]] = {
        "torchshards": lambda seed: iter(loader_of(open_corpus(), seed))
    }
    if is_bare:
        makers["NumPy"] = lambda seed: numpy_batches(files, dtype, length, batch_size, seed)
    speeds, waits = {}, {}
    for number, (name, make) in enumerate(makers.items()):
        if evict:
            _evict(files)
        # Stopped early, before much of the data has become cached by being read.
        steps = max(1, size // 10 // (tokens * width))
        label = f"{name}, {'cold' if evict else 'as found'}"
        speeds[label] = speed(islice(make(1 + number), steps), tokens, width, seconds, size // 10)
    for name, make in makers.items():
        batches = make(0)
        if size <= _LARGEST_TO_CACHE:
            for _ in islice(batches, size // (tokens * width) + 1):
                pass
            speeds[f"{name}, cached"] = speed(batches, tokens, width, seconds)
        waits[name] = time_in_next(batches, max(1, int(seconds / _STEP_SECONDS)))
    return facts | {"speeds": speeds, "microseconds_in_next": waits}


def speed(
    batches: Iterator[object], tokens: int, width: int, seconds: float, most_read: float = np.inf
) -> dict[str, float]:
    steps, start, cpu, read = 0, time.perf_counter(), time.process_time(), _bytes_read()
    for steps, _batch in enumerate(batches, 1):
        if time.perf_counter() - start >= seconds:
            break
        if steps < 256 and _bytes_read() - read > most_read:
            break
    return {
        "million_tokens_a_second": steps * tokens / 1e6 / (time.perf_counter() - start),
        "cpu_nanoseconds_a_token": (time.process_time() - cpu) * 1e9 / (steps * tokens),
        "disk_bytes_a_byte": (_bytes_read() - read) / (steps * tokens * width),
    }


def time_in_next(batches: Iterator[object], steps: int) -> dict[str, float]:
    """Between calls the thread stays busy, as one that launches kernels does."""
    waits = np.zeros(steps)
    for step in range(steps):
        start = time.perf_counter()
        _batch = next(batches)
        waits[step] = (now := time.perf_counter()) - start
        while time.perf_counter() - now < _STEP_SECONDS:
            pass
    median, p99 = np.percentile(waits * 1e6, [50, 99]).tolist()
    return {"median": median, "p99": p99}


def numpy_batches(
    files: list[Path], dtype: str, length: int, batch_size: int, seed: int
) -> Iterator[torch.Tensor]:
    """One vectorised look-up in a default mmap, of the largest file. Rows are drawn at random."""
    tokens = np.asarray(np.memmap(max(files, key=os.path.getsize), dtype, "r"))
    matrix = tokens[: len(tokens) // length * length].reshape(-1, length)
    generator = np.random.default_rng(seed)
    while True:
        for rows in generator.integers(0, len(matrix), (256, batch_size)):
            yield torch.from_numpy(matrix[rows].astype(np.int64))


def _is_bare(corpus: Corpus, files: list[Path], length: int) -> bool:
    counts = view_of(corpus).shards.counts
    sizes = [count * WIDTHS[corpus.dtype] for count in counts]
    return list(map(os.path.getsize, files)) == sizes and max(counts) >= length


def _evict(files: list[Path]) -> None:
    gc.collect()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bytes_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def _since(start: float) -> float:
    return (time.perf_counter() - start) * 1e3
