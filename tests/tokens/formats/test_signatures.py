"""Files that are not tokens are named for what they are, and tokens are never taken for them."""

import bz2
import gzip
import io
import lzma
import pickle
import shutil
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

import torchshards as ts
from torchshards.storage import codecs, signatures

from support import DATA, write_tokens
from support.foreign import FIXTURES, HINTS, READABLE, expected_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = np.random.default_rng(0).integers(1, 50257, 5000).astype("<u2")
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99999\n"


def written_by(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.bin"))


def modalities():
    return struct.pack("<QI", IDS.nbytes, 2) + IDS.tobytes() + pickle.dumps([(0, IDS.nbytes)])


NOT_TOKENS = [
    ("safetensors", lambda: safetensors.numpy.save({"ids": IDS})),
    ("safetensors", lambda: safetensors.numpy.save({"ids": IDS}, {"note": "x" * 9000})),
    *(
        ("pickle", lambda value=value, protocol=protocol: pickle.dumps(value, protocol))
        for value in (IDS, IDS.tolist(), [IDS.tolist()], {"ids": IDS}, [IDS], IDS.tobytes() * 7)
        for protocol in (0, 1, 3, 5)
    ),
    ("pickle", lambda: pickle.dumps(tuple(IDS.tolist()), 2)),
    ("zlib", lambda: zlib.compress(IDS)),
    ("MessagePack", lambda: b"\xdc\0\x20" + b"".join(b"\xcd" + id.tobytes() for id in IDS[:32])),
    ("Avro", lambda: b"Obj\1\4\x14avro.codec\x08null" + IDS.tobytes()),
    ("llm.c", lambda: struct.pack("<3i", 12345678, 1, len(IDS)).ljust(1024, b"\0") + IDS.tobytes()),
    ("torch.save", lambda: written_by(lambda file: torch.save(torch.ones(9), file))),
    (
        "pickle",
        lambda: written_by(lambda f: torch.save([1], f, _use_new_zipfile_serialization=False)),
    ),
    ("npz", lambda: written_by(lambda file: np.savez(file, IDS))),
    ("GGUF", lambda: b"GGUF" + struct.pack("<IQQ", 3, 0, 0) + IDS.tobytes()),
    ("HDF5", lambda: b"\x89HDF\r\n\x1a\n" + IDS.tobytes()),
    ("Parquet", lambda: written_by(lambda file: pq.write_table(pa.table({"a": IDS}), file))),
    ("gzip", lambda: gzip.compress(IDS)),
    ("zstd", lambda: codecs.zstd().compress(IDS.tobytes())),
    ("bzip2", lambda: bz2.compress(IDS)),
    ("xz", lambda: lzma.compress(IDS, preset=0)),
    ("lz4", lambda: pa.compress(IDS.tobytes(), "lz4", asbytes=True)),
    ("tar", lambda: written_by(tar)),
    # A record of 24 bytes, and the masked checksum of that length.
    ("TFRecord", lambda: struct.pack("<Q", 24) + b"\xa3\x7f\x4b\x22" + IDS.tobytes()),
    ("Modalities", modalities),
    ("Fast-LLM", lambda: b"fast_llm_prepared_dataset" + IDS.tobytes()),
    ("HTML", lambda: b"\n<!doctype html>\n<title>Google Drive - Virus scan warning</title>"),
    ("XML", lambda: b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>'),
    ("error message", lambda: b'{"error":"Invalid credentials in Authorization header"}'),
    ("error message", lambda: b"Entry not found"),
    ("error message", lambda: b"404: Not Found"),
    ("JSON", lambda: b'{"tokens": [1, 2, 3]}\n' * 2),
    ("git-annex", lambda: b"/annex/objects/SHA256E-s99--0a.bin\n"),
]


@pytest.mark.parametrize(("name", "content"), NOT_TOKENS)
def test_what_is_not_tokens_is_refused_by_name(tmp_path, name, content):
    (tmp_path / "a.bin").write_bytes(content())
    for options in ({}, {"dtype": "uint32", "eos_id": 0}):
        with pytest.raises(ts.DataError, match=rf"a\.bin: .*{name}"):
            ts.open(tmp_path / "a.bin", **options)


@pytest.mark.parametrize(
    "start",
    [
        *(b"GGUF", b"PAR1", b"PK\3\4", b"\x1f\x8b\x08\0", b"\x28\xb5\x2f\xfd", b"BZh9", b"\x89HDF"),
        *(b"\x80\2", b"\x80\4\x95\0", b"\xff" * 4, b'{"', b"<htm", b"%PDF", b'\4"M\x18'),
        *(b"\x78\x9c", b"\x78\1", b"\x80\4B\0", b"]q\0(", b"FEA1", b"Obj\1", b"\xdc\0"),
        *(struct.pack("<i", magic) for magic in (20240520, 20240326)),
    ],
)
def test_ids_that_spell_a_magic_number_are_tokens(tmp_path, start):
    (tmp_path / "a.bin").write_bytes(start + IDS.tobytes())
    expected = [*np.frombuffer(start, "<u2"), *IDS]
    assert ts.open(tmp_path / "a.bin").tokens().tolist() == expected


def test_no_first_id_makes_tokens_look_like_anything():
    rest = IDS[:300].tobytes()
    starts = (first.to_bytes(2, "little") for first in range(0, 2**16, 13))
    assert not any(signatures.identify(start + rest) for start in starts)


def test_text_is_tokens_only_as_bytes(tmp_path):
    (tmp_path / "page.bin").write_bytes(page := b"<!DOCTYPE html><p>Bytes are tokens too.")
    assert ts.open(tmp_path / "page.bin", dtype="uint8").tokens().tolist() == list(page)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("text", b"First Citizen:\n" * 10),
        ("text", "你好，世界".encode() * 1000),  # noqa: RUF001
        ("text", b"<h1>Not Found</h1>"),
        ("a mask", (IDS > 9000).tobytes()),
        ("ids stored as float32", IDS.astype("<f4").tobytes()),
        ("ids stored as float64", np.concatenate([[], IDS]).tobytes()),
        ("big-endian", IDS.astype(">u4").tobytes()),
        ("a count of 4 bytes", struct.pack("<I", len(IDS)) + IDS.tobytes()),
        ("a count of 8 bytes", struct.pack("<Q", len(IDS)) + IDS.astype("<u4").tobytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_magic_number_is_warned_of(tmp_path, name, content):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.warns(UserWarning, match=f"looks like {name}"):
        ts.open(tmp_path / "a.bin")


def test_a_sentence_that_starts_with_a_number_is_no_status_line():
    assert signatures.identify(b"503 Service Unavailable\n")
    assert not signatures.identify(b"300 Spartans held the pass\n")


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_real_ids_look_like_nothing_else(tmp_path, dtype):
    characters = list(b"The quick brown fox jumps over the lazy dog. " * 9)
    for ids in (IDS, characters, [len(IDS) - 1, *IDS[1:]], [1] * 99):
        path = write_tokens(tmp_path / "a.bin", ids, dtype)
        assert ts.open(path, dtype=dtype).num_tokens == len(ids)


def test_a_pointer_to_the_text_beside_tokens_is_no_obstacle(tmp_path):
    path = write_tokens(tmp_path / "a.bin", IDS)
    (tmp_path / "a.json").write_text(POINTER)
    assert ts.open(path).num_tokens == len(IDS)
    (tmp_path / "a.json").write_text(POINTER.replace("99999", "200"))  # it may be a sidecar
    with pytest.raises(ts.DataError, match="Git LFS pointer"):
        ts.open(path)


def test_an_arrow_stream_and_lit_gpts_chunks_are_read_without_their_headers(tmp_path):
    table = pa.table({"input_ids": [IDS]})
    with pa.ipc.new_stream(tmp_path / "arrow.bin", table.schema) as writer:
        writer.write_table(table)
    header = b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(IDS))
    (tmp_path / "lit.bin").write_bytes(header + IDS.tobytes())
    assert ts.open(tmp_path).tokens().tolist() == IDS.tolist() * 2
    (tmp_path / "lit.bin").write_bytes(header + IDS[1:].tobytes())
    with pytest.raises(ts.DataError, match="header describes 10,024"):
        ts.open(tmp_path / "lit.bin")


LAYOUTS = {name: (FIXTURES / name, expected_of(name)["open"]) for name in READABLE} | {
    "prepared": (DATA / "frozen/corpus-v1", "."),
    "sidecar": (DATA / "packed_tokens/single", "tokens.bin"),
    "manifest": (DATA / "packed_tokens/manifest_uint16", "."),
    "padded rows": (DATA / "padded_rows", "real_val_v5_n50_s48_v1024"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_git_lfs_pointer_is_named_in_place_of_any_file_that_is_read(tmp_path, name):
    source, opened = LAYOUTS[name]
    folder = shutil.copytree(source, tmp_path / "copy")

    def read():
        corpus = ts.open(folder / opened, **HINTS.get(name, {}))
        return corpus.tokens().tolist(), corpus.num_documents

    expected, named = read(), 0
    one_of_each_ending = {
        "".join(p.suffixes[-2:]) or p.name: p for p in sorted(folder.rglob("*.*"))
    }
    for path in {*one_of_each_ending.values(), *folder.rglob("*.json")}:
        original = path.read_bytes()
        path.write_text(POINTER)
        try:
            assert read() == expected, path
        except ts.DataError as error:
            assert f"{path.name}: is a Git LFS pointer" in str(error)
            named += 1
        path.write_bytes(original)
    assert named


def test_a_file_with_no_known_ending_is_named_too(tmp_path):
    torch.save(torch.ones(3), tmp_path / "tokens.pt")
    with pytest.raises(ts.DataError, match=r"torch\.save"):
        ts.open(tmp_path / "tokens.pt")
    assert ts.open(write_tokens(tmp_path / "a.pt", IDS), dtype="uint16").num_tokens == len(IDS)
