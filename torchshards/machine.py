"""How much of the machine this process should use."""

import os
import re

_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",  # such as "8(x2),4"
    "SLURM_NTASKS_PER_NODE",
)
# One thread already feeds several GPUs from cached data; a few more cover slow disks.
_MAX_READER_THREADS = 4


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0))


def local_ranks() -> int:
    for name in _LOCAL_RANK_COUNTS:
        if found := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(found[0])
    return 1


def reader_threads() -> int:
    """This rank's share of the CPUs, less one for the thread that trains."""
    return max(1, min(_MAX_READER_THREADS, usable_cpus() // local_ranks() - 1))
