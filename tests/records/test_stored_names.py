"""The names and numbers that caches, series and their states hold, as the first release wrote them.

frozen/arrays-v1 was made by that release, from `records()`, `write_series_to()` and `readers()`.
"""

import json
from itertools import islice

import numpy as np
import pyarrow.feather
import pytest
import torch

import torchshards as ts

from support import DATA, plain, snapshot

FROZEN = DATA / "frozen/arrays-v1"
SHARED_TYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64
    complex64 complex128""".split()  # noqa: SIM905
TORCH_TYPES = [*SHARED_TYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2"]
NUMPY_TYPES = [*SHARED_TYPES, ">i2", "<M8[D]", "<m8[ms]", "<U1", "S2"]


def records():
    """Every kind of field, and every type's name."""
    bits = np.arange(32, dtype="u1") // 4 % 2 * (np.arange(32, dtype="u1") % 4 == 0)
    return {
        -1: {name: torch.tensor(bits).view(getattr(torch, name)) for name in TORCH_TYPES},
        2: {name: bits.view(name).reshape(2, -1) for name in NUMPY_TYPES},
        4: {"bool": True, "int": -3, "float": 0.5, "complex": 1j, "numpy": np.float32(2)},
        5: {"text": "naïve", "bytes": b"\0\1"},
    }


def described(record):
    def describe(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, value.view(torch.uint8).tolist()
        return (value.dtype, value.shape, value.tobytes()) if hasattr(value, "dtype") else value

    return {name: (type(value), describe(value)) for name, value in record.items()}


def write_records_to(folder):
    cache = ts.RecordCache(folder, num_shards=2)
    for key, record in records().items():
        cache.put(key, record)


def write_series_to(folder):
    ts.write_series(folder, [[1, 2], {"values": [[3], [4]], "note": "x"}])


def readers():
    options = {"batch_size": 2, "seed": 3, "epochs": None, "fields": ["row_ids", "source_ids"]}
    own = ts.RecordCache(FROZEN / "records", readonly=True)
    npz = ts.RecordCache(DATA / "record_cache/compressed", readonly=True)
    whole = ts.open_series(DATA / "frozen/series")
    windowed = ts.open_series(DATA / "frozen/series", memory=12_000)
    mix = ts.Mix({"whole": whole.padded(4), "windowed": windowed.padded(4)}, [1, 2])
    return {
        "chosen keys": ts.Loader(own.rows([5, -1, 4]), **options),
        "npz": ts.Loader(npz, **options),
        "series in a window": ts.Loader(windowed.padded(4), **options),
        "mix of series": ts.Loader(mix, **options),
        "samples": ts.Samples(windowed, seed=3),
    }


def take(reader):
    if isinstance(reader, ts.Samples):
        return [row["values"].tolist() for row in reader.take(3)]
    return [plain(batch) for batch in islice(reader, 3)]


def test_every_kind_and_type_of_field_reads_as_it_was_put():
    cache = ts.RecordCache(FROZEN / "records", readonly=True)
    found = {key: described(cache.get(key)) for key in cache.keys()}  # noqa: SIM118
    assert found == {key: described(record) for key, record in records().items()}


def test_records_are_still_written_with_the_same_bytes(tmp_path):
    write_records_to(tmp_path)
    assert snapshot(tmp_path, hidden=False) == snapshot(FROZEN / "records")


def test_series_are_still_written_with_the_same_columns(tmp_path):
    write_series_to(tmp_path / "series")
    new, old = (
        pyarrow.feather.read_table(f / "series/batch_00000000.arrow") for f in (tmp_path, FROZEN)
    )
    assert new.equals(old)


@pytest.mark.parametrize(
    "name", ["chosen keys", "npz", "series in a window", "mix of series", "samples"]
)
def test_states_resume_and_name_their_sources_as_before(name):
    saved, reader = json.loads((FROZEN / "states.json").read_text())[name], readers()[name]
    new, old = (json.loads(state["run"]) for state in (reader.state_dict(), saved["state"]))
    assert new["sources"] == old["sources"]
    reader.load_state_dict(saved["state"])
    assert take(reader) == saved["next"]
