"""Held-out files that a shell's glob took in, and masks beside ids, are warned of."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import torchshards as ts
from torchshards.cli import main

from support import documents_of, write_jsonl, write_tokens


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (["test-00000.jsonl", "train-00000.jsonl", "validation-00000.jsonl"], 1),
        (["train-00000.jsonl", "train-00001.jsonl"], 0),
        (["emma.txt", "the test.txt", "ulysses.txt"], 0),
    ],
)
def test_prepare_warns_of_splits_that_the_shell_listed(capsys, names, count):
    for name in names:
        write_jsonl(Path(name), [name])
    assert main(["prepare", *names, "-o", "out", "--tokenizer=bytes", "--workers=1", "-q"]) == 0
    assert capsys.readouterr().err.count("held-out") == count


@pytest.mark.parametrize("command", ["info", "verify"])
def test_the_commands_that_open_tokens_do_too(capsys, command):
    for name in ("train.bin", "val.bin"):
        write_tokens(name, range(1000, 1400))
    assert main([command, "train.bin", "val.bin"]) == 0
    assert capsys.readouterr().err.count("held-out data (train.bin, val.bin)") == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("source", ["a.jsonl", "a.parquet", "table"])
@pytest.mark.parametrize(
    ("column", "harmless", "masking", "message"),
    [
        ("labels", [5, 6], [-100, 6], "'labels' column is not applied"),
        ("attention_mask", [1, 1], [1, 0], "padding is read as tokens"),
    ],
)
def test_a_mask_beside_the_ids_is_warned_of(source, column, harmless, masking, message):
    def prepare(values):
        row = {"input_ids": [5, 6], column: values, "completion_mask": None}
        table = pa.Table.from_pylist([row])
        pa.parquet.write_table(table, "a.parquet")
        Path("a.jsonl").write_text(json.dumps(row))
        inputs = table if source == "table" else source
        return documents_of(ts.prepare(inputs, "out", None, text_field="input_ids", workers=1))

    assert prepare(harmless) == [[5, 6]]
    with pytest.warns(UserWarning, match=message):
        assert prepare(masking) == [[5, 6]]
