"""How much of the machine this process should use."""

import os
import re
from collections.abc import Iterator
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


def read_memory() -> int:
    """The default of that argument: a quarter of the machine's memory, or of its cgroup's limit."""
    stated = _cgroup_settings("memory", ["memory.max"], ["memory.limit_in_bytes"])
    limits = [int(text) for text in stated if text.isdecimal()]  # no limit is "max"
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits]) // 4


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
    """Each is rounded up to whole CPUs."""
    stated = _cgroup_settings("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    quotas = (re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", text) for text in stated)  # none: "max" or -1
    return [-(-int(quota[1]) // int(quota[2])) for quota in quotas if quota]


def _cgroup_settings(controller: str, v2_files: list[str], v1_files: list[str]) -> Iterator[str]:
    """The joined texts of these files, for this process's cgroups and for those above them.

    In a container, the mount may begin partway down the listed path, so every parent is tried.
    """
    for line in _text_of(_OWN_CGROUPS).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            mount, files = _CGROUP_MOUNT, v2_files
        elif controller in controllers.split(","):
            mount, files = _CGROUP_MOUNT / controller, v1_files
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            yield " ".join(_text_of(mount / folder / file).strip() for file in files)


def _text_of(path: Path) -> str:
    """Returns "" if the file cannot be read, which at worst leads to too many threads."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
