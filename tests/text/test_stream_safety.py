"""A stream's state cannot be damaged unnoticed, and its rows are shared between ranks only once."""

import json
import threading
import traceback
import warnings
from itertools import islice
from types import SimpleNamespace

import pytest
import torch.distributed.checkpoint as dcp
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

import torchshards as ts

from support import DATA, no_warnings_shown, run_python, write_jsonl

FROZEN = DATA / "frozen"
RELEASED = json.loads((FROZEN / "states-v1.json").read_text())["stream"]
VERSION_2 = json.loads((FROZEN / "stream-states-v2.json").read_text())


def make(**options):
    return ts.stream(FROZEN / "text.jsonl", "bytes", 8, shuffle_buffer=5, seed=3, **options)


def take(stream, count=6):
    return [row.tolist() for row in islice(stream, count)]


@pytest.mark.parametrize("saved", VERSION_2.values(), ids=VERSION_2)
def test_a_version_2_state_is_still_written_and_resumes_on_the_same_rows(saved):
    running, resumed = (
        ts.stream(FROZEN / "text.jsonl", "bytes", shuffle_buffer=5, seed=3, **saved["options"])
        for _ in range(2)
    )
    running.set_epoch(1)
    take(running, 7)
    assert running.state_dict() == saved["state"]
    resumed.load_state_dict(saved["state"])
    assert take(resumed) == saved["next"]


def test_a_released_state_loads_although_our_objects_in_its_filter_now_pickle_differently():
    tokenizer = ts.load_tokenizer("bytes")
    stream = make(filter=lambda text: tokenizer.encode(text))
    with pytest.warns(UserWarning, match="text options cannot be checked"):
        stream.load_state_dict(RELEASED["state"])
    assert take(stream) == RELEASED["next"]
    with pytest.raises(ts.DataError, match="other options"):
        stream.load_state_dict(make().state_dict())
    with pytest.raises(ts.DataError, match="other options"):
        make(filter=lambda text: text).load_state_dict(RELEASED["state"])


def test_every_flipped_bit_of_a_state_is_refused():
    stream = make()
    take(stream, 7)
    saved, refused = json.dumps(stream.state_dict()).encode(), 0
    for bit in range(8 * len(saved)):
        flipped = bytearray(saved)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            state = json.loads(flipped)
        except ValueError:
            continue
        with pytest.raises(ts.DataError):
            stream.load_state_dict(state)
        refused += 1
    assert refused > 1000


@pytest.mark.parametrize("key", ["cursor", "worker", "worker_ended", "run", "version", "used"])
@pytest.mark.parametrize("value", ["missing", None, "1", -1, 1.5, [], {}])
def test_a_released_state_with_a_bad_value_is_refused_and_changes_nothing(key, value):
    state = json.loads(json.dumps(RELEASED["state"]))
    owner = state["cursor"] if key == "used" else state
    owner[key] = value
    if value == "missing":
        del owner[key]
    stream = make()
    with pytest.raises(ts.DataError):
        stream.load_state_dict(state)
    assert stream.state_dict() == make().state_dict()


def test_released_and_new_states_load_through_a_distributed_checkpoint(tmp_path):
    current = make()
    current.load_state_dict(RELEASED["state"])
    assert current.state_dict()["cursor"] == RELEASED["state"]["cursor"]
    for name, saved in (("released", RELEASED["state"]), ("new", current)):
        resumed = make()
        with no_warnings_shown():
            dcp.save({"stream": saved}, checkpoint_id=tmp_path / name)
            dcp.load({"stream": resumed}, checkpoint_id=tmp_path / name)
        assert take(resumed) == RELEASED["next"]


def test_a_stream_resumes_with_a_filter_that_cannot_be_pickled():
    def filtered():
        unpicklable = threading.local()
        return make(filter=lambda text: unpicklable is not None)

    first, second = filtered(), filtered()
    take(first)
    second.load_state_dict(first.state_dict())
    assert take(second) == take(first)


