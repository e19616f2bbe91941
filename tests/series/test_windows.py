"""Forecasting windows, against GluonTS's writers and splitter, and times against pandas."""

import gzip
import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from gluonts.dataset.arrow import ArrowWriter, ParquetWriter
from gluonts.dataset.common import MetaData, TrainDatasets
from gluonts.dataset.jsonl import JsonLinesWriter
from gluonts.dataset.split import split
from gluonts.transform import InstanceSampler, InstanceSplitter

import torchshards as ts
from torchshards.cli import main

from support import no_warnings_shown, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*(give no window|batches leave out)")
WRITERS = {
    "arrow": ArrowWriter(),
    "lz4 stream": ArrowWriter(stream=True, compression="lz4"),
    "nested": ArrowWriter(flatten_arrays=False, compression="zstd"),
    "parquet": ParquetWriter(),
    "json": JsonLinesWriter(),
}
HISTORY, FUTURE = 10, 3


def entries_of(channels=(), dtype="float32", frequency="h"):
    generator, entries = np.random.default_rng(0), []
    for number, length in enumerate([40, 2, 5, 17, 9, 23]):
        target = (generator.normal(size=(*channels, length)) * 50).astype(dtype)
        if dtype == "float32":
            target[generator.random(target.shape) < 0.1] = np.nan
        start = pd.Period("2019-12-30 05:00", frequency) + 7 * number
        entries.append({"start": start, "target": target, "item_id": f"item {number}"})
    return entries


def saved(entries, folder, writer, frequency="h"):
    TrainDatasets(MetaData(freq=frequency), entries, None).save(folder, writer, overwrite=True)
    return folder / "train"


def everything(rows, **options):
    return next(iter(ts.Loader(rows, len(rows), shuffle=False, **options)))


class EverySplit(InstanceSampler):
    def __call__(self, target):
        first, last = self._get_bounds(target)
        return np.arange(first, last + 1)


@pytest.mark.parametrize(("channels", "dtype"), [((), "float32"), ((2,), "float32"), ((), "int64")])
@pytest.mark.parametrize("writer", WRITERS)
def test_windows_are_those_of_gluonts(tmp_path, writer, channels, dtype):
    entries = entries_of(channels, dtype)
    series = ts.open_series(saved(entries, tmp_path / "data", WRITERS[writer]), time_unit="ns")
    ours = everything(series.windows(HISTORY, FUTURE, stride=1, min_history=2, missing=0))
    splitter = InstanceSplitter(
        *("target", "is_pad", "start", "forecast_start"),
        EverySplit(min_past=2, min_future=FUTURE),
        *(HISTORY, FUTURE),
        output_NTC=False,
    )
    theirs = list(splitter(entries, is_train=True))
    for part, name in (("history", "past_target"), ("future", "future_target")):
        values = np.stack([np.atleast_2d(window[name]) for window in theirs])
        is_padding = np.stack([w["past_is_pad"][None] for w in theirs]) if part == "history" else 0
        assert np.array_equal(ours[part], np.nan_to_num(values))
        assert np.array_equal(ours[f"{part}_observed"], (values == values) & (is_padding == 0))
    assert ours["item_id"] == [window["item_id"] for window in theirs]
    starts = [window["forecast_start"].to_timestamp().value for window in theirs]
    assert ours["forecast_start"].tolist() == starts
    assert torch.equal(ours["start"], ours["forecast_start"] - ours["lengths"] * 3600 * 10**9)
    assert series.lengths().tolist() == [entry["target"].shape[-1] for entry in entries]


