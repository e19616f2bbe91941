import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from runs import FOLDER, RANKS, RUNS, STEPS, finish
from torch.nn.functional import cross_entropy

import torchshards as ts
from torchshards.integrations.lightning import DataModule


class Model(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.logits, self.tallies, self.loss = run, torch.nn.Embedding(257, 257), [], 0

    def losses(self, batch):
        return cross_entropy(self.logits(batch["input_ids"]).mT, batch["targets"], reduction="none")

    def training_step(self, batch):
        self.run.note(self.global_step, rows=batch["input_ids"].tolist())
        share = self.losses(batch).sum() / batch["step_targets"]
        self.loss += share.detach()
        return share * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, optimizer):
        self.run.note(self.global_step, loss=self.all_gather(self.loss).sum().item())
        self.loss = 0

    def validation_step(self, batch):
        self.tallies.append(self.trainer.datamodule.eval_loader.tally(batch, self.losses(batch)))

    def on_validation_epoch_end(self):
        loader, is_partial = self.trainer.datamodule.eval_loader, self.trainer.sanity_checking
        results, self.tallies = loader.reduce(self.tallies, allow_partial=is_partial), []
        if not is_partial:
            self.run.note(self.global_step - 1, validation=results["rows"]["loss"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=10)


for run in RUNS:
    data = DataModule(
        ts.Mix.from_toml(FOLDER / "train.toml"),
        run.batch_size,
        validation=ts.open(FOLDER / "validation"),
        fields=["input_ids", "targets", "step_targets"],
    )
    lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        max_steps=STEPS,
        accumulate_grad_batches=run.accumulation,
        val_check_interval=2 * run.accumulation,
        callbacks=[
            ModelCheckpoint(FOLDER / run.name, "{step}", every_n_train_steps=1, save_top_k=-1)
        ],
        logger=False,
        enable_progress_bar=False,
    ).fit(
        Model(run),
        data,
        ckpt_path=FOLDER / f"killed/step={run.resumes_at}.ckpt" if run.resumes_at else None,
    )
finish()
