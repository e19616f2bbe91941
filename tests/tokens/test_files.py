"""Huge files, many files, and files that change under a running job."""

import os
import resource
from itertools import islice

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards import _C

from support import row_ids, run_python, write_tokens
from support.foreign import write_megatron


def test_counts_and_last_windows_are_exact_past_32_bits(tmp_path):
    sizes = [2**31 + 2048 * 3 + 5, 2**32 + 2048]
    for number, size in enumerate(sizes):
        with (tmp_path / f"{number}.bin").open("wb") as file:
            file.seek(2 * (size - 4096))
            file.write(np.arange(4096, dtype=np.uint16).tobytes())
    corpus = ts.open(tmp_path)
    rows = corpus.windows(2048)
    assert (corpus.num_tokens, len(rows)) == (sum(sizes), 3 * 2**20 + 4)
    assert rows[2**20 + 2].tolist() == list(range(2043, 4091))
    assert corpus.tokens(sum(sizes) - 2).tolist() == [4094, 4095]
    loader = ts.Loader(rows, 1, shuffle=False)
    loader.seek(len(rows) - 1)
    (batch,) = loader
    assert batch["input_ids"][0].tolist() == list(range(2048, 4096))
    assert batch["targets"][0].tolist() == [*range(2049, 4096), -100]
    single = ts.Loader(corpus.windows(1), 1, shuffle=False, fields=["input_ids", "row_ids"])
    single.seek(sum(sizes) - 1)
    assert [[int(value) for value in batch.values()] for batch in single] == [
        [4095, sum(sizes) - 1]
    ]


@pytest.mark.slow
def test_descriptors_and_mappings_stay_bounded_over_many_files(tmp_path):
    for number in range(2000):
        write_tokens(tmp_path / f"{number}.bin", [number + 300] * 8)
    code = """
        import resource, sys, torch, torchshards as ts
        from torchshards import _C
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        _C.set_mapping_budget(100)
        most = seen = 0
        rows = ts.open(sys.argv[1]).windows(4)
        for batch in ts.Loader(rows, 50, fields=["input_ids", "row_ids"], threads=2):
            assert torch.equal(batch["input_ids"][:, 0], batch["row_ids"] // 2 + 300)
            most = max(most, open("/proc/self/maps").read().count(sys.argv[1]))
            seen += 50
        print(seen, most)
    """
    seen, most = map(int, run_python(code, tmp_path).split())
    assert seen == 4000
    assert 90 <= most <= 100 + 3 * 50  # each thread also holds the files of its last step


@pytest.mark.slow
def test_more_files_than_the_kernel_can_map(tmp_path):
    with open("/proc/sys/vm/max_map_count") as limit:
        allowed = int(limit.read())
    assert _C.mapping_budget() <= allowed // 4
    count = min(allowed, 65530) + 500
    for number in range(2):
        write_tokens(tmp_path / f"{number}.bin", [number + 1])
    # Each entry is a file of its own to the reader, and gets its own mapping.
    files = [ts.TokenFile(tmp_path / f"{number}.bin", "uint16", [1]) for number in range(2)]
    listed = ts.Description("listed", [files[number % 2] for number in range(count)])
    rows = ts.open(tmp_path, format=lambda path, hints: listed).windows(1)
    loader = ts.Loader(rows, 1000, fields=["input_ids"], drop_last=False)
    assert sum(int(batch["input_ids"].sum()) for batch in loader) == count + count // 2


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("kept_bytes", [0, 4096, 5001, 39_990, 39_999])
def test_a_file_cut_while_mapped_raises_and_gives_no_wrong_row(tmp_path, kept_bytes, threads):
    path = write_tokens(tmp_path / "cut.bin", range(1, 20_001))
    loader = ts.Loader(
        ts.open(path).windows(10), 4, fields=["input_ids", "row_ids"], threads=threads
    )
    next(iter(loader))
    os.truncate(path, kept_bytes)
    with pytest.raises(ts.DataError, match=r"cut\.bin"):
        for batch in loader:
            assert torch.equal(
                batch["input_ids"], batch["row_ids"][:, None] * 10 + torch.arange(1, 11)
            )