def test_the_held_out_end_is_that_of_gluonts(tmp_path):
    entries = [entry for entry in entries_of() if len(entry["target"]) > 8]
    series = ts.open_series(saved(entries, tmp_path / "data", ArrowWriter()))
    training, template = split(entries, offset=-8)
    validation = series.windows(99, FUTURE, stride=2, holdout=8, split="validation")
    pairs = template.generate_instances(FUTURE, windows=3, distance=2)
    for window, (known, label) in zip(pickle.loads(pickle.dumps(validation)), pairs, strict=True):
        assert np.array_equal(window["history"][0], known["target"], equal_nan=True)
        assert np.array_equal(window["future"][0], label["target"], equal_nan=True)
        assert window["forecast_start"] == label["start"].to_timestamp()
    batch = everything(series.windows(HISTORY, FUTURE, holdout=8, stride=1, min_history=0))
    ends = batch["offsets"] + batch["lengths"] + FUTURE
    lengths = [len(entry["target"]) for entry in training]
    expected = [(n, end) for n, length in enumerate(lengths) for end in range(FUTURE, length + 1)]
    assert list(zip(batch["series_numbers"].tolist(), ends.tolist(), strict=True)) == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_shifted_windows_reach_every_split_and_never_the_held_out_steps(tmp_path, device):
    ts.write_series(tmp_path, [np.arange(30), np.arange(2 * 12).reshape(2, 12)])
    options = {"stride": 5, "random_shift": True, "min_history": 4, "holdout": 2}
    rows = ts.open_series(tmp_path).windows(6, FUTURE, dtype=torch.bfloat16, **options)
    seen = Counter()
    for batch in ts.Loader(rows, 4, epochs=60, drop_last=False, device=device):
        real = batch["series_numbers"].cpu() >= 0
        joined = torch.cat([batch["history"], batch["future"]], -1).cpu().float()[real, 0]
        splits = (batch["offsets"] + batch["lengths"]).cpu()[real]
        expected = (splits[:, None] + torch.arange(-6, FUTURE)).float()
        assert np.array_equal(joined, expected.where(expected >= 0, torch.nan), equal_nan=True)
        assert not batch["future_observed"].cpu()[~real].any()
        seen.update(zip(batch["series_numbers"].cpu()[real].tolist(), splits.tolist(), strict=True))
    assert set(seen) == {(0, at) for at in range(4, 26)} | {(1, at) for at in range(4, 8)}


@pytest.mark.parametrize(
    "frequency",
    ["250ms", "15min", "6h", "2D", "B", "3B", "W-WED", "MS", "ME", "2QE", "QS-FEB", "YE", "YS"],
)
def test_starts_move_as_pandas_counts(tmp_path, frequency):
    ranges = [
        pd.date_range(day, periods=230, freq=frequency, unit="ms")
        for day in ("1896-02-27", "1999-12-31 06:00")
    ]
    table = {"target": [np.zeros(230)] * 2, "start": [times[0] for times in ranges]}
    pa.feather.write_feather(pa.table(table | {"freq": [frequency] * 2}), tmp_path / "a.arrow")
    series = ts.open_series(tmp_path, time_unit="ms")
    batch = everything(series.windows(1, 1, min_history=0))
    assert batch["forecast_start"].tolist() == np.concatenate([r.asi8 for r in ranges]).tolist()
    assert everything(series.padded(9, move_start=True))["start"].tolist() == [
        r.asi8[-9] for r in ranges
    ]
    assert everything(series.padded(9))["start"].tolist() == [times.asi8[0] for times in ranges]


@pytest.mark.parametrize("frequency", ["W", "M", "Q", "Y", "Q-NOV", "Y-JUN"])
def test_the_periods_of_json_lines_give_their_first_moments(tmp_path, frequency):
    entries = entries_of(frequency=frequency)
    series = ts.open_series(saved(entries, tmp_path / "data", JsonLinesWriter(), frequency))
    found = [row["forecast_start"] for row in series.windows(1, 1, stride=99)]
    assert found == [(e["start"] + len(e["target"]) - 1).to_timestamp() for e in entries]


@pytest.mark.parametrize("write", [pa.parquet.write_table, pa.feather.write_feather])
def test_chronos_datasets_have_a_time_for_each_step(tmp_path, write):
    times = pa.array([[5, 7, 20, 21], [1, 2]], pa.list_(pa.timestamp("ms")))
    write(
        pa.table({"id": ["a", "b"], "timestamp": times, "target": [[1, 2, 3, 4], [5, None]]}),
        tmp_path / "a",
    )
    batch = everything(ts.open_series(tmp_path / "a").windows(2, 1))
    assert (batch["start"].tolist(), batch["forecast_start"].tolist()) == (
        [5, 5, 7, 1],
        [7, 20, 21, 2],
    )
    assert batch["future_observed"].flatten().tolist() == [True, True, True, False]


def test_starts_need_a_frequency_and_room(tmp_path):
    ArrowWriter().write_to_file(entries_of(), tmp_path / "a.arrow")
    rows = ts.open_series(tmp_path).windows(4, 1)
    with pytest.warns(UserWarning, match="state no frequency"):
        assert "start" not in everything(rows)
    with pytest.raises(ts.DataError, match="frequency="):
        everything(rows, fields=["forecast_start"])
    with pytest.raises(ValueError, match="frequency must be"):
        ts.open_series(tmp_path, frequency="hourly")
    with pytest.raises(ts.DataError, match="does not fit in int64"):
        everything(ts.open_series(tmp_path, frequency="10Y", time_unit="ns").windows(4, 1))
    with pytest.raises(ts.DataError, match="finer time_unit="):
        everything(ts.open_series(tmp_path, frequency="ms", time_unit="s").windows(4, 1))
    ArrowWriter(metadata={"freq": "BH"}).write_to_file(entries_of(), tmp_path / "a.arrow")
    with pytest.raises(ts.DataError, match="frequency 'BH', which is not known"):
        everything(ts.open_series(tmp_path).windows(4, 1))


