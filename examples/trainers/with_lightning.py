"""Lightning, which saves and restores the loader's state by itself. See job.py."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import torchshards as ts

import job


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = job.make_model()

    def train_dataloader(self) -> ts.Loader:
        # Made here, where the rank is known. It is one long pass, and not epochs=None: from a
        # loader with no length Lightning takes a batch early, which a checkpoint would lose.
        return ts.Loader(job.make_mix(), 4, epochs=1000, fields=job.FIELDS)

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
trainer.fit(Model(), ckpt_path=saved if saved.exists() else None)
