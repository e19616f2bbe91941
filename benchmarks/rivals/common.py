"""The job that every loader is given, and the pieces that several of them need for it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

TOKENS, BATCH, LENGTH = 2**28, 32, 2048
ROWS = TOKENS // LENGTH
HALFWAY = ROWS // BATCH // 2


@dataclass(frozen=True)
class Data:
    tokens: Path  # the bare uint16 file
    folder: Path  # what the loader's `convert` wrote
    scratch: Path  # for indexes: empty at a first start, and kept for a resume


@dataclass(frozen=True)
class Source:
    """Where a cold epoch reads from."""

    location: str  # a path or an s3:// URL, of the token file or of what `convert` wrote
    cache: str  # an empty local folder
    s3: dict[str, str] | None  # the server's key, secret and endpoint_url


@dataclass(frozen=True)
class Run:
    batches: Iterator[torch.Tensor]  # endless
    note: str  # extra work, or a weaker shuffle
    index: str  # what is built before the first batch
    resume: str = "has no state, so the row numbers are skipped unread"
    save: Callable[[], Any] | None = None  # without one, the state is the number of batches
    stride: int = 1  # batches made for each one that is handed over


def token_rows(path: Path) -> np.ndarray:
    """A plain array, since np.memmap adds Python code to every slice."""
    return np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, LENGTH)


def row_numbers(skip: int | None) -> Iterator[np.ndarray]:
    """The rows of each batch, in a new true shuffle every epoch."""
    generator = np.random.default_rng(0)
    epochs = (generator.permutation(ROWS).reshape(-1, BATCH) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(epochs), skip, None)


def row_lists(skip: int | None) -> Iterator[list[int]]:
    """A DataLoader's batch_sampler. Python's integers index faster than NumPy's."""
    return map(np.ndarray.tolist, row_numbers(skip))


def rows_in_order(skip: int | None, rows: int = ROWS) -> Iterator[range]:
    """A batch_sampler for a dataset that is shuffled already."""
    firsts = (step % (rows // BATCH) * BATCH for step in itertools.count(skip or 0))
    return (range(first, first + BATCH) for first in firsts)


def forever(epoch: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from epoch


def widen(rows: Any) -> torch.Tensor:
    """Collates uint16 rows. One cast for a batch is faster than one for each row."""
    return torch.from_numpy(np.asarray(rows).astype(np.int64))


def stack(rows: list[dict[str, torch.Tensor]], key: str) -> torch.Tensor:
    return torch.stack([row[key] for row in rows])


def narrow_stack(rows: list[dict[str, torch.Tensor]], key: str) -> np.ndarray:
    """Collates in a worker. A small array in a pipe costs less than a tensor in shared memory."""
    return stack(rows, key).numpy().astype(np.uint16)


def int64_rows_loader(
    dataset: Dataset, key: str, order: Iterable[Iterable[int]], workers: int
) -> Iterator[torch.Tensor]:
    collate = partial(narrow_stack if workers else stack, key=key)
    loader = DataLoader(dataset, batch_sampler=order, num_workers=workers, collate_fn=collate)
    return map(widen, loader) if workers else iter(loader)