def test_starts_in_a_time_zone_move_only_by_fixed_steps(tmp_path):
    start = pd.Timestamp("2021-03-28 01:00", tz="Europe/Berlin")
    pd.DataFrame({"start": [start], "target": [[1.0] * 3]}).to_parquet(tmp_path / "a.parquet")
    hourly = ts.open_series(tmp_path, frequency="h", time_unit="ns").windows(1, 1, min_history=0)
    expected = pd.date_range(start, periods=3, freq="h", unit="ns").asi8.tolist()
    assert everything(hourly)["forecast_start"].tolist() == expected
    with pytest.raises(ts.DataError, match="time zone"):
        everything(ts.open_series(tmp_path, frequency="D").windows(1, 1))
    assert main(["verify", str(tmp_path)]) == 0
    pd.DataFrame({"start": [start], "target": [[1.0]], "freq": "xx"}).to_parquet(
        tmp_path / "a.parquet"
    )
    assert main(["verify", str(tmp_path)]) == 1


def test_times_of_different_units_mix(tmp_path):
    types = [pa.date32(), pa.timestamp("s"), pa.timestamp("ms")]
    for number, kind in enumerate(types):
        start = pa.array([-3], pa.int32() if number == 0 else pa.int64()).cast(kind)
        pa.feather.write_feather(
            pa.table({"values": [[1.0]], "start": start}), tmp_path / f"{number}.arrow"
        )
    assert everything(ts.open_series(tmp_path).padded(1))["start"].tolist() == [
        -259_200_000,
        -3000,
        -3,
    ]
    assert [row["start"] for row in ts.open_series(tmp_path)] == [
        np.datetime64(-3, u) for u in ("D", "s", "ms")
    ]
    mix = ts.Mix({name: ts.open_series(tmp_path / f"{name}.arrow").padded(1) for name in "01"})
    assert sorted(everything(mix)["start"].tolist()) == [-259_200, -3]
    chosen = {
        "a": ts.open_series(tmp_path / "1.arrow", time_unit="s"),
        "b": ts.open_series(tmp_path / "2.arrow"),
    }
    mix = ts.Mix({name: series.padded(1) for name, series in chosen.items()})
    assert sorted(everything(mix)["start"].tolist()) == [-3, -1]


def test_lengths_are_those_of_the_rows_whatever_is_null(tmp_path):
    rows = [[[1.0, 2.0], None], None, [None], [], [None, [3.0, None]], []]
    kinds = [pa.large_list(pa.float64()), pa.list_(pa.float64(), 2)]
    for number, kind in enumerate(kinds):
        table = pa.table({"values": pa.array(rows, pa.list_(kind))})
        pa.feather.write_feather(table, tmp_path / f"{number}.arrow", chunksize=4)
    series = ts.open_series(tmp_path)
    assert (
        series.lengths().tolist()
        == [row["values"].shape[1] for row in series]
        == [2, 0, 0, 0, 2, 0] * 2
    )


def test_what_gives_no_windows_is_said(tmp_path):
    ts.write_series(tmp_path, [np.zeros(4), np.zeros(9)])
    series = ts.open_series(tmp_path)
    with pytest.warns(UserWarning, match=r"1 of 2 series give no window.*fewer than 5 steps"):
        rows = series.windows(3, 4)
    with pytest.raises(ts.DataError, match=r"takes 10 steps\. The longest has 9"):
        series.windows(3, 4, holdout=5)
    with pytest.raises(ValueError, match="holdout= of at least 4"):
        series.windows(3, 4, split="validation")
    with pytest.raises(TypeError, match="'b' is not"):
        ts.Mix({"a": rows, "b": series.padded(7)})
    with pytest.raises(ValueError, match="history, future"):
        ts.Loader(ts.Mix({"a": rows, "b": series.windows(4, 3)}), 1)
    state = ts.Loader(rows, 1).state_dict()
    ts.Loader(series.windows(8, 4), 1).load_state_dict(state)
    with pytest.raises(ts.DataError, match="stride was 4 and is now 3"):
        ts.Loader(series.windows(3, 4, stride=3), 1).load_state_dict(state)


