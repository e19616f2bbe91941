"""Stand-ins for what torchtitan needs of a GPU and of torch. Import it before torchtitan."""

import sys
from collections import defaultdict
from functools import wraps
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed.fsdp
import torch.distributed.pipelining
import torchtitan
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.tools import utils

IS_0_3 = torchtitan.__version__.startswith("0.3.")

# torchtitan is made for a newer torch. These names of that have no bearing on data or losses.
vars(torch.distributed).setdefault("set_timeout", MagicMock())
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(torch.distributed.pipelining).setdefault(name, MagicMock())
policy = torch.distributed.fsdp.MixedPrecisionPolicy
torch.distributed.fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **rest: policy(
    **rest
)


def fully_shard(
    module, *, mesh, dp_mesh_dims=None, shard=torch.distributed.fsdp.fully_shard, **rest
):
    """This torch takes `dp_mesh_dims` only for parameters that are DTensors already."""
    sharded = shard(module, mesh=mesh["dp_shard"] if dp_mesh_dims else mesh, **rest)
    for each in sharded if isinstance(sharded, list) else [sharded]:
        each.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it adds.
    return sharded


torch.distributed.fsdp.fully_shard = fully_shard
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()  # They need triton.

utils.device_type, utils.device_module = "cpu", MagicMock()
utils.device_module.get_device_name.return_value = "CPU"
utils.device_module.get_device_properties.return_value = SimpleNamespace(total_memory=2**34)
utils.device_module.current_device.return_value = 0
utils.device_module.memory_stats.return_value = defaultdict(int)
utils.get_local_device = lambda: torch.device("cpu")


def attend(self, queries, keys, values, **options):
    """Causal attention within the documents that torchtitan has found from our positions."""
    bounds = options["attention_masks" if IS_0_3 else "attention_metadata"].cu_seq_q
    flat = [each.flatten(0, -3).transpose(0, 1) for each in (queries, keys, values)]
    places = torch.arange(flat[0].shape[1])
    documents = torch.searchsorted(bounds, places, right=True)
    mask = (documents[:, None] == documents) & (places[:, None] >= places)
    attended = scaled_dot_product_attention(*flat, mask, scale=options.get("scale"))
    return attended.transpose(0, 1).reshape(queries.shape)


from torchtitan.models.common import attention  # noqa: E402

kernel = attention.VarlenAttention if IS_0_3 else attention.VarlenInnerAttention
kernel.forward = wraps(kernel.forward)(attend)
