import json
import os
import pickle
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import torchshards as ts
from torchshards.series.decoding import Decoder

from support import DATA, row_ids, snapshot
from support.damage import damage
from support.doubles import LateLink, loader_through

FIXTURES = DATA / "arrow_series"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())["directories"]
FIELDS = ["values", "observed", "lengths", "channels", "offsets", "row_ids"]


def equal(found, expected):
    same = (found == expected) | (found.isnan() & expected.isnan())
    return (found.shape, found.dtype) == (expected.shape, expected.dtype) and bool(same.all())


def check_batch(batch, arrays, length, keep="end", dtype=torch.float32):
    """`arrays` are the rows' [channels, length] values."""
    rows = [arrays[row] if row >= 0 else np.zeros((0, 0)) for row in batch["row_ids"].tolist()]
    expected = torch.full((len(rows), max(1, *map(len, rows)), length), torch.nan)
    for number, (array, offset) in enumerate(zip(rows, batch["offsets"].tolist(), strict=True)):
        spare = max(0, array.shape[1] - length)
        assert offset in {"start": [0], "end": [spare], "random": range(spare + 1)}[keep]
        part = torch.from_numpy(array[:, offset : offset + length])
        expected[number, : len(part), : part.shape[1]] = part
        assert (batch["channels"][number], batch["lengths"][number]) == part.shape
    assert equal(batch["values"], expected.to(dtype))
    assert torch.equal(batch["observed"], ~expected.isnan())


