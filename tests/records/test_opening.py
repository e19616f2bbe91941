"""What is there but cannot be read is an error, and never a missing record."""

import errno
import fcntl
import json
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
import torch

import torchshards as ts
from torchshards.cli import main

from support import snapshot
from support.arrays import LFS_POINTER, new_npz_cache

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["own", "npz"])
def folder(request, tmp_path):
    """Keys 0 to 7, in two shards."""
    path = tmp_path / "cache"
    cache = ts.RecordCache(new_npz_cache(path, 2) if request.param == "npz" else path, num_shards=2)
    for key in range(8):
        cache.put(key, {"x": torch.tensor([key])})
    return path


def files_that_key_0_needs(folder):
    names = ("records.json", "records-00000.data", "records-00000.index")
    names += ("shards.meta.json", "data-00000.bin", "data-00000.idx.bin")
    files = [folder / name for name in names if (folder / name).exists()]
    assert len(files) == 3
    return files


@pytest.mark.parametrize("start", ["file://", "file://localhost", "file:"])
def test_a_file_url_is_understood(tmp_path, start):
    url = f"{start}{tmp_path}/my%20cache"
    ts.RecordCache(url).put(1, {"x": 2})
    assert os.listdir() == ["my cache"] and ts.RecordCache("my cache").get(1) == {"x": 2}
    assert main(["verify", url]) == 0


def test_a_cache_that_an_earlier_version_made_for_a_file_url_is_not_lost(tmp_path):
    url = f"file://{tmp_path}/cache"
    ts.RecordCache(f"./{url}").put(1, {"x": 2})
    with pytest.warns(UserWarning, match="earlier torchshards"):
        assert ts.RecordCache(url).get(1) == {"x": 2}
    ts.RecordCache("cache").put(1, {"x": 3})
    with pytest.warns(UserWarning, match="earlier torchshards"):
        assert ts.RecordCache(url).get(1) == {"x": 3}


@pytest.mark.parametrize("path", ["", "file://", "HTTPS://h/k", Path("s3://b/k")])
def test_other_urls_and_empty_paths_are_refused(path):
    with pytest.raises(ValueError, match="needs a path"):
        ts.RecordCache(path)
    assert os.listdir() == []


@pytest.mark.parametrize("fault", ["broken link", "loop", "pointer"])
def test_a_file_that_cannot_be_read_is_not_taken_for_a_missing_one(folder, fault):
    for file in files_that_key_0_needs(folder):
        content = file.read_bytes()
        file.unlink()
        if fault == "pointer":
            file.write_text(LFS_POINTER)
        else:
            file.symlink_to("gone" if fault == "broken link" else file.name)
        before = snapshot(folder)
        message = "is a Git LFS pointer" if fault == "pointer" else "cannot be read"
        with pytest.raises(ts.DataError, match=f"{file.name}: {message}"):
            ts.RecordCache(folder).get(0)
        assert snapshot(folder) == before
        file.unlink()
        file.write_bytes(content)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ESTALE])
def test_an_npz_shard_that_cannot_be_looked_at_is_not_empty(tmp_path, monkeypatch, code):
    cache, stat = ts.RecordCache(new_npz_cache(tmp_path)), os.stat
    cache.put(0, {})

    def fail(path, **options):
        if "data-00000" in str(path):
            raise OSError(code, os.strerror(code))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", fail)
    with pytest.raises(ts.DataError, match=os.strerror(code)):
        cache.get(0)


def test_too_low_a_count_of_shards_hides_no_record(folder):
    meta = files_that_key_0_needs(folder)[0]
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"num_shards": 1}))
    with pytest.raises(ts.DataError, match=r"1 shards, but \w+-00001\.\w+ holds records"):
        ts.RecordCache(folder).get(1)


def test_an_index_that_has_lost_its_end_is_warned_of(folder):
    index = files_that_key_0_needs(folder)[2]
    entry_bytes = index.stat().st_size // 4
    os.truncate(index, 3 * entry_bytes)  # as a killed writer leaves it
    assert ts.RecordCache(folder).get(6) is None
    os.truncate(index, 2 * entry_bytes)
    with pytest.warns(UserWarning, match="that its index does not list") as warned:
        assert ts.RecordCache(folder).get_many([4, 6]) == [None, None]
    assert len(warned) == 1


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_another_caches_data_file_of_equal_size_is_refused(compression):
    for name, value in (("a", 3), ("b", 5)):
        cache = ts.RecordCache(name, num_shards=1, compression=compression)
        cache.put(0, {"x": torch.ones(500)})
        cache.put(1, {"x": torch.full((500,), 4.0 * value)})
    assert os.path.getsize("a/records-00000.data") == os.path.getsize("b/records-00000.data")
    shutil.copy("b/records-00000.data", "a")
    cache = ts.RecordCache("a")
    for read in (lambda: cache.get(1), lambda: list(ts.Loader(cache, 2))):
        with pytest.raises(ts.DataError, match=r"key 1, .*not the one that the index lists"):
            read()


def test_no_record_is_lost_where_flock_is_local_to_each_machine(folder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    fork = multiprocessing.get_context("fork")
    start, stop = fork.Barrier(4), 200 if (folder / "shards.meta.json").exists() else 8000

    def write(first):
        cache = ts.RecordCache(folder)
        start.wait()
        for key in range(first, stop, 8):  # all in one shard
            cache.put(key, {"x": key})

    writers = [fork.Process(target=write, args=(first,)) for first in (8, 10, 12, 14)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    keys = range(8, stop, 2)
    assert ts.RecordCache(folder).get_many(keys) == [{"x": key} for key in keys]
