"""Hugging Face Accelerate. See job.py."""

import torch
from accelerate import Accelerator

import torchshards as ts

import job

accelerator = Accelerator(cpu=True)
model = job.make_model()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
# The loader shares out rows and resumes by itself: it needs no prepare() or skip_first_batches().
loader = ts.Loader(job.make_mix(), 4, epochs=None, fields=job.FIELDS, device=accelerator.device)
accelerator.register_for_checkpointing(loader)

if finished := sorted(job.options.folder.glob("step-*/finished")):
    accelerator.load_state(finished[-1].parent, map_location="cpu")

for step, batch in zip(range(loader.step, job.options.steps), loader, strict=False):
    accelerator.backward(job.loss_of(model, batch, step))
    optimizer.step()
    optimizer.zero_grad()
    if loader.step % job.CHECKPOINT_EVERY == 0:
        folder = job.options.folder / f"step-{loader.step:09}"
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        (folder / "finished").touch()
accelerator.end_training()
