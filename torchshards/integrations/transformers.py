"""The Hugging Face Trainer, on rows or a Mix. See docs/trainers.md."""

import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import cross_entropy

from torchshards.common import extras
from torchshards.common.errors import DataError, warn
from torchshards.integrations.steps import TrainedSteps, row_kinds
from torchshards.loading.attention import padding_free_kwargs
from torchshards.loading.evaluation import EvalLoader, check_corpus
from torchshards.loading.loader import Loader, has_equal_epochs, settings_of
from torchshards.loading.mix import Mix
from torchshards.order.run import ONLY_SOURCE
from torchshards.source import Batch, field_names
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.fields import FIELDS, IGNORE_INDEX
from torchshards.tokens.row_kinds import Packed
from torchshards.tokens.rows import Rows

if TYPE_CHECKING:
    import transformers
else:
    transformers = extras.require("transformers", "this Trainer", extra="transformers")

_FIELDS = ("input_ids", "labels", "targets")
_BOUNDARY_FIELDS = ("position_ids", "cu_seqlens", "max_seqlen")
_EVAL_WIDTH_MULTIPLE = 64


class Trainer(transformers.Trainer):
    """Also takes rows or a Mix as `train_dataset`, and a corpus or several as `eval_dataset`.

    Other arguments are those of `transformers.Trainer`.

    Args:
        loader_options: more arguments of the Loader, such as `{"assign": "locality"}`. Batches
            also hold any `fields` that it names, and those of attached records.
        eval_options: more arguments of the EvalLoader. Its `length` defaults to that of training.
    """

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        eval_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._loader_options = dict(loader_options or {})
        self._eval_options = dict(eval_options or {})
        self._batches: _Batches | None = None
        self._evaluating: tuple[EvalLoader, list[torch.Tensor]] | None = None
        self.add_callback(LoaderState())
        given = self.eval_dataset
        for each in given.values() if isinstance(given, Mapping) else [given]:
            if isinstance(each, Rows | Mix):
                check_corpus(each)  # now, and not after hours of training

    @property
    def loader(self) -> Loader:
        """The Loader of `train_dataset`, as for `skip` and `exclude`."""
        return self._training_batches().loader

    def _training_batches(self) -> "_Batches":
        if self._batches is None or self._batches.dataset is not self.train_dataset:
            self._batches = _Batches(self, self._make_loader())
        return self._batches

    def _make_loader(self) -> Loader:
        args, rows = self.args, self.train_dataset
        if not isinstance(rows, Rows | Mix):
            raise TypeError(
                f"train_dataset is a {type(rows).__name__}. Pass rows, such as "
                "corpus.windows(2048, shuffle_documents=True), or a Mix."
            )
        if args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size cannot change a Loader. Set the size yourself.")
        options: dict[str, Any] = {
            "batch_size": args.train_batch_size,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "drop_last": args.dataloader_drop_last,
            "mask_boundaries": any(isinstance(kind, Packed) for kind in row_kinds(rows)),
        } | self._loader_options
        boundary_fields = _BOUNDARY_FIELDS if options["mask_boundaries"] else ()
        options["fields"] = (*_FIELDS, *boundary_fields, *self._extra_fields())
        accumulation = args.gradient_accumulation_steps
        return Loader(rows, accumulation=accumulation, **self._data_rank(), **options)

    def _extra_fields(self) -> tuple[str, ...]:
        return field_names(self._loader_options.get("fields")) or ()

    def _data_rank(self) -> dict[str, Any]:
        if self.get_sp_size() > 1:
            raise ValueError("DeepSpeed's sequence parallelism needs a DataLoader of its own")
        partners = self.get_tp_size() * self.get_cp_size()  # These have consecutive ranks.
        args = self.args
        return {"rank": args.process_index // partners, "world_size": args.world_size // partners}

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Rows | Mix | Corpus):
            return super().get_train_dataloader()
        if self.args.max_steps <= 0 and not has_equal_epochs(self.loader):
            raise ValueError(
                "the Trainer gives all epochs the first one's number of steps, which skips and "
                "schedules of lengths or batch sizes change. Set max_steps, not num_train_epochs."
            )
        if settings_of(self.loader).mask_boundaries:
            self._warn_if_documents_are_not_parted()
        return self._training_batches()

    def _warn_if_documents_are_not_parted(self) -> None:
        if "position_ids" not in self._parameters():
            cause = f"{type(self.model).__name__}.forward names no position_ids"
        elif self.get_cp_size() > 1:
            cause = "accelerate's context parallelism has only a causal mask"
        else:
            return
        warn(
            f"{cause}, so documents in one row may see each other. Use padded rows, or if that is "
            'meant, loader_options={"mask_boundaries": False}.'
        )

    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        model: Any = self.model
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
        return inspect.signature(inner.forward).parameters

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Batches):
            return dataloader  # Its state has been loaded, so there is nothing to skip.
        return super().get_resumed_dataloader(dataloader, num_batches)

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        """What the model is called with for a training batch."""
        inputs = {name: batch[name] for name in ("input_ids", "labels")}
        if settings_of(self.loader).mask_boundaries:
            inputs = padding_free_kwargs(batch)
            # Eager and SDPA attention would build a mask over the whole of one long row.
            for name in ("input_ids", "labels", "position_ids", "seq_idx"):
                inputs[name] = inputs[name].reshape(batch["input_ids"].shape)
            parameters = self._parameters()
            if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
                inputs = {name: value for name, value in inputs.items() if name in parameters}
                inputs.setdefault("labels", batch["labels"])  # A compute_loss_func takes them.
        # The Trainer counts shift_labels if they are there, so the loss must be of those too.
        if self.model_accepts_loss_kwargs and not (self.compute_loss_func or self.label_smoother):
            inputs["shift_labels"] = batch["targets"]
        attached = (name for name in batch if name not in FIELDS)
        return inputs | {name: batch[name] for name in (*self._extra_fields(), *attached)}

    def _takes_mean_losses(self) -> bool:
        """Whether the Trainer would weigh all micro-batches alike, whatever their targets."""
        is_ours = isinstance(self.train_dataset, Rows | Mix)
        return is_ours and not (self.model_accepts_loss_kwargs or self.compute_loss_func)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and self._takes_mean_losses():
            own = torch.stack([_count_labels(batch) for batch in batches]).sum()
            count = self.accelerator.reduce(own.to(device, torch.float32), "mean")
        return batches, count

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if return_outputs or num_items_in_batch is None or not self._takes_mean_losses():
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        own = _count_labels(inputs)
        mean: Any = super().compute_loss(model, inputs)  # It is NaN if there are only filler rows.
        # The Trainer then divides by the micro-batches, and averages over the ranks.
        weight = own * self.current_gradient_accumulation_steps / num_items_in_batch.clamp(min=1e-9)
        return mean.where(own > 0, 0) * weight

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Corpus | Rows | Mix):
            raise TypeError("predict keeps every logit, so it takes no corpus. Call evaluate.")
        return super().get_test_dataloader(test_dataset)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        corpus: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(corpus, str) and isinstance(self.eval_dataset, Mapping):
            corpus = self.eval_dataset[corpus]
        if not isinstance(corpus, Corpus | Rows | Mix):
            return super().get_eval_dataloader(eval_dataset)
        options: dict[str, Any] = {
            "length": getattr(self.train_dataset, "length", None),
            "batch_size": self.args.eval_batch_size,
            "trim_to_multiple": _EVAL_WIDTH_MULTIPLE,
        } | self._eval_options
        if options["length"] is None:
            raise ValueError('there are no training rows. Pass eval_options={"length": 2048}.')
        return EvalLoader(
            check_corpus(corpus), packed=False, fields=["input_ids"], **self._data_rank(), **options
        )

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        tallies: list[torch.Tensor] = []
        self._evaluating = (dataloader, tallies) if isinstance(dataloader, EvalLoader) else None
        output = super().evaluation_loop(
            dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        self._evaluating = None
        if isinstance(dataloader, EvalLoader) and output.metrics is not None:
            for name, value in dataloader.reduce(tallies)[ONLY_SOURCE].items():
                if value is not None:
                    output.metrics[f"{metric_key_prefix}_{name}"] = value
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluating is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        loader, tallies = self._evaluating
        input_ids, targets = (inputs[key].to(self.args.device) for key in ("input_ids", "targets"))
        with torch.no_grad(), self.compute_loss_context_manager():
            logits = model(input_ids=input_ids)["logits"]
        # A row at a time, since the logits of a whole batch are large in float32.
        losses = [
            cross_entropy(row.float(), its_targets.to(row.device), reduction="none")
            for row, its_targets in zip(logits, targets, strict=True)
        ]
        tallies.append(loader.tally(inputs, torch.stack(losses).to(self.args.device)))
        return None, None, None


def _count_labels(inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return (inputs["labels"][:, 1:] != IGNORE_INDEX).sum()


class _Batches:
    """Stands for the training DataLoader. The Trainer takes `len` batches as each of its epochs."""

    def __init__(self, trainer: Trainer, loader: Loader) -> None:
        self.dataset, self.loader, self._trainer = loader.rows, loader, trainer
        self._first_step = self._reached = 0  # of the steps that have been taken through this
        self.begin()

    def begin(self, saved: Mapping[str, Any] | None = None) -> None:
        """A new run gets back what was taken before it, unless the user has moved the Loader."""
        loader = self.loader
        if saved:
            loader.load_state_dict(saved)
        else:
            if loader.step != self._reached:
                self._first_step = loader.step
            loader.seek(self._first_step)
        self._reached = loader.step
        self.steps = TrainedSteps(loader, lambda: self._trainer.state.global_step)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.loader.step != self._reached:
            self._first_step = self.loader.step
        for batch in self.steps:
            self._reached = self.loader.step
            yield self._trainer.model_inputs(batch)


class LoaderState(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    """Keeps the state in trainer_state.json, the file that completes a checkpoint.

    That file knows a callback by the name of its class, so this name cannot change.
    """

    _steps: TrainedSteps | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "loader": self._steps and self._steps.state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        batches = kwargs["train_dataloader"]
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("loader")
        self._steps = None
        if not isinstance(batches, _Batches):
            return
        if state.global_step and not saved and not args.ignore_data_skip:
            raise DataError(
                "the checkpoint was saved without a torchshards loader, so it does not say where "
                "the data had got to. To go on from the first row, set ignore_data_skip=True."
            )
        batches.begin(saved if state.global_step else None)
        self._steps = batches.steps
