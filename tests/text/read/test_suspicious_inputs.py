"""Inputs and options that would give other text than the user expects are warned of or refused."""

import csv
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import torchshards as ts
from torchshards.cli import main

from support import documents_of, texts_of, write_jsonl, write_tokens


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


def test_a_stream_warns_of_text_in_another_encoding():
    Path("a.txt").write_bytes(b"caf\xe9 au lait")
    with pytest.warns(UserWarning, match="cp1252") as caught:
        list(ts.stream("a.txt", "bytes", 4, epochs=3))
    assert len(caught) == 1


def test_the_number_that_turns_quoting_off_in_pandas_does_so_here():
    Path("a.tsv").write_text('id\ttext\n1\t"Run\n2\tit was 5"\n')
    corpus = ts.prepare("a.tsv", "out", "bytes", quoting=csv.QUOTE_NONE)
    assert texts_of(corpus) == ['"Run', 'it was 5"']


@pytest.mark.parametrize("name", ["bos", "eos", "special_tokens", "quoting", "append", "force"])
def test_the_word_false_is_not_taken_for_true(name):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        ts.prepare(iter(["a"]), "out", "bytes", **{name: "false"})


def test_a_filter_that_ids_escape_is_warned_of():
    with pytest.warns(UserWarning, match="do not apply"):
        ts.prepare(iter([[1, 2, 3]]), "out", "bytes", filter=str.isupper, workers=1)


@pytest.mark.parametrize("given", ["in", "in.tar"])
def test_data_that_is_named_like_a_licence_is_not_skipped_in_silence(given):
    Path("in").mkdir()
    for name in ("code", "license"):
        write_jsonl(Path(f"in/{name}.jsonl"), [name])
    with tarfile.open("in.tar", "w") as archive:
        archive.add("in")
    with pytest.warns(UserWarning, match=r"license\.jsonl: is not read"):
        assert texts_of(ts.prepare(given, "out", "bytes", workers=1)) == ["code"]
