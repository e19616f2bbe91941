"""Which of the data-parallel processes this one is."""

import os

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


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What is not given comes from torch.distributed, then RANK and WORLD_SIZE, then 0 and 1."""
    joined = _has_joined()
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
        if _has_joined()
        else int(stated)
        if stated.isdecimal()
        else 0
    )
    return min(world_size, -(-max(world_size, in_job) // machine.local_ranks()))


def warn_if_no_longer_alone(what: str) -> None:
    """Warns if a process group has started since `what` took the world size to be 1."""
    if _has_joined() and (count := torch.distributed.get_world_size()) > 1:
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


def _has_joined() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"the environment variable {name} must be a number, not {value!r}")
    return int(value) if value else None
