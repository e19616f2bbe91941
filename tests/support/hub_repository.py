"""One dataset repository with commits, served on loopback as the Hugging Face hub serves it."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

URL = "hf://datasets/owner/name"


class HubRepository(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        endpoint = f"http://127.0.0.1:{self.server_port}"
        self.options = {"endpoint": endpoint, "token": False, "skip_instance_cache": True}
        self.commits, self.head, self.downloads = {}, None, 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def commit(self, files):
        """Adds or replaces files. The commit's name depends only on what it holds."""
        contents = self.commits.get(self.head, {}) | files
        self.head = hashlib.sha1(repr(sorted(contents.items())).encode()).hexdigest()
        self.commits[self.head] = contents


def _entries(files):
    found = {}
    for name, data in files.items():
        blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
        found[name] = {"type": "file", "path": name, "size": len(data), "oid": blob}
        while name := name.rpartition("/")[0]:
            found[name] = {"type": "directory", "path": name, "size": 0, "oid": "0" * 40}
    return found


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        route = r"(?:/api)?/datasets/owner/name(?:/([\w-]+)/(\w+)/?(.*))?"
        if not (found := re.fullmatch(route, unquote(urlsplit(self.path).path))):
            return self._answer(404, {}, {"X-Error-Code": "RepoNotFound"})
        verb, revision, name = found.groups()
        commit = revision if revision in self.server.commits else self.server.head
        files = self.server.commits[commit]
        entries = _entries(files)
        if verb in (None, "revision"):
            return self._answer(200, {"id": "owner/name", "sha": commit})
        if verb == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return self._answer(200, [entries[path] for path in form["paths"] if path in entries])
        below = [entry for path, entry in entries.items() if path.rpartition("/")[0] == name]
        if verb == "tree" and below:
            return self._answer(200, below)
        if verb != "resolve" or name not in files:
            return self._answer(404, {}, {"X-Error-Code": "EntryNotFound"})
        self.server.downloads += 1
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = files[name][start : last + 1]
        stated = f"bytes {start}-{start + len(body) - 1}/{len(files[name])}"
        return self._answer(206, body, {"Content-Range": stated})

    do_POST = do_GET

    def _answer(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
