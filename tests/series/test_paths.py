"""Which files open_series reads, and where write_series writes."""

import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards.storage import arrow_ipc

from support.arrays import LFS_POINTER, write_arrow

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def firsts(path, **options):
    return [row["values"][0, 0].item() for row in ts.open_series(path, **options)]


def ids(folder):
    return [row["series_id"] for row in ts.open_series(folder)]


@pytest.mark.parametrize("start", ["file://", "file://localhost", "file:"])
def test_a_file_url_is_understood(tmp_path, start):
    ts.write_series(f"{start}{tmp_path}/my%20series", [[4]])
    assert os.listdir() == ["my series"]
    assert firsts(f"{start}{tmp_path}/my%20series") == firsts(f"{start}{tmp_path}/my*/b*") == [4]


@pytest.mark.parametrize("path", ["", "file://", "S3://b/k", Path("gs://b/k")])
def test_other_urls_and_empty_paths_are_refused(path):
    write_arrow("a.arrow", {"values": [[1.0]]})
    for use in (lambda: ts.open_series(path), lambda: ts.write_series(path, [[1]])):
        with pytest.raises(ValueError, match="needs a path"):
            use()
    assert os.listdir() == ["a.arrow"]


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(monkeypatch):
    for name in "ab":
        ts.write_series(f"data/{name}", [[1]])
    scandir = os.scandir

    def denied(path):
        if str(path).endswith("data/b"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denied)
    for path in ("data/*", "data/**/*.arrow", ["data/a", "data/b"]):
        with pytest.raises(ts.DataError, match="data/b: cannot be listed"):
            ts.open_series(path)


def test_a_broken_link_is_not_passed_over():
    ts.write_series("data", [[1]])
    Path("data/batch_00000001.arrow").symlink_to("gone")
    for use in (ts.open_series, lambda folder: ts.write_series(folder, [[2]])):
        with pytest.raises(ts.DataError, match=r"batch_00000001\.arrow: cannot be read"):
            use("data")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS_POINTER, "is a Git LFS pointer.*git lfs pull"),
        ("<!DOCTYPE html><html>", "is an HTML page"),
        ("", "is empty"),
        ("Entry not found", "is a server's error message"),
        ("FEA1" + "\0" * 20, "is a Feather file of version 1"),
    ],
)
def test_what_is_not_arrow_is_named(content, message):
    Path("a.arrow").write_text(content)
    for read in (ts.open_series, lambda name: arrow_ipc.read_headers(Path(name))):
        with pytest.raises(ts.DataError, match=rf"a\.arrow: {message}"):
            read("a.arrow")


def test_another_format_is_named():
    Path("a.arrow").write_bytes(b"%PDF-1.4" + bytes(99))
    with pytest.raises(ts.DataError, match="is a PDF, not an Arrow IPC file"):
        ts.open_series("a.arrow")


def test_held_out_series_are_not_merged_in_silence():
    for number, split in enumerate(["train", "test"]):
        write_arrow(f"{split}.arrow", {"values": [[number]]})
    with pytest.raises(ts.DataError, match="held-out"):
        ts.open_series(".")
    with pytest.warns(UserWarning, match="held-out"):
        assert firsts("*.arrow") == [1, 0]
    assert firsts("train*") == [0] and firsts(["train.arrow", "test.arrow"]) == [0, 1]


@pytest.mark.slow
def test_the_cache_files_of_a_saved_dataset_are_not_read():
    import datasets

    datasets.Dataset.from_dict({"target": [[1.0], [2.0], [3.0]]}).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"n": 1}).shuffle(seed=0)
    assert len(list(Path("saved").glob("cache-*.arrow"))) == 2
    assert firsts("saved", column="target") == firsts("saved/*", column="target") == [1, 2, 3]


def test_no_file_is_read_twice_in_silence():
    (file,) = ts.write_series("data/a", [[1]])
    assert firsts("data/**") == [1] and firsts([file, file]) == [1, 1]
    with pytest.warns(UserWarning, match="read twice"):
        assert firsts(["data/a", file]) == [1, 1]


@pytest.mark.parametrize("calls", [1, 60])
def test_writing_many_files_lists_the_folder_once(monkeypatch, calls):
    ts.write_series("other", [[0]] * 3, rows_per_file=1)
    shutil.copytree("other", "data")
    looks = []
    for module, name in ((os, "scandir"), (os, "listdir"), (arrow_ipc, "read_headers")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path, real=real: looks.append(path) or real(path))
    for _ in range(calls):
        ts.write_series("data", [[1]] * (60 // calls), rows_per_file=1)
    assert len(looks) <= 5
    assert ids("data") == list(range(63))


def test_the_writer_notices_what_others_did_between_its_calls():
    written = ts.write_series("data", [[0]] * 3, rows_per_file=1)
    written[-1].unlink()
    assert ts.write_series("data", [[0]]) == written[-1:]
    shutil.copy(written[0], "data/batch_00000010.arrow")
    os.utime("data", (0, 0))  # the clock may not have moved on yet
    assert [path.name for path in ts.write_series("data", [[0]])] == ["batch_00000011.arrow"]
    assert ids("data") == [0, 1, 2, 0, 4]
    shutil.rmtree("data")
    assert ts.write_series("data", [[0]]) == written[:1]


def test_the_writer_steps_over_files_that_appear_during_a_call():
    def series():
        yield [1]
        shutil.copy("data/batch_00000000.arrow", "data/batch_00000001.arrow")
        yield [2]

    ts.write_series("data", series(), rows_per_file=1)
    assert (firsts("data"), ids("data")) == ([1, 1, 2], [0, 0, 2])


def test_writers_lose_nothing_where_flock_is_local_to_each_machine(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    with ThreadPoolExecutor(3) as pool:
        parts = np.arange(45).reshape(3, 15, 1)
        list(pool.map(lambda part: ts.write_series("data", part, rows_per_file=1), parts))
    assert sorted(firsts("data")) == ids("data") == list(range(45))


def test_a_generator_may_use_the_buffers_of_other_columns_again():
    def series():
        tags = np.zeros(1)
        for tags[0] in range(3):
            yield {"values": [1], "tags": tags}

    ts.write_series("data", series())
    assert [row["tags"] for row in ts.open_series("data")] == [[0], [1], [2]]


@pytest.mark.parametrize(
    "series",
    [
        np.array([1j]),
        torch.tensor([1j]),
        [1j],
        {"values": [1], "series_id": "a"},
        {"values": [1], "series_id": 1.5},
        {"values": [1], "start": "soon"},
        {"values": [1], "features": np.ones((2, 2))},
    ],
)
def test_what_the_writer_cannot_store_is_refused(series):
    with pytest.raises(ts.DataError, match="The files before this one are written"):
        ts.write_series("data", [[1], series], rows_per_file=1)
    assert firsts("data") == [1]


def test_a_stated_length_that_the_values_do_not_have_is_warned_of():
    ts.write_series("data", [{"values": np.ones((2, 5)), "length": 5, "num_channels": 2}])
    with pytest.warns(UserWarning, match="the other way round"):
        ts.write_series("data", [{"values": np.ones((5, 2)), "length": 5}])
