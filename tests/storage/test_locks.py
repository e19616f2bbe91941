"""Locks on file systems that differ from a local disk. Two open files stand for two machines."""

import errno
import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import torchshards as ts
from torchshards.storage.lock import KeptFile, exclusive, exclusive_byte, if_unused, mark_in_use

from support import texts_of


def unsupported(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")


def flock_as_a_byte_range_lock(descriptor, operation):
    fcntl.lockf(descriptor, operation)


@pytest.fixture
def flock_is_local(monkeypatch):
    """As on GPFS, with every open file on a machine of its own."""
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)


@contextmanager
def as_the_first_release_locks(path):
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def check_that_a_writer_waits_for(holding, path):
    events, waiting = [], threading.Event()

    def write():
        with exclusive(path, on_wait=waiting.set):
            events.append("second")
        waiting.set()

    thread = threading.Thread(target=write)
    with holding:
        thread.start()
        waiting.wait()
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


def test_writers_on_two_machines_are_kept_apart(tmp_path, flock_is_local):
    path = tmp_path / "lock"
    check_that_a_writer_waits_for(exclusive(path), path)
    kept = KeptFile(str(path), writable=True)
    check_that_a_writer_waits_for(kept, path)


def test_a_reader_on_another_machine_keeps_its_file(tmp_path, flock_is_local):
    (path := tmp_path / "snapshot").touch()
    marks = [mark_in_use(path), mark_in_use(path)]
    for expected in (False, False, True):
        with if_unused(path) as unused:
            assert unused == expected
        marks = marks[1:]


def test_no_record_is_lost_between_machines(tmp_path, flock_is_local):
    def fill(first):
        cache = ts.RecordCache(tmp_path, num_shards=1)
        for key in range(first, 2000, 4):
            cache.put(key, {"value": key})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))
    cache = ts.RecordCache(tmp_path)
    assert [cache.get(key)["value"] for key in range(2000)] == list(range(2000))


def test_writers_of_the_first_release_and_ours_exclude_each_other(tmp_path):
    path = tmp_path / "lock"
    check_that_a_writer_waits_for(as_the_first_release_locks(path), path)
    with exclusive(path), pytest.raises(BlockingIOError), as_the_first_release_locks(path):
        pass


@pytest.mark.parametrize("missing", ["flock", "fcntl"])
def test_either_kind_of_lock_is_enough(tmp_path, monkeypatch, missing):
    monkeypatch.setattr(fcntl, missing, unsupported)
    check_that_a_writer_waits_for(exclusive(tmp_path / "lock"), tmp_path / "lock")
    cache = ts.RecordCache(tmp_path / "records")
    cache.put(1, {"value": 2})
    assert cache.get(1) == {"value": 2}


def test_without_locks_writing_is_refused_and_reading_works(tmp_path, monkeypatch):
    ts.prepare(iter(["text"]), tmp_path / "out", "bytes", workers=1)
    for name in ("flock", "fcntl"):
        monkeypatch.setattr(fcntl, name, unsupported)
    for lock in (exclusive(tmp_path / "lock"), exclusive_byte(tmp_path / "lock", 7)):
        with pytest.raises(OSError, match="writers cannot be kept apart") as caught, lock:
            pass
        assert caught.value.errno == errno.ENOSYS
    assert texts_of(ts.open(tmp_path / "out")) == ["text"]


def test_a_writer_does_not_wait_for_its_own_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_as_a_byte_range_lock)
    with exclusive(tmp_path / "lock", on_wait=lambda: pytest.fail("it waits for itself")):
        assert [path.name for path in tmp_path.iterdir()] == ["lock"]
