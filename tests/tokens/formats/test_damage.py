"""Damaged files give a DataError or rows that are in the files: no crash, hang or other error."""

import json
import os
import random
import shutil

import pytest

import torchshards as ts
from torchshards.tokens.formats import base

from support import no_warnings_shown
from support.damage import damage
from support.foreign import FIXTURES, HINTS, READABLE, expected_of

ROUNDS = int(os.environ.get("TORCHSHARDS_FUZZ_ROUNDS", 25))


def read_everything(path, hints):
    corpus = ts.open(path, **hints)
    tokens = corpus.tokens().tolist()
    size = sum(file.stat().st_size for file in corpus.files)
    assert len(tokens) <= size or "zstd" in str(path)
    rows = corpus.windows(16, across_files=True)
    fields = ["input_ids", "row_ids", *["position_ids"] * (corpus.num_documents is not None)]
    for batch in ts.Loader(rows, 64, drop_last=False, shuffle="block", fields=fields, threads=0):
        for row, ids in zip(batch["row_ids"].tolist(), batch["input_ids"].tolist(), strict=True):
            assert row == -1 or ids == tokens[16 * row : 16 * row + 16]
    if corpus.num_documents is not None:
        assert corpus.document_lengths().sum() == corpus.packed(32).num_tokens == len(tokens)
    return tokens


@pytest.mark.parametrize("name", READABLE)
def test_damage_is_refused_or_harmless(name, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    (folder / "expected.json").unlink()
    path, hints = folder / expected_of(name)["open"], HINTS.get(name, {})
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    generator, refusals = random.Random(name), 0
    with no_warnings_shown():
        original = read_everything(path, hints)
        for number in range(ROUNDS):
            monkeypatch.setattr(base, "INDEX_BYTES_TO_CHECK", number % 2 << 24)
            with damage(file := generator.choice(files), generator) as what:
                try:
                    tokens = read_everything(path, hints)
                except ts.DataError as error:
                    assert str(folder) in str(error), what
                    refusals += 1
                    continue
            # An index may move documents' ends, but it never changes a token.
            if file.suffix in (".idx", ".index", ".metadata", ".gz"):
                assert tokens == original, what
    assert refusals


@pytest.mark.parametrize("name", [name for name in READABLE if "nanogpt" not in name])
def test_a_file_cut_anywhere_is_refused(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    path, hints = folder / expected_of(name)["open"], HINTS.get(name, {})
    file = ts.open(path, **hints).files[-1]
    whole = file.read_bytes()
    for kept in (len(whole) - 1, len(whole) - 8, len(whole) // 3 // 4 * 4, 12):
        file.write_bytes(whole[:kept])
        with pytest.raises(ts.DataError, match=str(folder)):
            ts.open(path, **hints).tokens()


@pytest.mark.parametrize("name", ["../outside.mds", "/etc/hostname", "a/../../b", "\ud800"])
def test_a_manifest_cannot_lead_outside_its_folder(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "mds_ndarray_int32/data", tmp_path / "data")
    shutil.copy(folder / "shard.00000.mds", tmp_path / "outside.mds")
    index = json.loads((folder / "index.json").read_text())
    index["shards"][0]["raw_data"]["basename"] = name
    (folder / "index.json").write_text(json.dumps(index))
    with pytest.raises(ts.DataError, match=r"outside its folder|must be a string"):
        ts.open(folder)
