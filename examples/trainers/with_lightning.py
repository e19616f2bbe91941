"""Lightning, which saves and restores the loader's state by itself. See job.py."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from torchshards.integrations.lightning import DataModule

import job


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = job.make_model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return job.loss_of(self.model, batch, self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


saver = ModelCheckpoint(
    job.options.folder,
    "saved",
    every_n_train_steps=job.CHECKPOINT_EVERY,
    enable_version_counter=False,
)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=job.options.steps,
    callbacks=[saver],
    logger=False,
)
saved = job.options.folder / "saved.ckpt"
data = DataModule(job.make_mix(), 4, fields=job.FIELDS)
trainer.fit(Model(), data, ckpt_path=saved if saved.exists() else None)
