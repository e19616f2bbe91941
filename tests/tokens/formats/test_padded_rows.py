import json
import shutil

import pytest

import torchshards as ts

from support import DATA, sha256_int64, write_tokens

FOLDER = DATA / "padded_rows"
SPLITS = json.loads((FOLDER / "expected.json").read_text())["splits"]


@pytest.mark.parametrize("suffix", ["", ".meta.json", ".tokens.bin", ".*"])
@pytest.mark.parametrize("prefix", SPLITS)
def test_the_cached_rows_come_back_as_documents(prefix, suffix):
    expected, corpus = SPLITS[prefix], ts.open(f"{FOLDER / prefix}{suffix}")
    assert corpus.document_lengths().tolist() == expected["lens"]
    assert corpus.num_tokens == sum(expected["lens"])
    rows = corpus.padded(expected["seq_len"], prompt_lengths=28, min_completion=8)
    fields = ["input_ids", "lengths", "prompt_lengths"]
    (batch,) = ts.Loader(rows, expected["num_rows"], shuffle=False, fields=fields)
    assert sha256_int64(batch["input_ids"]) == expected["rows_sha256"]
    assert batch["lengths"].tolist() == expected["lens"]
    assert batch["prompt_lengths"].tolist() == expected["prompt_len"]
    (window,) = corpus.windows(corpus.num_tokens)
    assert window.tolist() == batch["input_ids"][batch["input_ids"] != 0].tolist()


def test_a_folder_of_train_and_validation_caches_is_not_merged():
    with pytest.raises(ts.DataError, match="held-out"):
        ts.open(FOLDER)


@pytest.mark.parametrize(
    ("lengths", "message"), [([49] * 12, "row 0 has length 49"), ([5], "12 entries")]
)
def test_lengths_that_disagree_with_the_rows_are_refused(tmp_path, lengths, message):
    prefix = shutil.copytree(FOLDER, tmp_path / "copy") / "real_val_v5_n50_s48_v1024"
    write_tokens(f"{prefix}.lens.bin", lengths)
    with pytest.raises(ts.DataError, match=message):
        ts.open(prefix)
