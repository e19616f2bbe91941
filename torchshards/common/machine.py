"""How much of the machine this process should use."""

import os
import re
from contextlib import suppress
from pathlib import Path

_SLURM_TASK_COUNTS = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    *_SLURM_TASK_COUNTS,
)
# One thread already keeps several GPUs busy from cached data; a few more cover slow disks.
_MAX_READER_THREADS = 4
_OWN_CGROUPS, _CGROUP_MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    """The CPUs that this process may run on, or its cgroup's quota if that is less."""
    return min([len(os.sched_getaffinity(0)), *_cpu_quotas()])


def local_ranks() -> int:
    return _count_in(*_LOCAL_RANK_COUNTS) or 1


def rank_cpus() -> int:
    """This rank's share of the CPUs. If a launcher bound it to some, those are its share."""
    own = len(os.sched_getaffinity(0))
    shared = min([max(own, _launchers_cpus()), *_cpu_quotas()])
    return max(1, min(own, shared // local_ranks()))


def reader_threads() -> int:
    """This rank's share of the CPUs, less one for the thread that trains."""
    return max(1, min(_MAX_READER_THREADS, rank_cpus() - 1))


def _launchers_cpus() -> int:
    """How many CPUs the launcher had for all the ranks on this machine, or 0 if not known."""
    per_task = _count_in("SLURM_CPUS_PER_TASK") * _count_in(*_SLURM_TASK_COUNTS)
    if stated := per_task or _count_in("SLURM_CPUS_ON_NODE"):
        return stated
    with suppress(ProcessLookupError):
        return len(os.sched_getaffinity(os.getppid()))  # mpirun binds its children, not itself
    return 0


def _count_in(*variables: str) -> int:
    """Reads the first variable that is set, or returns 0. Slurm writes counts like "8(x2),4"."""
    for name in variables:
        if found := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(found[0])
    return 0


def _cpu_quotas() -> list[int]:
    """The quotas of this process's cgroups and of those above them, each rounded up to whole CPUs.

    In a container, the mount may begin partway down the listed path, so every parent is tried.
    """
    quotas = []
    for line in _text_of(_OWN_CGROUPS).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:  # cgroup v2
            mount, files = _CGROUP_MOUNT, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = _CGROUP_MOUNT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            text = " ".join(_text_of(mount / folder / file).strip() for file in files)
            if found := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", text):  # no quota is "max" or -1
                quotas.append(-(-int(found[1]) // int(found[2])))
    return quotas


def _text_of(path: Path) -> str:
    """Returns "" if the file cannot be read, which at worst leads to too many threads."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
