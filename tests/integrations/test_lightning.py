from itertools import islice

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)

import torchshards as ts
from torchshards.integrations.lightning import DataModule

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Model(lightning.LightningModule):
    def __init__(self, fails_at=None):
        super().__init__()
        self.weight, self.fails_at = torch.nn.Parameter(torch.zeros(())), fails_at
        self.steps, self.validations = {}, []

    def training_step(self, batch):
        rows = self.steps.setdefault(self.global_step, [])
        rows += batch["row_ids"].tolist()
        if (self.global_step, len(rows)) == self.fails_at:
            raise MemoryError
        return self.weight * 1

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch):
        self.validations[-1] += batch["input_ids"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(model, rows, accumulation, checkpoint=None, data=(), **settings):
    settings = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": "callbacks" in settings,
    } | settings
    trainer = lightning.Trainer(accelerator="cpu", accumulate_grad_batches=accumulation, **settings)
    module = DataModule(rows, 6 // accumulation, fields=["row_ids"], **dict(data))
    trainer.fit(model, module, ckpt_path=checkpoint)
    return model.steps


def steps_of(rows, first, end, **options):
    batches = islice(enumerate(ts.Loader(rows, 6, fields=["row_ids"], **options)), first, end)
    return {step: batch["row_ids"].tolist() for step, batch in batches}


@pytest.mark.parametrize("saves_at_epoch_end", [False, True])
def test_a_run_in_epochs_resumes_from_every_checkpoint(tmp_path, counting, saves_at_epoch_end):
    rows, settings = counting(20), {"max_epochs": 3, "data": {"epochs": 1}}
    when = {} if saves_at_epoch_end else {"every_n_train_steps": 1}
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    assert fit(Model(), rows, 3, callbacks=[saver], **settings) == steps_of(rows, 0, 9, epochs=3)
    for step in (3, 6) if saves_at_epoch_end else range(1, 7):
        resumed = fit(Model(), rows, 2, tmp_path / f"step={step}.ckpt", **settings)
        assert resumed == steps_of(rows, step, 9, epochs=3)


def test_a_bare_loaders_checkpoint_goes_on_and_that_of_other_data_is_warned_of(tmp_path, counting):
    rows = counting(20)
    for name, data in {
        "ours": ts.Loader(rows, 6, epochs=9, fields=["row_ids"]),
        "other": torch.utils.data.DataLoader([{"row_ids": 0}] * 9),
    }.items():
        saver = ModelCheckpoint(tmp_path, name, every_n_train_steps=2)
        lightning.Trainer(accelerator="cpu", max_steps=2, logger=False, callbacks=[saver]).fit(
            Model(), data
        )
    resumed = fit(Model(), rows, 3, tmp_path / "ours.ckpt", data={"epochs": 9}, max_steps=5)
    assert resumed == steps_of(rows, 2, 5, epochs=9)
    with pytest.warns(UserWarning, match="starts from row 0"):
        fit(Model(), rows, 1, tmp_path / "other.ckpt", max_steps=5)


def test_steps_and_epochs_that_are_not_the_loaders_are_refused(counting):
    rows, scheduler = counting(20), GradientAccumulationScheduler({0: 3})
    with pytest.raises(ValueError, match="limit_train_batches a multiple of 3"):
        fit(Model(), rows, 3, max_steps=4, limit_train_batches=4)
    with pytest.raises(ValueError, match="accumulate_grad_batches has changed"):
        fit(Model(), rows, 1, max_steps=4, callbacks=[scheduler], enable_checkpointing=False)
    scheduled = ts.from_tokens([range(400)]).windows({0: 4, 100: 8}, shuffle_documents=True)
    with pytest.raises(ValueError, match="Leave out epochs="):
        fit(Model(), scheduled, 1, data={"epochs": 1}, max_epochs=2)


def test_a_finished_run_can_be_made_longer(tmp_path, counting):
    rows = counting(20)
    fit(Model(), rows, 3, callbacks=[ModelCheckpoint(tmp_path, "last")], max_steps=5)
    resumed = fit(Model(), rows, 2, tmp_path / "last.ckpt", max_steps=9)
    assert resumed == steps_of(rows, 5, 9, epochs=None)


@pytest.mark.parametrize("rows_taken", [2, 4, 6])
def test_a_step_that_failed_comes_again(tmp_path, counting, rows_taken):
    rows, saver = counting(20), OnExceptionCheckpoint(tmp_path, "failed")
    with pytest.raises(MemoryError):
        fit(Model((3, rows_taken)), rows, 3, callbacks=[saver], max_steps=8)
    resumed = fit(Model(), rows, 2, tmp_path / "failed.ckpt", max_steps=8)
    assert resumed == steps_of(rows, 3, 8, epochs=None)


def test_validation_has_the_same_rows_each_time_and_a_capped_mix_ends_the_run(counting):
    mix, corpus = ts.Mix({"a": counting(12)}, max_epochs=2), ts.from_tokens([range(50)])
    settings = {"max_steps": 99, "val_check_interval": 4, "limit_val_batches": 3}
    steps = fit(model := Model(), mix, 2, data={"validation": corpus}, **settings)
    assert steps == steps_of(mix, 0, None, epochs=None) and len(steps) == 4
    sanity_check, *validations = model.validations
    assert validations == [torch.arange(36).view(9, 4).tolist()] * 2
    assert sanity_check == validations[0][:6]
