"""Small files that claim vast sizes are refused before memory is spent on them."""

import os
import struct

import numpy as np
import pyarrow as pa
import pytest

import torchshards as ts
from torchshards.series import decoding
from torchshards.storage import arrow_ipc

from support.arrays import error_within_a_gigabyte, write_arrow

ZEROS = pa.array([[0.0] * 1001])


def read_rows(file):
    list(ts.open_series(file))


def read_batches(file):
    list(ts.Loader(ts.open_series(file).padded(4096), 1, fields=["values"]))


def claim(file, old, new):
    """Changes an int64 wherever it stands."""
    data, old = file.read_bytes(), struct.pack("<q", old)
    assert old in data
    file.write_bytes(data.replace(old, struct.pack("<q", new)))


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
@pytest.mark.parametrize("size", [900 << 20, 2**62])
def test_values_that_would_decode_to_far_more_are_refused(tmp_path, compression, size):
    claim(file := write_arrow(tmp_path / "a.arrow", {"values": ZEROS}, compression), 8008, size)
    message = error_within_a_gigabyte(lambda: ts.open_series(file))
    assert message.startswith(f"DataError: {file}") and "memory=" in message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "other", [ZEROS, pa.array(["x" * 8008]).dictionary_encode()], ids=["list", "dictionary"]
)
def test_other_columns_that_would_decode_to_far_more_are_refused(tmp_path, other, stream):
    file = write_arrow(tmp_path / "a.arrow", {"values": [[1.0]], "other": other}, "zstd", stream)
    claim(file, 8008, 900 << 20)
    assert "would decode from" in error_within_a_gigabyte(lambda: read_rows(file))


def test_more_memory_lets_a_record_batch_of_zeros_through(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "USUAL_DECODED_BYTES", 1000)
    file = write_arrow(tmp_path / "a.arrow", {"values": [np.zeros(10**5)]}, "zstd")
    with pytest.raises(ts.DataError, match="pass memory=3200032"):
        ts.open_series(file, memory=10**6)
    assert ts.open_series(file, memory=3200032)[0]["values"].shape == (1, 10**5)


def one_row(items):
    return pa.LargeListArray.from_arrays([0, len(items)], items)


def empty_channels(count):
    kind = pa.list_(pa.float32(), 0)
    return pa.Array.from_buffers(kind, count, [None], children=[pa.array([], pa.float32())])


@pytest.mark.parametrize(
    ("columns", "readers", "message"),
    [
        ({"values": one_row(empty_channels(2**24))}, [read_rows, read_batches], "many channels"),
        (
            {"values": pa.array([[]], pa.list_(pa.float32())), "values._np_shape": [[2**24, 0]]},
            [read_rows, read_batches],
            "many channels",
        ),
        ({"values": [[[0.0] * 20000] + [None] * 20000]}, [read_rows], "20000 null channels"),
        (
            {"values": one_row(pa.FixedSizeListArray.from_arrays(np.zeros(10**5), 1))},
            [read_batches],
            "100000 channels of 1 steps",
        ),
        (
            {
                "values": [[1.0]],
                "other": one_row(pa.Array.from_buffers(pa.null(), 2**31 - 1, [None])),
            },
            [read_rows],
            "claims 2,147,483,647 items",
        ),
    ],
    ids=["empty", "flattened", "null", "transposed", "nulls in another column"],
)
def test_absurd_shapes_are_refused(tmp_path, columns, readers, message):
    file = write_arrow(tmp_path / "a.arrow", columns)
    for read in readers:
        found = error_within_a_gigabyte(lambda read=read: read(file))
        assert found.startswith(f"DataError: {file}") and message in found


def test_wide_series_are_not_absurd(tmp_path):
    ts.write_series(tmp_path, [np.ones((70_000, 2)), np.ones((1, 2))])
    (batch,) = ts.Loader(ts.open_series(tmp_path).padded(4), 2)
    assert batch["observed"].sum() == 140_002


def write_schema(path, fields):
    path.write_bytes(pa.schema(fields).serialize().to_pybytes() + b"\xff" * 4 + bytes(4))
    return path


@pytest.mark.parametrize("depth", [64, 65, 500])
def test_types_are_nested_at_most_64_deep(tmp_path, depth):
    kind = pa.float32()
    for _ in range(depth):
        kind = pa.list_(kind)
    file = write_schema(tmp_path / "a.arrow", [("values", kind)])
    with pytest.raises(ts.DataError, match="no series" if depth == 64 else "nested over 64 deep"):
        ts.open_series(file)


def test_fields_that_share_one_long_name_are_refused(tmp_path):
    names = [f"{number:04}" for number in range(200)]
    file = write_schema(tmp_path / "a.arrow", [(n, pa.int8()) for n in ["x" * 10**6, *names]])
    data = file.read_bytes()
    for name in names:  # each now runs on into the long one, which lies after them
        data = data.replace(b"\4\0\0\0" + name.encode(), struct.pack("<I", 10**6) + name.encode())
    file.write_bytes(data)
    assert "16 MiB of names" in error_within_a_gigabyte(lambda: ts.open_series(file))


def test_too_many_fields_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_ipc, "_MOST_FIELDS", 9)
    with pytest.raises(ts.DataError, match="over 9 fields"):
        ts.open_series(write_schema(tmp_path / "a.arrow", [("a", pa.list_(pa.int8()))] * 5))


def test_a_vast_header_is_not_read(tmp_path):
    (file := tmp_path / "a.arrow").write_bytes(b"\xff" * 4 + struct.pack("<I", 2**31))
    os.truncate(file, 2**32)
    assert "header of over 256 MiB" in error_within_a_gigabyte(lambda: ts.open_series(file))