@pytest.mark.parametrize("name", EXPECTED)
def test_fixtures(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    series = ts.open_series(folder)
    rows = [row for file in EXPECTED[name]["files"].values() for row in file]
    arrays = [np.array(row["values"], float) for row in rows]
    assert len(series) == EXPECTED[name]["num_series"]
    for found, row, array in zip(pickle.loads(pickle.dumps(series)), rows, arrays, strict=True):
        assert equal(found["values"], torch.from_numpy(array))
        assert found["start"] == np.datetime64(row["start_ns"], "ns")
        assert all(
            found[key] == row[key] for key in ("series_id", "length", "generator_type", "frequency")
        )
    metadata = {"series_id": "series_id", "frequency": "frequency", "start": "start_ns"}
    for batch in ts.Loader(series.padded(9), 3, fields=[*FIELDS, *metadata]):
        check_batch(batch, arrays, 9)
        for field, key in metadata.items():
            assert list(batch[field]) == [rows[row][key] for row in batch["row_ids"]]
    assert {"values", "observed", "lengths", "generator_type"} < next(
        iter(ts.Loader(series.padded(9), 1))
    ).keys()
    assert snapshot(folder) == snapshot(FIXTURES / name)


def random_file(path, generator):
    """In one of the many ways that pyarrow can write the same thing."""
    nested, fixed = generator.random() < 0.6, generator.choice([0, 0, 5])
    kind = generator.choice([pa.float32(), pa.float64()])
    as_list = generator.choice([pa.list_, pa.large_list])
    channel_type = pa.list_(kind, fixed) if fixed else as_list(kind)
    arrays = []
    for _ in range(generator.choice([0, 1, 7, 12])):
        shape = generator.randint(1, 4) if nested else 1, fixed or generator.choice([0, 1, 9, 40])
        array = (
            np.random.default_rng(generator.randrange(999))
            .normal(size=shape)
            .astype(f"f{kind.byte_width}")
        )
        arrays.append(np.where(array > generator.choice([1, 9]), np.nan, array))
    lists = [[[None if v != v else v for v in line] for line in array.tolist()] for array in arrays]
    column = (
        pa.array(lists, as_list(channel_type))
        if nested
        else pa.array([c[0] for c in lists], channel_type)
    )
    table = pa.table({"flag": pa.array([len(a) > 1 for a in arrays], pa.bool_()), "target": column})
    skipped = generator.choice([0, 1])
    compression = generator.choice(["uncompressed", "lz4", "zstd"])
    pa.feather.write_feather(
        table.slice(skipped), path, compression, chunksize=generator.choice([3, 99])
    )
    return arrays[skipped:]


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 8, 50]),
    st.sampled_from(["start", "end", "random"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.booleans(),
)
def test_batches_match_numpy(tmp_path_factory, seed, length, keep, dtype, on_device):
    folder, generator = tmp_path_factory.mktemp("series"), random.Random(seed)
    arrays = [
        a for number in range(4) for a in random_file(folder / f"{number}.feather", generator)
    ]
    if not arrays:
        with pytest.raises(ts.DataError, match="no series"):
            ts.open_series(folder, column="target")
        return
    series = ts.open_series(folder, column="target")
    assert all(
        equal(row["values"], torch.from_numpy(a)) for row, a in zip(series, arrays, strict=True)
    )
    rows, link = series.padded(length, keep=keep, dtype=dtype), LateLink(9)
    options = {"drop_last": False, "epochs": 2, "fields": [*FIELDS, "flag"], "threads": seed % 3}
    with (
        loader_through(link, None, rows, 5, **options)
        if on_device
        else ts.Loader(rows, 5, **options) as loader
    ):
        for batch in list(loader):
            check_batch(batch, arrays, length, keep, dtype)
            assert torch.equal(batch["flag"], batch["channels"] > 1)
    assert not link.overwritten


def test_only_compact_values_cross_the_bus(tmp_path):
    ts.write_series(tmp_path, [np.ones(10)] * 8)
    link = LateLink()
    (batch,) = loader_through(
        link, None, ts.open_series(tmp_path).padded(4096), 8, fields=["values"]
    )
    assert batch["values"].shape == (8, 1, 4096) and sum(link.sizes) < 1000


def test_null_rows_and_channels_and_fixed_channels(tmp_path):
    table = pa.table({"values": [None, [[1.0, 2.0], None], []], "weight": [None, 2.0, 3.0]})
    pa.feather.write_feather(table, tmp_path / "a.arrow", "uncompressed")
    series = ts.open_series(tmp_path)
    (batch,) = ts.Loader(series.padded(3, channels=4), 3, shuffle=False)
    assert batch["values"].shape == (3, 4, 3) and batch["observed"].nonzero().tolist() == [
        [1, 0, 0],
        [1, 0, 1],
    ]
    assert batch["weight"].isnan().tolist() == [True, False, False] and series[0]["weight"] is None
    with pytest.raises(ts.DataError, match="channels="):
        list(ts.Loader(series.padded(3, channels=1), 3))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"values": [[[1.0], [1.0, 2.0]]]}, "different lengths"),
        ({"values": [[1.0, 2.0]], "num_channels": [2]}, "num_channels is 2"),
        ({"values": [[1.0, 2.0]], "length": [1]}, "length is 1"),
        ({"values": [["1", "2"]]}, "floats or integers"),
        ({"sales": [[1.0]]}, "has sales. Choose with column="),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, columns, message):
    pa.feather.write_feather(pa.table(columns), tmp_path / "a.arrow")
    with pytest.raises(ts.DataError, match=rf"a\.arrow.*{message}"):
        ts.open_series(tmp_path)[0]


def test_random_crops_are_seeded_and_cover_every_place(tmp_path):
    ts.write_series(tmp_path, [np.arange(8.0)] * 4)
    rows = ts.open_series(tmp_path).padded(4, keep="random")

    def offsets(batch_size, seed):
        return torch.cat(
            [b["offsets"] for b in ts.Loader(rows, batch_size, seed=seed, epochs=100)]
        ).tolist()

    assert offsets(4, 0) == offsets(2, 0) != offsets(4, 1)
    assert sorted(counts := Counter(offsets(4, 0))) == [0, 1, 2, 3, 4] and min(counts.values()) > 50


