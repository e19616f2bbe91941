import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import torchshards as ts
from torchshards import _C
from torchshards.cli import main
from torchshards.records import layout

from support import DATA, snapshot, wait_until
from support.damage import damage

FIXTURES = DATA / "record_cache"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())["caches"]
FORK = multiprocessing.get_context("fork")
DTYPES = {
    d
    for d in vars(torch).values()
    if isinstance(d, torch.dtype) and "qint" not in str(d) and "quint" not in str(d)
}


def record_of(key):
    return {"x": torch.from_numpy(np.arange(key % 7 * 50) + key), "name": f"key {key}"}


def same(found, expected):
    def plain(record):
        return {
            name: (type(v), v.tolist() if hasattr(v, "tolist") else v) for name, v in record.items()
        }

    return plain(found) == plain(expected)


def new_npz(folder, num_shards=2):
    folder.mkdir()
    (folder / "shards.meta.json").write_text(json.dumps({"version": 1, "num_shards": num_shards}))
    return folder


@pytest.fixture(params=["own", "npz"])
def folder(request, tmp_path):
    return tmp_path / "cache" if request.param == "own" else new_npz(tmp_path / "cache")


def in_processes(work, count):
    processes = [FORK.Process(target=work, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * count


def check_fixture(cache, name):
    expected = EXPECTED[name]
    assert (cache.keys(), len(cache)) == (expected["keys"], len(expected["keys"]))
    assert cache.get_many(expected["absent_keys"]) == [None] * len(expected["absent_keys"])
    for key, fields in expected["records"].items():
        record = cache.get(int(key))
        assert record.keys() == fields.keys()
        for field, stated in fields.items():
            if stated["dtype"] == "str":
                assert [record[field]] == stated["values"]
                continue
            array = record[field].numpy()
            assert [array.dtype.name, list(array.shape), array.flatten().tolist()] == [
                stated[fact] for fact in ("dtype", "shape", "values")
            ]


@pytest.mark.parametrize("name", EXPECTED)
def test_npz_caches_open_unchanged_and_convert(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    cache = ts.RecordCache(folder, num_shards=EXPECTED[name]["num_shards"])
    check_fixture(cache, name)
    check_fixture(cache.convert(tmp_path / "new", compression="zstd"), name)
    assert main(["verify", str(folder)]) == 0
    assert snapshot(folder) == snapshot(FIXTURES / name)


@pytest.mark.parametrize("name", EXPECTED)
def test_appending_keeps_an_npz_cache_right_for_its_own_readers(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    for path in folder.glob("data-00000.idx*"):  # an unfinished write
        path.write_bytes(path.read_bytes() + b"12\t3")
    cache, keys = ts.RecordCache(folder), [10**12, -1000, 1001, 10**12 + 12, -1001, 1001]
    for key in keys:
        cache.put(key, {"file": torch.tensor([key]), "allow_pickle": "yes"})
    assert ts.RecordCache(folder).keys() == sorted({*keys, *EXPECTED[name]["keys"]})
    for key in keys:  # as the format's notes say to read it
        stem = f"{folder}/data-{key % cache.num_shards:05}"
        rows = np.fromfile(f"{stem}.idx.bin", "<i8").reshape(-1, 3)
        assert (np.diff(rows[:, 0]) > 0).all()
        found, offset, size = rows[rows[:, 0].searchsorted(key)]
        assert [found, offset, size] in np.loadtxt(f"{stem}.idx", np.int64, ndmin=2).tolist()
        np.fromfile(f"{stem}.bin", "u1", size, offset=offset).tofile(tmp_path / "one.npz")
        assert np.load(tmp_path / "one.npz")["file"].tolist() == [key]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_torch_type_is_bit_exact(tmp_path, compression):
    bits = torch.arange(1024).to(torch.uint8)
    record = {
        str(dtype): (bits % 2 if dtype == torch.bool else bits).view(dtype) for dtype in DTYPES
    }
    record["extremes"] = torch.tensor([1e5, 1e-10], dtype=torch.bfloat16)
    cache = ts.RecordCache(tmp_path, compression=compression)
    cache.put(0, record)
    for name, found in ts.RecordCache(tmp_path).get(0).items():
        assert (found.dtype, found.shape) == (record[name].dtype, record[name].shape)
        assert torch.equal(found.view(torch.uint8), record[name].view(torch.uint8))
        assert found.data_ptr() % 64 == 0
    stored = sum(map(len, snapshot(tmp_path).values()))
    assert stored < 10_000 if compression else stored > 1024 * len(DTYPES)


def test_everything_comes_back_as_what_it_was(tmp_path):
    matrix = torch.arange(12.0, requires_grad=True).view(3, 4)
    record = {
        "file": 1,
        "allow_pickle": True,
        "": -2.5,
        "a/b.npy": 1j,
        "ü\ud800": "naïve\0\udc80",
        "b": b"\0",
        "0-d": torch.tensor(3),
        "empty": torch.zeros(0, 3),
        "no text": "",
        "one": matrix[0, 1:2],
        "transposed": matrix.T,
        "strided": matrix[:, 1],
        "expanded": torch.ones(1).expand(5),
        "conjugate": torch.tensor([1j]).conj(),
        "array": np.ones((2, 3), ">i2").T,
        "np": np.float32(2),
        "words": np.array(["a", "bc"]),
        "days": np.array([3], "datetime64[D]"),
        "0-d array": np.array(4),
    }
    cache = ts.RecordCache(tmp_path)
    cache.put(-(2**63), record)
    cache.put(np.int64(2**63 - 1), {})
    assert same(cache.get(-(2**63)), record) and cache.get(2**63 - 1) == {}
    cache.get(-(2**63))["transposed"].zero_()  # it is the caller's own
    assert same(cache[0], record) and cache[0]["empty"].shape == (0, 3)


@pytest.mark.parametrize(
    "record",
    [
        *({"x": bad} for bad in (None, (1,), {}, 2**63, np.array([None]), np.zeros(1, "i4,i4"))),
        {"x": torch.eye(2).to_sparse()},
        {1: 1},
        [1],
    ],
)
def test_what_cannot_be_stored_is_refused_by_put(folder, record):
    cache = ts.RecordCache(folder)
    with pytest.raises((TypeError, ValueError)):
        cache.put(1, record)
    assert len(cache) == 0


def test_an_npz_cache_refuses_what_it_would_change_and_never_unpickles(tmp_path):
    cache = ts.RecordCache(new_npz(tmp_path / "cache", 1))
    for value in (torch.ones(1, dtype=torch.bfloat16), "a\0"):
        with pytest.raises(TypeError, match="convert"):
            cache.put(0, {"x": value})
    np.savez(tmp_path / "one.npz", x=np.array([print], object))
    size = len(data := (tmp_path / "one.npz").read_bytes())
    (cache.path / "data-00000.bin").write_bytes(data)
    (cache.path / "data-00000.idx").write_text(f"5\t0\t{size}\n")
    with pytest.raises(ts.DataError, match=r"key 5.* pickled Python objects"):
        cache.get(5)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), max_size=40), st.booleans())
def test_it_behaves_as_a_dict_for_writers_and_open_readers(tmp_path_factory, steps, is_npz):
    folder = tmp_path_factory.mktemp("model") / "cache"
    caches, model = (
        [ts.RecordCache(new_npz(folder) if is_npz else folder), ts.RecordCache(folder)],
        {},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_MOST_RECENT", 2)
        for number, (key, which) in enumerate(steps):
            assert (key in caches[which]) == (key in model)
            model[key] = {"x": torch.tensor([number])}
            caches[which].put(key, model[key])
            assert same(caches[not which].get(key), model[key])
    for cache in caches:
        assert (cache.keys(), len(cache)) == (sorted(model), len(model))
        assert all(
            same(record, model[key]) for key, record in zip(sorted(model), cache, strict=True)
        )


def test_mistakes_are_named(tmp_path):
    ts.RecordCache(tmp_path / "a", num_shards=4).put(1, {"x": 1})
    for folder in (tmp_path / "a", FIXTURES / "compressed"):
        with pytest.raises(ts.DataError, match="has 4 shards, not 8"):
            ts.RecordCache(folder, num_shards=8)
        with pytest.raises(ValueError, match="readonly"):
            ts.RecordCache(folder, readonly=True).put(1, {})
        with pytest.raises(ts.DataError, match="RecordCache"):
            ts.open(folder)
    with pytest.raises(ts.DataError, match="holds no record cache"):
        ts.RecordCache(tmp_path / "typo", readonly=True)
    assert not (tmp_path / "typo").exists()
    with pytest.raises(TypeError, match="integer"):
        ts.RecordCache(tmp_path / "a").get(1.0)
    (tmp_path / "a/records.json").unlink()
    with pytest.raises(ts.DataError, match=r"no records\.json"):
        ts.RecordCache(tmp_path / "a")


def test_reading_creates_and_changes_nothing(folder):
    ts.RecordCache(folder).put(0, record_of(1))
    before = snapshot(folder), [path.stat().st_mtime_ns for path in (folder, *folder.iterdir())]
    cache = ts.RecordCache(folder)
    assert cache.get(1) is None and len(list(ts.Loader(cache, 1))) == 1
    assert same(cache.get_or_compute(0, dict), record_of(1))
    assert before == (
        snapshot(folder),
        [path.stat().st_mtime_ns for path in (folder, *folder.iterdir())],
    )


@pytest.mark.slow
def test_racing_writers_all_land(folder):
    start = FORK.Barrier(4)

    def write(number):
        keys = random.Random(number).sample(range(number, 200, 4), 50)
        start.wait()
        cache = ts.RecordCache(folder)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda key: cache.put(key, record_of(key)), keys))

    in_processes(write, 4)
    cache = ts.RecordCache(folder)
    assert cache.keys() == list(range(200))
    assert all(same(cache.get(key), record_of(key)) for key in range(200))


