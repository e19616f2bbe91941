"""External data loaders for Megatron-LM. See docs/trainers.md."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from torchshards.common import arguments, extras
from torchshards.common.errors import DataError, warn
from torchshards.common.ranks import resolve_rank
from torchshards.integrations.steps import (
    all_batches,
    micro_batches_in_step,
    row_kinds,
    state_between_steps,
    then_empty_batches,
)
from torchshards.loading.evaluation import EvalLoader
from torchshards.loading.loader import Loader
from torchshards.loading.mix import Mix
from torchshards.source import Batch
from torchshards.storage.paths import PathLike
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.fields import IGNORE_INDEX
from torchshards.tokens.rows import Rows


class TrainLoader:
    """An endless iterator of micro-batches with Megatron's keys.

    Args:
        rows: as for a Loader.
        micro_batch_size: the rows of one micro-batch on this rank.
        global_batch_size: the rows of one iteration. Under a ramp of Megatron's, pass None, and
            the Loader counts each micro-batch as a step.
        document_masks: give `cu_seqlens` and `max_seqlen`, and positions within documents.
        attention_mask: give the [B, 1, T, T] mask, which only Megatron's local attention needs.
        loader_options: more arguments of the Loader. The ranks default to the data-parallel group.
    """

    is_save_state_rank_independent = True

    def __init__(
        self,
        rows: Rows | Mix,
        micro_batch_size: int,
        global_batch_size: int | None,
        *,
        document_masks: bool = False,
        attention_mask: bool = False,
        **loader_options: Any,
    ) -> None:
        options: dict[str, Any] = {"epochs": None} | _with_ranks(loader_options)
        if global_batch_size is not None:
            on_all_ranks = micro_batch_size * options["world_size"]
            options["accumulation"] = micro_batches_in_step(
                "global_batch_size", global_batch_size, on_all_ranks, "rows"
            )
        self.loader = Loader(rows, micro_batch_size, fields=_fields(document_masks), **options)
        self._attention_mask, self._batches = attention_mask, all_batches(self.loader)
        self._pads_documents = any(kind.pad_to_multiple for kind in row_kinds(rows))

    def __iter__(self) -> "TrainLoader":
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        try:
            batch = next(self._batches)
        except BaseException:
            self._batches = all_batches(self.loader)  # so that the next call tries the step again
            raise
        return _with_megatron_keys(batch, self._attention_mask, self._pads_documents)

    def save_state(self) -> dict[str, Any]:
        """Megatron calls it at each checkpoint, if `args.dataloader_save` names a folder."""
        return state_between_steps(self.loader)

    def restore(self, folder: PathLike | None, iteration: int) -> None:
        """Loads what Megatron saved in `folder` at that iteration. At 0 there is nothing."""
        if not arguments.integer("iteration", iteration):
            return
        saved = Path(folder or "", f"iter_{iteration:07}")
        # The name of the inner folder depends on the pipeline parallelism of the saved run.
        files = sorted(saved.glob("mp_rank_00*/train_dataloader_dprank000.pt"))
        if not files:
            raise DataError(
                f"{saved}: has no train_dataloader_dprank000.pt, so where the data had got to is "
                "not known. Megatron saves it only if args.dataloader_save is set. Without it, "
                f"call loader.seek({iteration}) if the batch size has never changed."
            )
        newest = max(files, key=lambda file: file.stat().st_mtime)
        self.loader.load_state_dict(torch.load(newest, weights_only=True)["dataloader_state_dict"])


class ValidationLoader:
    """Gives every validation the same rows: each target once, and then micro-batches with none.

    Args:
        corpus, length: as for an EvalLoader.
        micro_batch_size, document_masks, attention_mask: as for a TrainLoader.
        rows_per_validation: what Megatron takes each time on all ranks, which is eval_iters times
            the global batch size of evaluation.
        eval_options: more arguments of the EvalLoader.
    """

    def __init__(
        self,
        corpus: Corpus | Mapping[str, Corpus],
        length: int,
        micro_batch_size: int,
        rows_per_validation: int,
        *,
        document_masks: bool = False,
        attention_mask: bool = False,
        **eval_options: Any,
    ) -> None:
        options: dict[str, Any] = {"packed": document_masks} | _with_ranks(eval_options)
        fields = _fields(document_masks)
        self.loader = EvalLoader(corpus, length, micro_batch_size, fields=fields, **options)
        on_all_ranks = micro_batch_size * self.loader.world_size
        rows = arguments.integer("rows_per_validation", rows_per_validation, on_all_ranks)
        self._count, self._attention_mask = rows // on_all_ranks, attention_mask
        self._pads_documents = (options.get("pad_to_multiple") or 1) > 1
        self._batches: Iterator[Batch] = iter(())
        if self._count < len(self.loader):
            warn(
                f"each validation takes only the first {rows:,} rows, and scoring every target "
                f"needs {len(self.loader) * on_all_ranks:,}. Raise --eval-iters."
            )

    def __iter__(self) -> "ValidationLoader":
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        if (batch := next(self._batches, None)) is None:
            self._batches = islice(then_empty_batches(self.loader), self._count)
            batch = next(self._batches)
        return _with_megatron_keys(batch, self._attention_mask, self._pads_documents)


def _with_ranks(options: dict[str, Any]) -> dict[str, Any]:
    rank, world_size, group = (options.pop(key, None) for key in ("rank", "world_size", "group"))
    if rank is None and world_size is None and group is None:
        groups = extras.require("megatron.core.parallel_state", "this loader", extra="megatron")
        group = groups.get_data_parallel_group()
    rank, world_size = resolve_rank(rank, world_size, group)
    return options | {"rank": rank, "world_size": world_size}


def _fields(document_masks: bool) -> tuple[str, ...]:
    return "input_ids", "targets", *(("position_ids", "attention_mask") if document_masks else ())


def _with_megatron_keys(
    batch: Batch, attention_mask: bool, pads_documents: bool
) -> dict[str, torch.Tensor]:
    tokens, targets = batch["input_ids"], batch["targets"]
    columns = torch.arange(tokens.shape[1], device=tokens.device)
    positions = batch["position_ids"] if "position_ids" in batch else columns.repeat(len(tokens), 1)
    result = {
        "tokens": tokens,
        "labels": targets.clamp(min=0),  # Megatron looks every label up, and masks its loss after.
        "loss_mask": (targets != IGNORE_INDEX).float(),
        "position_ids": positions,
    }
    if attention_mask:  # True is where a query must not look.
        document_starts = (columns - positions)[:, None, :, None]
        result["attention_mask"] = (columns > columns[:, None]) | (columns < document_starts)
    if "position_ids" in batch:
        result |= _document_bounds(positions, batch["attention_mask"], pads_documents)
    return result


def _document_bounds(
    positions: torch.Tensor, is_token: torch.Tensor, pads_documents: bool
) -> dict[str, torch.Tensor]:
    """Each row's bounds go from 0 to the row's length, which then fills the rest."""
    rows, length = positions.shape
    columns = torch.arange(length, dtype=torch.int32, device=positions.device)
    bounds = pad(columns.where(positions == 0, length).sort().values, (0, 1), value=length)
    result = {"cu_seqlens": bounds, "max_seqlen": bounds.diff().amax(1)}
    if pads_documents:
        result["cu_seqlens_padded"] = bounds.clone()
    # Megatron joins several rows' bounds as if each ended at the row's length, which real bounds do
    # not. There, padding counts as its document's end: no real token attends to it.
    if pads_documents and rows == 1:
        padded = bounds[:, : int((positions == 0).sum()) + 1]
        tokens_before = pad(is_token.cumsum(1), (1, 0))[:, padded[0].long()]
        real = tokens_before.diff().where(tokens_before.diff() > 0, padded.diff())
        result |= {"cu_seqlens": pad(real.cumsum(1), (1, 0)).int(), "cu_seqlens_padded": padded}
    return result