def test_each_compressed_file_is_decoded_about_once_an_epoch_within_the_budget(
    tmp_path, monkeypatch
):
    ts.write_series(
        tmp_path, (np.full(500, n) for n in range(1600)), rows_per_file=20, compression="lz4"
    )
    decode, decoded, held, budget = Decoder.decode, [], [], 1_600_000  # a quarter of it all

    def counted(decoder, number, downloaded):
        decoded.append(number)
        held.append(series._reader.files._pieces._bytes)
        return decode(decoder, number, downloaded)

    monkeypatch.setattr(Decoder, "decode", counted)
    series = ts.open_series(tmp_path, memory=budget)
    with ts.Loader(series.padded(4), 16, epochs=2, fields=["values", "row_ids"]) as loader:
        batches = list(loader)
    assert all(torch.equal(batch["values"][:, 0, 0].long(), batch["row_ids"]) for batch in batches)
    assert Counter(torch.cat([b["row_ids"] for b in batches]).tolist()) == dict.fromkeys(
        range(1600), 2
    )
    assert np.mean([len(set((batch["row_ids"] // 20).tolist())) for batch in batches]) > 6
    assert len(decoded) <= 1.15 * 160 and budget / 2 < max(held) <= budget
    with pytest.raises(ts.DataError, match="memory="):
        smaller = ts.open_series(tmp_path, memory=budget // 2).padded(4)
        ts.Loader(smaller, 16).load_state_dict(loader.state_dict())
    with pytest.raises(ts.DataError, match="memory="):
        ts.open_series(tmp_path, memory="100KB")


def test_more_ranks_than_files_cycle_endlessly_and_resume():
    rows = ts.open_series(FIXTURES / "lz4").padded(4)
    ranks = [
        ts.Loader(rows, 1, epochs=None, rank=r, world_size=5, fields=["row_ids"]) for r in range(5)
    ]
    cycles = np.hstack([row_ids(rank, len(rows)) for rank in ranks]).reshape(5, -1)
    assert (np.sort(cycles) == np.arange(len(rows))).all() and len(np.unique(cycles, axis=0)) > 1
    assert ranks[0].progress()["sources"]["rows"]["epochs"] == 5
    resumed = ts.Loader(rows, 5, epochs=None, fields=["row_ids"])
    resumed.load_state_dict(ranks[3].state_dict())
    assert row_ids(resumed, 3) == np.hstack([row_ids(rank, 3) for rank in ranks]).tolist()


def test_generators_mix_exactly_as_batches_and_as_samples(tmp_path):
    for name, compression in (("sine", "zstd"), ("walk", None)):
        ts.write_series(tmp_path / name, np.ones((6, 5)), compression=compression)
    mix = ts.Mix(
        {name: ts.open_series(tmp_path / name).padded(8) for name in ("sine", "walk")}, [3, 1]
    )
    for batch in ts.Loader(mix, 4):
        assert Counter(batch["generator_type"]) == {"sine": 3, "walk": 1}
    samples, resumed = ts.Samples(mix, seed=1), ts.Samples(mix, seed=1)
    assert Counter(row["generator_type"] for row in samples.take(5) + samples.take(19)) == {
        "sine": 18,
        "walk": 6,
    }
    assert [source["epochs"] for source in samples.progress()["sources"].values()] == [3, 1]
    resumed.load_state_dict(samples.state_dict())
    assert [row["series_id"] for row in resumed.take(9)] == [
        row["series_id"] for row in samples.take(9)
    ]
    assert (
        mix[0]["values"].shape
        == next(ts.Samples(ts.open_series(tmp_path / "sine")))["values"].shape
        == (1, 5)
    )


def test_the_writer_gives_the_layout_and_appends(tmp_path):
    first = [{"values": torch.ones(2, 3), "start": "1969-07-20", "frequency": "h", "note": "x"}]
    ts.write_series(tmp_path, first)
    written = ts.write_series(
        tmp_path, [[1.0, np.nan], np.zeros(3), []], rows_per_file=2, compression="lz4"
    )
    assert [path.name for path in written] == ["batch_00000001.arrow", "batch_00000002.arrow"]
    reference = pa.feather.read_table(FIXTURES / "lz4/batch_00000000.arrow").drop(
        ["generation_timestamp"]
    )
    assert pa.feather.read_table(written[0]).schema == reference.schema
    series = ts.open_series(tmp_path)
    assert [(row["series_id"], row["length"]) for row in series] == [(0, 3), (1, 2), (2, 3), (3, 0)]
    assert (series[0]["start"], series[0]["note"]) == (np.datetime64("1969-07-20"), "x")
    with pytest.raises(ts.DataError, match="values must be"):
        ts.write_series(tmp_path, [[[1.0], [1.0, 2.0]]])


def test_forked_workers_decode_for_themselves():
    series = ts.open_series(FIXTURES / "lz4")
    first = series[0]["values"]
    loader = DataLoader(
        series,
        None,
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda row: row["values"],
    )
    assert equal((found := list(loader))[0], first) and len(found) == len(series)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multivariate_ragged", "chunked_with_gaps", "lz4"])
def test_damage_gives_an_error_or_rows_and_never_a_crash(name, tmp_path):
    folder, generator, errors = (
        shutil.copytree(FIXTURES / name, tmp_path / name),
        random.Random(0),
        0,
    )
    rounds = int(os.environ.get("TORCHSHARDS_FUZZ_ROUNDS", 100))
    for _ in range(rounds):
        with damage(folder / "batch_00000000.arrow", generator):
            try:
                series = ts.open_series(folder)
                arrays = [row["values"].numpy() for row in series]
                for batch in ts.Loader(series.padded(9), 2, threads=0, fields=FIELDS):
                    check_batch(batch, arrays, 9)
            except ts.DataError as error:
                assert str(folder) in str(error)
                errors += 1
    assert errors > rounds / 5


@pytest.mark.slow
def test_a_piece_that_is_supplied_twice_is_still_not_taken_from_its_readers(tmp_path):
    ts.write_series(
        tmp_path, (np.full(2000, n) for n in range(48)), rows_per_file=4, compression="lz4"
    )
    series = ts.open_series(tmp_path, memory=140_000)
    pieces, rows = (
        series._reader.files._pieces,
        np.random.default_rng(0).integers(0, 48, 3000).tolist(),
    )

    def read(row):
        pieces.fetch(row // 4)  # as a second request for it would
        return np.array_equal(series[row]["values"].numpy(), np.full((1, 2000), row))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, rows))


def test_columns_of_any_type_are_in_the_dicts_and_never_dropped_in_silence(tmp_path):
    columns = {
        "values": [[1.0]],
        "day": pa.array([-3], pa.date32()),
        "lag": pa.array([5], pa.duration("ms")),
    }
    expected = {"day": np.datetime64(-3, "D"), "lag": np.timedelta64(5, "ms")}
    for more in ({}, {"kind": pa.array(["a"]).dictionary_encode()}):
        pa.feather.write_feather(pa.table(columns | more), tmp_path / "a.arrow")
        row = ts.open_series(tmp_path)[0]
        assert {name: row[name] for name in expected} == expected
    with pytest.warns(UserWarning, match="leave out kind"):
        (batch,) = ts.Loader(ts.open_series(tmp_path).padded(1), 1)
    assert (row["kind"], batch["day"].tolist()) == ("a", [-3])


def test_the_writer_neither_wraps_a_date_nor_stores_what_is_masked(tmp_path):
    with pytest.raises(ts.DataError, match="1678"):
        ts.write_series(tmp_path, [{"values": [1], "start": "1659-01-01"}])
    ts.write_series(tmp_path, [np.ma.array([1, -9999], mask=[0, 1])])
    copy = pickle.dumps(ts.open_series(tmp_path))
    ts.write_series(tmp_path, [[2]])  # a copy keeps to the files that were opened
    assert [row["values"].isnan().tolist() for row in pickle.loads(copy)] == [[[False, True]]]


def test_wide_metadata_counts_towards_the_budget(tmp_path):
    rows = [{"values": [1], "note": "x" * 2000}] * 400
    ts.write_series(tmp_path, rows, rows_per_file=20, compression="lz4")
    assert ts.open_series(tmp_path, memory=400_000)._reader.files.window == 4