def test_each_key_is_computed_once_across_processes(folder, tmp_path):
    def ask(number):
        cache = ts.RecordCache(folder)

        def compute(key):
            with (tmp_path / "log").open("a") as log:
                log.write(f"{key}\n")
            time.sleep(0.01)
            if key > 0:  # one computation may need another
                cache.get_or_compute(-key, lambda: compute(-key))
            return record_of(key)

        for key in range(1, 9):
            assert same(cache.get_or_compute(key, lambda: compute(key)), record_of(key))  # noqa: B023

    in_processes(ask, 3)
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == [*range(-8, 0), *range(1, 9)]


def test_writers_killed_at_random_lose_no_finished_put(folder):
    finished, generator = FORK.RawValue("q", -1), random.Random(0)

    def write():
        cache = ts.RecordCache(folder)
        for key in range(finished.value + 1, 10**6):
            cache.get_or_compute(key, lambda: record_of(key))  # noqa: B023
            finished.value = key

    for _ in range(12):
        before, process = finished.value, FORK.Process(target=write)
        process.start()
        wait_until(lambda: finished.value > before)  # noqa: B023
        time.sleep(generator.random() / 1000)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
    cache = ts.RecordCache(folder)
    assert all(same(cache.get(key), record_of(key)) for key in range(finished.value + 1))
    assert len(cache) - finished.value in (1, 2)


def test_a_write_cut_off_at_any_byte_is_harmless(folder):
    cache = ts.RecordCache(folder)
    cache.put(0, record_of(0))
    before = snapshot(folder)
    cache.put(16, {"x": 1})
    after = snapshot(folder)
    changed = sorted(name for name in after if after[name] != before[name])  # in the order written
    for number, name in enumerate(changed):
        for size in range(len(before[name]), len(after[name]), 1 + (number == 0) * 10):
            for other, data in (
                {**before, **{n: after[n] for n in changed[:number]}, name: after[name][:size]}
            ).items():
                (folder / other).write_bytes(data)
            cache = ts.RecordCache(folder)
            assert cache.keys() == [0]
            cache.put(32, record_of(32))
            assert [*map(same, ts.RecordCache(folder), map(record_of, (0, 32)))] == [True, True]


def test_zeros_that_a_power_cut_left_in_an_index_are_no_records(tmp_path):
    cache = ts.RecordCache(tmp_path, num_shards=1, durable=True)
    cache.put(5, {"x": 1})
    os.truncate(tmp_path / "records-00000.index", 100)
    assert cache.keys() == [5]
    cache.put(6, {"x": 2})
    assert list(cache) == list(ts.RecordCache(tmp_path)) == [{"x": 1}, {"x": 2}]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*that its index does not list")
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_damage_gives_an_error_and_never_wrong_values(folder, compression):
    writer, generator, errors = (
        ts.RecordCache(folder, num_shards=2, compression=compression),
        random.Random(0),
        0,
    )
    for key in range(6):
        writer.put(key, record_of(key))
    files = sorted(path for path in folder.iterdir() if path.stat().st_size)
    rounds = int(os.environ.get("TORCHSHARDS_FUZZ_ROUNDS", 120))
    for _ in range(rounds):
        with damage(file := generator.choice(files), generator) as what:
            try:
                cache = ts.RecordCache(folder)
                for key, record in enumerate(cache.get_many(range(6))):
                    # An index that has lost its end, or an unchecked one, only hides records.
                    may_hide = "cut" in what or ".idx" in file.name or file.suffix == ".json"
                    assert same(record, record_of(key)) if record else may_hide, what
                for batch in ts.Loader(cache, 1, threads=0, fields=["x", "name"], drop_last=False):
                    assert (
                        batch["x"][0].tolist() == record_of(int(batch["name"][0][4:]))["x"].tolist()
                    )
            except ts.DataError as error:
                assert str(folder) in str(error)
                errors += 1
    assert errors > rounds / 4


@pytest.mark.parametrize("column", [0, 1], ids=["key", "offset"])
def test_an_npz_index_that_gives_a_key_the_record_of_another_is_refused(tmp_path, column):
    (tmp_path / "shards.meta.json").write_text('{"version": 1, "num_shards": 1}')
    for key in range(3):
        ts.RecordCache(tmp_path).put(key, {"x": key})
    rows = np.fromfile(index := tmp_path / "data-00000.idx.bin", "<i8").reshape(3, 3)
    rows[2, column] = rows[0, column]
    rows.tofile(index)
    for use in (lambda cache: cache.get(2 * column), lambda cache: cache.put(-1, {"x": 0})):
        with pytest.raises(ts.DataError, match=r"idx\.bin: .* is damaged"):
            use(ts.RecordCache(tmp_path))


