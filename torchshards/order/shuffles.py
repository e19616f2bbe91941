"""The order of one source's rows: a pure function of the seed, the epoch and the position."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

import numpy as np

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import warn
from torchshards.order.lengths import Extent, Standing
from torchshards.source import RowSource

ShuffleArgument = bool | Literal["affine", "block"]

# Limits on the block shuffle's window. Saved runs depend on them.
_DEFAULT_WINDOW_TOKENS = 2**30
_FEWEST_DEFAULT_BLOCKS, _MOST_DEFAULT_BLOCKS, _MOST_BLOCKS = 8, 1024, 4096
# Shuffled documents have 2**bits tracks, each of which draws on one lane at a time.
_FEWEST_DEFAULT_TRACK_BITS, _MOST_TRACK_BITS, _LANE_TOKENS = 3, 10, 2**21
_AT_THE_START = Standing()


class Method(Enum):
    """How rows are shuffled. States store these values. The arithmetic is in csrc/order."""

    NONE = "none"  # keeps the stored order
    FEISTEL = "feistel"  # permutes all rows
    AFFINE = "affine"  # permutes them poorly, and is kept for runs that began with it
    BLOCK = "block"  # permutes blocks of rows, then the rows within a window of blocks


_NATIVE_METHODS = {
    Method.NONE: _C.Shuffle.none,
    Method.FEISTEL: _C.Shuffle.feistel,
    Method.AFFINE: _C.Shuffle.affine,
}


@dataclass(frozen=True)
class Shuffle:
    method: Method = Method.FEISTEL
    window_tokens: int | None = None  # of the block shuffle, if the user chose its window

    @classmethod
    def from_arguments(cls, shuffle: Any, shuffle_window: float | None = None) -> "Shuffle":
        if shuffle_window is not None:
            if shuffle != "block":
                raise ValueError('shuffle_window goes only with shuffle="block"')
            return cls(Method.BLOCK, arguments.amount("shuffle_window", shuffle_window, 1))
        if isinstance(shuffle, bool | np.bool_):
            return cls(Method.FEISTEL if shuffle else Method.NONE)
        if shuffle not in ("affine", "block"):
            raise ValueError(f"shuffle must be True, False, 'block' or 'affine', not {shuffle!r}")
        return cls(Method(shuffle))

    @classmethod
    def from_json(cls, saved: Any) -> "Shuffle":
        if saved in {method.value for method in Method}:
            return cls(Method(saved))
        if with_window := re.fullmatch(r"block:([1-9][0-9]*)", saved):
            return cls(Method.BLOCK, int(with_window[1]))
        raise ValueError(f"{saved!r} is no shuffle")

    def to_json(self) -> str:
        return self.method.value + (f":{self.window_tokens}" if self.window_tokens else "")

    def orders_of(
        self, sources: Mapping[str, RowSource], seed: int, standings: Mapping[str, Standing]
    ) -> dict[str, _C.Order]:
        """The orders of a mixture's sources. One with no standing is at its start."""
        return {
            name: self.order_of(source, seed, _key_of(name), standings.get(name, _AT_THE_START))
            for name, source in sources.items()
        }

    def order_of(
        self, source: RowSource, seed: int, source_key: int = 0, standing: Standing = _AT_THE_START
    ) -> _C.Order:
        """Sources with different keys are shuffled independently, except by the affine shuffle."""
        if source.shuffles_documents:
            return _C.Order.of_documents(
                tokens=source.stored_tokens,
                length=source.length,
                track_bits=self._track_bits(source),
                drawn=standing.drawn,
                epoch=standing.epoch,
                served=standing.served,
                repeats_first=self.method is Method.NONE,
                seed=seed,
                source=source_key,
            )
        if not standing.extents:
            return self._order_of_part(
                source, 0, Extent(len(source), source.window), seed, source_key
            )
        extents = standing.extents
        starts = [0, *(extent.rows for extent in extents[:-1])]
        parts = [
            self._order_of_part(source, start, extent, seed, source_key)
            for start, extent in zip(starts, extents, strict=True)
            if start < extent.rows and len(extents) > 1
        ]
        whole = self._order_of_part(source, 0, extents[-1], seed, source_key)
        return whole.grown(standing.drawn, standing.epoch, parts)

    def _order_of_part(
        self, source: RowSource, start: int, extent: Extent, seed: int, source_key: int
    ) -> _C.Order:
        """The order of the source's rows from `start` to the end of `extent`, counted from 0."""
        size = extent.rows - start
        must_keep_to_window = bool(extent.window) and self.method is not Method.NONE
        if self.method is not Method.BLOCK and not must_keep_to_window:
            return self.order_of_range(size, seed, source_key)
        if size == len(source):
            blocks, tokens = source.blocks, source.stored_tokens
        else:
            blocks, tokens = source.blocks_between(start, extent.rows), size * source.length
        return _C.Order(blocks, self.window_blocks(blocks, tokens, extent.window), seed, source_key)

    def order_of_range(self, size: int, seed: int, source_key: int = 0) -> _C.Order:
        """The order of `range(size)`. The block shuffle needs a source instead."""
        return _C.Order(size, _NATIVE_METHODS[self.method], seed, source_key)

    def share_in_use(self, source: RowSource) -> float:
        """How much of the source this shuffle draws on at any one time, from 0 to 1."""
        if source.shuffles_documents:
            # A lane has two strips, and may need the piece after either of them too.
            use, lanes = source.cache_use, 1 << self._track_bits(source)
            in_pieces = 3 * lanes * use.piece_bytes / use.fetched_bytes if use else 0
            return min(1, max(in_pieces, lanes * _LANE_TOKENS / source.stored_tokens))
        if self.method is Method.BLOCK or (source.window and self.method is not Method.NONE):
            window = self.window_blocks(source.blocks, source.stored_tokens, source.window)
            return min(1, window / len(source.blocks))
        return 0.0 if self.method is Method.NONE else 1.0

    def _track_bits(self, source: RowSource) -> int:
        if self.method is not Method.BLOCK:
            return _MOST_TRACK_BITS
        window = self.window_tokens or min(source.stored_tokens // 10, _DEFAULT_WINDOW_TOKENS)
        fewest = 0 if self.window_tokens else _FEWEST_DEFAULT_TRACK_BITS
        return max(fewest, min(_MOST_TRACK_BITS, (window // _LANE_TOKENS).bit_length() - 1))

    def window_blocks(self, listed: _C.Blocks, tokens: int, most_in_memory: int | None) -> int:
        """How many blocks the block shuffle draws on at a time. Together they hold `tokens`."""
        if most_in_memory:
            return min(_MOST_DEFAULT_BLOCKS, most_in_memory)
        blocks, tokens = len(listed), max(1, tokens)
        if self.window_tokens:
            return max(1, min(_MOST_BLOCKS, self.window_tokens * blocks // tokens))
        wanted = min(blocks // 10, _DEFAULT_WINDOW_TOKENS * blocks // tokens)
        return max(_FEWEST_DEFAULT_BLOCKS, min(_MOST_DEFAULT_BLOCKS, wanted))


def _key_of(name: str) -> int:
    """It depends only on the name, so adding or reordering sources changes no source's shuffle."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def warn_if_cache_is_too_small(
    name: str, sources: Iterable[RowSource], shuffle: Shuffle, share_of_machine: float = 1
) -> None:
    cached = {use.files: (use, source) for source in sources if (use := source.cache_use)}.values()
    needed = share_of_machine * sum(
        use.fetched_bytes * shuffle.share_in_use(source) for use, source in cached
    )
    if cached and needed > (limit := min(use.cache_limit for use, _ in cached)):
        is_block = shuffle.method is Method.BLOCK
        way_out = "Lower shuffle_window=" if is_block else 'Pass shuffle="block"'
        if remarks := [use.remark for use, _ in cached if use.remark]:
            way_out += f" (though {remarks[0]})"
        warn(
            f"{name}: this order draws on {needed:,.0f} bytes at a time, but the cache holds "
            f"{limit:,}, so the same data will be fetched again and again. {way_out}, or raise "
            "cache_size=."
        )
