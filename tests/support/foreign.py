"""Other tools' token files: the fixtures, and writers that follow the published layouts."""

import json
import struct

import numpy as np

from support import DATA, sha256_int64

FIXTURES = DATA / "token_files"
READABLE = sorted(p.name for p in FIXTURES.iterdir() if "multimodal" not in p.name)
HINTS = {"nanogpt_uint32": {"dtype": "uint32"}, "mds_bytes_int64": {"dtype": "int64"}}


def expected_of(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def check_against_fixture(corpus, name):
    expected = expected_of(name)
    assert (corpus.dtype, corpus.num_documents) == (expected["dtype"], expected["num_documents"])
    assert sha256_int64(corpus.tokens()) == expected["sha256_int64_le"]
    if expected["document_lengths"]:
        assert corpus.document_lengths().tolist() == expected["document_lengths"]


def write_megatron(prefix, tokens, lengths, table=None):
    lengths = np.asarray(lengths, "<i4")
    table = np.arange(len(lengths) + 1) if table is None else np.asarray(table)
    code = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}[tokens.dtype.name]
    tokens.tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(table)))
        starts = (np.cumsum(lengths, dtype="<i8") - lengths) * tokens.itemsize
        for array in (lengths, starts, table.astype("<i8")):
            array.tofile(file)
    return prefix


def write_samples(path, samples, gap=b""):
    first = 4 * (len(samples) + 2) + len(gap)
    offsets = np.cumsum([first, *map(len, samples)])
    path.write_bytes(np.array([len(samples), *offsets], "<u4").tobytes() + gap + b"".join(samples))
    return int(offsets[-1])


def write_mds(folder, shards):
    """Each shard is a list of arrays, written as `ndarray:TYPE`."""
    folder.mkdir(exist_ok=True)

    def encode(array):
        code = int(len(array) >= 256) + int(len(array) >= 65536)
        body = bytes([4 + code]) + len(array).to_bytes(2**code, "little") + array.tobytes()
        return len(body).to_bytes(4, "little") + body

    entries = []
    for number, arrays in enumerate(shards):
        name = f"shard.{number:05}.mds"
        size = write_samples(folder / name, [encode(array) for array in arrays], b"{}")
        entries.append(
            {"format": "mds", "samples": len(arrays), "raw_data": {"basename": name, "bytes": size}}
            | {"column_names": ["tokens"], "column_sizes": [None]}
            | {"column_encodings": [f"ndarray:{arrays[0].dtype}"]}
        )
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder
