"""Manifests and indexes past the limits are refused before they can fill the memory."""

import gzip
import json
import os

import pytest

import torchshards as ts
from torchshards.formats.reading import MAX_JSON_BYTES, MAX_JSON_DEPTH

from support import run_python, write_tokens

START = '{"format": "mini-diffusion-lm-packed-tokens-v1", "dtype": "uint16", "token_count": 1'


def test_nesting_is_allowed_up_to_the_limit_and_brackets_in_strings_do_not_count(tmp_path):
    path = write_tokens(tmp_path / "a.bin", [7])

    def nest(depth):
        inner = json.dumps(["\\", '"' + "[{" * 99])[1:-1]
        text = START + ', "more": ' + "[" * (depth - 1) + inner + "]" * (depth - 1) + "}"
        (tmp_path / "a.bin.json").write_text(text)

    nest(MAX_JSON_DEPTH)
    assert ts.open(path).num_tokens == 1
    nest(MAX_JSON_DEPTH + 1)
    with pytest.raises(ts.DataError, match="nests more than 64 levels"):
        ts.open(path)


def test_huge_manifests_and_indexes_are_refused_under_a_memory_cap(tmp_path):
    def case(name, content, size=None):
        folder = tmp_path / str(len(os.listdir(tmp_path)))
        folder.mkdir()
        write_tokens(folder / ("a.npy" if name.endswith(".gz") else "a.bin"), [7])
        (folder / name).write_bytes(content)
        os.truncate(folder / name, size or len(content))
        return folder

    megabyte = 1 << 20
    expected = {
        case("manifest.json", START.encode(), 8 << 30): "at most 256 MiB",
        case("a.meta.json", START.encode(), MAX_JSON_BYTES + 1): "at most 256 MiB",
        case("index.json", b'{"chunks": [{"chunk_bytes": 1', 8 << 30): "at most 256 MiB",
        case("state.json", b'{"_data_files": ' + b"[" * 8 * megabyte): "levels deep",
        case("a.csv.gz", gzip.compress(b"1" * megabyte) * 4000): "row is over 1 MiB",
        case("a.csv.gz", gzip.compress(b'"\n",' * megabyte) * 1000): "row is over 1 MiB",
        case("a.csv.gz", gzip.compress(b"0,0\n" * megabyte) * 1000): "far more documents",
        case("index.json", b"someone else's", 8 << 30): "opened",
    }
    code = """
        import resource, sys
        import torchshards as ts
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
        for folder in sys.argv[1:]:
            try:
                print(ts.open(folder) and "opened")
            except ts.DataError as error:
                print(error)
    """
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    said = run_python(code, *expected, env=variables).splitlines()
    for line, message in zip(said, expected.values(), strict=True):
        assert message in line
