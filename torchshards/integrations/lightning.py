"""A LightningDataModule of rows or a Mix. See docs/trainers.md."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torchshards.common import extras
from torchshards.common.errors import warn
from torchshards.integrations.steps import TrainedSteps
from torchshards.loading.evaluation import EvalLoader
from torchshards.loading.loader import Loader, has_equal_epochs, settings_of
from torchshards.loading.mix import Mix
from torchshards.source import Batch
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.rows import Rows

if TYPE_CHECKING:
    import lightning
else:
    lightning = extras.require("lightning", "this DataModule", extra="lightning")

_STEPS_WITHOUT_A_LIMIT = 10**12


class DataModule(lightning.LightningDataModule):
    """Trains without end, or in epochs with `epochs=1`, and validates on the same rows each time.

    Ranks and accumulation are the Trainer's.

    Args:
        rows, batch_size: as for a Loader.
        validation: a corpus, or several by name.
        eval_options: more arguments of the EvalLoader. Its `length` and `batch_size` default to
            the first ones of training.
        loader_options: more arguments of the Loader.
    """

    def __init__(
        self,
        rows: Rows | Mix,
        batch_size: int | Mapping[float, int],
        *,
        validation: Corpus | Mapping[str, Corpus] | None = None,
        eval_options: Mapping[str, Any] | None = None,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self._rows, self._batch_size, self._validation = rows, batch_size, validation
        self._loader_options: dict[str, Any] = {"epochs": None} | loader_options
        self._eval_options = dict(eval_options or {})
        self._batches: _Batches | None = None
        self._saved: Mapping[str, Any] | None = None

    @property
    def loader(self) -> Loader:
        """The training Loader, as for `skip` and `exclude`. It exists from `on_train_start` on."""
        if self._batches is None:
            raise RuntimeError("the Loader is made when training starts, once the rank is known")
        return self._batches.loader

    @cached_property
    def eval_loader(self) -> EvalLoader:
        """The validation loader, for `tally` and `reduce`."""
        if self._validation is None:
            raise ValueError("this DataModule has no corpus to validate on. Pass validation=.")
        sizes = self._batch_size
        batch_size = sizes[0] if isinstance(sizes, Mapping) else sizes
        usual: dict[str, Any] = {"length": self._rows.length, "batch_size": batch_size}
        return EvalLoader(self._validation, **self._data_rank(), **usual | self._eval_options)

    def train_dataloader(self) -> Any:
        trainer = self._trainer()
        # A Trainer that asks again, as for each epoch, goes on from where it was.
        if self._batches is None or self._batches.trainer is not trainer:
            loader = Loader(
                self._rows,
                self._batch_size,
                accumulation=trainer.accumulate_grad_batches,
                **self._data_rank(),
                **self._loader_options,
            )
            if settings_of(loader).epochs and not has_equal_epochs(loader):
                raise ValueError(
                    "Lightning gives all epochs the first one's number of steps, which a schedule "
                    "of lengths or batch sizes changes. Leave out epochs=, and set max_steps."
                )
            self._batches, saved, self._saved = _Batches(loader, trainer), self._saved, None
            if saved:
                self._batches.load_state_dict(saved)
        return self._batches

    def state_dict(self) -> dict[str, Any]:
        """Lightning also saves a loader's state, but drops it if the checkpoint ends an epoch."""
        return dict(self._saved or {}) if self._batches is None else self._batches.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            self._batches, self._saved = None, state_dict

    def val_dataloader(self) -> Any:
        return [] if self._validation is None else self.eval_loader

    def _trainer(self) -> "lightning.Trainer":
        if self.trainer is None:
            raise RuntimeError("ranks come from a Trainer. Pass this DataModule to its `fit`.")
        return self.trainer

    def _data_rank(self) -> dict[str, Any]:
        place = self._trainer().distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return {"rank": place["rank"], "world_size": place["num_replicas"]}


class _Batches:
    """Always has a length, since Lightning takes a batch early from a loader that has none."""

    def __init__(self, loader: Loader, trainer: "lightning.Trainer") -> None:
        self.loader, self.trainer = loader, trainer
        self._steps = TrainedSteps(loader, lambda: trainer.global_step)
        self._is_loaded = False

    def __len__(self) -> int:
        if settings_of(self.loader).epochs is not None:
            return len(self.loader)
        steps = self.trainer.max_steps
        return self.loader.accumulation * (steps if steps > 0 else _STEPS_WITHOUT_A_LIMIT)

    def __iter__(self) -> Iterator[Batch]:
        if self.trainer.global_step and not (self._is_loaded or self.loader.step):
            warn("the checkpoint has no state of this DataModule, so the data starts from row 0")
        for batch in self._steps:
            self._check_that_steps_agree()
            yield batch
        self.trainer.should_stop = True  # A capped Mix is used up.

    def _check_that_steps_agree(self) -> None:
        trainer, accumulation = self.trainer, self.loader.accumulation
        if trainer.accumulate_grad_batches != accumulation:
            raise ValueError(
                f"accumulate_grad_batches has changed from {accumulation}, so Lightning's steps "
                "are no longer the Loader's. Keep it fixed, and give batch_size a ramp instead."
            )
        if trainer.num_training_batches % accumulation:
            raise ValueError(
                f"an epoch of {trainer.num_training_batches} batches would end part way through a "
                f"step. Make limit_train_batches a multiple of {accumulation}."
            )

    def state_dict(self) -> dict[str, Any]:
        return self._steps.state_dict() | {"accumulation": self.loader.accumulation}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Lightning's own call of it matters for a checkpoint that a bare Loader was saved in."""
        if self._is_loaded:
            return
        self.loader.load_state_dict(state_dict)
        self._is_loaded = True
        # Lightning updates the model when its count of the epoch's batches reaches a multiple of
        # the accumulation. So that count must stand at the start of a step, of the present size.
        counts: Any = self.trainer.fit_loop.epoch_loop.batch_progress.current
        saved = state_dict.get("accumulation", self.loader.accumulation)
        change = counts.processed // saved * self.loader.accumulation - counts.processed
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, getattr(counts, name) + change)
