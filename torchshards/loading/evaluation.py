"""The EvalLoader: every target of some corpora once, and the loss that follows from them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchshards.common import arguments
from torchshards.common.errors import DataError
from torchshards.common.ranks import (
    Group,
    data_groups,
    has_joined,
    resolve_rank,
    warn_if_no_longer_alone,
)
from torchshards.loading.loader import Loader
from torchshards.loading.mix import Mix
from torchshards.order.run import ONLY_SOURCE
from torchshards.source import Batch, field_names
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.fields import IGNORE_INDEX
from torchshards.tokens.row_kinds import Packed, Padded, RowKind
from torchshards.tokens.rows import Rows
from torchshards.tokens.source import token_source
from torchshards.tokens.spelling import byte_counts
from torchshards.tokens.view import view_of

_USUAL_FIELDS = ("input_ids", "targets", "position_ids")
_FIELDS_TO_TALLY = ("targets", "source_ids")


class EvalLoader:
    """Batches in which every token but each document's first is a target exactly once.

    Every loop starts from the beginning, and has `len(loader)` batches on every rank. Filler rows
    complete the last ones. A document that is longer than a row goes on in another row, which
    starts with no context. Under a loss mask, only the tokens that it flags are targets.

    Args:
        corpus: one, or several by name. A single one is the source "rows".
        length: of a row.
        batch_size: rows on this rank.
        packed: put several documents in a row. The model must then keep attention within each.
        trim_to_multiple: take the longest documents first, and narrow each batch to its longest
            row, rounded up to this. That saves most of the padding, with any model.
        pad_to_multiple, max_documents: as for `Corpus.packed`. They need `packed`.
        fields: as for a Loader, except for labels. Batches always have targets and source_ids.
        tokenizer: the one that made the ids, to count bytes where none is stored with them.
        rank, world_size, group, device, threads, max_segments: as for a Loader.
    """

    def __init__(
        self,
        corpus: Corpus | Mapping[str, Corpus],
        length: int,
        batch_size: int = 8,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: "Group | None" = None,
        packed: bool = False,
        trim_to_multiple: int | None = None,
        pad_to_multiple: int | None = None,
        max_documents: int | None = None,
        fields: Iterable[str] | None = None,
        tokenizer: Any = None,
        device: str | int | torch.device = "cpu",
        threads: int | None = None,
        max_segments: int | None = None,
    ) -> None:
        self._corpora = dict(corpus) if isinstance(corpus, Mapping) else {ONLY_SOURCE: corpus}
        if arguments.flag("packed", packed) and trim_to_multiple is not None:
            raise ValueError("packed rows are full, so there is nothing for trim_to_multiple to do")
        if not packed and (pad_to_multiple or max_documents):
            raise ValueError("pad_to_multiple and max_documents need packed=True")
        kind = (
            Packed(pad_to_multiple=pad_to_multiple, max_documents=max_documents)
            if packed
            else Padded(overflow="split", min_length=2, trim_to_multiple=trim_to_multiple)
        )
        kind.predicts_across_splits = True
        wanted = field_names(fields) or _USUAL_FIELDS
        if "labels" in wanted:
            raise ValueError(
                "labels cannot hold the last target of a row, where a long document is split. Use "
                "targets, which transformers takes as shift_labels."
            )
        rows = {
            name: _rows_with_every_target(each, length, kind)
            for name, each in self._corpora.items()
        }
        self.rank, self.world_size = resolve_rank(rank, world_size, group)
        self._group, self._tokenizer = group, tokenizer
        self._row_counts = [len(each) for each in rows.values()]
        self._make_loader = partial(
            Loader,
            Mix(rows, max_epochs=1),
            arguments.integer("batch_size", batch_size, 1),
            shuffle=False,
            drop_last=False,
            fields=(*wanted, *_FIELDS_TO_TALLY),
            mask_boundaries=True,
            device=device,
            rank=self.rank,
            world_size=self.world_size,
            threads=threads,
            max_segments=max_segments,
        )
        with self._make_loader() as loader:
            self._batch_count = len(loader)
        self._assumed_alone = world_size is None and group is None and self.world_size == 1

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[Batch]:
        if self._assumed_alone:
            warn_if_no_longer_alone("EvalLoader")
        return iter(self._make_loader())

    def tally(self, batch: Mapping[str, Any], losses: torch.Tensor) -> torch.Tensor:
        """One batch's sums for each source, to give to `reduce`. It does not wait for the device.

        Args:
            losses: the loss of each target in nats, as `cross_entropy(reduction="none")` gives it.
                Those of targets that are -100 are not looked at.
        """
        device = losses.device
        targets, sources = batch["targets"].to(device), batch["source_ids"].to(device)
        if losses.shape not in (targets.shape, (targets.numel(),)):
            raise ValueError(
                f"tally takes a loss for each target, of shape {list(targets.shape)}, not "
                f'{list(losses.shape)}. Pass reduction="none" to cross_entropy.'
            )
        if self._byte_counts.device != device:
            self._byte_counts = self._byte_counts.to(device)
        counts, last_id = targets != IGNORE_INDEX, self._byte_counts.shape[1] - 1
        sizes = self._byte_counts[sources[:, None], targets.clamp(0, last_id)]
        by_row = [
            losses.detach().reshape(targets.shape).where(counts, 0).sum(1, dtype=torch.float64),
            counts.sum(1),
            (sizes * counts).sum(1),
            sources >= 0,
        ]
        sums = torch.zeros(len(self._corpora), len(by_row), dtype=torch.float64, device=device)
        # Filler rows, whose source is -1, add only zeros.
        return sums.index_add_(0, sources.clamp(min=0), torch.stack(by_row, 1))

    def reduce(
        self, tallies: Iterable[torch.Tensor], *, allow_partial: bool = False
    ) -> dict[str, dict[str, Any]]:
        """Adds up one loop's tallies over all ranks. Call it on every rank.

        It gives each source's `loss` in nats a token, its `bits_per_byte`, and its counts of
        `targets` and `bytes`. Without a tokenizer, the two that need bytes are None.

        Args:
            allow_partial: accept tallies that leave out some rows, as from a loop that ended early.
        """
        if not (listed := list(tallies)):
            raise ValueError("there are no tallies to reduce")
        totals = self._over_ranks(torch.stack(listed).sum(0)).tolist()
        results = {}
        for name, total_rows, sums in zip(self._corpora, self._row_counts, totals, strict=True):
            nats, targets, size, rows = sums[0], *map(round, sums[1:])
            if rows > total_rows or (rows < total_rows and not allow_partial):
                raise ValueError(
                    f"the tallies hold {rows:,} rows of {name!r}, which has {total_rows:,}. Give "
                    "one tally for each batch of one loop, on every rank. For a loop that ended "
                    "early, pass allow_partial=True."
                )
            results[name] = {
                "loss": nats / targets if targets else math.nan,
                "bits_per_byte": nats / math.log(2) / size if size else None,
                "targets": targets,
                "bytes": size or None,
            }
        return results

    def _over_ranks(self, sums: torch.Tensor) -> torch.Tensor:
        if self.world_size == 1 or not has_joined():
            return sums
        if self._group is not None:
            for group in data_groups(self._group):
                dist.all_reduce(sums, group=group)
            return sums
        dist.all_reduce(sums)
        # A job with more ranks than share the rows has that many partners for each share.
        return sums * self.world_size / dist.get_world_size()

    @cached_property
    def _byte_counts(self) -> torch.Tensor:
        """The bytes of each id, for each source. The last column, of zeros, is for larger ids."""
        tables = [byte_counts(view_of(each), self._tokenizer) for each in self._corpora.values()]
        counts = torch.zeros(len(tables), max(map(len, tables)) + 1, dtype=torch.int32)
        for row, table in zip(counts, tables, strict=True):
            row[: len(table)] = torch.tensor(table)
        return counts


def check_corpus(corpus: object) -> Corpus:
    if not isinstance(corpus, Corpus):
        raise TypeError(
            f"evaluation takes a corpus, or several by name, not {type(corpus).__name__}. It makes "
            "rows of its own, so that no target is left out."
        )
    return corpus


def _rows_with_every_target(corpus: Corpus, length: int, kind: RowKind) -> Rows:
    lengths = check_corpus(corpus).document_lengths()
    if lengths.max(initial=0) < 2:
        raise DataError(
            f"{view_of(corpus).name}: has no document of two tokens or more, so there is nothing "
            "to predict. Check the data."
        )
    if kind.trim_to_multiple:
        corpus = corpus.select(np.argsort(-lengths, kind="stable"))
    return Rows(token_source(corpus, length, kind))
