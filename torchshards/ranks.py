"""Which of the data-parallel processes this one is."""

import os

import torch.distributed

from torchshards import arguments
from torchshards.errors import warn


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What is not given comes from torch.distributed, then RANK and WORLD_SIZE, then 0 and 1."""
    joined = _has_joined()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if joined else _variable("WORLD_SIZE")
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


def warn_if_no_longer_alone(what: str) -> None:
    """For something that was given no world size, and found none when it was made."""
    if _has_joined() and (count := torch.distributed.get_world_size()) > 1:
        warn(
            f"this {what} was made before torch.distributed was initialised, so all {count} ranks "
            "read the same rows. Make it after init_process_group, or pass world_size=1."
        )


def _has_joined() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"the environment variable {name} must be a number, not {value!r}")
    return int(value) if value else None
