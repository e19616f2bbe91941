"""Files that are read with pread() give the same results, and refusals, as mapped ones."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import torchshards as ts

from support import plain, sample_texts, write_jsonl, write_tokens
from support.foreign import (
    FIXTURES,
    HINTS,
    READABLE,
    check_against_fixture,
    expected_of,
    write_megatron,
)


@pytest.fixture
def open_explicitly(monkeypatch):
    def open_corpus(*arguments, opener=ts.open, **options):
        with monkeypatch.context() as patch:
            patch.setenv("TORCHSHARDS_READS", "unmapped")
            return opener(*arguments, **options)

    return open_corpus


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", READABLE)
def test_every_format_gives_its_tokens_and_documents(name, open_explicitly, tmp_path):
    path, hints = FIXTURES / name / expected_of(name)["open"], HINTS.get(name, {})
    check_against_fixture(open_explicitly(path, cache_dir=tmp_path, **hints), name)


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("kind", ["windows", "padded", "packed"])
def test_batches_equal_those_of_mapped_files(kind, threads, open_explicitly, tmp_path):
    lengths = np.random.default_rng(0).integers(1, 60, 1000)
    write_megatron(tmp_path / "a", np.arange(lengths.sum(), dtype="i4"), lengths)

    def batches(corpus):
        fields = ["input_ids", "targets", "position_ids"]
        loader = ts.Loader(getattr(corpus, kind)(32), 16, fields=fields, threads=threads)
        return [plain(batch) for batch in loader]

    corpus = open_explicitly(tmp_path / "a")
    explicit = batches(corpus)
    assert explicit and not is_mapped(tmp_path)
    corpus = ts.open(tmp_path / "a")
    assert explicit == batches(corpus)
    assert is_mapped(tmp_path)


def test_series_give_their_values(open_explicitly, tmp_path):
    ts.write_series(tmp_path, (np.arange(n, n + 8) for n in range(12)), rows_per_file=4)
    series = open_explicitly(tmp_path, opener=ts.open_series)
    assert [series[n]["values"][0].tolist() for n in range(12)] == [
        list(range(n, n + 8)) for n in range(12)
    ]
    assert not is_mapped(tmp_path)


def test_a_changed_file_is_refused_but_a_touched_one_is_not(open_explicitly, tmp_path):
    path = write_tokens(tmp_path / "tokens.bin", range(100))
    corpus = open_explicitly(path)
    os.utime(path, (1, 1))
    assert torch.equal(corpus.tokens(), torch.arange(100))
    write_tokens(path, range(1, 101))
    with pytest.raises(ts.DataError, match="content changed"):
        corpus.tokens(0, 2)
    os.truncate(path, 50)
    with pytest.raises(ts.DataError, match=r"had 200 bytes.*has 50 now"):
        corpus.tokens(90, 92)
    write_tokens(path, range(100))
    assert corpus.tokens(90, 92).tolist() == [90, 91]


def test_a_zeroed_page_is_refused(open_explicitly, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", sample_texts(200))
    ts.prepare(text, tmp_path / "corpus", "bytes")
    (shard,) = (tmp_path / "corpus").glob("*.bin")
    with shard.open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    with pytest.raises(ts.DataError, match="run of zeros"):
        list(ts.Loader(open_explicitly(tmp_path / "corpus").windows(64), 4, drop_last=False))
