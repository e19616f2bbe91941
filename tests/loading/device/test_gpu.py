"""The Loader on a CUDA device. The fields and the operator have GPU cases in their own tests."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import torchshards as ts
from torchshards.cli import doctor
from torchshards.loading import feeds, kernel
from torchshards.loading.link import Link

from support import plain, reference, run_python
from support.devices import count_wrong, no_host_sync, random_corpus

pytestmark = pytest.mark.gpu
LAST_DEVICE = torch.cuda.device_count() - 1  # with only one, the tests of other devices are weak


@pytest.fixture(params=[pytest.param("kernel", marks=pytest.mark.kernel), "fallback"])
def expander(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(feeds, "checked_kernels", lambda device: None)


@pytest.fixture
def before_first_use(monkeypatch):
    monkeypatch.setattr(kernel, "_verdicts", {})
    monkeypatch.setattr(kernel, "_failed_uses", Counter())


@pytest.fixture(scope="module")
def rows():
    return random_corpus(1000).packed(512)


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("index", range(max(1, torch.cuda.device_count())))
def test_the_kernel_is_built_and_right_on_every_device(rows, index):
    assert kernel.load_kernels(Link(torch.device("cuda", index))).runtime_version() >= 11080
    batch = next(iter(ts.Loader(rows, 8, device=f"cuda:{index}")))
    assert batch["input_ids"].device.index == index and torch.cuda.current_device() == 0
    assert plain(batch) == plain(next(iter(ts.Loader(rows, 8))))


def test_doctor_checks_the_kernel(monkeypatch):
    monkeypatch.setattr(
        doctor.os.path, "exists", lambda path: True
    )  # the simulator has no /dev file
    assert doctor._cuda() == f"kernel on {torch.cuda.get_device_name()}; it matches the CPU"


def test_a_plain_cuda_is_the_callers_device_in_a_prefetching_thread(rows):
    def first_device(batches):
        return next(iter(batches))["input_ids"].device.index

    torch.empty(1, device="cuda:0")
    made_before, never_seen = (ts.Loader(rows, 8, device="cuda") for _ in range(2))
    with torch.cuda.device(LAST_DEVICE):
        made_under, begun_under = ts.Loader(rows, 8, device="cuda"), iter(made_before)
        used_after = ts.Loader(rows, 8, device="cuda")
        assert in_a_new_thread(lambda: first_device(made_under)) == LAST_DEVICE
        assert in_a_new_thread(lambda: first_device(begun_under)) == LAST_DEVICE
        if LAST_DEVICE:  # both have a context, and the thread that made it was last seen on 0
            with pytest.warns(UserWarning, match="taken to mean cuda:0"):
                assert in_a_new_thread(lambda: first_device(never_seen)) == 0
    assert first_device(used_after) == 0  # in its own thread, the current device decides


def test_a_rank_makes_no_context_on_other_devices():
    code = """
        import gc, sys, threading, torch, torchshards as ts
        index = int(sys.argv[1])
        rows = ts.from_tokens([range(999)]).windows(8)
        plain = ts.Loader(rows, 2, device="cuda")
        assert not torch.cuda.is_initialized()
        list(ts.Loader(rows, 2, device=f"cuda:{index}", resident=True))
        gc.collect()
        torch.cuda.set_device(index)
        thread = threading.Thread(target=lambda: print(list(plain)[-1]["targets"].device.index))
        thread.start(), thread.join()
        print(*filter(torch._C._cuda_hasPrimaryContext, range(index + 1)))
    """
    assert run_python(code, LAST_DEVICE).split() == [str(LAST_DEVICE)] * 2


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
    assert not count_wrong(kept, islice(ts.Loader(rows, 8, fields=reference.FIELDS), 1, 51))


@pytest.mark.parametrize("fields", [None, ["input_ids", "targets", "position_ids", "cu_seqlens"]])
def test_a_step_makes_at_most_40_calls(rows, expander, fields):
    batches, calls = iter(ts.Loader(rows, 8, device="cuda", fields=fields)), Counter()
    with _disable_current_modes():  # the simulator's own, which runs in Python
        list(islice(batches, 20))
        sys.setprofile(lambda frame, event, argument: calls.update([event]))
        try:
            taken = list(islice(batches, 50))
        finally:
            sys.setprofile(None)
    assert len(taken) == 50 and 10 < (calls["call"] + calls["c_call"]) / 50 <= 40


@pytest.mark.parametrize("resident", [False, True])
def test_batches_are_right_when_changing_streams_lag_behind_the_host(rows, expander, resident):
    streams, sums = [torch.cuda.Stream() for _ in range(3)], []
    batches = iter(ts.Loader(rows, 8, device="cuda", resident=resident))
    for step in range(60):
        with torch.cuda.stream(streams[step // 4 % 3]):
            batch = next(batches)
            sums.append((batch["input_ids"] * 3 + batch["targets"]).sum())
            torch.cuda._sleep(2_000_000)
    torch.cuda.synchronize()
    expected = [int((b["input_ids"] * 3 + b["targets"]).sum()) for b in ts.Loader(rows, 8)]
    assert [int(value) for value in sums] == expected[:60]


@pytest.mark.kernel
def test_pinned_memory_starts_small_and_grows_with_the_documents(monkeypatch):
    blocks, pinned = [], Link.pinned
    monkeypatch.setattr(Link, "pinned", lambda *args: blocks.append(pinned(*args)) or blocks[-1])
    rows = ts.from_tokens([range(500)] * 100 + [[n] for n in range(9000)]).windows(256)
    options = {"fields": reference.FIELDS, "shuffle": False, "epochs": 2}
    batches = iter(ts.Loader(rows, 4, device="cuda", **options))
    found = list(islice(batches, 48))
    assert sum(block.nbytes for block in blocks) <= 32 * 4 * 256
    assert not count_wrong(found + list(batches), ts.Loader(rows, 4, **options))
    assert len(blocks) > 1 and all(block.is_pinned() for block in blocks)


def test_out_and_max_segments_feed_a_cuda_graph(rows, expander):
    def step(batch):
        return batch["input_ids"].sum() + batch["cu_seqlens"].diff().square().sum()

    out = {
        "input_ids": torch.zeros(8, 512, dtype=torch.int64, device="cuda"),
        "cu_seqlens": torch.zeros(256, dtype=torch.int32, device="cuda"),
    }
    step(out)
    loader = ts.Loader(rows, 8, device="cuda", fields=list(out), max_segments=255, out=out)
    batches, graph, sums = iter(loader), torch.cuda.CUDAGraph(), []
    next(batches)  # its threads and copies must not disturb a capture
    with torch.cuda.graph(graph):
        total = step(out)
    for _ in batches:
        graph.replay()
        sums.append(total.clone())
    expected = [int(step(batch)) for batch in ts.Loader(rows, 8, fields=list(out))]
    assert [int(value) for value in sums] == expected[1:]


@pytest.mark.parametrize("steps_before", [0, 3])
def test_next_in_a_capture_is_one_clear_error_that_harms_nothing(
    rows, steps_before, before_first_use
):
    loader, graph = ts.Loader(rows, 8, device="cuda"), torch.cuda.CUDAGraph()
    found, count = list(islice(loader, steps_before)), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"being captured.*out=") as raised:
                next(iter(loader))
            assert raised.value.__context__ is None
        count += 1
    graph.replay()
    assert int(count) == 1 and not count_wrong(found + list(loader), ts.Loader(rows, 8))
    assert kernel.checked_kernels(torch.device("cuda", 0))


@pytest.mark.parametrize("called_before", [True, False])
def test_the_gather_can_be_captured_in_a_cuda_graph(called_before, before_first_use):
    tokens = torch.arange(-1000, 0, dtype=torch.int16, device="cuda")
    starts = torch.zeros(2, dtype=torch.int64, device="cuda")
    out = ts.gather(tokens, starts, 3) if called_before else starts.new_zeros(2, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ts.gather(tokens, starts, 3, out=out)
    starts.copy_(torch.tensor([5, 997]))
    graph.replay()
    assert out.tolist() == [[64541, 64542, 64543], [65533, 65534, 65535]]
    assert kernel.checked_kernels(torch.device("cuda", 0))


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("cuda"), no_host_sync])
def test_a_loader_may_begin_under_one_of_torchs_modes(rows, mode, resident, before_first_use):
    batches = iter(ts.Loader(rows, 8, device="cuda", resident=resident))
    with mode():
        found = list(islice(batches, 2))
    assert not count_wrong(found + list(islice(batches, 30)), ts.Loader(rows, 8))
    assert kernel.checked_kernels(torch.device("cuda", 0))