def test_a_failed_step_is_read_again_once_the_file_is_back(tmp_path):
    paths = [write_tokens(tmp_path / f"{n}.bin", range(n * 400, n * 400 + 400)) for n in range(2)]
    loader = ts.Loader(ts.open(paths).windows(4), 2, shuffle=False, fields=["row_ids"])
    paths[1].rename(tmp_path / "away")
    assert row_ids(loader, 50)[-1] == [98, 99]
    for _ in range(2):
        with pytest.raises(ts.DataError, match=r"1\.bin: cannot be read"):
            next(iter(loader))
    (tmp_path / "away").rename(paths[1])
    assert row_ids(loader, 1) == [[100, 101]]


def test_a_file_replaced_before_its_first_read_is_refused_but_a_touched_one_is_not(tmp_path):
    path = write_tokens(tmp_path / "tokens.bin", range(100))
    touched, replaced = ts.open(path), ts.open(path)
    os.utime(path, (1, 1))
    assert touched.tokens(0, 2).tolist() == [0, 1]
    write_tokens(tmp_path / "new", range(1, 101)).rename(path)
    with pytest.raises(ts.DataError, match="content changed"):
        replaced.tokens(0, 2)
    assert touched.tokens(0, 2).tolist() == [0, 1]  # it keeps the file that it mapped


def test_chdir_and_odd_names_change_nothing(tmp_path, monkeypatch):
    name = os.fsdecode(b"caf\xe9 [1].bin")
    write_tokens(tmp_path / name, range(8))
    monkeypatch.chdir(tmp_path)
    corpus, doomed = ts.open(name), ts.open(name)
    monkeypatch.chdir("/")
    assert corpus.windows(np.int16(4))[np.uint64(1)].tolist() == [4, 5, 6, 7]
    (tmp_path / name).unlink()
    with pytest.raises(ts.DataError, match="caf"):
        doomed.tokens()


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.slow
def test_uncached_rows_are_read_ahead_and_nothing_else_is_read(tmp_path, shuffle):
    path = write_tokens(tmp_path / "cold.bin", np.ones(2**25, "u2"))
    rows = ts.open(path).windows(2048)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = resource.getrusage(resource.RUSAGE_SELF)
    with ts.Loader(
        rows, 32, shuffle=shuffle, fields=["input_ids"], threads=1, read_memory=0
    ) as loader:
        assert all(batch["input_ids"].all() for batch in islice(loader, 250))
    after = resource.getrusage(resource.RUSAGE_SELF)
    read, used = (after.ru_inblock - before.ru_inblock) * 512, 250 * 32 * 4096
    if read < used / 2:
        pytest.skip("this file system does not evict, or does not count reads")
    assert read < 1.2 * used
    assert after.ru_majflt - before.ru_majflt < 250 * 32 / 10


def test_a_cut_file_is_read_again_once_it_has_been_restored(tmp_path):
    path = write_tokens(tmp_path / "a.bin", range(9000))
    corpus = ts.open(path)
    corpus.tokens(0, 1)
    os.truncate(path, 10)
    with pytest.raises(ts.DataError, match="shortened"):
        corpus.tokens(0, 1)
    write_tokens(tmp_path / "whole", range(9000)).rename(path)
    assert corpus.tokens(8999).tolist() == [8999]


def test_the_side_files_of_many_files_are_found_by_one_listing(tmp_path, monkeypatch):
    for number in range(20):
        write_tokens(tmp_path / f"{number}.bin", range(100 + number, 200))
    write_megatron(tmp_path / "20", np.arange(70_000, 70_010, dtype="i4"), [10])
    asked, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **more: asked.append(path) or stat(path, **more))
    assert ts.open(tmp_path).tokens()[-1] == 70_009
    monkeypatch.undo()
    assert sum(not os.path.exists(path) for path in set(asked)) < 20
