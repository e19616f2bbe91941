"""Which sources are read in whole chunks, and how a file system's reads are chosen."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import torchshards as ts
from torchshards.cli import main
from torchshards.common import machine
from torchshards.loading.loader import settings_of
from torchshards.storage import file_systems

from support import write_tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*(run of zeros|is not among)")
GIB = 2**30


@pytest.fixture
def holes(tmp_path):
    def open_holes(size, reads="explicit"):
        with (path := tmp_path / f"{size}.bin").open("wb") as file:
            file.truncate(size)
        return ts.open(path, eos_id=5, reads=reads)

    return open_holes


def in_chunks(rows, **options):
    options = {"rank": 0, "world_size": 1, "read_memory": 16 * GIB} | options
    return settings_of(ts.Loader(rows, 8, **options)).in_chunks


def test_chunks_are_read_where_the_order_will_use_them_up(holes, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    large = holes(100 * GIB)
    plain, documents = large.windows(2048), large.windows(2048, shuffle_documents=True)
    for rows, options in ((plain, {"shuffle": "block"}), (documents, {})):
        assert in_chunks(rows, **options) == in_chunks(rows, world_size=32, **options) == (True,)
        assert in_chunks(rows, world_size=128, **options) == (False,)
        assert in_chunks(rows, world_size=128, assign="locality", **options) == (True,)
        assert in_chunks(rows, read_memory="1GiB", **options) == (False,)
        assert in_chunks(rows, read_memory=0, **options) == (False,)
        assert in_chunks(rows, threads=0, **options) == (False,)
    assert in_chunks(plain, read_memory="1TB") == (False,)
    assert in_chunks(holes(GIB).windows(2048)) == (True,)
    assert in_chunks(holes(GIB, "hinted").windows(2048)) == (False,)


def test_the_sources_of_a_mix_share_the_memory(holes):
    sizes = {"large": 100 * GIB, "small": GIB, "middling": 3 * GIB}
    rows = {name: holes(size).windows(2048, shuffle_documents=True) for name, size in sizes.items()}
    assert in_chunks(ts.Mix(rows), read_memory=7 * GIB) == (False, True, True)
    truly_shuffled = {str(size): holes(size * GIB).windows(2048) for size in (3, 4, 5)}
    assert in_chunks(ts.Mix(truly_shuffled)) == (True, True, False)


def test_a_sparse_selection_is_read_by_rows(tmp_path):
    path = write_tokens(tmp_path / "a.bin", np.arange(20_000) % 100 * 500)
    corpus = ts.open(path, eos_id=500)
    assert in_chunks(corpus.select(range(150)).packed(100), shuffle="block") == (True,)
    assert in_chunks(corpus.select(range(0, 200, 10)).packed(100), shuffle="block") == (False,)


@pytest.mark.parametrize("reads", ["hinted", "explicit", "unmapped"])
@pytest.mark.parametrize("shuffle_documents", [False, True])
def test_a_cold_epoch_has_every_token_once(tmp_path, reads, shuffle_documents):
    tokens = np.arange(3 << 20)
    (tmp_path / "a.ds.index").write_bytes(np.arange(512, len(tokens) + 1, 512, "<u8").tobytes())
    with write_tokens(tmp_path / "a.ds", tokens, "uint32").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rows = ts.open(tmp_path, reads=reads).windows(1024, shuffle_documents=shuffle_documents)
    with ts.Loader(rows, 8, shuffle="block", threads=2) as loader:
        served = np.concatenate([batch["input_ids"].numpy().ravel() for batch in loader])
    assert np.array_equal(np.sort(served), tokens)
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert "torchshards-io\n" not in names


def test_reads_are_chosen_by_the_file_system(tmp_path, monkeypatch, capsys):
    def doctor(mounts):
        (tmp_path / "mounts").write_text(mounts)
        monkeypatch.setattr(file_systems, "_by_device", {})
        main(["doctor", str(folder), "--json"])
        return json.loads(capsys.readouterr().out)[f"reads of {folder}"].partition(":")[0]

    (folder := tmp_path / "two words").mkdir()
    monkeypatch.setattr(file_systems, "_MOUNTS", tmp_path / "mounts")
    root, inner = "/dev/sda / xfs rw 0 0\n", f"mds:/a {tmp_path}/two\\040words lustre rw 0 0\n"
    assert doctor(root) == "hinted, on xfs"
    assert doctor(inner + root) == "explicit, on lustre"
    monkeypatch.setenv("TORCHSHARDS_READS", "unmapped")
    assert doctor(root) == "unmapped, on xfs"
    with pytest.raises(ValueError, match="reads must be"):
        ts.open(folder, reads="mmap")


def test_read_memory_follows_a_cgroups_limit(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    for name, text in {"cgroup": "0::/job", "memory.max": "max", "job/memory.max": "4000"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_CGROUP_MOUNT", tmp_path)
    assert machine.read_memory() == 1000
