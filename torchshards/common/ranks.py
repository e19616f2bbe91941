"""Which of the data-parallel processes this one is."""

import os
from typing import Any, TypeAlias

import torch.distributed
from torch.utils.data import get_worker_info

from torchshards.common import arguments, machine
from torchshards.common.errors import warn

# What srun and the MPI launchers set to their number of tasks, and to the task's own number.
# SLURM_NTASKS is not enough: sbatch also sets it, for a script that runs once.
_LAUNCHER_VARIABLES = {
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
}
# The usual names of a DeviceMesh's dimensions. Ranks along the first kind take different rows, and
# partners along the second take the same ones.
_DATA_DIMENSIONS = ("dp", "data", "batch", "ddp", "fsdp", "replicate", "shard")
_PARTNER_DIMENSIONS = ("tp", "tensor", "model", "cp", "context", "sp", "sequence", "pp", "pipeline")

Group: TypeAlias = "torch.distributed.ProcessGroup | torch.distributed.device_mesh.DeviceMesh"


def data_groups(group: Group) -> list[Any]:
    """The process groups along which rows are shared out, the outermost first."""
    if isinstance(group, torch.distributed.ProcessGroup):
        return [group]
    if not isinstance(group, torch.distributed.device_mesh.DeviceMesh):
        raise TypeError(
            f"group must be a DeviceMesh, or a process group that this rank is in, not {group!r}"
        )
    names = group.mesh_dim_names or ("",) * group.ndim
    found = [group.get_group(n) for n, name in enumerate(names) if _shares_rows(name, names)]
    if not found and group.size() < torch.distributed.get_world_size():
        raise ValueError(
            f"the mesh {names} has no data-parallel dimension, so all ranks would read the same "
            "rows. Pass the whole mesh, or its data-parallel part."
        )
    return found


def _shares_rows(name: str, names: tuple[str, ...]) -> bool:
    words = set(name.lower().split("_"))
    is_data, is_partner = words & {*_DATA_DIMENSIONS}, words & {*_PARTNER_DIMENSIONS}
    if (is_data and is_partner) or not (is_data or is_partner or len(names) == 1):
        raise ValueError(
            f"cannot tell whether ranks along the dimension {name!r} of the mesh {names} take "
            'different rows. Pass the data-parallel part alone, as in mesh["dp"], or its group.'
        )
    return not is_partner


def resolve_rank(
    rank: int | None, world_size: int | None, group: "Group | None" = None
) -> tuple[int, int]:
    """What is not given comes from torch.distributed, then RANK and WORLD_SIZE, then 0 and 1."""
    if group is not None:
        if rank is not None or world_size is not None:
            raise ValueError("give either group, or rank and world_size")
        rank, world_size = 0, 1
        for each in data_groups(group):
            rank, world_size = rank * each.size() + each.rank(), world_size * each.size()
        return rank, world_size
    joined = has_joined()
    if joined and (rank is None) != (world_size is None):
        _warn_if_half_given(rank, world_size)
    if world_size is None:
        world_size = torch.distributed.get_world_size() if joined else _variable("WORLD_SIZE")
        if world_size is None:
            _warn_if_one_of_several_tasks()
    elif world_size == 1 and rank is None:
        rank = 0  # every process reads everything
    world_size = arguments.integer(
        "world_size", 1 if world_size is None else world_size, 1, 2**31 - 1
    )
    if rank is None:
        rank = torch.distributed.get_rank() if joined else _variable("RANK")
    if rank is None and world_size > 1:
        raise ValueError(
            f"the world size is {world_size} but the rank is not known, so every process would "
            "read the same rows. Pass rank=, set RANK, or initialise torch.distributed first."
        )
    rank = arguments.integer("rank", 0 if rank is None else rank)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size ({world_size}), not {rank}")
    return rank, world_size


def count_machines(world_size: int) -> int:
    """How many machines the data-parallel ranks are on. The job may have other ranks too."""
    stated = os.environ.get("WORLD_SIZE", "")
    in_job = (
        torch.distributed.get_world_size()
        if has_joined()
        else int(stated)
        if stated.isdecimal()
        else 0
    )
    return min(world_size, -(-max(world_size, in_job) // machine.local_ranks()))


def warn_if_no_longer_alone(what: str) -> None:
    """Warns if a process group has started since `what` took the world size to be 1."""
    if has_joined() and (count := torch.distributed.get_world_size()) > 1:
        warn(
            f"this {what} was made before torch.distributed was initialised, so all {count} ranks "
            "read the same rows. Make it after init_process_group, or pass world_size=1."
        )


def warn_if_copied_to_workers() -> None:
    """Warns if a Loader from another process is used in one of several DataLoader workers."""
    if (worker := get_worker_info()) and worker.num_workers > 1:
        warn(
            f"each of the DataLoader's {worker.num_workers} workers has a copy of this Loader, and "
            "all copies give the same batches. A Loader reads ahead by itself: loop over it "
            "directly, or use num_workers=0."
        )


def _warn_if_one_of_several_tasks() -> None:
    """This is a warning and not an error, since the tasks may be separate runs of a sweep."""
    for count_name, rank_name in _LAUNCHER_VARIABLES.items():
        count = os.environ.get(count_name, "")
        if count.isdecimal() and int(count) > 1:
            warn(
                f"this process is one of {count} tasks ({count_name}), but torch.distributed is "
                "not initialised and WORLD_SIZE is not set, so every task reads the same rows. Call"
                f" init_process_group first, or pass rank= and world_size= from {rank_name} and "
                f"{count_name}. If the tasks are separate runs, pass world_size=1."
            )
            return


def _warn_if_half_given(rank: int | None, world_size: int | None) -> None:
    """Warns if the one value that was given disagrees with the group that gives the other."""
    own, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if rank not in (None, own) or world_size not in (None, 1, count):
        given = f"world_size={world_size}" if rank is None else f"rank={rank}"
        warn(
            f"only {given} was given, but this process is rank {own} of {count} in "
            "torch.distributed, so some rows may be read twice or never. Pass both rank= and "
            "world_size=, or neither."
        )


def has_joined() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"the environment variable {name} must be a number, not {value!r}")
    return int(value) if value else None


def from_every_rank(own: Any) -> list[Any]:
    """What each process of torch.distributed passes, in the order of their ranks."""
    gathered = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, own)
    return gathered
