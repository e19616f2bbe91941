"""Servers on loopback: a real S3 one, and an HTTP one that misbehaves on request."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit


class FlakyServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root, handler=None):
        super().__init__(("127.0.0.1", 0), handler or FileHandler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        root.mkdir()
        self.ranges = self.etags = self.lists = True
        # A status, (status, headers), "drop", "cut", "stall", "trickle" or seconds to wait.
        self.fault = lambda path: None
        self.closing = threading.Event()
        self.log = []  # (path, start, bytes sent)
        self.seen = []  # (path with its query, headers)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # clients hang up

    def sent(self):
        return sum(size for *_, size in self.log)


class FileHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path)
        server.seen.append((self.path, dict(self.headers)))
        self.fault = fault = server.fault(name)
        if fault == "drop":
            return None
        if fault == "stall":
            return server.closing.wait()
        if isinstance(fault, int):
            return self.send_error(fault)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        time.sleep(fault if isinstance(fault, float) else 0)
        return self.serve(name)

    def serve(self, name):
        server, path = self.server, self.server.root / name.lstrip("/")
        if path.is_dir() and server.lists:
            links = (quote(child.name) + "/" * child.is_dir() for child in path.iterdir())
            page = "".join(
                f'<a href="{link}">x</a>' for link in [*links, "../", "//elsewhere.invalid/a.bin"]
            )
            return self.answer(200, {"Content-Type": "text/html"}, page.encode())
        if not path.is_file():
            return self.send_error(404)
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            headers = {"ETag": etag_of(status)} if server.etags else {}
            code, start, stop = 200, 0, status.st_size
            if server.ranges and (
                asked := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            ):
                code, start, stop = 206, int(asked[1]), min(stop, int(asked[2]) + 1)
                if start >= stop:
                    return self.answer(416, {"Content-Range": f"bytes */{status.st_size}"}, b"")
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
            body = os.pread(file.fileno(), stop - start, start)
        sent = (len(body) + 1) // 2 if self.fault == "cut" else len(body)
        server.log.append((name, start, sent))
        return self.answer(code, headers, body, sent)

    def answer(self, code, headers, body=b"", sent=None):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.fault == "trickle":
            while body and not self.server.closing.wait(0.02):
                self.wfile.write(body[:1])
                body = body[1:]
        elif self.command != "HEAD":
            self.wfile.write(body[:sent])


def etag_of(status):
    return f'"{status.st_mtime_ns}-{status.st_ino}"'


def find_weed():
    beside = Path(__file__).parents[2] / ".venv/seaweedfs/bin"
    return shutil.which("weed") or shutil.which("weed", path=beside)


def _free_ports(count):
    """Below the ports that the kernel hands out, so that no client takes one meanwhile."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(12_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return iter(ports)


class S3Server:
    """SeaweedFS, with one bucket, on loopback only and with telemetry off."""

    SECRET = "very-secret-key"

    def __init__(self, weed, folder):
        import s3fs

        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        credentials = [{"accessKey": "tester", "secretKey": self.SECRET}]
        user = {"name": "tester", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        ports = _free_ports(8)
        flags = {
            f"{part}.port{kind}": next(ports)
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        flags |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
        flags |= {"dir": folder, "s3": "true", "s3.config": folder / "s3.json", "volume.max": 64}
        flags |= {"s3.port.iceberg": 0, "master.volumeSizeLimitMB": 1024, "master.peers": "none"}
        flags |= {"volume.minFreeSpace": "100MiB"}
        self._command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
        if shutil.which("setpriv"):  # so that it ends with a test run that is killed
            self._command[:0] = ["setpriv", "--pdeathsig", "KILL"]
        self._folder, self._port = folder, flags["s3.port"]
        self.options = {"key": "tester", "secret": self.SECRET}
        self.options["endpoint_url"] = f"http://127.0.0.1:{self._port}"
        self.files = s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def __enter__(self):
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder
            )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError((self._folder / "log").read_text()[-2000:])
            time.sleep(0.2)
        return self

    def _is_ready(self):
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self._port)).close()
            if not self.files.exists("bucket"):
                self.files.mkdir("bucket")
            self.files.pipe("bucket/ready", b"ready" * 1000)
            return True
        return False

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()

    def put(self, folder, url):
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.files.put(
            list(map(str, files)), [f"{url}/{path.relative_to(folder)}" for path in files]
        )
