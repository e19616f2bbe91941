"""The order of rows: a pure function of the seed, the epoch and the position."""

from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

import numpy as np

from torchshards import _C, arguments

# Saved in loader states. It changes only if an order has to, and the old one then stays.
ORDER_VERSION = 1

Shuffle = bool | Literal["affine"]
_SHUFFLES = {"none": _C.Shuffle.none, "feistel": _C.Shuffle.feistel, "affine": _C.Shuffle.affine}


def shuffle_name(shuffle: Any) -> str:
    if isinstance(shuffle, bool | np.bool_):
        return "feistel" if shuffle else "none"
    if shuffle != "affine":
        raise ValueError(f"shuffle must be True, False or 'affine', not {shuffle!r}")
    return "affine"


def make_order(size: int, shuffle: str, seed: int, source: int = 0) -> _C.Order:
    return _C.Order(size, _SHUFFLES[shuffle], seed, source)


class BatchSampler:
    """Endless batches of indices, for a plain DataLoader's `batch_sampler`.

    Each epoch is a new permutation of `range(size)`, the same as a Loader's with this seed, and
    its last batch may be short. Every iteration starts at `start_batch`, in constant time.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int = 0,
        start_batch: int = 0,
        shuffle: Shuffle = True,
    ) -> None:
        self.size = arguments.integer("size", size, 1, 2**64 - 1)
        self.batch_size = arguments.integer("batch_size", batch_size, 1)
        self.seed = arguments.seed(seed)
        self.start_batch = arguments.integer("start_batch", start_batch, 0, None)
        self._shuffle = shuffle_name(shuffle)

    def __iter__(self) -> Iterator[list[int]]:
        order = make_order(self.size, self._shuffle, self.seed)
        batches_per_epoch = -(-self.size // self.batch_size)
        for number in count(self.start_batch):
            epoch, batch = divmod(number, batches_per_epoch)
            first = batch * self.batch_size
            yield order.rows(epoch % 2**64, first, min(self.batch_size, self.size - first)).tolist()
