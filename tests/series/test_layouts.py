"""The types and shapes in which other tools store series."""

import json
import os
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

import torchshards as ts
from torchshards import _C
from torchshards.series import other_columns
from torchshards.series.columns import VALUE_TYPES

from support import DATA
from support.arrays import write_arrow
from support.damage import damage

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
GLUONTS = json.loads((DATA / "gluonts/expected.json").read_text())["files"]


def unpadded(series, length=16):
    """Every row's values, as a Loader gives them."""
    fields = ["values", "lengths", "channels"]
    (batch,) = ts.Loader(series.padded(length), len(series), shuffle=False, fields=fields)
    rows = zip(batch["values"], batch["channels"], batch["lengths"], strict=True)
    return [values[:channels, :steps].tolist() for values, channels, steps in rows]


@pytest.mark.parametrize("name", GLUONTS)
def test_gluonts_files_give_what_its_own_reader_does(name):
    series = ts.open_series(DATA / f"gluonts/{name}.arrow", column="target")
    targets = [np.atleast_2d(row["target"]).tolist() for row in GLUONTS[name]]
    assert [row["values"].tolist() for row in series] == unpadded(series) == targets
    features = [row["feat_dynamic_real"] for row in GLUONTS[name]]
    assert [row["feat_dynamic_real"] for row in series] == features


def test_flattened_channels_are_cropped_each_by_itself_and_give_no_warning(tmp_path):
    columns = {"target": [[1.0, 2, 3, 10, 20, 30]], "target._np_shape": [[2, 3]]}
    series = ts.open_series(write_arrow(tmp_path / "a.arrow", columns), column="target")
    assert series[0]["values"].tolist() == [[1, 2, 3], [10, 20, 30]]
    (batch,) = ts.Loader(series.padded(2), 1)
    assert batch["values"].tolist() == [[[2, 3], [20, 30]]]


@pytest.mark.parametrize("as_list", [pa.list_, pa.large_list])
def test_a_shape_may_be_null_or_of_one_dimension(tmp_path, as_list):
    shapes = pa.array([None, [2], [2, 1], [2, 1], [3, 0]], as_list(pa.int64()))
    columns = {"values": [[1, 2]] * 3 + [None, []], "values._np_shape": shapes}
    series = ts.open_series(write_arrow(tmp_path / "a.arrow", columns))
    assert unpadded(series) == [[[1, 2]], [[1, 2]], [[1], [2]], [], [[], [], []]]


@pytest.mark.parametrize(
    "shapes",
    [[[2, 2]], [[-2, -3]], [[1, 2, 3]], [[6, None]], [[2**62 + 2, 3]], [[2.0, 3.0]], ["2x3"]],
)
def test_a_shape_that_does_not_fit_is_refused(tmp_path, shapes):
    write_arrow(tmp_path / "a.arrow", {"values": [[1.0] * 6], "values._np_shape": shapes})
    with pytest.raises(ts.DataError, match=r"a\.arrow.*(_np_shape|buffers)"):
        unpadded(ts.open_series(tmp_path))


def test_arrows_tensor_type_keeps_its_channels(tmp_path):
    def write(array):
        write_arrow(
            tmp_path / "a.arrow", {"values": pa.FixedShapeTensorArray.from_numpy_ndarray(array)}
        )

    values = np.arange(24.0).reshape(4, 2, 3)
    write(values)
    assert unpadded(ts.open_series(tmp_path)) == values.tolist()
    write(values.reshape(4, 6))
    assert unpadded(ts.open_series(tmp_path)) == values.reshape(4, 1, 6).tolist()
    for other in (values.transpose(0, 2, 1), values.reshape(2, 2, 2, 3)):
        write(other)
        with pytest.raises(ts.DataError, match="holds tensors of"):
            ts.open_series(tmp_path)


def test_another_librarys_tensor_type_is_warned_of(tmp_path):
    extension = {"ARROW:extension:name": "ray.data.arrow_tensor"}
    schema = pa.schema([pa.field("values", pa.list_(pa.float32()), metadata=extension)])
    write_arrow(tmp_path / "a.arrow", pa.table({"values": [[1, 2]]}, schema))
    with pytest.warns(UserWarning, match="each row is one channel"):
        assert unpadded(ts.open_series(tmp_path)) == [[[1, 2]]]


