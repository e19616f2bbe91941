"""Downloads from a loopback server that misbehaves."""

import hashlib
import os
import threading
import warnings
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler

import pytest

import torchshards as ts
from torchshards.storage.cache.folder import Cache
from torchshards.storage.remote.download import download
from torchshards.storage.remote.path import locate

from support import texts_of, write_tokens
from support.servers import FileHandler

OLD, NEW = b"a" * 9000, b"b" * 9000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        plan = server.script.pop(0) if server.script else {}
        server.content = content = plan.get("content", server.content)
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        start, status = 0, 200
        if self.headers["If-None-Match"] == tag:
            status = 304
        elif (
            self.headers["Range"]
            and "Range" not in server.ignores
            and ("If-Range" in server.ignores or self.headers["If-Range"] == tag)
        ):
            start, status = int(self.headers["Range"][6:-1]), 206
        status = plan.get("status", status)
        body = content[start:] if status in (200, 206) else b""
        self.send_response(status)
        headers = {
            "ETag": tag,
            "Content-Length": len(body),
            "Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}",
        }
        for name, value in headers.items():
            if name not in server.ignores:
                self.send_header(name, value)
        self.end_headers()
        server.sent += len(body[: plan.get("cut")])
        self.wfile.write(body[: plan.get("cut")])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHSHARDS_RETRY_SECONDS", "0.15")
    monkeypatch.setenv("TORCHSHARDS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as made:
        made.content, made.script, made.ignores, made.sent = OLD, [], (), 0
        made.url = f"http://127.0.0.1:{made.server_port}/text.txt"
        thread = threading.Thread(target=made.serve_forever, args=(0.01,))
        thread.start()
        yield made
        made.shutdown()
        thread.join()


def test_cuts_and_passing_faults_are_resumed_without_fetching_twice(server):
    server.script = [{"cut": 1000}, {"status": 503}, *[{"cut": 1000}] * 5]
    assert download(server.url).read_bytes() == OLD and server.sent == len(OLD)


def test_a_later_call_resumes_what_a_failed_one_left(server):
    server.script = [{"cut": 4000}, *[{"status": 503}] * 3]
    with pytest.raises(ts.DataError, match="503"):
        download(server.url)
    assert download(server.url).read_bytes() == OLD and server.sent == len(OLD)


@pytest.mark.parametrize("ignores", [(), ("Range",), ("If-Range",), ("ETag", "If-Range")])
def test_a_file_that_changes_mid_download_is_never_spliced(server, ignores):
    server.ignores, server.script = ignores, [{"cut": 4000}, {"content": NEW}]
    assert download(server.url).read_bytes() == NEW


def test_a_server_that_always_cuts_and_ignores_ranges_is_an_error(server):
    server.ignores, server.script = ("Range",), [{"cut": 4000}] * 9
    with pytest.raises(ts.DataError, match="ended at byte 4,000"):
        download(server.url)


def test_without_a_length_only_a_checksum_will_do(server):
    server.ignores = ("Content-Length",)
    with pytest.raises(ts.DataError, match="#sha256="):
        download(server.url)
    pinned = f"{server.url}#sha256={hashlib.sha256(OLD).hexdigest()}"
    server.script = [{"cut": 10}]
    with pytest.raises(ts.DataError, match="its sha256 is"):
        download(pinned)
    assert download(pinned).read_bytes() == OLD


def test_errors_leave_out_the_query(server):
    server.script = [{"status": 404}]
    with pytest.raises(ts.DataError, match="404") as caught:
        download(server.url + "?token=secret")
    assert "secret" not in str(caught.value)


def test_prepare_follows_the_servers_file(server, tmp_path):
    for content, fetched in ((OLD, 9000), (OLD, 9000), (NEW, 18000)):
        server.content = content
        assert texts_of(ts.prepare(server.url, tmp_path / "out", "bytes")) == [content.decode()]
        assert server.sent == fetched


def test_fetching_the_same_bytes_again_leaves_the_file_alone(server):
    server.ignores = ("ETag",)
    url = server.url.replace("text", "données")
    assert download(url).stat().st_ino == download(url).stat().st_ino
    assert server.sent == 2 * len(OLD)


@pytest.fixture
def dated(http):
    """Python's own file server, which has dates but no ETag, and ignores Range."""
    http.RequestHandlerClass = partial(SimpleHTTPRequestHandler, directory=http.root)
    return http


def test_a_file_that_is_replaced_by_an_older_one_is_downloaded_again(dated):
    for content, modified, fetched in ((OLD, 2e8, 9000), (OLD, 2e8, 0), (NEW, 1e8, 9000)):
        (dated.root / "a.txt").write_bytes(content)
        os.utime(dated.root / "a.txt", (modified, modified))
        counts = []
        assert download(f"{dated.url}/a.txt", counts.append).read_bytes() == content
        assert sum(counts) == fetched


@pytest.mark.filterwarnings("ignore:.*ignores Range")
def test_another_jobs_download_of_a_newer_version_is_never_read(dated):
    def opened(token, modified):
        os.utime(write_tokens(dated.root / "a.bin", [token] * 20_000), (modified, modified))
        path = locate(f"{dated.url}/a.bin", None, Cache.of())
        assert path.fetch(2, 4) == token.to_bytes(2, "little")
        return path

    first = opened(300, 1e8)
    opened(400, 2e8)
    with pytest.raises(ts.DataError, match="changed on the server"):
        first.fetch(30_000, 30_002)


def test_a_page_of_links_that_may_be_cut_short_is_warned_of(http):
    class Unmeasured(FileHandler):
        def answer(self, code, headers, body=b"", sent=None):
            if headers.get("Content-Type") != "text/html":
                return super().answer(code, headers, body, sent)
            start = b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<html>"
            return self.wfile.write(start + body + ending)

    http.RequestHandlerClass, ending = Unmeasured, b"</html>"
    write_tokens(http.root / "a.bin", [300, 301])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert ts.open(f"{http.url}/*.bin").num_tokens == 2
    ending = b""
    with pytest.warns(UserWarning, match="may be cut short"):
        ts.open(f"{http.url}/*.bin")
