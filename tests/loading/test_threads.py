"""One Loader and several threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import torchshards as ts

from support import row_ids


def in_order(count, **options):
    rows = ts.from_tokens([range(count)]).windows(1)
    return ts.Loader(rows, 1, shuffle=False, fields=["row_ids"], **options)


def numbers(batches, count=None):
    return [row for (row,) in row_ids(batches, count)]


@pytest.fixture
def elsewhere():
    """Calls a function in one other thread, which stays alive."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def test_a_second_thread_is_refused_and_the_first_gets_every_batch(elsewhere):
    loader, seen = in_order(6), []
    made_earlier = iter(loader)
    for batch in loader:
        seen.append(int(batch["row_ids"]))
        if len(seen) < 6:
            with pytest.raises(RuntimeError, match=r"two threads at once.*'MainThread'"):
                elsewhere(numbers, made_earlier if len(seen) == 1 else loader)
    assert seen == [0, 1, 2, 3, 4, 5]


def test_an_iterator_belongs_to_the_thread_that_used_it_last(elsewhere):
    loader = in_order(6)
    batches = iter(loader)
    assert numbers(batches, 1) + elsewhere(numbers, batches, 1) == [0, 1]
    with pytest.raises(RuntimeError, match="two threads at once"):
        iter(loader)
    assert numbers(batches, 1) + numbers(loader, 1) + elsewhere(numbers, batches) == [2, 3, 4, 5]


def test_a_loader_passes_between_threads_in_turn(elsewhere):
    loader = in_order(6)
    assert numbers(loader, 1) + elsewhere(numbers, loader, 1) + numbers(loader, 1) == [0, 1, 2]
    closed = iter(loader)
    next(closed), closed.close()
    assert elsewhere(numbers, loader, 1) == [4]
    rewound = iter(loader)
    next(rewound), loader.seek(0)
    assert elsewhere(numbers, loader, 2) == [0, 1]
    used_up = iter(loader)
    assert numbers(used_up, 4) == [2, 3, 4, 5]
    assert elsewhere(numbers, loader, 2) == [0, 1] and numbers(used_up) == []


def test_the_open_loop_of_a_thread_that_has_ended_holds_nothing_up():
    loader = in_order(3)
    left_open = iter(loader)
    (thread := threading.Thread(target=next, args=[left_open])).start()
    thread.join()
    assert numbers(loader) == [1, 2]


def test_a_refused_take_leaves_the_first_threads_samples_alone(tmp_path, monkeypatch, elsewhere):
    ts.write_series(tmp_path, [[number] for number in range(9)])
    samples, read = ts.Samples(ts.open_series(tmp_path), shuffle=False), ts.Series.__getitem__

    def read_while_another_thread_takes(series, row):
        with pytest.raises(RuntimeError, match="two threads at once"):
            elsewhere(samples.take, 2)
        return read(series, row)

    with monkeypatch.context() as patched:
        patched.setattr(ts.Series, "__getitem__", read_while_another_thread_takes)
        patched.delattr(ts.Loader, "seek")  # even a seek to the present step would be a race
        rows = samples.take(3)
    rows += elsewhere(samples.take, 2) + samples.take(1)
    assert [row["series_id"] for row in rows] == [0, 1, 2, 3, 4, 5]


def test_a_take_that_fails_part_way_loses_no_samples(tmp_path, monkeypatch, elsewhere):
    ts.write_series(tmp_path, [[number] for number in range(9)])
    samples = ts.Samples(ts.open_series(tmp_path), shuffle=False)
    samples.take(2)
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError) as kept_traceback:
        patched.setattr(ts.Series, "__getitem__", lambda series, row: 1 / (row - 4))
        samples.take(5)
    assert kept_traceback and [row["series_id"] for row in elsewhere(samples.take, 3)] == [2, 3, 4]


def test_of_two_threads_that_race_one_gets_every_batch():
    def run(loader, start, finish):
        seen, batches = [], None
        start.wait()
        with suppress(RuntimeError):
            seen = numbers(batches := iter(loader), 60)
        finish.wait()  # with its loop still open
        return seen, batches

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            for trial in range(60):
                shared = (
                    in_order(100, threads=trial % 2),
                    threading.Barrier(2),
                    threading.Barrier(2),
                )
                runs = [pool.submit(run, *shared) for _ in range(2)]
                assert sorted(run.result()[0] for run in runs) == [[], list(range(60))]
    finally:
        sys.setswitchinterval(interval)
