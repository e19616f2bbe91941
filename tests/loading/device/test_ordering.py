"""Each protection against a race with the device, and the wrong batches that come without it.

These choose the simulator's late schedule, under which every such race is lost.
"""

import gc
from itertools import islice
from pathlib import Path

import pytest
import torch

import torchshards as ts
from torchshards.loading import feeds
from torchshards.loading.device_feed import DeviceFeed
from torchshards.loading.kernel import checked_kernels
from torchshards.loading.link import Link
from torchshards.tokens.expansion import ResidentCorpora

import cuda_simulator
from support import ROOT, run_python
from support.devices import count_wrong, random_corpus

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]


def make_loader(**options):
    """With no threads, a slot is refilled at a known moment: when a later step is asked for."""
    return ts.Loader(random_corpus(300).packed(128), 4, threads=0, **options)


def run_ahead_of_the_device():
    return count_wrong(list(islice(make_loader(device="cuda"), 60)), make_loader())


def seek_with_copies_pending():
    loader = make_loader(device="cuda")
    found = list(islice(loader, 2))
    loader.seek(2)
    return count_wrong(found + list(islice(loader, 2)), make_loader())


def read_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        found = [{k: v.cpu() for k, v in b.items()} for b in islice(make_loader(device="cuda"), 5)]
    return count_wrong(found, make_loader())


def drop_the_loader_and_reuse_pinned_memory():
    found = list(islice(make_loader(device="cuda"), 2))
    gc.collect()
    sizes = [2**power for power in range(12, 21)] * 8
    reused = [torch.zeros(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
    return count_wrong(found, make_loader()) if reused else None


def drop_a_resident_corpus_and_reuse_its_memory():
    loader = make_loader(device="cuda", resident=True)
    size, found = 2 * loader.rows.corpus.num_tokens, list(islice(loader, 1))
    with torch.cuda.stream(torch.cuda.Stream()):
        found += islice(loader, 2)
    loader.close()
    gc.collect()
    reused = [torch.zeros(size, dtype=torch.uint8).cuda() for _ in range(20)]
    return count_wrong(found, make_loader()) if reused else None


def release_slots_at_once(patch):
    patch.setattr(torch.cuda.Event, "query", lambda event: True)


def record_events_on_another_stream(patch):
    record, other = torch.cuda.Event.record, torch.cuda.Stream()
    patch.setattr(torch.cuda.Event, "record", lambda event, stream: record(event, other))


def restart_without_waiting(patch):
    patch.setattr(DeviceFeed, "_wait_for_copies", lambda feed: None)


def launch_on_the_default_stream(patch):
    kernels = checked_kernels(torch.device("cuda", 0))
    expand = kernels.expand
    patch.setattr(kernels, "expand", lambda *arguments: expand(*arguments[:-1], 0))


def hide_copies_from_the_pinned_allocator(patch):
    pinned = Link.pinned
    patch.setattr(
        Link, "pinned", lambda link, size: torch.from_numpy(pinned(link, size + 64).numpy()[64:])
    )


def free_the_corpus_without_waiting(patch):
    patch.setattr(ResidentCorpora, "keep_until_read", lambda corpora, stream: None)


FOR_ANY_TRANSFER = [
    (run_ahead_of_the_device, release_slots_at_once),
    (run_ahead_of_the_device, record_events_on_another_stream),
    (seek_with_copies_pending, restart_without_waiting),
    (drop_the_loader_and_reuse_pinned_memory, hide_copies_from_the_pinned_allocator),
]
FOR_THE_KERNEL = [
    (read_on_a_side_stream, launch_on_the_default_stream),
    (drop_a_resident_corpus_and_reuse_its_memory, free_the_corpus_without_waiting),
]


@pytest.mark.parametrize(
    ("expander", "scenario", "remove_protection"),
    [("kernel", *case) for case in FOR_ANY_TRANSFER + FOR_THE_KERNEL]
    + [("fallback", *case) for case in FOR_ANY_TRANSFER],
)
def test_batches_are_right_only_with_the_protection(
    expander, scenario, remove_protection, monkeypatch
):
    monkeypatch.setenv("SIMULATOR_SCHEDULE", "late")
    assert checked_kernels(torch.device("cuda", 0))
    if expander == "fallback":
        monkeypatch.setattr(feeds, "checked_kernels", lambda device: None)
    assert scenario() == 0 and not cuda_simulator.take_faults()
    torch._C._host_emptyCache()  # so that the scenario's allocations get its own freed memory
    torch.cuda.empty_cache()
    remove_protection(monkeypatch)
    assert scenario() > 0
    cuda_simulator.take_faults()  # a kernel that is given wrong tables may also read out of bounds


def test_a_pluggable_allocator_gives_right_batches(monkeypatch):
    """It ignores record_stream, and reuses memory at once on the stream that it came from."""
    code = """
        import os, sys, pytest, torch
        sys.path[:0] = sys.argv[2:]
        allocator = torch.cuda.CUDAPluggableAllocator(sys.argv[1], "pool_allocate", "pool_free")
        torch.cuda.change_current_allocator(allocator)
        from test_ordering import *

        scenarios = dict(FOR_ANY_TRANSFER + FOR_THE_KERNEL)
        for os.environ["SIMULATOR_SCHEDULE"] in ("early", "late"):
            torch.cuda._sleep(1)  # the model's work, which holds up nothing but its own stream
            print(sum(scenario() for scenario in scenarios))
        free_the_corpus_without_waiting(pytest.MonkeyPatch())
        print(drop_a_resident_corpus_and_reuse_its_memory(), cuda_simulator.take_faults())
    """
    library = Path(cuda_simulator.FOLDER, "pool_allocator.so")
    output = run_python(code, library, ROOT / "tests", Path(__file__).parent)
    assert output.split() == ["0", "0", "2", "[]"]


def test_the_simulator_reports_a_kernel_that_leaves_its_memory():
    tokens = torch.zeros(8, dtype=torch.int16, device="cuda")
    ts.gather(tokens, torch.tensor([7], device="cuda"), 2)
    starts, out = torch.tensor([2**40], device="cuda"), torch.empty(2, device="cuda")
    call = (tokens.data_ptr(), 2, 2**50, starts.data_ptr(), 1, 1, out.data_ptr(), 0, 0)
    checked_kernels(torch.device("cuda", 0)).gather(*call)
    torch.cuda.synchronize()
    faults = [fault.partition(": ")[2] for fault in cuda_simulator.take_faults()]
    assert faults == ["a trap", "an access outside device memory"]
