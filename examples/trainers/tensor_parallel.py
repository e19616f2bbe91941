"""A DeviceMesh, in which the two ranks of each tensor-parallel group get the same batch.

See job.py. With more than two ranks, wrap the model in FSDP over mesh["data"] as well.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import torchshards as ts

import job

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
torch.manual_seed(0)
model = parallelize_module(
    job.make_model(), mesh["tensor"], {"1": RowwiseParallel(input_layouts=Replicate())}
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
# Only the data dimension shares out rows.
loader = ts.Loader(job.make_mix(), 4, epochs=None, fields=job.FIELDS, group=mesh)

checkpoint = {"model": model, "loader": loader}
if finished := sorted(job.options.folder.glob("step-*/.metadata")):
    dcp.load(checkpoint, checkpoint_id=finished[-1].parent)

for step, batch in zip(range(loader.step, job.options.steps), loader, strict=False):
    job.loss_of(model, batch, step).backward()
    optimizer.step()
    optimizer.zero_grad()
    if loader.step % job.CHECKPOINT_EVERY == 0:
        dcp.save(checkpoint, checkpoint_id=job.options.folder / f"step-{loader.step:09}")
dist.destroy_process_group()
