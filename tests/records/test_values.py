"""Lists as values, `put_many`, and padding along any dimension."""

import numpy as np
import pytest
import torch

import torchshards as ts

from support import plain
from support.arrays import new_npz_cache


@pytest.mark.parametrize(
    "value",
    [
        [],
        [[], []],
        [1, -(2**63)],
        [2**63],
        [0.1, 2],
        [True],
        [[1, 2], [3, 4]],
        ["a", "", "你好"],
        [1j],
    ],
    ids=repr,
)
def test_a_list_comes_back_equal(tmp_path, value):
    cache = ts.RecordCache(tmp_path, num_shards=1)
    cache.put(0, {"x": value, "y": [np.float32(0.5), float("inf")]})
    assert cache.get(0) == {"x": value, "y": [0.5, float("inf")]}


@pytest.mark.parametrize(
    "value",
    [
        [[1], [2, 3]],
        [1, "a"],
        [None],
        [torch.ones(2)],
        ["a\0"],
        [2**53 + 1, 0.5],
        [2**64],
        [-1, 2**63 + 1],
    ],
    ids=repr,
)
def test_a_list_that_would_change_is_refused_and_nothing_is_stored(tmp_path, value):
    cache = ts.RecordCache(tmp_path, num_shards=1)
    with pytest.raises((TypeError, ValueError), match="field 'x'"):
        cache.put_many([0, 1], [{"x": [1]}, {"x": value}])
    assert not len(cache)


def test_put_many_splits_a_batch(tmp_path):
    cache, values = ts.RecordCache(tmp_path), torch.randn(3, 2, 4, requires_grad=True)
    batch = {"x": values.mT, "y": np.arange(3), "name": ["a", "b", "c"]}
    cache.put_many(torch.tensor([5, -1, 9]), batch)
    assert cache.keys() == [-1, 5, 9]
    assert plain(cache.get(-1)) == {"x": values[1].T.tolist(), "y": 1, "name": "b"}


def test_any_dimension_can_be_padded(tmp_path):
    cache = ts.RecordCache(tmp_path)
    stored = [torch.randn(1, length, width) for length, width in [(3, 2), (5, 1), (0, 2)]]
    cache.put_many(range(3), {"h": stored})

    def batch_with(sizes):
        rows = cache.rows(pad_lengths={"h": sizes}, pad_values={"h": -1})
        fields = ["h", "h_lengths", "h_shapes"]
        return next(iter(ts.Loader(rows, 4, shuffle=False, drop_last=False, fields=fields)))

    batch, expected = batch_with((None, 8, None)), torch.full((4, 1, 8, 2), -1.0)
    for row, values in enumerate(stored):
        expected[row, :, : values.shape[1], : values.shape[2]] = values
    assert torch.equal(batch["h"], expected) and batch["h_lengths"].tolist() == [3, 5, 0, 0]
    assert batch["h_shapes"].tolist() == [[1, 3, 2], [1, 5, 1], [1, 0, 2], [0, 0, 0]]
    with pytest.warns(UserWarning, match=r"For the second, give \(None, 8, None\)"):
        assert batch_with(8)["h"].shape == (4, 8, 5, 2)
    with pytest.raises(ts.DataError, match="key 1 has 5 entries in 'h', along dimension 1"):
        batch_with([None, 4, 2])
    with pytest.raises(ValueError, match="for each dimension"):
        batch_with((None, 8))


@pytest.mark.parametrize("is_npz", [False, True])
def test_a_string_that_is_not_unicode_is_refused(tmp_path, is_npz):
    cache = ts.RecordCache(new_npz_cache(tmp_path) if is_npz else tmp_path)
    cache.put(0, {"x": np.array([0x110000], "<u4").view("<U1")})
    with pytest.raises(ts.DataError, match=r"key 0.*not Unicode"):
        cache.get(0)