def test_an_npz_record_whose_list_of_fields_is_zeroed_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "shards.meta.json").write_text('{"version": 1, "num_shards": 1}')
    cache = ts.RecordCache(tmp_path)
    cache.put(0, {})
    cache.put(1, {"x": 1})
    data = (file := tmp_path / "data-00000.bin").read_bytes()
    file.write_bytes(data[:-14] + bytes(8) + data[-6:])
    assert cache.get(0) == {}
    with pytest.raises(ts.DataError, match="the record of key 1"):
        cache.get(1)


def test_a_missing_or_shortened_data_file_is_an_error(folder, capsys):
    cache = ts.RecordCache(folder)
    cache.put(0, record_of(3))
    (data,) = [p for p in folder.iterdir() if p.name.endswith(("00000.data", "00000.bin"))]
    os.truncate(data, 10)
    cache.put(16, record_of(3))  # it must not land where the lost record was
    assert main(["verify", str(folder)]) == 1 and "key 0" in capsys.readouterr().err
    data.unlink()
    for attempt in (lambda: cache.get(16), lambda: cache.put(32, {})):
        with pytest.raises(ts.DataError, match=data.name):
            attempt()


@pytest.mark.parametrize("level", _C.simd_levels())
def test_the_checksum_is_crc32c(level):
    before = _C.simd_level()
    _C.set_simd_level(level)
    try:
        assert (
            _C.crc32c(b"123456789", 0) == _C.crc32c(b"456789", _C.crc32c(b"123", 0)) == 0xE3069283
        )
        assert _C.crc32c(bytes(range(32)), 0) == 0x46DD794E  # RFC 3720
        data, bit_by_bit = random.Random(0).randbytes(5000), 2**32 - 1
        for size, byte in enumerate(data, 1):
            bit_by_bit ^= byte
            for _ in range(8):
                bit_by_bit = bit_by_bit >> 1 ^ (bit_by_bit & 1) * 0x82F63B78
            assert _C.crc32c(data[:size], 0) == bit_by_bit ^ 2**32 - 1
    finally:
        _C.set_simd_level(before)


def test_it_is_a_picklable_dataset(folder, capsys):
    cache = ts.RecordCache(folder)
    small = len(pickle.dumps(cache))
    for key in range(50, 0, -1):
        cache.put(key * 3, {"x": torch.tensor([key])})
    assert len(cache) == 50 and len(pickle.dumps(cache)) == small
    batches = DataLoader(
        pickle.loads(pickle.dumps(cache)), 10, num_workers=1, multiprocessing_context="fork"
    )
    assert torch.cat([batch["x"] for batch in batches]).flatten().tolist() == list(range(1, 51))
    assert main(["info", str(folder), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["num_records"], facts["first_record"]) == (50, {"field x": "int64 [1]"})


def test_a_lost_record_is_never_replaced_by_a_later_one(folder):
    cache = ts.RecordCache(folder)
    cache.put(160, {"x": 1})
    (data,) = [p for p in folder.iterdir() if p.name.endswith(("00000.data", "00000.bin"))]
    size = data.stat().st_size
    cache.put(80, {"x": 2})
    os.truncate(data, size)
    cache.put(320, {"x": 3})
    with pytest.raises(ts.DataError, match="key 80"):
        cache.get(80)
    for index in [
        *folder.glob("*00000.idx"),
        *folder.glob("*00000.idx.bin"),
        *folder.glob("*00000.index"),
    ]:
        index.unlink()
    for attempt in (lambda: ts.RecordCache(folder).get(160), lambda: cache.put(0, {})):
        with pytest.raises(ts.DataError, match="index"):
            attempt()


def test_a_damaged_index_takes_no_more_writes(tmp_path):
    cache = ts.RecordCache(tmp_path, num_shards=1)
    cache.put(1, {})
    (tmp_path / "records-00000.index").write_bytes(b"\1" * 32)
    with pytest.raises(ts.DataError, match="damaged"):
        cache.put(2, {})


def test_converting_again_brings_what_changed_and_an_epoch_keeps_its_rows(tmp_path):
    cache = ts.RecordCache(tmp_path / "a")
    for value in (1, 2):
        cache.put(5, {"x": value})
        assert list(cache.convert(tmp_path / "b")) == [{"x": value}]
    assert len(cache) == 1
    cache.put(0, {"x": 0})
    assert cache[0] == cache[1] == {"x": 2} and cache[0] == {"x": 0}
