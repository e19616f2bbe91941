"""Damage that leaves a file's size, and its index's order, as they were."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest

import torchshards as ts
from torchshards.cli import main
from torchshards.tokens import verify
from torchshards.tokens.formats import prepared
from torchshards.tokens.view import view_of

from support import sample_texts, write_tokens
from support.damage import drop_block_checksums


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many") / "corpus"
    texts = (f"{number} " * 2500 for number in range(100, 500))
    with mock.patch("os.fsync"):  # it would take most of the time
        assert len(ts.prepare(texts, folder, "bytes", shard_size=10_001, workers=1).files) == 400
    return folder


@pytest.fixture
def many_shards(original, tmp_path):
    return shutil.copytree(original, tmp_path / "corpus", copy_function=os.link)


def zero(path, start, stop):
    """Replaces the file, as a copying tool does."""
    tokens = np.fromfile(path, "<u2")
    tokens[start:stop] = 0
    path.unlink()
    tokens.tofile(path)


@pytest.mark.slow
def test_a_zeroed_shard_is_refused_whichever_of_its_zeros_are_read(many_shards):
    path = ts.open(many_shards).files[123]
    zero(path, 2100, 8000)  # Its first and last blocks would be refused at first use.
    corpus, first = ts.open(many_shards), 123 * 10_001
    for start, stop in [(0, 10_001), (2000, 2101), (7999, 8100), (5000, 5001), (-500, 2500)]:
        with pytest.raises(ts.DataError, match=f"{path.name}: has a run of zeros"):
            corpus.tokens(first + start, first + stop)
    assert corpus.tokens(0, first).min() > 0


@pytest.mark.parametrize("kind", ["windows", "padded", "packed"])
@pytest.mark.parametrize("replaced", ["before opening", "in mid-run"])
def test_a_loader_serves_none_of_a_zeroed_shards_zeros(many_shards, kind, replaced):
    """The zeros lie between the blocks that the fingerprint samples."""
    corpus = ts.open(many_shards)
    path = corpus.files[399]

    def damage():
        zero(path, 2048, 4096)
        zero(path, 6144, 8192)

    if replaced == "before opening":
        damage()
        corpus = ts.open(many_shards)
    rows = getattr(corpus, kind)(2500)
    with ts.Loader(rows, 4, shuffle=False) as loader:
        next(iter(loader))
        if replaced == "in mid-run":
            damage()
        with pytest.raises(ts.DataError, match=path.name):
            for batch in loader:
                assert batch["input_ids"].min() > 0


@pytest.mark.parametrize("count", [27, 28, 31, 32, 33, 60, 700_000])
def test_zeros_that_were_prepared_are_served(tmp_path, count):
    """These sizes end on each side of SHA-256's blocks and padding."""
    ids = [5, *[0] * (count - 2), 6]
    corpus = ts.prepare(iter([ids]), tmp_path / "out", None, dtype="uint16", workers=1)
    assert corpus.tokens().tolist() == ids
    assert next(iter(ts.Loader(corpus.windows(count), 1)))["input_ids"].tolist() == [ids]


@pytest.mark.parametrize("use", ["packed", "padded", "document_lengths"])
def test_a_flipped_bit_in_an_index_too_large_to_check_at_open(tmp_path, monkeypatch, use):
    monkeypatch.setattr(prepared, "INDEX_BYTES_TO_CHECK", 0)
    monkeypatch.setattr("torchshards.tokens.shards._ENDS_AT_ONCE", 100)
    texts = iter(sample_texts(900))
    ts.prepare(texts, tmp_path, "bytes", shard_size=40_000, workers=1)

    def read():
        return getattr(ts.open(tmp_path).head(800), use)(*[64][: use.startswith("pa")])

    assert len(read())
    path = sorted(tmp_path.glob("*.ends"))[1]
    ends = np.fromfile(path, "<u8")
    ends[150] ^= 1
    ends.tofile(path)
    with pytest.raises(ts.DataError, match=f"{path.name}: the block at byte 0 does not match"):
        read()
    drop_block_checksums(tmp_path)
    with pytest.raises(ts.DataError, match=f"{path.name}: its checksum is not the manifest's"):
        read()


@pytest.mark.parametrize("kind", ["packed", "padded"])
def test_a_state_notices_a_flipped_bit_in_an_index_that_has_no_checksum(tmp_path, kind):
    ends = np.arange(1, 300_001, dtype="<u8") * 4
    write_tokens(tmp_path / "a.ds", np.ones(ends[-1]))

    def loader():
        ends.tofile(tmp_path / "a.ds.index")
        return ts.Loader(getattr(ts.open(tmp_path), kind)(70), 2)

    state = loader().state_dict()
    loader().load_state_dict(state)
    ends[600] ^= 1  # between two of the blocks that the fingerprint samples
    with pytest.raises(ts.DataError, match="the hash of the documents' lengths was"):
        loader().load_state_dict(state)


def faults_in(path):
    return verify.find_faults(view_of(ts.open(path)), None, lambda count: None)


def test_the_zeros_of_an_interrupted_writer_are_reported(tmp_path, capsys):
    path = write_tokens(tmp_path / "train.bin", [*range(1, 1001), *[0] * 9000])
    assert main(["verify", str(path)]) == 1
    at_open, fault = capsys.readouterr().err.splitlines()
    assert "warning" in at_open and "ends in a long run of zeros" in at_open
    assert "90% of its tokens are zeros, 9,000 of them in a row from token 1,000" in fault


@pytest.mark.parametrize("at_a_time", [999, 50_000, 1 << 22])
def test_a_hole_is_reported_wherever_the_reads_end(tmp_path, monkeypatch, at_a_time):
    monkeypatch.setattr(verify, "_AT_A_TIME", at_a_time)
    tokens = np.arange(500_000) % 49 + 1
    tokens[::7] = 0
    assert not faults_in(write_tokens(tmp_path / "a.bin", tokens))
    tokens[50_000:100_000] = 0
    (fault,) = faults_in(write_tokens(tmp_path / "a.bin", tokens))
    assert "50,000 of them in a row from token 50,000" in fault


def test_rows_padded_with_zeros_are_not_damage(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 2048, (50, 1))
    np.save(tmp_path / "a.npy", (np.arange(2048) < lengths).astype("u2"))
    assert not faults_in(tmp_path / "a.npy")
