"""Inputs and situations that break loaders, where no test of a single feature meets them."""

import json
from itertools import islice

import numpy as np
import pytest

import torchshards as ts
from torchshards.cli import main

from support import plain, row_ids, texts_of, write_jsonl, write_tokens


def test_the_command_line_names_a_malformed_line_or_skips_and_counts_it(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": \n{"text": "b"}\n')
    command = ["prepare", f"{tmp_path}/a.jsonl", "-o", f"{tmp_path}/out", "--tokenizer", "bytes"]
    assert main(command) == 1
    assert "a.jsonl, line 2" in capsys.readouterr().err
    assert main([*command, "--on-error", "skip"]) == 0
    corpus = ts.open(tmp_path / "out")
    assert texts_of(corpus) == ["a", "b"] and corpus.summary["skipped_malformed"] == 1


def test_a_tokenizer_file_edited_in_place_rebuilds(tmp_path):
    source, path = write_jsonl(tmp_path / "a.jsonl", ["a b"]), tmp_path / "tokenizer.json"
    for vocab in ({"?": 0, "a": 1, "b": 2}, {"?": 0, "a": 2, "b": 1}):
        model = {"type": "WordLevel", "unk_token": "?", "vocab": vocab}
        definition = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}}
        path.write_text(json.dumps(definition | {"model": model}))
        corpus = ts.prepare(source, tmp_path / "out", path, eos_id=0)
        assert corpus.tokens().tolist() == [vocab["a"], vocab["b"], 0]


def test_one_file_feeds_eight_ranks_until_it_is_less_than_a_step(counting):
    rows = counting(16)
    options = {"world_size": 8, "fields": ["row_ids"]}
    fed = np.array([row_ids(ts.Loader(rows, 1, rank=rank, **options)) for rank in range(8)])
    assert fed.shape == (8, 2, 1) and sorted(fed.flat) == list(range(16))
    for rank in range(8):
        with pytest.raises(ts.DataError, match=r"needs 24 rows.*there are 16"):
            ts.Loader(rows, 3, rank=rank, **options)


def test_numpy_integers_serve_as_seeds_and_sizes(counting):
    rows = counting(40)

    def run(integer):
        options = {"seed": 7, "epochs": 2, "rank": 1, "world_size": 2, "threads": 1}
        options = {name: integer(value) for name, value in options.items()}
        loader = ts.Loader(rows, integer(4), **options)
        sampler = ts.BatchSampler(*map(integer, (40, 4, 7, 100)))
        batches = [plain(batch) for batch in loader]
        return batches, json.dumps(loader.state_dict()), list(islice(sampler, 40))

    expected = run(int)
    assert len(expected[0]) == 10
    for integer in (np.int8, np.uint8, np.int64, np.uint64):
        assert run(integer) == expected


def test_a_loader_reads_a_relative_folder_after_chdir(tmp_path, monkeypatch):
    for place, first in [("here", 0), ("there", 50)]:
        (tmp_path / place / "data").mkdir(parents=True)
        write_tokens(tmp_path / place / "data/a.bin", range(first, first + 4))
    monkeypatch.chdir(tmp_path / "here")
    loader = ts.Loader(ts.open("data").windows(4), 1)
    monkeypatch.chdir(tmp_path / "there")
    assert [batch["input_ids"].tolist() for batch in loader] == [[[0, 1, 2, 3]]]
