"""A data loader for torchtitan 0.3 and 0.4. See docs/trainers.md."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.integrations.steps import (
    all_batches,
    micro_batches_in_step,
    state_between_steps,
    then_empty_batches,
)
from torchshards.loading.evaluation import EvalLoader
from torchshards.loading.loader import Loader
from torchshards.loading.mix import Mix, recipe_of, sources_of
from torchshards.order.recipe import lengths_of
from torchshards.source import Batch
from torchshards.tokens import opening
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.fields import IGNORE_INDEX
from torchshards.tokens.rows import Rows


def _import(module: str) -> Any:
    return extras.require(f"torchtitan{module}", "this data loader", extra="torchtitan")


_IS_0_3 = _import("").__version__.startswith("0.3.")
_Base: Any = _import(f".components.{'dataloader' if _IS_0_3 else 'data.loader'}").BaseDataLoader
_FIELDS = ("input_ids", "targets", "position_ids", "attention_mask")


class DataLoader(_Base):  # type: ignore[misc]
    """Attention and the loss stay within documents, as they do with torchtitan's own loader."""

    @dataclass(kw_only=True, slots=True)
    class Config(_Base.Config):  # type: ignore[misc]
        dataset_path: str
        """A corpus, which gives shuffled documents, or a mixture file."""
        num_tokens_per_train_step: int = -1
        """The trainer's, on all ranks. With -1, the loader counts each microbatch as a step."""
        seed: int = 0
        """Decides the order."""
        shuffle: Literal["rows", "block", "none"] = "rows"
        """The values "rows" and "none" stand for a Loader's True and False."""
        assign: Literal["position", "locality", "cost"] = "position"
        """Which rank gets which of a step's rows, as for a Loader."""
        validation: bool = False
        """Give every target once, and then microbatches that have none."""
        repeat: bool = True
        """False ends after one epoch."""
        infinite: bool = True
        """What torchtitan 0.3 calls `repeat`."""

    def __init__(self, config: Config, *, dp_rank: int, dp_world_size: int, **given: Any) -> None:
        self._config, self._repeats = config, config.repeat and config.infinite
        self.max_num_documents = getattr(config, "max_num_documents", None)
        self._length = length = given["seq_len" if _IS_0_3 else "max_context_length"]
        tokens = (
            given["local_batch_size"] * length if _IS_0_3 else given["num_tokens_per_microbatch"]
        )
        path, is_mixture = config.dataset_path, config.dataset_path.endswith(".toml")
        shared: dict[str, Any] = {"rank": dp_rank, "world_size": dp_world_size, "fields": _FIELDS}
        self.loader: Loader | EvalLoader
        if config.validation:
            corpora: Corpus | dict[str, Corpus] = (
                {name: rows.corpus for name, rows in Mix.from_toml(path).sources.items()}
                if is_mixture
                else opening.open(path)
            )
            batch_size = self._rows_in(tokens, length)
            if self.max_num_documents:
                shared["max_documents"] = max(1, self.max_num_documents // batch_size)
            self.loader = EvalLoader(corpora, length, batch_size, packed=True, **shared)
            return
        rows: Rows | Mix = (
            Mix.from_toml(path)
            if is_mixture
            else opening.open(path).windows(length, shuffle_documents=True)
        )
        lengths = lengths_of(sources_of(rows), recipe_of(rows))
        accumulation, step_tokens = 1, config.num_tokens_per_train_step
        if step_tokens > 0:
            accumulation = micro_batches_in_step(
                "num_tokens_per_train_step", step_tokens, tokens * dp_world_size, "tokens"
            )
        self.loader = Loader(
            rows,
            {start: self._rows_in(tokens, each) for start, each in lengths.items()},
            accumulation=accumulation,
            seed=config.seed,
            shuffle={"rows": True, "block": "block", "none": False}[config.shuffle],  # type: ignore[arg-type]
            assign=config.assign,
            epochs=None if self._repeats else 1,
            mask_boundaries=True,
            **shared,
        )

    def _rows_in(self, tokens: int, length: int) -> int:
        # In 0.3 a microbatch is cut into sequences, and that must not cut a row.
        if length > self._length or (self._length if _IS_0_3 else tokens) % length:
            raise ValueError(
                f"{self._config.dataset_path}: rows of {length:,} tokens do not fit a microbatch "
                f"of {tokens:,} with a context of {self._length:,}. Change one of the three."
            )
        return tokens // length

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        if not self._repeats:
            batches = iter(loader)
        elif isinstance(loader, EvalLoader):
            batches = then_empty_batches(loader)
        else:
            batches = all_batches(loader)
        return map(self._inputs_and_labels if _IS_0_3 else self._microbatch, batches)

    def _inputs_and_labels(self, batch: Batch) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        inputs, labels, positions = (batch[name].view(-1, self._length) for name in _FIELDS[:3])
        return {"input": inputs, "positions": positions}, labels

    def _microbatch(self, batch: Batch) -> Any:
        inputs, labels, positions, is_token = (batch[name].view(-1) for name in _FIELDS)
        limit = self.max_num_documents
        if limit and (documents := int(((positions == 0) & is_token).sum())) > limit:
            raise DataError(
                f"{self._config.dataset_path}: a microbatch has {documents:,} documents, which is "
                f"more than max_num_documents={limit:,}. Raise that, or use a mixture file with "
                'rows = "packed" and max_documents.'
            )
        layers, padding_mask = self._config.num_mtp_layers, ~is_token
        loss_counts, routing_counts = _import(".models.deepseek_v3.mtp").get_mtp_token_counts(
            target_mask=labels != IGNORE_INDEX,
            positions=positions,
            padding_mask=padding_mask,
            num_mtp_layers=layers,
        )
        tensors = {
            "input": inputs,
            "labels": labels,
            "positions": positions,
            "padding_mask": padding_mask,
        }
        if torch.accelerator.is_available():  # The trainer's copies then do not wait.
            tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
        return _import(".components.data.types").TokenizedTrainingMicrobatch(
            **tensors,
            loss_token_counts=loss_counts if layers else loss_counts[0],
            routing_token_counts=routing_counts,
        )

    def state_dict(self) -> dict[str, Any]:
        return state_between_steps(self._training_loader())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training_loader().load_state_dict(state_dict)

    def _training_loader(self) -> Loader:
        if isinstance(self.loader, EvalLoader):
            raise ValueError("validation=True is for the validator's loader, which has no state")
        return self.loader

    def close(self) -> None:
        if isinstance(self.loader, Loader):
            self.loader.close()
