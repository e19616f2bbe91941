"""Fills a record cache with what a function makes of each batch of some rows."""

import sys
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from torchshards.common import arguments, progress
from torchshards.common.ranks import Group, from_every_rank, has_joined
from torchshards.dataset import source_of
from torchshards.loading.loader import Loader
from torchshards.records import origin
from torchshards.records.cache import RecordCache, entries_of, writable_folder_of
from torchshards.records.codec import split_batch
from torchshards.source import Batch, field_names
from torchshards.storage.paths import PathLike
from torchshards.tokens.fields import USUAL_FIELDS
from torchshards.tokens.rows import Rows

# Ranks wait for each other this often. One that finished hours early would time out at the end.
_STEPS_BETWEEN_BARRIERS = 64


def fill_cache(
    cache: RecordCache | PathLike,
    rows: Rows,
    compute: Callable[[Batch], Any],
    batch_size: int = 8,
    *,
    fields: Iterable[str] | None = None,
    mask_boundaries: bool = False,
    device: str | int | torch.device = "cpu",
    rank: int | None = None,
    world_size: int | None = None,
    group: "Group | None" = None,
) -> RecordCache:
    """Stores a record for each row, for `rows.attach`. Run again, it adds only what is missing.

    Call it on every rank. Under torch.distributed, all ranks call `compute` equally often, as a
    sharded model needs, and return once the cache is complete. Given `rank` and `world_size`, each
    process fills its own share and waits for no other.

    Args:
        cache: a RecordCache or its folder. It remembers the rows, and refuses others from then on.
        rows: rows of tokens that are the same in every epoch.
        compute: takes a Loader's batch, without gradients, and gives its records: a dict whose
            values have the batch's dimension first, or a list of dicts. The last batches are
            completed with filler rows, whose records are dropped.
        batch_size, fields, mask_boundaries, device, rank, world_size, group: as for a Loader.
    """
    if not isinstance(rows, Rows):
        raise TypeError(
            f"fill_cache takes rows of tokens, not {type(rows).__name__}: pass corpus.windows(T), "
            "corpus.padded(T) or corpus.packed(T). For a Mix, fill a cache for each source."
        )
    made_from = origin.origin_of(source_of(rows))
    loader = Loader(
        rows,
        arguments.integer("batch_size", batch_size, 1),
        shuffle=False,
        drop_last=False,
        fields=[*(field_names(fields) or USUAL_FIELDS), "row_ids"],
        mask_boundaries=mask_boundaries,
        device=device,
        rank=rank,
        world_size=world_size,
        group=group,
    )
    cache = cache if isinstance(cache, RecordCache) else RecordCache(cache)
    origin.claim(writable_folder_of(cache), made_from, cache.__len__)
    is_missing, stored = np.ones(len(rows), bool), entries_of(cache)[:, 0]
    is_missing[stored[(stored >= 0) & (stored < len(rows))]] = False
    steps, is_writer = _steps_with(is_missing, loader), True
    is_together = has_joined() and rank is None and world_size is None
    if is_together:
        steps, is_writer = _agree_with_other_ranks(steps, loader.rank)

    is_shown = sys.stderr.isatty() and loader.rank == 0 and is_writer
    with loader, progress.bar("Filling", len(steps), is_shown, "batch") as advance, torch.no_grad():
        batches = iter(loader)
        for done, step in enumerate(steps.tolist(), 1):
            if step != loader.step:
                loader.seek(step)
                batches = iter(loader)
            batch = next(batches)
            keys = batch["row_ids"].tolist()
            records = split_batch(compute(batch), len(keys))
            wanted = [is_writer and key >= 0 and is_missing[key] for key in keys]
            cache.put_many(compress(keys, wanted), compress(records, wanted))
            advance(1)
            if is_together and (done % _STEPS_BETWEEN_BARRIERS == 0 or done == len(steps)):
                dist.barrier()
    return cache


def _steps_with(is_missing: NDArray[np.bool_], loader: Loader) -> NDArray[np.int64]:
    """The steps at which this rank has a row that lacks its record."""
    batches = np.flatnonzero(is_missing) // loader.batch_size
    return np.unique(batches[batches % loader.world_size == loader.rank] // loader.world_size)


def _agree_with_other_ranks(steps: NDArray[np.int64], rank: int) -> tuple[NDArray[np.int64], bool]:
    """The steps that any rank needs, and whether this is the first process to have its rows.

    Tensor-parallel partners compute the same records, and only one of them stores those.
    """
    ranks, needed = zip(*from_every_rank((rank, steps)), strict=True)
    return np.unique(np.concatenate(needed)), ranks.index(rank) == dist.get_rank()
