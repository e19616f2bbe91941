import json
import os
import sys
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import torchshards as ts
from torchshards.text.prepare import plan

from support import documents_of, sample_texts, snapshot, texts_of, write_jsonl

TEXTS = sample_texts(50)


class Lengths:
    """A user's tokenizer: each word's length, as a NumPy array."""

    vocab_size, bos_id, eos_id = 70001, 70000, 1

    def encode(self, text):
        return np.array([len(word) for word in text.split()], np.int8)


def test_the_files_are_plain_and_the_shards_hold_whole_documents(tmp_path):
    corpus = ts.prepare(
        write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "out", "bytes", shard_size=150
    )
    manifest, found = json.loads((tmp_path / "out/manifest.json").read_text()), []
    for shard in manifest["shards"]:
        tokens = np.memmap(tmp_path / "out" / shard["tokens"]["path"], manifest["dtype"], "r")
        ends = np.fromfile(tmp_path / "out" / shard["ends"]["path"], "<i8")
        assert len(tokens) <= 150 or len(ends) == 1
        found += [part.tolist() for part in np.split(tokens, ends[:-1])]
    assert found == [[*text.encode(), 256] for text in TEXTS] == documents_of(corpus)
    assert (corpus.dtype, corpus.eos_id, corpus.vocab_size) == ("uint16", 256, 257)


def test_markers_go_around_numpy_ids_and_the_width_follows_the_vocabulary(tmp_path):
    corpus = ts.prepare(iter(["aa bbb c"]), tmp_path / "out", Lengths(), bos=True)
    assert documents_of(corpus) == [[70000, 2, 3, 1, 1]] and corpus.dtype == "uint32"
    assert corpus.padded(3)[0].tolist() == [70000, 2, 1]
    assert documents_of(ts.prepare(iter(["aa"]), tmp_path / "out", Lengths(), eos=False)) == [[2]]
    with pytest.raises(ts.DataError, match="do not fit uint16"):
        ts.prepare(iter(["aa"]), tmp_path / "out", Lengths(), dtype="uint16")


def test_a_tokenizer_that_outruns_its_own_vocab_size_is_caught(tmp_path):
    small = Lengths()
    small.vocab_size, small.bos_id = 3, None
    with pytest.raises(ts.DataError, match="id 5"):
        ts.prepare(iter(["abcde"]), tmp_path / "out", small)


def test_ids_are_taken_as_they_are(tmp_path):
    documents = [[70000, 1], np.array([2, 3]), {"text": [4]}]
    corpus = ts.prepare(documents, tmp_path / "out", None, eos_id=1)
    assert documents_of(corpus) == [[70000, 1], [2, 3], [4]] and corpus.eos_id == 1
    assert documents_of(ts.prepare([[7], "a"], tmp_path / "out", "bytes")) == [[7], [97, 256]]
    for options, message in [
        ({"tokenizer": None, "dtype": "uint16"}, "does not fit"),
        ({"tokenizer": "bytes"}, "vocab_size of 257"),
    ]:
        with pytest.raises(ts.DataError, match=f"item 1: .*{message}"):
            ts.prepare(documents, tmp_path / "out", **options)


def test_cleaning_is_opt_in_and_everything_skipped_is_counted(tmp_path):
    texts = [" keep \n me ", "no", "drop this", None, "four", {"text": 1.5}, "bad \ud800 one"]
    options = {
        "collapse_whitespace": True,
        "min_characters": 3,
        "min_tokens": 6,
        "on_error": "skip",
    }
    with pytest.warns(UserWarning, match="invalid Unicode"):
        corpus = ts.prepare(
            iter(texts),
            tmp_path / "out",
            "bytes",
            filter=lambda text: "drop" not in text,
            **options,
        )
    assert texts_of(corpus) == ["keep me", "bad \ufffd one"]
    assert corpus.summary == {
        "skipped_empty": 1,
        "skipped_short": 2,
        "skipped_filtered": 1,
        "skipped_malformed": 1,
        "repaired": 1,
        "ignored_files": 0,
    }
    assert texts_of(ts.prepare(iter(texts[:2]), tmp_path / "out", "bytes")) == texts[:2]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_limit_counts_kept_documents_and_looks_no_further(tmp_path, workers):
    path = write_jsonl(tmp_path / "a.jsonl", ["", "a", "", "b", "", "c" * 10**6])
    path.write_text(path.read_text() + "not JSON\n")
    corpus = ts.prepare(path, tmp_path / "out", "bytes", max_documents=2, workers=workers)
    assert texts_of(corpus) == ["a", "b"] and corpus.summary["skipped_empty"] == 2
    endless = (f"{number}" * 50 for number in count())
    corpus = ts.prepare(
        endless,
        tmp_path / "out",
        "bytes",
        max_documents=9,
        filter=lambda text: text[:3] == "700",
        workers=workers,
    )
    assert [text[:4] for text in texts_of(corpus)] == ["7007", *map(str, range(7000, 7008))]


