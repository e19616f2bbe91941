"""Plain DDP, with torch.distributed.checkpoint. See job.py."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import torchshards as ts

import job

dist.init_process_group("gloo")
model = DistributedDataParallel(job.make_model())
optimizer = torch.optim.AdamW(model.parameters())
# The rank and the world size come from torch.distributed. There is no DistributedSampler.
loader = ts.Loader(job.make_mix(), 4, epochs=None, fields=job.FIELDS)


def checkpoint() -> dict[str, object]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "loader": loader}  # a Loader is Stateful


if finished := sorted(job.options.folder.glob("step-*/.metadata")):
    saved = checkpoint()
    dcp.load(saved, checkpoint_id=finished[-1].parent)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )

for step, batch in zip(range(loader.step, job.options.steps), loader, strict=False):
    job.loss_of(model, batch, step).backward()
    optimizer.step()
    optimizer.zero_grad()
    if loader.step % job.CHECKPOINT_EVERY == 0:
        dcp.save(checkpoint(), checkpoint_id=job.options.folder / f"step-{loader.step:09}")
dist.destroy_process_group()
