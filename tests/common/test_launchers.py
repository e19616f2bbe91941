"""What a process learns from srun, mpirun, its process group and its cgroup."""

import os
import warnings

import pytest
import torch.distributed
from torch.utils.data import DataLoader, IterableDataset

import torchshards as ts
from torchshards.common import machine

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")

ROWS = ts.from_tokens([range(16)]).windows(1)
SBATCH = {"SLURM_NTASKS": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Sets up a process's variables, its CPUs and its parent's, and its cgroups' files."""

    def set_up(variables=(), cpus=64, parents_cpus=None, cgroups="", files=()):
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, str(value))
        counts = {0: cpus, os.getppid(): parents_cpus or cpus}
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(counts[pid])))
        for name, text in {"own": cgroups, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(machine, "_CGROUP_MOUNT", tmp_path)

    return set_up


@pytest.mark.parametrize("variables", [SRUN, {"OMPI_COMM_WORLD_SIZE": 2}, {"PMI_SIZE": 2}])
def test_tasks_with_no_process_group_are_warned_that_they_read_the_same_rows(
    launch, variables, tmp_path
):
    launch(variables)
    (tmp_path / "a.txt").write_text("text")
    for make in (lambda: ts.Loader(ROWS, 2), lambda: ts.stream(tmp_path / "a.txt", "bytes", 2)):
        with pytest.warns(UserWarning, match=rf"2 tasks \({list(variables)[-1]}\).*same rows"):
            make()
    assert ts.Loader(ROWS, 2, world_size=1).world_size == 1
    assert ts.Loader(ROWS, 2, rank=1, world_size=2).rank == 1


@pytest.mark.parametrize(
    ("variables", "world_size"),
    [
        (SBATCH, 1),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 1}, 1),
        (SRUN | {"RANK": 1, "WORLD_SIZE": 2}, 2),
    ],
)
def test_a_batch_script_a_single_task_and_torchrun_get_no_warning(launch, variables, world_size):
    launch(variables)
    assert len(list(ts.Loader(ROWS, 2))) == 8 // world_size


def test_a_rank_or_world_size_that_the_process_group_does_not_complete_is_warned_of(monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 2, "get_world_size": 4}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    for half in ({"rank": 0}, {"world_size": 8}):
        with pytest.warns(UserWarning, match="rank 2 of 4.*Pass both"):
            ts.Loader(ROWS, 1, **half)
    for fine in ({"rank": 2}, {"world_size": 4}, {"world_size": 1}, {"rank": 1, "world_size": 2}):
        ts.Loader(ROWS, 1, **fine)


class WarningsInWorkers(IterableDataset):
    def __init__(self):
        self.loader = ts.Loader(ROWS, 2)

    def __iter__(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            next(iter(self.loader))
        yield sum("the same batches" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("workers", "expected"), [(1, [0]), (2, [1, 1])])
def test_a_loader_that_is_copied_to_several_workers_warns(workers, expected):
    assert list(DataLoader(WarningsInWorkers(), None, num_workers=workers)) == expected


V1 = "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1\n0::/"


@pytest.mark.parametrize(
    ("cgroups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/pod/a", {"pod/cpu.max": "250000 100000", "pod/a/cpu.max": "max 100000"}, 3),
        ("0::/pod/a", {"pod/cpu.max": "800000 100000", "pod/a/cpu.max": "5000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
        (V1, {"cpu/docker/1/cpu.cfs_quota_us": 20, "cpu/docker/1/cpu.cfs_period_us": 10}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ("", {}, 64),
    ],
)
def test_the_usable_cpus_keep_to_the_cgroups_quota(launch, cgroups, files, cpus):
    launch(cgroups=cgroups, files=files)
    assert machine.usable_cpus() == cpus


EIGHT_TASKS = {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}


@pytest.mark.parametrize(
    ("launched", "threads"),
    [
        ({"variables": EIGHT_TASKS | {"SLURM_CPUS_PER_TASK": 4}, "cpus": 4}, 3),
        ({"variables": EIGHT_TASKS | {"SLURM_CPUS_ON_NODE": 32}, "cpus": 4}, 3),
        (
            {"variables": EIGHT_TASKS | {"SLURM_CPUS_PER_TASK": 3}, "cpus": 24, "parents_cpus": 96},
            2,
        ),
        ({"variables": {"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, "cpus": 4, "parents_cpus": 32}, 3),
        ({"variables": {"LOCAL_WORLD_SIZE": 8, "SLURM_CPUS_ON_NODE": 24}, "cpus": 24}, 2),
        ({"variables": {"LOCAL_WORLD_SIZE": 2}, "cgroups": "0::/", "files": {"cpu.max": "6 1"}}, 2),
    ],
    ids=["srun", "srun without -c", "srun unbound", "mpirun", "torchrun in a job", "a quota"],
)
def test_cpus_are_shared_among_ranks_only_once(launch, launched, threads):
    launch(**launched)
    assert ts.Loader(ROWS, 1).threads == threads
