"""Manifests, indexes and listings past the limits are refused before they can fill the memory."""

import gzip
import json
import os
import re

import pytest

import torchshards as ts
from torchshards.storage.json_files import MAX_JSON_BYTES, MAX_JSON_DEPTH

from support import run_python, write_tokens
from support.servers import FileHandler, FlakyServer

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


class Endless(FileHandler):
    """/long/ is a page without end, and /deep/ has two links to itself."""

    def serve(self, name):
        if re.fullmatch("/deep/([ab]/)*", name):
            return self.answer(200, {"Content-Type": "text/html"}, b'<a href="a/"><a href="b/">')
        if name != "/long/":
            return self.send_error(404)
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n")
        while True:  # until the client hangs up
            self.wfile.write(b'<a href="a.bin">' * 2**16)


@pytest.fixture
def endless(tmp_path_factory):
    with FlakyServer(tmp_path_factory.mktemp("endless") / "served", Endless) as server:
        yield server.url


def test_folders_are_searched_down_to_the_limit(tmp_path):
    (deepest := tmp_path.joinpath(*"a" * 128)).mkdir(parents=True)
    (deepest / "a.txt").write_text("text")
    for inputs in (tmp_path, tmp_path / "**/*.txt"):
        assert len(list(ts.stream(inputs, "bytes", 5))) == 1
    (deepest / "a").mkdir()
    for inputs in (tmp_path, tmp_path / "**/*.txt"):
        with pytest.raises(ts.DataError, match="more than 128 folders deep"):
            ts.stream(inputs, "bytes", 5)


@pytest.mark.slow
def test_what_is_past_a_limit_is_refused_under_a_memory_cap(tmp_path, endless):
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
        f"{endless}/long/*.bin": "longer than 64 MiB",
        f"{endless}/deep/**/*.bin": "more than 128 folders deep",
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
