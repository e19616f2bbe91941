import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import torchshards as ts

from support import documents_of, write_tokens


def test_rows_are_an_ordinary_dataset(counting):
    rows = counting(3)
    assert isinstance(rows, Dataset) and rows[0].dtype == torch.int64
    assert [row.tolist() for row in rows] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert rows[-1].tolist() == rows[torch.tensor(2)].tolist() == [8, 9, 10, 11]
    for outside in (3, -4):
        with pytest.raises(IndexError):
            rows[outside]
    with pytest.raises(TypeError):
        rows[1.0]


def test_unused_tokens_are_warned_of_above_one_percent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ts.from_tokens([range(1000)]).windows(99)
    with pytest.warns(UserWarning, match=r"20 tokens \(2.0%\)") as caught:
        ts.from_tokens([range(1000)]).windows(98)
    assert caught[0].filename == __file__


def test_having_no_rows_is_an_error_with_a_way_out(tmp_path):
    corpus = ts.open([write_tokens(tmp_path / f"{n}.bin", range(6)) for n in range(2)])
    with pytest.raises(ts.DataError, match="across_files=True"):
        corpus.windows(12)
    assert len(corpus.windows(12, across_files=True)) == 1
    with pytest.raises(ts.DataError, match="min_length"):
        ts.from_tokens([[1, 2]]).padded(4, min_length=3)
    with pytest.raises(ts.DataError, match="no tokens"):
        ts.from_tokens([]).packed(4)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_a_dataloader_with_workers_gives_the_same_batches(tmp_path, method, workers):
    path = write_tokens(tmp_path / "tokens.bin", np.random.default_rng(0).integers(0, 20, 5000))
    train, validation = ts.open(path, eos_id=0).split(0.3)
    rows = train.windows(8) + validation.packed(8) + train.head(20).padded(8, overflow="split")
    batches = iter(ts.Loader(train.windows(8), 4, epochs=None))
    next(batches)  # its threads are running at the fork
    found = DataLoader(rows, 16, num_workers=workers, multiprocessing_context=method)
    assert torch.equal(torch.cat(list(found)), torch.stack([rows[i] for i in range(len(rows))]))


def test_a_cut_file_raises_in_a_dataloader_worker_too(tmp_path):
    rows = ts.open(write_tokens(tmp_path / "cut.bin", range(20_000))).windows(10)
    assert rows[0][1] == 1
    os.truncate(tmp_path / "cut.bin", 0)
    with pytest.raises(ts.DataError, match=r"cut\.bin"):
        list(DataLoader(rows, 4, num_workers=1, multiprocessing_context="fork"))


def test_the_pickle_does_not_grow_with_the_data(tmp_path):
    sizes = []
    for name, files, tokens in [("small", 1, 100), ("large", 50, 10_000)]:
        (tmp_path / name).mkdir()
        for number in range(files):
            write_tokens(tmp_path / name / f"{number}.bin", np.arange(tokens) % 10)
        rows = ts.open(tmp_path / name / "*.bin", eos_id=9).split(0.5)[0].packed(20)
        sizes.append(len(pickle.dumps(rows)))
    assert sizes[1] <= sizes[0] + 8


def test_a_flag_may_be_any_truth_value_but_not_text_that_says_false():
    corpus = ts.from_tokens([range(8)])
    calls = {
        "across_files": lambda flag: corpus.windows(2, across_files=flag),
        "mask_prompt": lambda flag: corpus.padded(8, prompt_lengths=2, mask_prompt=flag),
        "drop_last": lambda flag: ts.Loader(corpus.windows(2), 3, drop_last=flag),
    }
    for name, call in calls.items():
        sizes = [len(call(flag)) for flag in (False, 0, None, np.False_, True, 1, np.True_)]
        assert sizes == [sizes[0]] * 4 + [sizes[-1]] * 3
        with pytest.raises(TypeError, match=f"{name} must be True or False"):
            call("false")


def test_a_pickle_refuses_data_that_has_changed(tmp_path):
    saved = pickle.dumps(ts.open(write_tokens(tmp_path / "a.bin", range(8))).windows(4))
    write_tokens(tmp_path / "a.bin", range(1, 9))
    with pytest.raises(ts.DataError, match="changed"):
        pickle.loads(saved)


@pytest.mark.parametrize(("length", "count", "mean"), [(64, 140_000, 12), (9000, 1500, 3000)])
def test_packing_loses_nothing_and_splits_only_long_documents(length, count, mean):
    lengths = np.random.default_rng(0).geometric(1 / mean, count)
    documents = np.split(np.arange(lengths.sum()), np.cumsum(lengths)[:-1])
    rows = ts.from_tokens(documents).packed(length, pad_id=-1)
    tokens = torch.stack(rows.__getitems__(range(len(rows)))).numpy()
    row_of = np.full(lengths.sum(), -1)
    row_of[tokens[tokens >= 0]] = np.nonzero(tokens >= 0)[0]
    assert (tokens >= 0).sum() == lengths.sum() and row_of.min() == 0
    assert all(len(np.unique(row_of[d])) == -(-len(d) // length) for d in documents)
    assert rows.fill == (tokens >= 0).mean() > 0.99


def test_prompt_lengths_cover_their_range_change_each_epoch_and_leave_something_to_predict():
    rows = ts.from_tokens([range(20)] * 500 + [range(3)]).padded(20, prompt_lengths=(4, 8))
    first, second = (
        b["prompt_lengths"]
        for b in ts.Loader(rows, 501, shuffle=False, epochs=2, fields=["prompt_lengths"])
    )
    assert set(first[:-1].tolist()) == {4, 5, 6, 7, 8} and first[-1] == 2
    assert 0.1 < (first == second).float().mean() < 0.3


def test_a_split_is_a_seeded_partition_that_keeps_the_order():
    documents = [[number] * (1 + number % 3) for number in range(200)]
    corpus = ts.from_tokens(documents)
    train, validation = map(documents_of, corpus.split(0.1))
    assert len(validation) == 20 and sorted(train + validation) == documents
    assert train == sorted(train) and validation == sorted(validation)
    assert (
        validation == documents_of(corpus.split(20)[1]) != documents_of(corpus.split(20, seed=1)[1])
    )
    assert all(document in documents_of(corpus.split(50)[1]) for document in validation)
    assert documents_of(corpus.split(0.1)[0].head(7)) == train[:7]
    assert corpus.head(10**6).num_documents == 200
    for bad in (0, 200, 1.0, -0.1):
        with pytest.raises(ValueError):
            corpus.split(bad)


@pytest.mark.parametrize(
    "bad",
    [
        {"length": 0},
        {"overflow": "drop"},
        {"prompt_lengths": (5, 2)},
        {"mask_prompt": True},
        {"trim_to_multiple": 0},
    ],
)
def test_bad_padding_options_are_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ts.from_tokens([[1]]).padded(**{"length": 4} | bad)