@pytest.mark.parametrize("writer", WRITERS)
def test_object_storage_gives_the_batches_and_states_of_a_disk(http, writer):
    entries = [entry | {"static": [1, 2]} for entry in entries_of((2,))]
    folder = saved(entries, http.root / "data", WRITERS[writer])
    (file,) = folder.iterdir()
    remote = pickle.loads(pickle.dumps(ts.open_series(f"{http.url}/data/train/{file.name}")))
    local = ts.open_series(folder)
    loaders = [ts.Loader(each.windows(HISTORY, FUTURE, missing=0), 4) for each in (local, remote)]
    next(iter(loaders[0]))
    loaders[1].load_state_dict(loaders[0].state_dict())
    assert list(map(plain, loaders[1])) == list(map(plain, loaders[0]))
    assert remote[3]["static"] == [1, 2] and remote[3]["values"].shape == (2, 17)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"target": [1]}\n{"target": [1', "line 2 cannot be read"),
        ('{"target": [1]}\n\n{"other": [1]}', "line 3 needs one column"),
        ('{"target": [[1], [2, 3]]}', "line 1 cannot be read"),
        ('{"target": [1], "start": "20200101"}', "is not written as"),
        ('{"target": [1], "start": "2020/1/31"}', "is not written as"),
        ('{"target": [1], "id": 1}\n{"target": [1], "id": "a"}', "differs in type"),
        ("\n", "is empty"),
    ],
)
def test_bad_json_lines_are_named(tmp_path, content, message):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(content.encode()))
    with pytest.raises(ts.DataError, match=rf"a\.json\.gz: .*{message}"):
        ts.open_series(tmp_path)


def test_a_converted_file_is_converted_again_only_once_it_changes(tmp_path):
    def firsts(**options):
        return [
            float(row["values"][0, 0])
            for row in ts.open_series(tmp_path, cache_dir=tmp_path / "cache", **options)
        ]

    for value in (1.0, 1.0, 2.0):
        if not (tmp_path / "a.parquet").exists() or value == 2:
            pa.parquet.write_table(pa.table({"values": [[value] * 999]}), tmp_path / "a.parquet")
        assert firsts() == [value]
    assert len(list(tmp_path.glob("cache/tables-v1/*.work"))) == 2
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(ts.DataError, match="Raise cache_size="):
        firsts(cache_size=5000)
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(ts.DataError, match="Parquet file is cut short"):
        firsts()


@pytest.mark.parametrize(("writer", "dtype"), [("parquet", "float32"), ("arrow", "int32")])
def test_the_commands_understand_series(tmp_path, capsys, writer, dtype):
    def run(*arguments):
        with no_warnings_shown():
            assert main([*map(str, arguments)]) == 0
            assert "96" in capsys.readouterr().out or arguments[0] != "info"
            main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    entries = entries_of(dtype=dtype)
    folder = saved(entries, tmp_path / "data", WRITERS[writer])
    facts = run("info", folder)
    assert (facts["num_series"], facts["num_steps"], facts["frequency"]) == (6, 96, "h")
    missing = sum(int(np.isnan(entry["target"]).sum()) for entry in entries)
    assert run("verify", folder)["missing_values"] == missing
    (shown,) = run("show", folder, "--document", 1, "--count", 1)["series"]
    assert shown["shape"] == [1, 2] and shown["columns"]["item_id"] == "item 1"

    loader = ts.Loader(ts.open_series(folder).windows(4, 2), 5, shuffle="block", seed=3)
    drawn = [batch["series_numbers"].tolist() for batch in loader]
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    rows = run("show", folder, "--state", tmp_path / "state.json", "--step", 2)["rows"]
    assert [row["series"] for row in rows] == drawn[2]


def test_verify_names_a_row_that_contradicts_itself(tmp_path, capsys):
    pa.feather.write_feather(
        pa.table({"values": [[1.5], [2.5]], "length": [1, 7]}), tmp_path / "a.arrow"
    )
    assert main(["verify", str(tmp_path)]) == 1
    assert "row 1 says that its length is 7" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["2020-01-27", "2020/01/27 00:00", "2020-01-27/2020-02-02"])
def test_a_start_in_json_lines_may_have_slashes_or_be_a_week(tmp_path, start):
    (tmp_path / "A.JSONL").write_text(json.dumps({"target": [1], "start": start}))
    assert ts.open_series(tmp_path / "A.JSONL")[0]["start"] == np.datetime64("2020-01-27")
