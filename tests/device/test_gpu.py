"""What only a real GPU can show. The fields and the operator have GPU cases in their own tests."""

from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards import device
from torchshards.device.kernel import load_kernels
from torchshards.device.link import CudaLink

from support import plain, reference

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["kernel", "fallback"])
def expander(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(device, "checked_kernels", lambda device: None)


@pytest.fixture(scope="module")
def rows():
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 700, 4000)
    return ts.from_tokens(generator.integers(0, 65536, n) for n in lengths).packed(512)


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("index", range(max(1, torch.cuda.device_count())))
def test_the_kernel_is_built_and_right_on_every_device(rows, index):
    assert load_kernels(CudaLink(torch.device("cuda", index))).runtime_version() >= 11080
    batch = next(iter(ts.Loader(rows, 8, device=f"cuda:{index}")))
    assert batch["input_ids"].device.index == index and torch.cuda.current_device() == 0
    assert plain(batch) == plain(next(iter(ts.Loader(rows, 8))))


def test_steady_state_never_waits_for_the_device(rows, expander):
    batches = iter(ts.Loader(rows, 8, device="cuda", fields=reference.FIELDS))
    next(batches)
    torch.cuda.synchronize()
    kept = list(islice(batches, 50))  # fills torch's pools, since cudaMalloc may wait
    batches = iter(ts.Loader(rows, 8, device="cuda", fields=reference.FIELDS))
    next(batches)
    del kept
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)  # about two seconds of the model's work
    busy = torch.cuda.current_stream().record_event()
    with no_host_sync():
        kept = list(islice(batches, 5))  # few enough launches not to fill the driver's queue
        assert not busy.query()
        kept += islice(batches, 45)
    expected = islice(ts.Loader(rows, 8, fields=reference.FIELDS), 1, 51)
    assert list(map(plain, kept)) == list(map(plain, expected))


@pytest.mark.parametrize("slow", ["consumer", "copies"])
def test_batches_are_right_when_a_stream_lags_far_behind_the_host(rows, expander, slow):
    loader, sums = ts.Loader(rows, 8, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            sums.append((batch["input_ids"] * 3 + batch["targets"]).sum())
            lagging = (
                loader._feed[1]._link._copy_stream
                if slow == "copies"
                else torch.cuda.current_stream()
            )
            with torch.cuda.stream(lagging):
                torch.cuda._sleep(2_000_000)
    torch.cuda.synchronize()
    expected = [int((b["input_ids"] * 3 + b["targets"]).sum()) for b in ts.Loader(rows, 8)]
    assert [int(value) for value in sums] == expected


def test_slots_are_pinned_and_out_feeds_a_cuda_graph(rows):
    out = {"input_ids": torch.zeros(8, 512, dtype=torch.int64, device="cuda")}
    out["input_ids"].sum()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = out["input_ids"].sum()
    loader, sums = ts.Loader(rows, 8, device="cuda", out=out), []
    for _ in loader:
        graph.replay()
        sums.append(total.clone())
    assert [int(value) for value in sums] == [int(b["input_ids"].sum()) for b in ts.Loader(rows, 8)]
    assert all(slot.is_pinned() for slot in loader._feed[1]._slots)


def test_the_gather_can_be_captured_in_a_cuda_graph():
    tokens = torch.arange(1000, dtype=torch.int16, device="cuda")
    starts = torch.zeros(2, dtype=torch.int64, device="cuda")
    out = ts.gather(tokens, starts, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ts.gather(tokens, starts, 3, out=out)
    starts.copy_(torch.tensor([5, 997]))
    graph.replay()
    assert out.tolist() == [[5, 6, 7], [997, 998, 999]]
