"""A target for the headers of a web server's answers."""

import os
import shutil
import socket
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import urllib3

import torchshards as ts

from fuzz.rounds import Seed
from support import write_tokens
from support.servers import FileHandler, etag_of

DATES = "Date: Tue, 01 Jan 2030 10:00:00 GMT\r\nLast-Modified: Tue, 01 Jan 2030 09:00:00 GMT"
TEXT = b"one two three\n" * 4


class ScriptedHandler(FileHandler):
    def do_GET(self):
        if not self.server.script:
            return super().do_GET()
        return self.wfile.write(self.server.script.pop(0))


@contextmanager
def serving(root, script=()):
    """Answers with the bytes in `script`, one for each request, and then with the files in `root`.

    Every connection is one end of a socket pair, so no redirect can reach a network.
    """
    server = SimpleNamespace(root=root, script=list(script), ranges=True, etags=True, lists=True)
    server.fault, server.log, server.seen = lambda path: None, [], []

    def answer(connection):
        with connection, suppress(OSError, ValueError):
            ScriptedHandler(connection, ("", 0), server)

    def connect(_):
        ours, theirs = socket.socketpair()
        threading.Thread(target=answer, args=(theirs,), daemon=True).start()
        return ours

    with (
        mock.patch.object(urllib3.connection.HTTPConnection, "_new_conn", connect),
        mock.patch.object(time, "sleep"),
    ):
        yield


def head(status, *headers):
    return "\r\n".join([f"HTTP/1.0 {status} Text", *headers, "", ""]).encode()


def http_answers(folder):
    (served := folder / "served").mkdir()
    tokens = write_tokens(served / "a.bin", range(1, 101))
    (served / "a.txt").write_bytes(TEXT)
    tag, cache = f"ETag: {etag_of(tokens.stat())}", folder / "cache"

    def read_tokens():
        corpus = ts.open("http://127.0.0.1/a.bin", dtype="uint16")
        # A server that says there are no bytes is not asked again.
        assert corpus.tokens().tolist() in (list(range(1, 101)), [])

    def download_text():
        list(ts.stream("http://127.0.0.1/a.txt", "bytes", 4))

    def seed_of(name, use, changed, body=b"", before=()):
        def read():
            script = [*before, (folder / name / "head").read_bytes() + body]
            shutil.rmtree(cache, ignore_errors=True)
            with mock.patch.dict(os.environ, TORCHSHARDS_CACHE=str(cache)), serving(served, script):
                use()

        (folder / name).mkdir()
        (folder / name / "head").write_bytes(changed)
        return Seed(folder / name, read)

    first_byte = "Content-Range: bytes 0-0/200", "Content-Length: 1", "Content-Type: a/b; c=d"
    yield seed_of("look-up", read_tokens, head(206, tag, DATES, *first_byte), b"\1")
    yield seed_of("redirect", read_tokens, head(302, "Location: http://127.0.0.1:80/a.bin?x=1"))
    yield seed_of("limited", read_tokens, head(429, 'RateLimit: "a";r=0;t=2', "Retry-After: 1"))
    yield seed_of("busy", read_tokens, head(503, DATES, "Retry-After: 1 Jan 2030 10:00:01 GMT"))
    whole = head(200, DATES, f"Content-Length: {len(TEXT)}")
    yield seed_of("download", download_text, whole, TEXT)
    rest = head(206, DATES, f"Content-Range: bytes 9-{len(TEXT) - 1}/{len(TEXT)}")
    yield seed_of("resumed", download_text, rest, TEXT[9:], before=[whole + TEXT[:9]])
