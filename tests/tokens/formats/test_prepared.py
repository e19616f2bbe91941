import hashlib
import json
import os

import numpy as np
import pytest

import torchshards as ts
from torchshards.tokens.formats import prepared

from support import sample_texts, snapshot


@pytest.fixture
def folder(tmp_path):
    ts.prepare(iter(sample_texts(3000, words=3)), tmp_path / "out", "bytes", dtype="uint32")
    return tmp_path / "out"


def change_index(folder, position, change):
    (path,) = folder.glob("*.ends")
    ends = np.fromfile(path, "<i8")
    ends[position] += change
    ends.tofile(path)


def test_reading_changes_nothing_and_shards_say_their_own_width(folder):
    before = snapshot(folder)
    assert len(list(ts.Loader(ts.open(folder).packed(64), 8))) > 0
    assert ts.open(folder / "*.bin").tokens().equal(ts.open(folder / "manifest.json").tokens())
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("position", "change"), [(-1, 1), (-1, -1), (5, 1), (5, 1000), (5, -(2**62))]
)
def test_an_index_that_disagrees_with_its_data_is_refused_at_open(folder, position, change):
    change_index(folder, position, change)
    with pytest.raises(ts.DataError, match=r"\.ends: the index disagrees"):
        ts.open(folder)


@pytest.mark.parametrize("change", [1000, -(2**62)])
def test_an_index_too_large_to_check_at_open_is_checked_as_it_is_used(folder, monkeypatch, change):
    monkeypatch.setattr(prepared, "INDEX_BYTES_TO_CHECK", 0)
    change_index(folder, 5, change)
    corpus = ts.open(folder)
    uses = [
        lambda: corpus.packed(64),
        lambda: corpus.document(6),
        lambda: list(ts.Loader(corpus.windows(64), 1, mask_boundaries=True)),
    ]
    for use in uses:
        with pytest.raises(ts.DataError, match=r"\.ends"):
            use()


@pytest.mark.parametrize("suffix", ["bin", "ends"])
def test_a_cut_or_missing_file_is_refused_at_open(folder, suffix):
    (path,) = folder.glob(f"*.{suffix}")
    os.truncate(path, 16)
    with pytest.raises(ts.DataError, match=f"{path.name}: has 16 bytes"):
        ts.open(folder)
    path.unlink()
    with pytest.raises(ts.DataError, match=f"{path.name}: cannot be read"):
        ts.open(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "Upgrade"),
        ('"shard-', '"../out/shard-', "outside its folder"),
        ("}", "", "not valid JSON"),
    ],
)
def test_a_bad_manifest_is_refused(folder, old, new, message):
    (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace(old, new))
    with pytest.raises(ts.DataError, match=message):
        ts.open(folder)


def test_no_wrong_type_in_the_manifest_escapes_as_another_error(folder):
    path = folder / "manifest.json"
    manifest, refused = json.loads(path.read_text()), 0
    for owner in (
        manifest,
        manifest["tokenizer"],
        manifest["shards"][0],
        manifest["shards"][0]["ends"],
    ):
        for key, original in list(owner.items()):
            for owner[key] in (None, -1, "x", [1], {}, 2**70):
                path.write_text(json.dumps(manifest))
                try:
                    assert ts.open(folder).num_documents == 3000
                except ts.DataError:
                    refused += 1
            owner[key] = original
    assert refused > 80


def test_what_the_user_says_must_agree_with_the_files(folder):
    with pytest.raises(ts.DataError, match="conflicting values of eos_id"):
        ts.open(folder, eos_id=0)


@pytest.mark.parametrize(("old", "new"), [(b"ARROW1", b"ARROW2"), (b"score", b"other")])
def test_kept_fields_that_cannot_be_read_are_refused_despite_their_checksum(tmp_path, old, new):
    ts.prepare(iter([{"text": "a", "score": 1}]), tmp_path, "bytes", keep=["score"])
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    path = tmp_path / (entry := manifest["shards"][0]["metadata"])["path"]
    path.write_bytes(path.read_bytes().replace(old, new))
    entry["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ts.DataError, match=f"{path.name}: its column 'score' cannot be read"):
        ts.open(tmp_path).column("score")
