"""The order of rows: a pure function of the seed, the epoch and the position."""

import re
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, Literal

import numpy as np

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import warn
from torchshards.source import RowSource

# Saved in loader states. It changes only if an order has to, and the old one then stays.
ORDER_VERSION = 1

Shuffle = bool | Literal["affine", "block"]
_SHUFFLES = {"none": _C.Shuffle.none, "feistel": _C.Shuffle.feistel, "affine": _C.Shuffle.affine}
# The block shuffle's window, in blocks. Saved runs depend on these.
_DEFAULT_WINDOW_TOKENS, _NARROWEST_DEFAULT, _WIDEST_DEFAULT, _WIDEST = 2**30, 8, 1024, 4096


def shuffle_name(shuffle: Any, window: float | None = None) -> str:
    """As states have it: feistel, none, affine, block, or block:TOKENS."""
    if window is not None:
        if shuffle != "block":
            raise ValueError('shuffle_window goes only with shuffle="block"')
        return f"block:{arguments.amount('shuffle_window', window, 1)}"
    if isinstance(shuffle, bool | np.bool_):
        return "feistel" if shuffle else "none"
    if shuffle not in ("affine", "block"):
        raise ValueError(f"shuffle must be True, False, 'block' or 'affine', not {shuffle!r}")
    return str(shuffle)


def check_shuffle_name(name: Any) -> str:
    if name not in _SHUFFLES and not re.fullmatch(r"block(:[1-9][0-9]*)?", name):
        raise ValueError(f"{name!r} is no shuffle")
    return str(name)


def make_order(size: int, shuffle: str, seed: int, source: int = 0) -> _C.Order:
    return _C.Order(size, _SHUFFLES[shuffle], seed, source)


def order_of(source: RowSource, shuffle: str, seed: int, number: int = 0) -> _C.Order:
    if shuffle == "none" or (shuffle in _SHUFFLES and not source.window):
        return make_order(len(source), shuffle, seed, number)
    return _C.Order(source.blocks, _window(source, shuffle), seed, number)


def warn_if_cache_is_too_small(name: str, sources: Iterable[RowSource], shuffle: str) -> None:
    cached = {use.files: (use, source) for source in sources if (use := source.cache_use)}.values()
    needed = sum(use.fetched_bytes * share_in_use(source, shuffle) for use, source in cached)
    if cached and needed > (limit := min(use.cache_limit for use, _ in cached)):
        way_out = "Lower shuffle_window=" if shuffle.startswith("block") else 'Pass shuffle="block"'
        if remarks := [use.remark for use, _ in cached if use.remark]:
            way_out += f" (though {remarks[0]})"
        warn(
            f"{name}: this order draws on {needed:,.0f} bytes at a time, but the cache holds "
            f"{limit:,}, so the same data will be fetched again and again. {way_out}, or raise "
            "cache_size=."
        )


def share_in_use(source: RowSource, shuffle: str) -> float:
    """How much of the corpus this order draws on at any one time."""
    if shuffle in _SHUFFLES:
        return float(shuffle != "none")
    return min(1, _window(source, shuffle) / len(source.blocks))


def _window(source: RowSource, shuffle: str) -> int:
    if source.window:
        return min(_WIDEST_DEFAULT, source.window)
    blocks, tokens = len(source.blocks), max(1, source.stored_tokens)
    if stated := shuffle.partition(":")[2]:
        return max(1, min(_WIDEST, int(stated) * blocks // tokens))
    wanted = min(blocks // 10, _DEFAULT_WINDOW_TOKENS * blocks // tokens)
    return max(_NARROWEST_DEFAULT, min(_WIDEST_DEFAULT, wanted))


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
        if shuffle == "block":
            raise ValueError('shuffle="block" has to know where rows lie, so it needs a Loader')
        self._shuffle = shuffle_name(shuffle)

    def __iter__(self) -> Iterator[list[int]]:
        order = make_order(self.size, self._shuffle, self.seed)
        batches_per_epoch = -(-self.size // self.batch_size)
        for number in count(self.start_batch):
            epoch, batch = divmod(number, batches_per_epoch)
            first = batch * self.batch_size
            yield order.rows(epoch % 2**64, first, min(self.batch_size, self.size - first)).tolist()
