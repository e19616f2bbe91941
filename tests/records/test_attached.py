"""Records beside tokens: filling a cache, and one Loader for both."""

import json
import pickle
import shutil
from itertools import islice

import numpy as np
import pytest
import torch

import torchshards as ts

from support import DATA, plain, torchrun, write_tokens


def teach(batch):
    return {"logits": batch["input_ids"][..., None].float() * torch.tensor([1.0, -2.0])}


def assert_taught(batch):
    assert torch.equal(
        batch["logits"].cpu(), teach({"input_ids": batch["input_ids"].cpu()})["logits"]
    )


def windows_of(path, first, count, length=4):
    return ts.open(write_tokens(path, range(first, first + count * length))).windows(length)


@pytest.fixture
def rows(tmp_path):
    return windows_of(tmp_path / "a.bin", 0, 37)


@pytest.fixture
def cache(rows, tmp_path):
    return ts.fill_cache(tmp_path / "cache", rows, teach, 5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shuffle", [True, "block"])
def test_batches_are_those_of_the_tokens_with_their_records(rows, cache, shuffle, device):
    options = {"batch_size": {0: 2, 40: 6}, "shuffle": shuffle, "epochs": 2, "drop_last": False}
    options |= {"fields": ["input_ids", "targets", "row_ids", "step_targets"], "accumulation": 2}
    attached = ts.Loader(pickle.loads(pickle.dumps(rows.attach(cache))), device=device, **options)
    for batch, alone in zip(attached, ts.Loader(rows, **options), strict=True):
        assert_taught(batch)  # Filler rows have zeros for both.
        del batch["logits"]
        assert plain(batch) == plain(alone)


def test_records_stay_with_their_rows_when_a_source_is_dropped_at_a_resume(tmp_path):
    sources = {}
    for number, name in enumerate("abc"):
        rows = windows_of(tmp_path / f"{name}.bin", 1000 * number, 20 + number)
        sources[name] = rows.attach(ts.fill_cache(tmp_path / name, rows, teach))
    first = ts.Loader(ts.Mix(sources, stages={64: [1, 2, 3]}), 4, epochs=None)
    before = list(islice(first, 7))
    second = ts.Loader(ts.Mix({name: sources[name] for name in "cb"}), 6, epochs=None)
    second.load_state_dict(first.state_dict())
    for batch in [*before, *islice(second, 40)]:
        assert_taught(batch)
    row = ts.Mix(sources)[5]
    assert_taught(row)


def test_a_run_can_gain_records_and_exclude_documents(tmp_path):
    rows = ts.from_tokens([range(1, 2 + n % 7) for n in range(30)]).padded(8, pad_id=0)
    first = ts.Loader(rows, 3)
    next(iter(first))
    second = ts.Loader(rows.attach(ts.fill_cache(tmp_path, rows, teach)), 3, assign="cost")
    second.load_state_dict(first.state_dict())
    for loader in (first, second):
        loader.exclude(range(10))
    for alone, batch in zip(first, second, strict=True):
        assert torch.equal(alone["input_ids"], batch["input_ids"]) and "logits" in batch


def test_fields_choose_among_tokens_and_records(rows, tmp_path):
    cache = ts.RecordCache(tmp_path / "by hand")
    cache.put_many(range(37), [{"x": [n] * (n % 3), "note": str(n)} for n in range(37)])

    def first_batch(fields):
        return plain(next(iter(ts.Loader(rows.attach(cache), 3, shuffle=False, fields=fields))))

    assert list(first_batch(None)) == ["input_ids", "targets", "x", "note"]
    assert first_batch(["row_ids"]) == {
        "row_ids": [0, 1, 2],
        "x": [[0, 0], [1, 0], [2, 2]],
        "note": ["0", "1", "2"],
    }
    assert first_batch(["row_ids", "x_lengths"]) == {"row_ids": [0, 1, 2], "x_lengths": [0, 1, 2]}
    with pytest.raises(ValueError, match=r"unknown field 'y'.*note"):
        first_batch(["y"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_out_takes_records_too(rows, cache, device):
    out = {"logits": torch.zeros(2, 4, 2), "input_ids": torch.zeros(2, 4, dtype=torch.int64)}
    out = {name: tensor.to(device) for name, tensor in out.items()}
    for _ in ts.Loader(rows.attach(cache), 2, out=out, device=device):
        assert_taught(out)
    assert out["logits"].any()


def test_a_missing_record_names_its_row(rows, tmp_path):
    cache = ts.RecordCache(tmp_path / "holes")
    cache.put_many([*range(-2, 11), *range(12, 36), 40], {"x": torch.zeros(38)})
    with pytest.raises(ts.DataError, match=r"no record for row 11 of .*a.bin.*2 lack one"):
        rows.attach(cache)
    cache.put(11, {"x": torch.zeros(())})
    with pytest.raises(ts.DataError, match="no record for row 36"):
        rows.attach(cache)
    cache.put(36, {"x": torch.zeros(())})
    with pytest.warns(UserWarning, match="has 3 records whose keys are not among"):
        rows.attach(cache)


def test_a_clashing_name_is_refused_until_it_is_renamed(rows, cache, tmp_path):
    labels = ts.fill_cache(tmp_path / "labels", rows, lambda batch: {"labels": batch["row_ids"]})
    with pytest.raises(
        ValueError, match=r"'labels' clashes.*rename=\{'labels': 'teacher_labels'\}"
    ):
        rows.attach(labels)
    with pytest.raises(ValueError, match="'logits' clashes"):
        rows.attach(cache).attach(cache)
    with pytest.raises(ValueError, match="rename names 'other'"):
        rows.attach(cache, rename={"other": "x"})
    both = rows.attach(cache).attach(labels, rename={"labels": "number"})
    for batch in ts.Loader(both, 4, fields=["input_ids", "row_ids"]):
        assert_taught(batch)
        assert torch.equal(batch["number"], batch["row_ids"])
    assert list(both[3]) == ["input_ids", "logits", "number"]


def test_a_stored_field_wins_over_the_lengths_of_another_caches(rows, cache, tmp_path):
    own = ts.fill_cache(tmp_path / "own", rows, lambda batch: {"logits_lengths": batch["row_ids"]})
    (batch,) = ts.Loader(rows.attach(cache).attach(own), 37, fields=["row_ids", "logits_lengths"])
    assert torch.equal(batch["logits_lengths"], batch["row_ids"])


def test_other_rows_are_refused(rows, cache, tmp_path):
    copy = cache.convert(tmp_path / "copy")
    others = [windows_of(tmp_path / "b.bin", 1, 37), rows.corpus.windows(2)]
    for other, each in zip(others, (cache, copy), strict=True):
        with pytest.raises(ts.DataError, match="was filled from other rows"):
            other.attach(each)
        with pytest.raises(ts.DataError, match="was filled from other rows"):
            ts.fill_cache(each, other, teach)
    ts.open(shutil.copy(tmp_path / "a.bin", tmp_path / "moved.bin")).windows(4).attach(cache)

    by_hand = ts.RecordCache(tmp_path / "by hand")
    by_hand.put_many(range(37), {"x": list(range(37))})
    for write in (lambda: ts.fill_cache(by_hand, rows, teach), lambda: by_hand.convert(copy.path)):
        with pytest.raises(ts.DataError, match="may be of other rows"):
            write()
    with pytest.raises(ValueError, match="is attached to both 'a' and 'b'"):
        ts.Mix({"a": rows.attach(by_hand), "b": others[0].attach(by_hand)})
    with pytest.raises(ValueError, match="'a' has none"):
        ts.Mix({"a": rows, "b": rows.attach(cache)})


def test_rows_that_change_each_epoch_are_refused(cache, tmp_path):
    corpus = ts.from_tokens([range(8)] * 20)
    for rows in (
        corpus.windows(4, shuffle_documents=True),
        corpus.padded(8, prompt_lengths=(1, 4)),
    ):
        with pytest.raises(ValueError, match="change each epoch"):
            rows.attach(cache)
        with pytest.raises(ValueError, match="change each epoch"):
            ts.fill_cache(tmp_path / "new", rows, teach)
    assert not (tmp_path / "new").exists()


def test_filling_resumes_on_other_ranks_and_writes_each_row_once(rows, cache, tmp_path):
    asked = []

    def failing(batch):
        assert not torch.is_grad_enabled()
        asked.append(batch["row_ids"].tolist())
        if len(asked) == 3:
            raise KeyboardInterrupt
        return teach(batch)

    folder = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        ts.fill_cache(folder, rows, failing, 4, rank=1, world_size=2)
    assert ts.RecordCache(folder).keys() == [4, 5, 6, 7, 12, 13, 14, 15]
    for rank in (2, 0, 1, 0):
        filled = ts.fill_cache(folder, rows, failing, 3, rank=rank, world_size=3)
    assert [12, 13, 14] not in asked and [36, -1, -1] in asked and len(asked) == 3 + 12
    assert filled.keys() == list(range(37))
    assert sum(path.stat().st_size for path in folder.glob("*.index")) == 37 * 32
    assert list(map(plain, filled)) == list(map(plain, cache))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.zeros(5, 2), "Name the field"),
        (None, "not a NoneType"),
        ({"model": "large"}, "'model' needs an entry for each of 5"),
        ({"x": torch.zeros(4, 5)}, r"has the shape \[4, 5\]"),
        ([{"x": 1}], "1 records for 5 keys"),
    ],
)
def test_a_result_that_is_not_one_record_a_row_is_refused(rows, tmp_path, result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.fill_cache(tmp_path / "new", rows, lambda batch: result, 5)
    assert not len(ts.RecordCache(tmp_path / "new"))


JOB = """
import glob, sys, torch, torch.distributed as dist, torchshards as ts
dist.init_process_group("gloo")
rows = ts.open(f"{sys.argv[1]}/a.bin").windows(4)

def sharded_teacher(batch):
    dist.all_reduce(torch.zeros(1))
    return {"first": batch["input_ids"][:, 0]}

if dist.get_rank() == 0:  # As if rank 1 had been lost early.
    alone = lambda batch: {"first": batch["input_ids"][:, 0]}
    ts.fill_cache(f"{sys.argv[1]}/a", rows, alone, 4, rank=0, world_size=2)
dist.barrier()
rows.attach(ts.fill_cache(f"{sys.argv[1]}/a", rows, sharded_teacher, 4))
partners = dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
rows.attach(ts.fill_cache(f"{sys.argv[1]}/b", rows, sharded_teacher, 4, group=partners))

files = sorted(glob.glob(f"{sys.argv[1]}/series/*.arrow"))
assert len(ts.open_series(files[: 3 - dist.get_rank()], growing=True)) == 2
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.torchrun
def test_ranks_fill_in_step_and_agree_on_a_growing_folder(rows, tmp_path):
    ts.write_series(tmp_path / "series", np.zeros((3, 5)), rows_per_file=1)
    (tmp_path / "job.py").write_text(JOB)
    result = torchrun(2, tmp_path / "job.py", tmp_path)
    assert result.returncode == 0, result.stderr
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert [int(record["first"]) for record in ts.RecordCache(folder)] == list(range(0, 148, 4))
        assert sum(path.stat().st_size for path in folder.glob("*.index")) == 37 * 32


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_tokens_and_records_are_read_from_object_storage(http, compression):
    rows = windows_of(http.root / "a.bin", 0, 40, 64)
    local = ts.RecordCache(http.root / "cache", num_shards=3, compression=compression)
    ts.fill_cache(local, rows, teach)
    remote = pickle.loads(pickle.dumps(ts.RecordCache(f"{http.url}/cache")))
    assert remote.get(40) is None and len(remote) == 40
    assert list(map(plain, remote.get_many([7, 3]))) == list(map(plain, local.get_many([7, 3])))
    attached = pickle.loads(pickle.dumps(ts.open(f"{http.url}/a.bin").windows(64).attach(remote)))
    assert list(map(plain, ts.Loader(attached, 8))) == list(
        map(plain, ts.Loader(rows.attach(local), 8))
    )
    with pytest.raises(ts.DataError, match="was filled from other rows"):
        rows.corpus.windows(32).attach(remote)
    with pytest.raises(ValueError, match="can only be read"):
        remote.put(1, {})
    with pytest.raises(ts.DataError, match="holds no record cache"):
        ts.RecordCache(f"{http.url}/other")


def test_damage_in_object_storage_is_an_error(http):
    ts.RecordCache(http.root / "cache", num_shards=1).put_many([0, 1], {"x": torch.ones(2, 99)})
    data = http.root / "cache/records-00000.data"
    data.write_bytes(data.read_bytes()[:-9].replace(b"\x80\x3f", b"\x80\x40", 1))
    cache = ts.RecordCache(f"{http.url}/cache")
    for key, cause in enumerate(["fails its checksum", "lies outside the file"]):
        with pytest.raises(ts.DataError, match=f"key {key}.*{cause}"):
            cache.get(key)


def test_a_frozen_filled_cache_keeps_its_rows_and_lists():
    cache = ts.RecordCache(DATA / "frozen/filled-cache-v1", readonly=True)
    assert json.loads((cache.path / "rows.json").read_text())["version"] == 1
    corpus = ts.from_tokens([range(1, 4), range(4, 9)])
    assert plain(corpus.padded(4).attach(cache)[1]) == {
        "input_ids": [4, 5, 6, 7],
        "ids": [4, 5, 6, 7],
        "words": ["a", "é"],
    }
    with pytest.raises(ts.DataError, match="keep_eos"):
        corpus.padded(4, keep_eos=False).attach(cache)
