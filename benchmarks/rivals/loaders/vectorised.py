"""NumPy by hand: one gather and one cast for each batch."""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from ..common import BATCH, LENGTH, Data, Run, row_numbers, token_rows

SETTINGS = [{"way": way} for way in ("astype", "torch cast", "reused buffers", "two threads")]


def with_astype(matrix: np.ndarray, order: Iterator[np.ndarray]) -> Iterator[torch.Tensor]:
    for rows in order:
        yield torch.from_numpy(matrix[rows].astype(np.int64))


def with_torch_cast(matrix: np.ndarray, order: Iterator[np.ndarray]) -> Iterator[torch.Tensor]:
    for rows in order:
        yield torch.from_numpy(matrix[rows]).long()


def with_reused_buffers(matrix: np.ndarray, order: Iterator[np.ndarray]) -> Iterator[torch.Tensor]:
    narrow = np.empty((BATCH, LENGTH), np.uint16)
    # Two, because the caller holds one batch while the next is made.
    buffers = [(wide, wide.numpy()) for wide in torch.empty(2, BATCH, LENGTH, dtype=torch.int64)]
    for rows, (tensor, array) in zip(order, itertools.cycle(buffers)):
        matrix.take(rows, axis=0, out=narrow, mode="clip")  # the default mode copies twice
        np.copyto(array, narrow)
        yield tensor


def with_two_threads(matrix: np.ndarray, order: Iterator[np.ndarray]) -> Iterator[torch.Tensor]:
    def gather(rows: list[np.ndarray], wide: torch.Tensor) -> tuple[torch.Tensor, ...]:
        np.copyto(wide.numpy(), matrix[np.array(rows)])
        return wide.unbind()

    # NumPy lets go of the GIL, and several batches in a task spread the cost of handing over.
    pool, group = ThreadPoolExecutor(2), 8
    buffers = itertools.cycle(torch.empty(4, group, BATCH, LENGTH, dtype=torch.int64))
    tasks = (pool.submit(gather, list(itertools.islice(order, group)), wide) for wide in buffers)
    pending = deque(itertools.islice(tasks, 2))
    for task in tasks:
        pending.append(task)
        yield from pending.popleft().result()


def start(data: Data, state: int | None, way: str) -> Run:
    make, remark = {
        "astype": (with_astype, "one thread"),
        "torch cast": (with_torch_cast, "the cast runs on torch's threads"),
        "reused buffers": (with_reused_buffers, "each batch is overwritten two steps later"),
        "two threads": (with_two_threads, "two threads overwrite a ring of buffers"),
    }[way]
    return Run(
        make(token_rows(data.tokens), row_numbers(state)),
        note=f"a true shuffle; {remark}",
        index="a permutation in memory",
    )
