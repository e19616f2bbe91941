"""Small records that claim vast sizes are refused before memory is spent on them."""

import io
import os
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards import _C
from torchshards.records import codec, npz

from support.arrays import error_within_a_gigabyte, new_npz_cache
from support.damage import damaged


def cache_of(folder, record):
    """With these very bytes as its last record."""
    cache = ts.RecordCache(folder, num_shards=1)
    with (
        open(folder / "records-00000.data", "r+b") as data,
        open(folder / "records-00000.index", "r+b") as index,
    ):
        assert _C.append_record(data.fileno(), index.fileno(), record, False) == 0
    return cache


def zstd_of_zeros(size):
    """A frame of run-length blocks, each of which takes four bytes for 128 KiB (RFC 8878)."""
    block, last = (((1 << 17) << 3 | 2 | is_last).to_bytes(4, "little") for is_last in (0, 1))
    return b"\x28\xb5\x2f\xfd\0\x38" + block * ((size >> 17) - 1) + last


def npz_cache_of(folder, member, method, stated_size=None):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", method, compresslevel=1) as archive:
        archive.writestr("x.npy", member)
        archive.getinfo("x.npy").file_size = stated_size or len(member)
    (new_npz_cache(folder) / "data-00000.bin").write_bytes(output.getvalue())
    (folder / "data-00000.idx").write_text(f"0\t0\t{output.tell()}\n")
    return ts.RecordCache(folder)


@pytest.mark.parametrize(
    ("stated", "message"),
    [(2**32, "max_unpacked_bytes="), (2**64 - 1, "max_unpacked_bytes="), (64, "larger than")],
)
def test_a_zstd_bomb_is_refused(tmp_path, stated, message):
    ts.RecordCache(tmp_path, num_shards=1).put(0, {"x": 1})
    cache = cache_of(tmp_path, _C.seal_compressed(1, stated, zstd_of_zeros(2**32)))
    for read in (lambda: cache.get(1), lambda: list(ts.Loader(cache, 2))):
        found = error_within_a_gigabyte(read)
        assert found.startswith(f"DataError: {tmp_path}") and message in found


@pytest.mark.parametrize(
    ("size", "method", "stated", "message"),
    [
        (99, zipfile.ZIP_DEFLATED, 2**31, "max_unpacked_bytes="),
        (120 << 20, zipfile.ZIP_DEFLATED, 99, "CRC"),
        (99, zipfile.ZIP_BZIP2, None, "neither stored nor deflated"),
    ],
)
def test_a_zip_bomb_is_refused(tmp_path, size, method, stated, message):
    cache = npz_cache_of(tmp_path, bytes(size), method, stated)
    assert message in error_within_a_gigabyte(lambda: cache.get(0))


@pytest.mark.parametrize("count", [10**8, 10**12])
def test_an_npy_header_that_claims_more_than_follows_is_refused(tmp_path, count):
    header = io.BytesIO()
    facts = {"descr": "<f8", "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(header, facts)
    cache = npz_cache_of(tmp_path, header.getvalue(), zipfile.ZIP_STORED)
    assert error_within_a_gigabyte(lambda: cache.get(0)).startswith("DataError")


@pytest.mark.parametrize("is_npz", [False, True])
def test_the_limit_can_be_raised_and_put_keeps_within_the_default(tmp_path, monkeypatch, is_npz):
    folder, zeros = new_npz_cache(tmp_path) if is_npz else tmp_path, torch.zeros(10**5)
    writer = ts.RecordCache(folder, compression="zstd")
    writer.put(0, {"x": zeros})
    monkeypatch.setattr(codec.is_too_large, "__defaults__", (1000,))
    writer.put(1, {"x": zeros})
    strict = pickle.loads(pickle.dumps(ts.RecordCache(folder, max_unpacked_bytes=1000)))
    assert torch.equal(strict.get(1)["x"], zeros)
    with pytest.raises(ts.DataError, match=r"max_unpacked_bytes=\d+") as refusal:
        strict.get(0)
    advised = int(str(refusal.value).rpartition("=")[2].rstrip("."))
    assert torch.equal(ts.RecordCache(folder, max_unpacked_bytes=advised).get(0)["x"], zeros)


@pytest.mark.parametrize("shapes", [[(1, 30_000), (30_000, 1)], [(0, 2**36), (1, 1)]])
def test_shapes_that_would_pad_to_far_more_are_refused(tmp_path, shapes):
    cache = ts.RecordCache(tmp_path)
    for key, shape in enumerate(shapes):
        cache.put(key, {"x": torch.zeros(shape)})
    found = error_within_a_gigabyte(lambda: list(ts.Loader(cache, 2)))
    assert found.startswith("DataError") and "shapes of 'x' differ so much" in found


def test_a_field_has_at_most_64_dimensions(tmp_path):
    cache = cache_of(tmp_path, _C.encode_record(0, [(b"x", 0, "uint8", 1, (1,) * 65, b"1")]))
    with pytest.raises(ts.DataError, match="key 0"):
        cache.get(0)
    with pytest.raises(ValueError, match="over 64 dimensions"):
        cache.put(1, {"x": torch.zeros([1] * 65)})
    assert 1 not in cache


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of NumPy, at some names of types
@pytest.mark.parametrize("is_compressed", [False, True])
def test_damage_under_a_right_checksum_gives_an_error_or_a_record(tmp_path, is_compressed):
    """A checksum stops chance damage before the parser of fields, so here it is made to fit."""
    record = {"x": torch.ones(2, 3).bfloat16(), "y": np.arange(3), "text": "naïve", "n": 1.5}
    whole, generator, errors = codec.encode(1, record), random.Random(0), 0
    ts.RecordCache(tmp_path, num_shards=1).put(0, record)
    rounds = int(os.environ.get("TORCHSHARDS_FUZZ_ROUNDS", 150))
    for _ in range(rounds):
        body, what = damaged(whole[codec.HEADER_BYTES :], generator)
        rest = whole[8 : codec.HEADER_BYTES] + body
        cache = cache_of(
            tmp_path,
            _C.seal_compressed(1, len(body), codec.zstd().compress(body))
            if is_compressed
            else b"TSR1" + struct.pack("<I", _C.crc32c(rest, 0)) + rest,
        )
        try:
            found = cache.get(1)
            (batch,) = ts.Loader(cache, 2, shuffle=False, threads=0)
            assert batch["y"][1, : len(found["y"])].tolist() == found["y"].tolist(), what
        except ts.DataError as error:
            assert str(tmp_path) in str(error), what
            errors += 1
    assert rounds / 5 < errors < rounds


def test_appending_to_an_npz_cache_does_not_read_its_whole_index_each_time(tmp_path, monkeypatch):
    caches, read, sizes = (
        [ts.RecordCache(new_npz_cache(tmp_path)) for _ in "ab"],
        npz.read_bytes,
        [],
    )

    def counted(*arguments, **options):
        sizes.append(len(data := read(*arguments, **options)))
        return data

    monkeypatch.setattr(npz, "read_bytes", counted)
    for key in range(200):
        assert caches[key % 2].get_or_compute(key, lambda key=key: {"x": key}) == {"x": key}
    assert sum(sizes) < 10 * (tmp_path / "data-00000.idx.bin").stat().st_size
    caches[0].put(7, {"x": -7})  # it rewrites a row, but the index keeps its size and its last row
    caches[0].put(200, {"x": 200})
    assert caches[1].get_many([7, 200]) == [{"x": -7}, {"x": 200}]