LEFT_OPEN_AT_EXIT = """
import atexit, itertools, threading
atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))  # runs last
from torchshards.text.streaming.background import in_background, until_stopped
def items():
    yield "first"
    yield sum(until_stopped(itertools.count()))
busy, blocked = in_background(items()), in_background(n for n in itertools.count())
next(busy), next(blocked)
"""


def test_the_background_threads_have_ended_before_python_does():
    assert run_python(LEFT_OPEN_AT_EXIT) == "['MainThread']\n"


def test_set_epoch_warns_when_it_goes_back_from_a_loaded_state():
    first, second = make(), make()
    first.set_epoch(2)
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match=r"set_epoch\(2\)"):
        second.set_epoch(0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dispatch", [False, True])
def test_accelerate_is_not_allowed_to_share_the_rows_again(
    tmp_path, monkeypatch, dispatch, workers
):
    from accelerate.data_loader import prepare_data_loader

    source = write_jsonl(tmp_path / "a.jsonl", [chr(40 + number) for number in range(80)])
    monkeypatch.setenv("RANK", "0")

    def prepared(rank, **options):
        with monkeypatch.context() as launched:
            launched.setenv("WORLD_SIZE", "2")
            stream = ts.stream(source, "bytes", 2, rows="documents", **options)
        layout = {"num_processes": 2, "process_index": rank, "dispatch_batches": dispatch}
        loader = DataLoader(stream, 4, num_workers=workers)
        loader = prepare_data_loader(loader, "cpu", put_on_device=True, **layout)
        loader.state = SimpleNamespace(num_processes=2, process_index=rank)
        return loader

    with pytest.raises(ts.DataError, match="Pass world_size=1") as refusal:
        next(iter(prepared(1)))
    traceback.clear_frames(refusal.tb)  # Workers left to the garbage collector take 10 s to end.
    if not dispatch:
        shares = [prepared(rank, world_size=1) for rank in range(2)]
        firsts = [int(row[0]) for share in shares for batch in share for row in batch]
        assert sorted(firsts) == list(range(40, 120))


class Wrapper(IterableDataset):
    """A user's dataset that reads a stream, and does not pass on set_epoch."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def prepared_for_two(dataset, dispatch, workers=0, start_method=None, **options):
    from accelerate.data_loader import prepare_data_loader

    options |= {"num_processes": 2, "process_index": 0, "dispatch_batches": dispatch}
    loader = DataLoader(dataset, 2, num_workers=workers, multiprocessing_context=start_method)
    loader = prepare_data_loader(loader, "cpu", put_on_device=True, **options)
    loader.state = SimpleNamespace(num_processes=2, process_index=0, device="cpu")
    return loader


@pytest.mark.filterwarnings("error:.*prepared DataLoader reads it")
@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dispatch", [False, True])
def test_a_wrapped_stream_is_not_shared_again_in_silence(monkeypatch, dispatch, workers, stateful):
    from accelerate import state

    if stateful:  # Its workers start first, and have only Accelerate's process count to go by.
        monkeypatch.setattr(state, "is_initialized", lambda: True)
        monkeypatch.setitem(vars(state.PartialState()), "num_processes", 2)
    wrapper = Wrapper(make(rank=0, world_size=2))
    with pytest.raises((ts.DataError, UserWarning), match="Pass world_size=1") as refusal:
        next(iter(prepared_for_two(wrapper, dispatch, workers, use_stateful_dataloader=stateful)))
    traceback.clear_frames(refusal.tb)


@pytest.mark.slow
def test_a_wrapped_stream_in_a_spawned_worker_is_not_shared_again_in_silence():
    loader = prepared_for_two(ChainDataset([make(rank=0, world_size=2)]), True, 1, "spawn")
    with pytest.warns(UserWarning, match="Pass world_size=1"):
        next(iter(loader))


@pytest.mark.parametrize("training", ["list", "stream"])
@pytest.mark.parametrize("dispatch", [False, True])
def test_a_stream_can_be_read_inside_a_prepared_loop_over_other_data(dispatch, training):
    dataset = list(range(16)) if training == "list" else make(world_size=1)
    expected = take(make(rank=0, world_size=2))
    for _ in prepared_for_two(dataset, dispatch):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert take(make(rank=0, world_size=2)) == expected
