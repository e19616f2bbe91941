import pickle

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards.records import source as batches

from support import DATA, plain, row_ids
from support.doubles import LateLink, loader_through


def record_of(key):
    generator = np.random.default_rng(key)
    shape = generator.integers(0, 6, 3)
    return {
        "logits": torch.from_numpy(generator.integers(1, 9, shape)).bfloat16(),
        "ids": generator.integers(1, 99, generator.integers(0, 300)),
        "score": key / 2,
        "note": f"é{key}",
    }


@pytest.fixture(params=[[None], ["zstd"], [None, "zstd"]], ids=["plain", "zstd", "mixed"])
def cache(request, tmp_path):
    writers = [ts.RecordCache(tmp_path, compression=kind) for kind in request.param]
    for key in range(41):
        writers[key % len(writers)].put(3 * key, record_of(3 * key))
    return writers[0]


def check_batch(batch, pad=0, length=None):
    records = [record_of(key) for key in batch["keys"][batch["row_ids"] >= 0].tolist()]
    for name, value in (("logits", 0), ("ids", pad)):
        arrays = [torch.as_tensor(record[name]) for record in records]
        shape = np.max([array.shape for array in arrays], 0).tolist()
        shape[0] = length if name == "ids" and length else shape[0]
        expected = torch.full((len(batch["keys"]), *shape), value, dtype=arrays[0].dtype)
        for row, array in enumerate(arrays):
            expected[(row, *map(slice, array.shape))] = array
        assert batch[name].dtype == expected.dtype and torch.equal(batch[name], expected)
        assert batch[f"{name}_lengths"].tolist()[: len(arrays)] == list(map(len, arrays))
    fillers = len(batch["keys"]) - len(records)
    assert batch["score"].tolist() == [record["score"] for record in records] + [0] * fillers
    assert batch["note"] == [record["note"] for record in records] + [None] * fillers


FIELDS = ["logits", "logits_lengths", "ids", "ids_lengths", "score", "note", "keys", "row_ids"]


@pytest.mark.parametrize("threads", [0, 2])
def test_batches_are_padded_in_every_dimension(cache, threads, monkeypatch):
    monkeypatch.setattr(batches, "UNPACKED_BYTES", 5000)  # less than a batch
    rows = cache.rows(pad_values={"ids": -100}, pad_lengths={"ids": 300})
    found = list(ts.Loader(rows, 6, drop_last=False, fields=FIELDS, threads=threads))
    for batch in found:
        check_batch(batch, -100, 300)
    assert sorted(torch.cat([batch["keys"] for batch in found]).tolist()) == [-1, *cache.keys()]
    assert set(next(iter(ts.Loader(cache, 2)))) == set(FIELDS) - {"row_ids"}


@pytest.mark.parametrize("lateness", [0, 50])
def test_the_device_path_gives_the_same_batches_with_one_copy_a_tensor(cache, lateness):
    link = LateLink(lateness)
    with loader_through(link, None, cache, 4, epochs=5, fields=FIELDS) as loader:
        found = list(loader)
    for batch in found:
        check_batch(batch)
    assert len(found) == 50 and len(link.sizes) == 50 * (len(FIELDS) - 1) and not link.overwritten


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [[None]], indirect=True)  # a GPU machine may lack zstd
def test_records_on_a_gpu(cache):
    for batch in ts.Loader(cache, 4, epochs=5, fields=FIELDS, device="cuda"):
        assert batch["logits"].is_cuda
        check_batch({name: v if name == "note" else v.cpu() for name, v in batch.items()})


def test_records_line_up_with_a_token_loader(tmp_path, counting):
    rows, cache = counting(50), ts.RecordCache(tmp_path / "cache")
    for number in range(len(rows)):
        cache.put(number, {"teacher": rows[number] * 2})
    options = {"seed": 5, "epochs": 2, "rank": 1, "world_size": 2}
    tokens = list(ts.Loader(rows, 4, fields=["input_ids", "row_ids"], **options))
    order = torch.cat([batch["row_ids"] for batch in tokens])
    for loader in (ts.Loader(cache, 4, **options), ts.Loader(cache.rows(order), 4, shuffle=False)):
        for ours, theirs in zip(loader, tokens, strict=True):
            assert torch.equal(ours["teacher"], theirs["input_ids"] * 2)


