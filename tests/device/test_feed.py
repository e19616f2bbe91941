"""The device path against a double whose copies finish late. This is not a GPU run."""

import sys
import time
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

import torchshards as ts
from torchshards.device import kernel

from support import plain, reference
from support.doubles import LateLink, host_kernels, loader_through


@pytest.mark.parametrize("lateness", [0, 3, 1000])
def test_a_slot_is_not_refilled_while_its_copy_is_in_flight(counting, lateness):
    rows, link = counting(600), LateLink(lateness)
    with loader_through(link, None, rows, 4, threads=2) as loader:
        found = []
        for batch in islice(loader, 100):
            time.sleep(0.0005)  # lets the threads fill whatever they have been given
            found.append(plain(batch))
        loader.seek(100)  # restarts the ring on the same slots
        found += map(plain, loader)
    assert found == list(map(plain, ts.Loader(rows, 4)))
    assert link.overwritten == 0 and not link.in_flight


def test_the_double_notices_a_slot_that_is_released_early(counting):
    link = LateLink(1000)
    upload = link.upload
    finished = SimpleNamespace(query=lambda: True, synchronize=lambda: None)
    link.upload = lambda pinned: (upload(pinned)[0], finished)
    list(loader_through(link, None, counting(600), 4))
    link.in_flight[-1].synchronize()
    assert link.overwritten > 0


def test_one_copy_a_step_and_no_wait_while_the_bus_keeps_up(counting):
    link = LateLink(lateness=0)
    loader = loader_through(link, None, counting(600), 4)
    assert len(list(loader)) == len(link.sizes) == 150
    assert link.waits == 0


@pytest.mark.parametrize(("resident", "most"), [(False, 8 * (2 * 100 + 110)), (True, 8 * 110)])
def test_only_narrow_tokens_and_small_tables_cross_the_bus(resident, most):
    link, rows = LateLink(), ts.from_tokens([range(100)] * 8).padded(4096)
    list(loader_through(link, None, rows, 8, resident, fields=reference.FIELDS))
    assert max(link.sizes) <= most


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(kernel, "CudaLink", lambda device: LateLink())

    def use(module):
        monkeypatch.setitem(sys.modules, "torchshards._cuda", module)
        return kernel.checked_kernels.__wrapped__(torch.device("cuda", 0))

    return use


def test_a_right_kernel_passes_its_first_use_check(first_use, recwarn):
    assert first_use(host_kernels()) is host_kernels()
    assert not recwarn


def test_a_missing_failing_or_wrong_kernel_gives_a_warning_and_the_fallback(first_use):
    def fail(*arguments):
        raise RuntimeError("CUDA error: no kernel image is available")

    def read_wrongly(*arguments):
        host_kernels().expand(arguments[0] + 4, *arguments[1:])

    cases = {
        "not built": None,
        "no kernel image": SimpleNamespace(expand=fail),
        "wrong input_ids": SimpleNamespace(expand=read_wrongly),
    }
    for reason, module in cases.items():
        with pytest.warns(UserWarning, match=f"falls back.*{reason}"):
            assert first_use(module) is None
