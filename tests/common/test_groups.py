"""Ranks from a DeviceMesh or a process group. One process plays each rank of a fake group."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import torchshards as ts

from support import row_ids


@contextmanager
def mesh_as(rank, **sizes):
    dist.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=int(np.prod([*sizes.values()]))
    )
    try:
        yield init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("rank", range(0, 48, 5))
def test_partners_get_the_same_rows(counting, rank):
    rows, sizes = counting(24), {"pp": 2, "dp_replicate": 2, "cp": 2, "dp_shard": 3, "tp": 2}
    _, replica, _, shard, _ = np.unravel_index(rank, list(sizes.values()))
    with mesh_as(rank, **sizes) as mesh:
        for group, place in [
            (mesh, (3 * replica + shard, 6)),
            (mesh["dp_replicate", "cp"], (replica, 2)),
            (mesh["dp_shard"], (shard, 3)),
            (mesh.get_group("dp_shard"), (shard, 3)),
        ]:
            expected = ts.Loader(rows, 2, fields=["row_ids"], rank=place[0], world_size=place[1])
            assert row_ids(ts.Loader(rows, 2, fields=["row_ids"], group=group)) == row_ids(expected)


def test_a_job_of_only_partners_reads_everything(counting):
    with mesh_as(1, tp=2) as mesh:
        assert len(row_ids(ts.Loader(counting(8), 2, fields=["row_ids"], group=mesh))) == 4


def test_groups_that_leave_a_doubt_are_refused(counting):
    rows = counting(8)
    with mesh_as(3, dp=2, ep=2, tp=2, dp_cp=1) as mesh:
        for group, message in [
            (mesh["dp", "ep"], "along the dimension 'ep'"),
            (mesh["dp_cp"], "along the dimension 'dp_cp'"),
            (mesh["tp"], "no data-parallel dimension"),
        ]:
            with pytest.raises(ValueError, match=message):
                ts.Loader(rows, 2, group=group)
        with pytest.raises(ValueError, match="either group, or rank"):
            ts.Loader(rows, 2, group=mesh["dp"], rank=0)
        with pytest.raises(TypeError, match="that this rank is in"):
            ts.Loader(rows, 2, group=dist.new_group([0, 1]))
