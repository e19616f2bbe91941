"""Redirects, proxies, certificates and connections, for ts.open and for downloads alike."""

import shutil
import ssl
import subprocess

import pytest

import torchshards as ts
from torchshards.storage.cache.folder import Cache
from torchshards.storage.remote.download import download
from torchshards.storage.remote.path import locate

from support import write_tokens
from support.servers import FileHandler, FlakyServer

IDS = list(range(300, 400))
HEADERS = {"Authorization": "Bearer hush", "X-Api-Key": "hush"}


@pytest.fixture(params=["open", "download"])
def read(request):
    """Gives the ids in a URL's file."""

    def by_opening(url, headers=None):
        return ts.open(url, storage_options={"headers": headers or {}}).tokens().tolist()

    def by_downloading(url, headers=None):
        return ts.open(download(url, headers=headers)).tokens().tolist()

    return by_opening if request.param == "open" else by_downloading


def redirect(source, target):
    return lambda path: (302, {"Location": target}) if path == source else None


def sent_to(server, path):
    found = [headers for asked, headers in server.seen if asked.endswith(path)]
    assert found
    return {(headers.get("Authorization"), headers.get("X-Api-Key")) for headers in found}


def test_a_redirect_within_the_server_keeps_the_credentials(http, read):
    write_tokens(http.root / "moved here.bin", IDS)
    http.fault = redirect("/a.bin", "moved here.bin")
    assert read(f"{http.url}/a.bin", HEADERS) == IDS
    assert sent_to(http, "/moved%20here.bin") == {("Bearer hush", "hush")}
    http.seen.clear()
    assert read(f"{http.url}/a.bin".replace("://", "://me:hunter2@")) == IDS
    assert sent_to(http, "/moved%20here.bin") == {("Basic bWU6aHVudGVyMg==", None)}


def test_prepare_sends_its_headers_across_a_redirect_too(http, tmp_path):
    (http.root / "moved.txt").write_text("hi")
    http.fault = redirect("/a.txt", "moved.txt")
    options = {"storage_options": {"headers": HEADERS}, "workers": 1}
    corpus = ts.prepare(f"{http.url}/a.txt", tmp_path / "out", "bytes", **options)
    assert corpus.tokens().tolist() == [*b"hi", 256]
    assert sent_to(http, "/moved.txt") == {("Bearer hush", "hush")}


def test_a_redirect_to_another_server_drops_them_for_good(http, tmp_path, read):
    write_tokens(http.root / "back.bin", IDS)
    with FlakyServer(tmp_path / "other") as other:
        http.fault = redirect("/a.bin", f"{other.url}/b.bin")
        other.fault = redirect("/b.bin", f"{http.url}/back.bin")
        assert read(f"{http.url}/a.bin", HEADERS) == IDS
    assert sent_to(other, "/b.bin") == sent_to(http, "/back.bin") == {(None, None)}


@pytest.mark.parametrize("target", ["/a.bin", "file:///a.bin"])
def test_a_redirect_that_leads_nowhere_is_refused_at_once(http, read, pauses, target):
    http.fault = redirect("/a.bin", target)
    with pytest.raises(ts.DataError, match="redirects"):
        read(f"{http.url}/a.bin")
    assert not pauses


@pytest.mark.parametrize("status", [202, 204])
def test_a_success_that_brings_no_file_is_not_an_empty_file(http, read, status):
    http.fault = lambda path: (status, {})
    with pytest.raises(ts.DataError, match=f"answered {status}"):
        read(f"{http.url}/a.bin")


def test_the_proxy_variables_are_honoured(http, tmp_path, monkeypatch, read):
    write_tokens(http.root / "a.bin", IDS)
    with FlakyServer(tmp_path / "proxy") as proxy:  # it answers by path, from its own folder
        write_tokens(proxy.root / "b.bin", IDS[::-1])
        proxy.fault = redirect("/a.bin", "/b.bin")
        monkeypatch.setenv("http_proxy", proxy.url.replace("://", "://me:hunter2@"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert read(f"{http.url}/a.bin") == IDS and not proxy.seen
        monkeypatch.setenv("no_proxy", "")
        assert read(f"{http.url}/a.bin", HEADERS) == IDS[::-1]
    assert sent_to(proxy, f"{http.url}/b.bin") == {("Bearer hush", "hush")}
    assert proxy.seen[0][1]["Proxy-Authorization"] == "Basic bWU6aHVudGVyMg=="


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_certificates_are_checked_against_ssl_cert_file(tmp_path, monkeypatch, read, pauses):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
    command += "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = FlakyServer(tmp_path / "served")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    write_tokens(server.root / "a.bin", IDS)
    with server:
        url = f"{server.url}/a.bin".replace("http", "https")
        with pytest.raises(ts.DataError, match=r"not trusted.*SSL_CERT_FILE"):
            read(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert read(url) == IDS and not pauses


def test_one_connection_serves_many_reads(tmp_path):
    ports = set()

    class KeepingAlive(FileHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def serve(self, name):
            ports.add(self.client_address[1])
            return super().serve(name)

    with FlakyServer(tmp_path / "served", KeepingAlive) as server:
        write_tokens(server.root / "a.bin", range(60_000))
        path = locate(f"{server.url}/a.bin", None, Cache.of())
        parts = [path.fetch(start, start + 30_000) for start in range(0, 120_000, 30_000)]
    assert b"".join(parts) == (server.root / "a.bin").read_bytes() and len(ports) == 1


def test_a_downloaded_copy_is_used_with_a_warning_when_the_server_is_gone(tmp_path, pauses):
    with FlakyServer(tmp_path / "served") as server:
        (server.root / "a.txt").write_text("text")
        download(f"{server.url}/a.txt", root=tmp_path)
        server.fault = lambda path: 404
        with pytest.raises(ts.DataError, match="404"):
            download(f"{server.url}/a.txt", root=tmp_path)
    with pytest.warns(UserWarning, match="Using the copy"):
        assert download(f"{server.url}/a.txt", root=tmp_path).read_text() == "text"
    assert not pauses


def test_a_glob_finds_every_file_however_its_link_is_written(http):
    links = {
        "it's.bin": """<a href="it's.bin">""",
        "o'clock.bin": '<a href="o&#39;clock.bin">',
        "upper.bin": '<A HREF="/a=b/upper.bin">',
        "50%.bin": "<a href='./50%25.bin?download'>",
    }
    (http.root / "a=b").mkdir()
    for name in links:
        write_tokens(http.root / "a=b" / name, IDS)
    page = "".join([*links.values(), '<a href="http://[broken">']).encode()
    http.fault = lambda path: (
        (200, {"Content-Type": "text/html"}, page) if path[-1] == "/" else None
    )
    assert {file.name for file in ts.open(f"{http.url}/a=b/*.bin").files} == set(links)