@pytest.mark.parametrize("dtype", [name for name in VALUE_TYPES if "int" in name])
def test_integers_are_exact_in_rows_and_rounded_once_in_batches(tmp_path, dtype):
    limits = np.iinfo(dtype)
    stored = np.array([3, 0, 7, limits.min, limits.max, min(limits.max, 2**24 + 1), 1], dtype)
    items = pa.array(stored, mask=np.arange(7) == 6)
    for name, compression in (("a", None), ("b", "zstd")):
        columns = {"values": pa.ListArray.from_arrays([0, 3, 7], items)}
        write_arrow(tmp_path / f"{name}.arrow", columns, compression)
    series = ts.open_series(tmp_path)
    for found, kind in (
        ([row["values"].tolist() for row in series], "f8"),
        (unpadded(series), "f4"),
    ):
        expected = np.append(stored[:6].astype(kind), np.nan)
        np.testing.assert_array_equal(np.hstack(found)[0], np.tile(expected, 2))
    assert series[0]["values"].dtype == torch.float64


@pytest.mark.parametrize("level", _C.simd_levels())
def test_every_float16_is_exact(tmp_path, level):
    stored, before = np.arange(2**16, dtype="u2").view("f2"), _C.simd_level()
    write_arrow(tmp_path / "a.arrow", {"values": pa.ListArray.from_arrays([0, 2**16], stored)})
    _C.set_simd_level(level)
    try:
        found = ts.open_series(tmp_path)[0]["values"][0].numpy()
    finally:
        _C.set_simd_level(before)
    np.testing.assert_array_equal(found, stored.astype("f4"), strict=True)
    assert (np.signbit(found) == np.signbit(stored)).all()


def test_a_column_with_the_name_of_a_batchs_field_is_not_replaced_in_silence(tmp_path):
    write_arrow(tmp_path / "a.arrow", {"values": [[1.0]], "offsets": [0.5]})
    with pytest.warns(UserWarning, match="leave out offsets"):
        next(iter(ts.Loader(ts.open_series(tmp_path).padded(1), 1)))


def test_other_columns_of_a_stream_are_read_from_one_record_batch(tmp_path, monkeypatch):
    kinds = pa.array([f"kind {n % 3}" for n in range(200)]).dictionary_encode()
    columns = {"values": [[1.0]] * 200, "tags": [[n] for n in range(200)], "kind": kinds}
    file = write_arrow(tmp_path / "a.arrow", columns, "lz4", stream=True, rows_per_batch=2)
    read, sizes = other_columns._stream_of_one_batch, []

    def counted(*arguments):
        sizes.append(len(stream := read(*arguments)))
        return stream

    monkeypatch.setattr(other_columns, "_stream_of_one_batch", counted)
    found = [(row["tags"], row["kind"]) for row in ts.open_series(file)]
    assert found == [([n], f"kind {n % 3}") for n in range(200)]
    assert len(sizes) == 100 and sum(sizes) < 4 * file.stat().st_size


def test_an_lz4_buffer_with_fewer_bytes_than_it_claims_is_refused(tmp_path):
    file = write_arrow(tmp_path / "a.arrow", {"values": [[0.5] * 1001]}, "lz4")
    claim, larger = ((size).to_bytes(8, "little") + b'\4"M\x18' for size in (8008, 9008))
    assert file.read_bytes().count(claim) == 1
    file.write_bytes(file.read_bytes().replace(claim, larger))
    with pytest.raises(ts.DataError, match="does not hold the 9,008 bytes"):
        ts.open_series(file)[0]


@pytest.mark.parametrize("name", ["flat", "lz4_stream", "zstd_counts"])
def test_damage_to_flattened_series_gives_an_error_or_rows(tmp_path, name):
    file, generator, errors = tmp_path / "a.arrow", random.Random(0), 0
    shutil.copy(DATA / f"gluonts/{name}.arrow", file)
    rounds = int(os.environ.get("TORCHSHARDS_FUZZ_ROUNDS", 50))
    for _ in range(rounds):
        with damage(file, generator):
            try:
                series = ts.open_series(file, column="target")
                rows = [row["values"].float().numpy() for row in series]
                for found, row in zip(unpadded(series, 64), rows, strict=True):
                    np.testing.assert_array_equal(np.reshape(found, row.shape), row)
            except ts.DataError as error:
                assert str(tmp_path) in str(error)
                errors += 1
    assert errors > rounds / 5