def test_folders_and_globs_are_read_in_natural_order_and_skip_what_is_not_data(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("10.txt", "9.txt", "sub/1.txt", "README.md", "picture.png", ".hidden.txt"):
        (tmp_path / name).write_text(name)
    for _ in range(2):  # the second run must not read the first one's output
        corpus = ts.prepare(tmp_path, tmp_path / "out", "bytes")
        assert texts_of(corpus) == ["9.txt", "10.txt", "sub/1.txt"]
        assert corpus.summary["ignored_files"] == 2
    assert texts_of(ts.prepare(f"{tmp_path}/**/1*.txt", tmp_path / "out", "bytes")) == [
        "10.txt",
        "sub/1.txt",
    ]
    assert texts_of(ts.prepare(tmp_path.glob("[0-9]*.txt"), tmp_path / "out", "bytes")) == [
        "9.txt",
        "10.txt",
    ]


@pytest.mark.parametrize("path", ["missing.jsonl", "owner/dataset", "*.jsonl"])
def test_a_mistyped_path_is_named_and_creates_nothing(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.DataError, match="no such file") as caught:
        ts.prepare([path], "out", "bytes")
    assert path in str(caught.value) and not os.listdir()


@pytest.mark.slow
def test_hugging_face_datasets_in_memory_streamed_saved_and_by_name(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    dataset = datasets.Dataset.from_dict({"text": TEXTS, "id": range(50)})
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "repository/train.parquet")
    named = f"dataset:{tmp_path}/repository:train"
    for source in (dataset, dataset.to_iterable_dataset(3), tmp_path / "saved", named):
        assert texts_of(ts.prepare(source, tmp_path / "out", "bytes")) == TEXTS
    assert texts_of(ts.prepare(dataset.select([3, 1]), tmp_path / "out", "bytes")) == [
        TEXTS[3],
        TEXTS[1],
    ]
    with pytest.raises(TypeError, match="mapping of train"):
        ts.prepare(datasets.DatasetDict(train=dataset), tmp_path / "out", "bytes")


@pytest.fixture(scope="module")
def many_lines():
    return [text.replace("\n", "") for text in sample_texts(9000, words=150)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.parquet"])
def test_one_file_is_shared_out_and_the_bytes_do_not_depend_on_the_workers(
    tmp_path, monkeypatch, many_lines, name
):
    monkeypatch.setattr(plan, "_SMALLEST_TASK", 1)
    texts, path = many_lines, tmp_path / name
    if name == "a.parquet":
        pa.parquet.write_table(
            pa.table({"text": texts}), path, row_group_size=500, compression="none"
        )
    elif name == "a.txt":
        path.write_bytes("\r\n".join(texts).encode("utf-8-sig"))
    else:
        write_jsonl(path, texts)
    for workers in (1, 3):
        corpus = ts.prepare(
            path,
            tmp_path / str(workers),
            "bytes",
            split="line",
            shard_size=100_000,
            workers=workers,
        )
        assert texts_of(corpus) == texts
    assert snapshot(tmp_path / "1", hidden=False) == snapshot(tmp_path / "3", hidden=False)
    assert len(json.loads((tmp_path / "1/manifest.json").read_text())["tasks"]) > 1


def test_line_numbers_hold_in_later_parts_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_TASK", 1)
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS * 3)
    path.write_text(path.read_text() + "\n{")
    with pytest.raises(ts.DataError, match="line 152:"):
        ts.prepare(path, tmp_path / "out", "bytes", shard_size=300)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.wet").write_bytes(b"WARC/1.0\r\nWARC-Type: conversion\r\n")
    for name in [name for name in sys.modules if name.startswith("warcio.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "warcio", None)
    with pytest.raises(ImportError, match=r"torchshards\[warc\]"):
        ts.prepare(tmp_path / "a.wet", tmp_path / "out", "bytes")


@pytest.mark.parametrize(
    "bad",
    [
        {"split": "word"},
        {"textfield": "x"},
        {"shard_size": 0},
        {"engine": "spark"},
        {"encoding": "nope"},
        {"workers": 0},
    ],
)
def test_bad_options_are_refused_by_name(tmp_path, bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        ts.prepare(iter(TEXTS), tmp_path / "out", "bytes", **bad)


def test_from_texts_equals_prepare(tmp_path):
    in_memory = ts.from_texts([*TEXTS, ""], "bytes", bos=True)
    on_disk = ts.prepare(iter([*TEXTS, ""]), tmp_path / "out", "bytes", bos=True)
    assert documents_of(in_memory) == documents_of(on_disk)
    assert (in_memory.eos_id, in_memory.summary["skipped_empty"]) == (256, 1)
    with pytest.raises(TypeError, match="list of texts"):
        ts.from_texts("one text", "bytes")


def test_tables_in_memory_give_their_column_and_unordered_inputs_are_refused(tmp_path):
    table = pa.table({"id": [1, 2], "text": ["a", "b"]})
    for source in (table, table.to_pandas(), table["text"]):
        assert texts_of(ts.prepare(source, tmp_path / "out", "bytes")) == ["a", "b"]
        assert texts_of(ts.from_texts(source, "bytes")) == ["a", "b"]
    for unordered in ({"a", "b"}, {"text": ["a"]}):
        with pytest.raises(TypeError, match="got a"):
            ts.from_texts(unordered, "bytes")
