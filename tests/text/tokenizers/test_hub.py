"""Hub names, through the hub's own library and a stand-in for its server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

import torchshards as ts

from support.tokenizer_files import added, bpe, write_tokenizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENS = [added(1, "<|endoftext|>"), added(2, "<stop>")]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        _, _, wanted = self.path.partition("/resolve/")
        revision, _, name = wanted.partition("/")
        self.server.asked.append(name)
        path = self.server.root / revision / name
        status = self.server.statuses.get(name, 200 if path.is_file() else 404)
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if not self.server.is_mirror or status == 200:
            self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if not self.server.is_mirror and status == 404:
            what = "Entry" if path.parent.is_dir() else "Revision"
            self.send_header("X-Error-Code", f"{what}NotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves each folder of `root` as a revision of any repository."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.statuses, server.asked, server.is_mirror = tmp_path, {}, [], False
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("cached_as", ["gpt2", "openai-community/gpt2"])
@pytest.mark.parametrize("names_the_cache", [False, True])
def test_gpt2_is_found_offline_under_either_name(server, monkeypatch, cached_as, names_the_cache):
    write_tokenizer(server.root / "main", bpe("a"), TOKENS[:1], config={"model_max_length": 9})
    for file in ("tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(cached_as, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if names_the_cache:
        monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    for name in ("gpt2", "openai-community/gpt2"):
        assert ts.load_tokenizer(name).encode("a", eos=True) == [0, 1]


def test_a_revision_is_named_after_an_at_sign_and_is_cached(server, monkeypatch):
    commit = hashlib.sha1(b"v2").hexdigest()
    write_tokenizer(server.root / "main", bpe("a"), TOKENS, config={"eos_token": "<|endoftext|>"})
    write_tokenizer(server.root / "v2", bpe("b"), TOKENS, config={"eos_token": "<stop>"})
    assert ts.load_tokenizer("me/model").encode("a", eos=True) == [0, 1]
    assert ts.load_tokenizer("me/model@v2").encode("b", eos=True) == [0, 2]
    with pytest.raises(ts.DataError, match=r"me/model@v3: .*could not be fetched"):
        ts.load_tokenizer("me/model@v3")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in ("v2", commit):
        assert ts.load_tokenizer(f"me/model@{revision}").encode("b", eos=True) == [0, 2]


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_config_is_not_taken_for_none(server, name, status):
    write_tokenizer(server.root / "main", bpe("a"), TOKENS, tokens_map={"eos_token": "<stop>"})
    server.statuses[name] = status
    with pytest.raises(ts.DataError, match=rf"{name} could not be fetched.*{status}"):
        ts.load_tokenizer("me/model")
    server.statuses.clear()
    assert ts.load_tokenizer("me/model").eos_id == 2


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_repository_may_have_no_config(server, is_mirror):
    server.is_mirror = is_mirror
    write_tokenizer(server.root / "main", bpe("a"), TOKENS)
    assert ts.load_tokenizer("me/model").eos_id == 1


def test_offline_a_file_that_was_never_fetched_is_not_taken_for_none(server, monkeypatch):
    config = {"eos_token": "<stop>"}
    write_tokenizer(server.root / "main", bpe("a"), TOKENS, config=config, tokens_map=config)

    def load_offline_with(file):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        hf_hub_download("me/model", file)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        return ts.load_tokenizer("me/model")

    with pytest.raises(ts.DataError, match=r"tokenizer_config\.json could not be fetched"):
        load_offline_with("tokenizer.json")
    with pytest.warns(UserWarning, match=r"special_tokens_map\.json"):
        assert load_offline_with("tokenizer_config.json").eos_id == 2
    assert load_offline_with("special_tokens_map.json").eos_id == 2
