import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import torchshards as ts

from support import DATA, reference, row_ids

VECTORS = json.loads((DATA / "packed_tokens/expected.json").read_text())["sampler"]


def epochs(size, count, seed=0):
    return list(islice(ts.BatchSampler(size, size, seed), count))


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: f"size{case['size']}")
def test_affine_order_matches_the_published_vectors(case):
    sampler = ts.BatchSampler(
        case["size"], case["batch_size"], case["seed"], case["start_batch"], shuffle="affine"
    )
    assert list(islice(sampler, len(case["batches"]))) == case["batches"]


@pytest.mark.parametrize("size", sorted({2**k + d for k in range(1, 15) for d in (-1, 0, 1)}))
def test_each_epoch_is_a_permutation(size):
    for epoch in epochs(size, 3):
        assert sorted(epoch) == list(range(size))


@given(st.integers(1, 2**64 - 1), st.integers(-(2**70), 2**70), st.integers(0, 2**70))
def test_shuffle_matches_the_reference(size, seed, start):
    epoch, batch = divmod(start, -(-size // 5))
    positions = range(5 * batch, min(size, 5 * batch + 5))
    expected = [reference.shuffled_row(size, seed, epoch % 2**64, p) for p in positions]
    assert next(iter(ts.BatchSampler(size, 5, seed, start))) == expected


def test_all_orders_of_a_tiny_set_are_equally_likely():
    counts = np.array(list(Counter(map(tuple, epochs(5, 24_000))).values()))
    assert len(counts) == 120
    assert ((counts - 200) ** 2 / 200).sum() / 119 < 1.4


def test_neighbouring_rows_are_uncorrelated():
    lag_one = [abs(np.corrcoef(order[:-1], order[1:])[0, 1]) for order in epochs(100_000, 20)]
    assert np.mean(lag_one) < 0.005  # a random order gives 0.0025, and an affine one 0.39


def test_seed_and_epoch_are_not_interchangeable():
    assert epochs(100, 2, seed=0)[1] != epochs(100, 1, seed=1)[0]


@pytest.mark.parametrize("shuffle", [True, False, "affine"])
def test_a_sampler_in_a_dataloader_gives_the_loaders_rows(counting, shuffle):
    rows = counting(23)
    sampler = ts.BatchSampler(np.int64(23), np.int32(4), np.uint8(5), shuffle=shuffle)
    found = [
        (batch[:, 0] // 4).tolist() for batch in islice(DataLoader(rows, batch_sampler=sampler), 12)
    ]
    loader = ts.Loader(
        rows, 4, seed=5, shuffle=shuffle, epochs=2, drop_last=False, fields=["row_ids"]
    )
    assert found == [[row for row in batch if row >= 0] for batch in row_ids(loader)]
    assert (found[0] == [0, 1, 2, 3]) == (shuffle is False)


@pytest.mark.parametrize(
    ("bad", "name"),
    [
        ({"size": 0}, "size"),
        ({"batch_size": 0}, "batch_size"),
        ({"start_batch": -1}, "start_batch"),
        ({"shuffle": "yes"}, "shuffle"),
        ({"seed": 1.5}, "seed"),
    ],
)
def test_bad_arguments_are_refused_by_name(bad, name):
    with pytest.raises((ValueError, TypeError), match=name):
        ts.BatchSampler(**{"size": 5, "batch_size": 2} | bad)
