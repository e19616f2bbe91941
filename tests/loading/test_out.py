"""`out=` for records and series. That for tokens is tested with their fields."""

from functools import partial

import numpy as np
import pytest
import torch

import torchshards as ts

from support.doubles import LateLink, loader_through


@pytest.fixture(params=["host", "double", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The device that `out` must be on, and what makes a loader for it."""
    if request.param == "double":
        return "cpu", partial(loader_through, LateLink(20), None)
    device = "cuda" if request.param == "cuda" else "cpu"
    return device, partial(ts.Loader, device=device)


@pytest.fixture
def cache(tmp_path):
    """Record k has k + 1 copies of k."""
    cache = ts.RecordCache(tmp_path)
    for key in range(8):
        cache.put(key, {"logits": torch.full((key + 1,), key).bfloat16(), "note": str(key)})
    return cache


def test_records_overwrite_out(place, cache):
    device, make_loader = place
    out = {"logits": torch.empty(2, 8, dtype=torch.bfloat16, device=device)}
    rows, keys = cache.rows(pad_values={"logits": -1}, pad_lengths={"logits": 8}), []
    for batch in make_loader(rows, 2, out=out):
        assert batch["logits"] is out["logits"]
        expected = [[key] * (key + 1) + [-1] * (7 - key) for key in batch["keys"].tolist()]
        assert out["logits"].tolist() == expected
        keys += batch["note"]
    assert sorted(keys) == list("01234567")


def test_records_of_another_shape_are_refused_and_not_broadcast(place, cache):
    device, make_loader = place
    out = {"logits": torch.zeros(1, 2, dtype=torch.bfloat16, device=device)}
    loader = make_loader(cache, 1, shuffle=False, out=out)
    with pytest.raises(ValueError, match=r"shape \(1, 2\).*needs \(1, 1\).*pad_lengths="):
        next(iter(loader))
    assert loader.step == 0


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("note", torch.empty(2), "list of strings"),
        ("logits", torch.empty(2, 8), r"bfloat16 tensor of shape \(2, ...\)"),
        ("keys", torch.empty(3, dtype=torch.int64), r"int64 tensor of shape \(2, ...\)"),
        ("row_ids", torch.empty(2, dtype=torch.int64), "not in fields"),
    ],
)
def test_a_tensor_that_can_never_fit_is_refused_at_once(cache, name, tensor, message):
    with pytest.raises(ValueError, match=message):
        ts.Loader(cache, 2, out={name: tensor})


@pytest.mark.parametrize("place", ["host", "double"], indirect=True)  # GPU machines lack pyarrow
def test_series_overwrite_out(place, tmp_path):
    _, make_loader = place
    arrays = [np.arange(n, dtype=np.float32) + 10 * n for n in range(1, 7)]
    ts.write_series(tmp_path, arrays)
    out = {"values": torch.empty(3, 2, 6), "lengths": torch.empty(3, dtype=torch.int64)}
    rows = ts.open_series(tmp_path).padded(6, channels=2)
    for step, batch in enumerate(make_loader(rows, 3, shuffle=False, out=out)):
        assert all(batch[name] is tensor for name, tensor in out.items())
        expected = np.full((3, 2, 6), np.nan, np.float32)
        for row, array in enumerate(arrays[3 * step :][:3]):
            expected[row, 0, : len(array)] = array
        np.testing.assert_array_equal(out["values"], expected)
        assert out["lengths"].tolist() == [3 * step + n for n in (1, 2, 3)]
    assert step == 1
    with pytest.raises(ValueError, match="channels="):
        next(iter(make_loader(ts.open_series(tmp_path).padded(6), 3, out=out)))


@pytest.mark.filterwarnings("error")
def test_one_tensor_is_refused_and_shared_memory_is_warned_of():
    rows, memory = ts.from_tokens([range(64)]).windows(4), torch.empty(5, 4, dtype=torch.int64)
    with pytest.raises(TypeError, match="by field"):
        ts.Loader(rows, 2, out=memory[:2])
    with pytest.warns(UserWarning, match=r"out\['targets'\] and out\['input_ids'\] share memory"):
        ts.Loader(rows, 2, out={"input_ids": memory[1:3], "targets": memory[:2]})
    ts.Loader(rows, 2, out={"input_ids": memory[2:4], "targets": memory[:2]})
