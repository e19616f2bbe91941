"""The Hugging Face Trainer, on rows or a Mix. See docs/trainers.md."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import cross_entropy

from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.integrations.steps import TrainedSteps
from torchshards.loading.attention import padding_free_kwargs
from torchshards.loading.evaluation import EvalLoader
from torchshards.loading.loader import Loader, settings_of
from torchshards.loading.mix import Mix, sources_of
from torchshards.order.run import ONLY_SOURCE
from torchshards.source import Batch, field_names
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.row_kinds import Packed
from torchshards.tokens.rows import Rows
from torchshards.tokens.source import TokenSource

if TYPE_CHECKING:
    import transformers
else:
    transformers = extras.require("transformers", "this Trainer", extra="transformers")

_FIELDS = ("input_ids", "labels", "targets")
_BOUNDARY_FIELDS = ("position_ids", "cu_seqlens", "max_seqlen")
_EVAL_WIDTH_MULTIPLE = 64


class Trainer(transformers.Trainer):
    """Also takes rows or a Mix as `train_dataset`, and a corpus or several as `eval_dataset`.

    Args:
        loader_options: more arguments of the Loader, such as `{"assign": "locality"}`. Batches
            also hold any `fields` that it names.
        eval_length: the length of the rows to evaluate on. By default, that of `train_dataset`.
    """

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        eval_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._loader_options, self._eval_length = dict(loader_options or {}), eval_length
        self._loader: Loader | None = None
        self._first_step: int | None = None  # where the loader was when it was first handed out
        self._evaluating: tuple[EvalLoader, list[torch.Tensor]] | None = None
        self.add_callback(LoaderState())

    @property
    def loader(self) -> Loader:
        """The Loader of `train_dataset`, as for `skip` and `exclude`."""
        if self._loader is None or self._loader.rows is not self.train_dataset:
            self._loader, self._first_step = self._make_loader(), None
        return self._loader

    def _make_loader(self) -> Loader:
        args, rows = self.args, self.train_dataset
        if not isinstance(rows, Rows | Mix):
            raise TypeError(
                f"train_dataset is a {type(rows).__name__}. Pass rows, such as "
                "corpus.windows(2048, shuffle_documents=True), or a Mix."
            )
        if args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size cannot change a Loader. Set the size yourself.")
        sources = sources_of(rows).values()
        is_packed = any(isinstance(s, TokenSource) and isinstance(s.kind, Packed) for s in sources)
        options: dict[str, Any] = {
            "batch_size": args.train_batch_size,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "drop_last": args.dataloader_drop_last,
            "mask_boundaries": is_packed,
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
        loader = self.loader
        if self._first_step is None:
            self._first_step = loader.step
        return _Batches(self, loader, self._first_step)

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
        # The Trainer counts shift_labels if they are there, so the loss must be of those too.
        if self.model_accepts_loss_kwargs and not (self.compute_loss_func or self.label_smoother):
            inputs["shift_labels"] = batch["targets"]
        return inputs | {name: batch[name] for name in self._extra_fields()}

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        corpus: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(corpus, str) and isinstance(self.eval_dataset, Mapping):
            corpus = self.eval_dataset[corpus]
        if not isinstance(corpus, Corpus | Rows | Mix):
            return super().get_eval_dataloader(eval_dataset)
        length = self._eval_length or getattr(self.train_dataset, "length", None)
        if length is None:
            raise ValueError("there are no training rows to take a length from. Pass eval_length=.")
        return EvalLoader(
            corpus,  # type: ignore[arg-type]
            length,
            self.args.eval_batch_size,
            trim_to_multiple=_EVAL_WIDTH_MULTIPLE,
            fields=["input_ids"],
            **self._data_rank(),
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


class _Batches:
    """Stands for the training DataLoader. The Trainer takes `len` batches as each of its epochs."""

    def __init__(self, trainer: Trainer, loader: Loader, first_step: int) -> None:
        self.dataset, self.loader, self.first_step = loader.rows, loader, first_step
        self.steps = TrainedSteps(loader, lambda: trainer.state.global_step)
        self._model_inputs = trainer.model_inputs

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._model_inputs, self.steps)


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
        self._steps = batches.steps if isinstance(batches, _Batches) else None
        if self._steps is None:
            return
        if state.global_step and saved:
            batches.loader.load_state_dict(saved)
        elif state.global_step and not args.ignore_data_skip:
            raise DataError(
                "the checkpoint was saved without a torchshards loader, so it does not say where "
                "the data had got to. To go on from the first row, set ignore_data_skip=True."
            )
        else:
            batches.loader.seek(batches.first_step)  # An earlier call of `train` may have moved it.
