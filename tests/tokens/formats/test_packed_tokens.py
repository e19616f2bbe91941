import json
import shutil

import pytest
import torch

import torchshards as ts

from support import DATA, no_warnings_shown, sha256_int64, snapshot

FOLDER = DATA / "packed_tokens"
DATASETS = json.loads((FOLDER / "expected.json").read_text())["datasets"]


@pytest.mark.parametrize("expected", DATASETS.values(), ids=DATASETS)
def test_every_view_of_the_fixtures(expected):
    before = snapshot(FOLDER)
    corpus = ts.open(FOLDER / expected["path"])
    assert (corpus.dtype, corpus.num_tokens) == (expected["dtype"], expected["token_count"])
    assert corpus.num_documents == expected.get("document_count")
    for view in expected["views"]:
        with no_warnings_shown():
            rows = corpus.windows(view["sequence_length"])
        assert len(rows) == view["num_blocks"]
        assert (rows[0].tolist(), rows[-1].tolist()) == (view["first_block"], view["last_block"])
        blocks = torch.cat([batch["input_ids"] for batch in ts.Loader(rows, 1, shuffle=False)])
        assert sha256_int64(blocks) == view["blocks_sha256"]
    assert snapshot(FOLDER) == before


@pytest.mark.parametrize("opened", ["single", "single/*", "single/tokens.bin.json"])
def test_a_file_and_its_sidecar_are_one_file(opened):
    assert ts.open(FOLDER / opened).num_tokens == 4467


def test_a_sidecar_can_lie_elsewhere(tmp_path):
    (tmp_path / "data").write_bytes(b"\1\0\1\0")
    sidecar = {"format": "mini-diffusion-lm-packed-tokens-v1", "dtype": "uint32", "token_count": 1}
    (tmp_path / "about.json").write_text(json.dumps(sidecar))
    assert ts.open(tmp_path / "data", metadata=tmp_path / "about.json").tokens().tolist() == [65537]
    with pytest.raises(ts.DataError, match="holds uint32, not uint16"):
        ts.open(tmp_path / "data", metadata=tmp_path / "about.json", dtype="uint16")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("single/tokens.bin.json", {"token_count": 4466}, "4,466 entries"),
        ("single/tokens.bin.json", {"dtype": "int8"}, '"dtype" must be'),
        ("single/tokens.bin.json", {"format": "v2"}, '"format"'),
        ("manifest_uint16/manifest.json", {"token_count": 1}, "add up to 2,510"),
        ("manifest_uint16/manifest.json", {"document_count": -1}, '"document_count" must be'),
        ("manifest_uint16/manifest.json", {"dtype": "uint32"}, "part-00000.bin"),
        ("manifest_uint16/manifest.json", {"shards": []}, "is empty"),
    ],
)
def test_a_description_that_disagrees_with_the_data_is_refused(tmp_path, file, change, message):
    path = shutil.copytree(FOLDER, tmp_path / "copy") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ts.DataError, match=message):
        ts.open(path.parent)
