import json
import threading
import traceback
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import torchshards as ts

from support import sample_texts, wait_until, write_jsonl

TEXTS = sample_texts(120)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("torchshards.text.encoder.BUFFER_BYTES", 2)  # a bundle for each file
    return [write_jsonl(tmp_path / f"{n}.jsonl", TEXTS[n * 15 : n * 15 + 15]) for n in range(8)]


def rows_of(stream, count=None):
    return [row.tolist() for row in islice(stream, count)]


@pytest.mark.parametrize("length", [7, 2500])
def test_unshuffled_windows_are_the_text_end_to_end(files, length):
    tokens = [token for text in TEXTS for token in (*text.encode(), 256)]
    expected = [tokens[end - length : end] for end in range(length, len(tokens) + 1, length)]
    assert rows_of(ts.stream(files, "bytes", length, shuffle_buffer=0)) == expected
    assert next(iter(ts.stream(iter(TEXTS), "bytes", length))).dtype == torch.int64


def test_documents_are_truncated_and_keep_their_end(files):
    found = rows_of(ts.stream(files, "bytes", 60, rows="documents", shuffle_buffer=0))
    assert found == [[*text.encode()[:59], 256] for text in TEXTS]


def test_the_shuffle_is_seeded_and_new_each_epoch(files):
    def make(seed):
        return ts.stream(files, "bytes", 500, rows="documents", shuffle_buffer=50, seed=seed)

    stream = make(0)
    first, second = rows_of(stream), rows_of(stream)
    assert first == rows_of(make(0)) != rows_of(make(1))
    assert first != second and sorted(first) == sorted(second) == sorted(
        [*t.encode(), 256] for t in TEXTS
    )
    stream.set_epoch(1)
    assert rows_of(stream) == second


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_ranks_and_workers_share_without_duplicates_and_end_together(files, workers):
    streams = [
        ts.stream(files, "bytes", 500, rows="documents", rank=r, world_size=7) for r in range(7)
    ]
    ranks = [
        rows_of(DataLoader(stream, batch_size=None, num_workers=workers)) for stream in streams
    ]
    assert len(set(map(len, ranks))) == 1
    everything = [tuple(row) for rank in ranks for row in rank]
    assert len(set(everything)) == len(everything) > len(TEXTS) - 7 * max(1, workers)
    if workers:
        with pytest.raises(RuntimeError, match="only they know"):
            streams[0].state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "length"),
    [("windows", 300), ("windows", 2500), pytest.param("documents", 20, marks=pytest.mark.slow)],
)
def test_resuming_after_every_step_on_any_world_size_gives_the_unbroken_run(files, rows, length):
    def make(**options):
        return ts.stream(files, "bytes", length, rows=rows, shuffle_buffer=4, epochs=2, **options)

    unbroken = rows_of(make())
    per_epoch, state, seen = len(unbroken) // 2, make().state_dict(), []
    while len(seen) < len(unbroken):
        world = min(1 + len(seen) % 3, per_epoch - len(seen) % per_epoch)
        ranks = [make(rank=rank, world_size=world) for rank in range(world)]
        for stream in ranks:
            stream.load_state_dict(json.loads(json.dumps(state)))
            seen += rows_of(stream, 1)
        state = ranks[0].state_dict()
        assert all(stream.state_dict() == state for stream in ranks)
    assert seen == unbroken


def test_a_state_for_other_text_or_settings_is_refused(files):
    state = ts.stream(files, "bytes", 8).state_dict()
    with pytest.raises(ts.DataError, match="other seq_len"):
        ts.stream(files, "bytes", 9).load_state_dict(state)
    files[3].write_text(files[3].read_text().replace("Text", "Next"))
    with pytest.raises(ts.DataError, match="other inputs"):
        ts.stream(files, "bytes", 8).load_state_dict(state)


def test_the_producers_errors_reach_the_caller(files):
    files[5].write_text("{broken")
    with pytest.raises(ts.DataError, match=r"5\.jsonl, line 1"):
        rows_of(ts.stream(files, "bytes", 8))
    with pytest.raises(ZeroDivisionError):
        rows_of(ts.stream((str(1 / n) for n in (1, 0)), "bytes", 8))


def test_too_little_text_is_an_error_and_never_an_endless_loop():
    with pytest.raises(ts.DataError, match="shorter seq_len"):
        rows_of(ts.stream(iter(["short"]), "bytes", 100, epochs=None))
    with pytest.raises(ts.DataError, match="only once"):
        rows_of(ts.stream(iter(TEXTS), "bytes", 100, epochs=None))


def test_leaving_early_ends_the_thread(files):
    assert len(rows_of(ts.stream(files, "bytes", 2, shuffle_buffer=2, epochs=None), 3)) == 3
    wait_until(lambda: all(thread.name != "torchshards-stream" for thread in threading.enumerate()))


def test_an_iterator_is_neither_shared_nor_read_twice():
    stream = ts.stream(iter(TEXTS), "bytes", 8)
    with pytest.raises(ts.DataError, match="num_workers=0") as refusal:
        list(DataLoader(stream, num_workers=2))
    traceback.clear_frames(refusal.tb)  # Workers left to the garbage collector take 10 s to end.
    next(iter(stream))
    with pytest.raises(ts.DataError, match="only once"):
        iter(stream)


@pytest.mark.slow
def test_a_stateful_dataloader_resumes_after_one_worker_has_finished(files):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        return StatefulDataLoader(ts.stream(files[:3], "bytes", 300), batch_size=2, num_workers=2)

    running = make()
    batches, states = zip(
        *((batch.tolist(), running.state_dict()) for batch in running), strict=True
    )
    for taken in (1, len(batches) - 1, len(batches)):
        resumed = make()
        resumed.load_state_dict(states[taken - 1])
        assert rows_of(resumed) == list(batches[taken:])


def test_set_epoch_keeps_a_loaded_position_and_reaches_persistent_workers(files):
    first, second = (ts.stream(files, "bytes", 300) for _ in range(2))
    rows_of(first, 3)
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    assert rows_of(second) == rows_of(first)
    loader = DataLoader(second, batch_size=None, num_workers=1, persistent_workers=True)
    for epoch in (5, 2):
        first.set_epoch(epoch), second.set_epoch(epoch)
        assert rows_of(loader) == rows_of(first)