def test_npz_records_go_into_batches():
    cache = ts.RecordCache(DATA / "record_cache/string_field")
    (batch,) = ts.Loader(cache, 3, shuffle=False)
    for row, record in enumerate(cache):
        assert torch.equal(
            batch["input_ids"][row, : batch["input_ids_lengths"][row]], record["input_ids"]
        )
        assert torch.equal(batch["transposed"][row], record["transposed"])
        assert batch["caption"][row] == record["caption"]


def test_a_state_resumes_on_the_same_records_only(cache):
    first = ts.Loader(cache, 4, epochs=None, fields=["row_ids"])
    row_ids(first, 13)
    state, copy = first.state_dict(), pickle.loads(pickle.dumps(first))
    assert plain(next(iter(copy))) == plain(next(iter(first)))
    cache.put(0, record_of(1))
    with pytest.raises(ts.DataError, match="fingerprint"):
        ts.Loader(cache, 4, epochs=None).load_state_dict(state)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({}, "no field 'x'"),
        ({"x": torch.ones(2)}, "another type"),
        ({"x": "ab"}, "another type"),
        ({"x": torch.ones(1, 1).int()}, "dimensions"),
        ({"x": torch.ones(9).int()}, "pad_lengths"),
    ],
)
def test_a_record_that_does_not_fit_is_named(tmp_path, odd, message):
    cache = ts.RecordCache(tmp_path)
    cache.put(1, {"x": torch.ones(2).int()})
    cache.put(2, odd)
    with pytest.raises(ts.DataError, match=f"key 2 .*{message}"):
        list(ts.Loader(cache.rows(pad_lengths={"x": 4}), 2))


def test_bad_arguments_are_refused_at_once(tmp_path, counting):
    cache = ts.RecordCache(tmp_path / "cache")
    cache.put(1, {"x": torch.ones(2, dtype=torch.uint8)})
    for make, message in [
        (lambda: cache.rows([1, 0]), "no record of key 0"),
        (lambda: ts.Loader(cache, 1, fields=["y"]), "The fields are x, keys"),
        (lambda: ts.Loader(cache.rows(pad_values={"x": -1}), 1), "holds uint8"),
        (lambda: ts.Loader(cache.rows(pad_lengths={"y": 1}), 1), "names 'y'"),
        (lambda: ts.Loader(cache, 1, shuffle="block"), "attach"),
        (lambda: ts.Loader(cache, 1, mask_boundaries=True), "only for tokens"),
        (lambda: ts.Mix({"a": cache.rows(), "b": counting(3, 1)}), "not both"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            make()


def test_a_teacher_stays_in_step_with_its_tokens_from_every_checkpoint(tmp_path):
    rows, cache = ts.from_tokens([range(44)]).windows(4), ts.RecordCache(tmp_path)
    for key in range(len(rows)):
        cache.put(key, {"x": rows[key]})

    def pair(size):
        return ts.Loader(rows, size), ts.Loader(cache.rows(range(len(rows))), size)

    loaders = pair(4)
    saved = [[one.state_dict() for one in loaders] for _ in zip(*loaders, strict=True)]
    for states in [*saved, [one.state_dict() for one in loaders]]:
        for one, state in zip(loaders := pair(2), states, strict=True):
            one.load_state_dict(state)
        steps = [step for _ in range(3) for step in zip(*loaders, strict=True)]
        assert len(steps) >= 10 and all(a["input_ids"].equal(b["x"]) for a, b in steps)


def test_a_field_that_torch_cannot_hold_is_not_dropped_in_silence(tmp_path):
    cache = ts.RecordCache(tmp_path)
    cache.put(0, {"x": 1, "days": np.array([3], "datetime64[D]")})
    with pytest.warns(UserWarning, match="leave out days"):
        (batch,) = ts.Loader(cache, 1)
    assert batch["x"].tolist() == [1] and "days" not in batch


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_a_mask_is_not_taken_for_the_keys_0_and_1(tmp_path, make):
    cache = ts.RecordCache(tmp_path)
    for key in range(3):
        cache.put(key, {"x": key})
    for use in (cache.rows, cache.get_many):
        with pytest.raises(TypeError, match="must be an integer"):
            use(make([True, False, True]))
