"""The tables that take a pass over a whole corpus: indexes found by a separator, and row plans.

Large ones are built once into the cache, and every rank maps them. Small ones stay in memory.
"""

import json
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from torchshards import _C
from torchshards.storage.cache import built
from torchshards.tokens.shards import Shards

# Below these sizes, building takes about a tenth of a second.
FEWEST_TOKENS_TO_CACHE, FEWEST_DOCUMENTS_TO_CACHE = 1 << 26, 1 << 22


class RowRule(NamedTuple):
    """How documents become padded or packed rows. See csrc/tokens/row_plan.h."""

    length: int
    overflow: str
    min_length: int = 0
    pad_to_multiple: int = 1
    max_documents: int | None = None

    @property
    def native(self) -> _C.RowRule:
        overflow, most = getattr(_C.Overflow, self.overflow), self.max_documents or self.length
        return _C.RowRule(self.length, overflow, self.min_length, self.pad_to_multiple, most)


def with_found_indexes(name: str, shards: Shards, corpus: _C.Corpus, separator: str) -> _C.Corpus:
    """`corpus`, with an index for each shard that has none. `separator` says how they are found."""
    lacking = [number for number, has_index in enumerate(shards.indexed) if not has_index]
    if sum(shards.counts[number] for number in lacking) < FEWEST_TOKENS_TO_CACHE:
        return corpus.indexed()

    def build(write: built.Write) -> None:
        """Writes each shard's ends, and then how many each has."""
        write(np.array([corpus.write_ends(number, write) for number in lacking], "<u8").tobytes())

    file = _table(shards, f"the index of {name}", ["ends", separator, lacking], build)
    counts_size = 8 * len(lacking)
    counts = np.frombuffer(file.read(file.size - counts_size, counts_size), "<u8").tolist()
    indexes: list[_C.Index | None] = [None] * len(shards.indexed)
    for number, end, count in zip(lacking, accumulate(counts), counts, strict=True):
        indexes[number] = _C.Index.of_some_ends(file, end - count, count)
    return corpus.with_indexes(indexes)


def row_plan(
    name: str, shards: Shards, corpus: _C.Corpus, rule: _C.RowRule, describe: Callable[[], Any]
) -> _C.File:
    """`describe` gives all that the plan depends on beside the files: the view, and the rule."""

    def build(write: built.Write) -> None:
        shards.check_indexes()
        _C.write_row_plan(corpus, rule, write)

    name = f"the plan of the rows of {name}"
    if corpus.num_documents < FEWEST_DOCUMENTS_TO_CACHE:
        return built.in_memory(name, build).file
    return _table(shards, name, ["rows", _C.ROW_PLAN_VERSION, describe()], build)


def _table(
    shards: Shards, name: str, settings: list[Any], build: Callable[[built.Write], None]
) -> _C.File:
    if not shards.paths:  # Tokens in memory are never written to a disk, nor is anything of them.
        return built.in_memory(name, build).file
    key = json.dumps([shards.fingerprints.cache_key, shards.runs_hash, settings])
    table = built.in_cache(shards.cache, name, key, build, shards.files.may_map)
    shards.leases.append(table.lease)
    return table.file
