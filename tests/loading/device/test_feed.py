"""The device path against a double whose copies finish late. This is not a GPU run."""

import sys
import time
from collections import Counter
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards.loading import device_feed as feed
from torchshards.loading import driver, kernel

from support import plain, reference
from support.doubles import LateLink, host_kernels, loader_through

DOCUMENT_FIELDS = ("input_ids", "targets", "position_ids", "cu_seqlens")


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
    link.finish_copies(len(link.sizes))
    assert found == list(map(plain, ts.Loader(rows, 4))) and link.overwritten == 0


def test_the_double_notices_a_slot_that_is_released_early(counting):
    link = LateLink(1000)
    link.event = lambda: SimpleNamespace(record=lambda stream: None, query=lambda: True)
    list(loader_through(link, None, counting(600), 4))
    link.finish_copies(len(link.sizes))
    assert link.overwritten > 0


def test_one_copy_a_step_and_no_wait_while_the_device_keeps_up(counting):
    link = LateLink(lateness=0)
    loader = loader_through(link, host_kernels(), counting(600), 4)
    assert len(list(loader)) == len(link.sizes) == 150
    assert link.waits == 0


def test_waiting_for_the_device_does_not_count_as_waiting_for_batches(counting, monkeypatch):
    """The clock moves a second at each wait for the device, and a little at each other look."""
    link, looks = LateLink(lateness=1000), count()
    for module in (driver, feed):
        monkeypatch.setattr(module, "perf_counter", lambda: 1 + link.waits + next(looks) * 1e-6)
    with loader_through(link, None, counting(600), 4) as loader:
        list(loader)
    assert link.waits > 100 and 0 < loader.progress()["wait_share"] < 0.01


@pytest.mark.parametrize(("resident", "most"), [(False, 8 * (2 * 100 + 110)), (True, 8 * 110)])
def test_only_narrow_tokens_and_small_tables_cross_the_bus(resident, most):
    link, rows = LateLink(), ts.from_tokens([range(100)] * 8).padded(4096)
    list(loader_through(link, host_kernels(), rows, 8, resident, fields=reference.FIELDS))
    assert max(link.sizes) <= most


@pytest.mark.parametrize("top_id", [2**16, 2**17])
@pytest.mark.parametrize(("size", "length"), [(32, 2048), (24, 2047), (5, 9000), (130, 512)])
@pytest.mark.parametrize("threads", [1, 4])
def test_ordinary_text_pins_at_most_32_bytes_a_token(top_id, size, length, threads):
    generator = np.random.default_rng(0)
    documents = (generator.integers(0, top_id, n) for n in generator.integers(1, 130, 4000))
    link, rows = LateLink(), ts.from_tokens(documents).windows(length)
    list(loader_through(link, host_kernels(), rows, size, fields=DOCUMENT_FIELDS, threads=threads))
    assert all(pinned.bit_count() == 1 for pinned in link.pinned_sizes)  # so torch adds nothing
    assert sum(link.pinned_sizes) <= 32 * size * length


@pytest.mark.parametrize("lateness", [0, 1000])
def test_slots_grow_when_documents_turn_short(lateness):
    documents = [range(500)] * 100 + [[n] for n in range(20_000)] + [range(500)] * 40
    rows, link = ts.from_tokens(documents).windows(256), LateLink(lateness)
    options = {"fields": reference.FIELDS, "shuffle": False, "epochs": 2}
    loader = loader_through(link, host_kernels(), rows, 4, **options)
    found = list(map(plain, islice(loader, 48)))
    assert len(link.pinned_sizes) == 1
    found += map(plain, islice(loader, 10))
    loader.seek(58)
    found += map(plain, loader)
    assert found == list(map(plain, ts.Loader(rows, 4, **options)))
    assert 1 < len(link.pinned_sizes) < 40 and not link.overwritten


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(kernel, "Link", lambda device: LateLink())
    monkeypatch.setattr(kernel, "_verdicts", {})
    monkeypatch.setattr(kernel, "_failed_uses", Counter())

    def use(module):
        monkeypatch.setitem(sys.modules, "torchshards._cuda", module)
        return kernel.checked_kernels(torch.device("cuda", 0))

    return use


def failing(times):
    """Right kernels, after so many errors."""
    errors = [RuntimeError("CUDA error: device busy")] * times

    def expand(*arguments):
        if errors:
            raise errors.pop()
        host_kernels().expand(*arguments)

    return SimpleNamespace(expand=expand, gather=host_kernels().gather)


@pytest.mark.parametrize("errors", [0, 1])
def test_a_right_kernel_passes_its_first_use_check_despite_one_error(first_use, recwarn, errors):
    kernels = failing(errors)
    assert first_use(kernels) is kernels and not recwarn


def test_a_kernel_that_failed_for_a_while_is_used_once_it_works(first_use):
    kernels = failing(2)
    with pytest.warns(UserWarning, match="falls back.*device busy"):
        assert first_use(kernels) is None
    assert first_use(kernels) is kernels


def test_a_kernel_that_always_fails_is_given_up(first_use):
    with pytest.warns(UserWarning, match="falls back") as warnings:
        assert [first_use(failing(99)) for _ in range(9)] == [None] * 9
    assert len(warnings) == 3


@pytest.mark.parametrize("reason", ["not built", "wrong input_ids"])
def test_a_missing_or_wrong_kernel_gives_a_warning_and_is_not_tried_again(first_use, reason):
    def read_wrongly(*arguments):
        host_kernels().expand(arguments[0] + 4, *arguments[1:])

    with pytest.warns(UserWarning, match=f"falls back.*{reason}"):
        module = None if reason == "not built" else SimpleNamespace(expand=read_wrongly)
        assert first_use(module) is None
    assert first_use(host_kernels()) is None
