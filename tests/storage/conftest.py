import shutil
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from torchshards.storage import deadline
from torchshards.storage.remote import retry

from support.servers import FlakyServer
from support.stand_ins import HubHandler, S3Handler


@pytest.fixture(scope="session")
def flaky_s3_server(tmp_path_factory):
    """One for all tests, since the driver takes long to set up for a new address."""
    with FlakyServer(tmp_path_factory.mktemp("flaky") / "served", S3Handler) as server:
        server.options = {"endpoint_url": server.url, "key": "tester", "secret": "not-a-secret"}
        server.bucket = server.root / "bucket"
        yield server


@pytest.fixture
def flaky_s3(flaky_s3_server, tmp_path, monkeypatch):
    """Serves the folder `flaky_s3.bucket` as s3://bucket."""
    server = flaky_s3_server
    monkeypatch.setenv("TORCHSHARDS_CACHE", str(tmp_path / "cache"))
    server.fault = server.list_fault = lambda name: None
    server.bucket.mkdir()
    yield server
    shutil.rmtree(server.bucket)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `hub.root` as hf://datasets/owner/data."""
    monkeypatch.setenv("TORCHSHARDS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with FlakyServer(tmp_path / "hub", HubHandler) as server:
        server.options = {"endpoint": server.url, "token": "hf_stand_in"}
        yield server


@pytest.fixture
def hurry(monkeypatch):
    """Call it to shorten the deadline, once nothing that has to succeed is left but local work."""

    def shorten(seconds=0.3):
        monkeypatch.setenv("TORCHSHARDS_RETRY_SECONDS", str(seconds))
        monkeypatch.setattr(deadline, "_FEWEST_SECONDS", 0.3)

    # Else a notice about an earlier test's fetches could stand in for this one's.
    monkeypatch.setattr(deadline, "notice_seconds", lambda: 0)
    return shorten


@pytest.fixture
def pauses(monkeypatch):
    """This thread's pauses between attempts, which are noted and not slept."""
    noted, ours = [], threading.current_thread()

    def sleep(seconds):  # earlier tests' fetches may still be retrying in other threads
        (noted.append if threading.current_thread() is ours else time.sleep)(seconds)

    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=sleep, time=time.time))
    monkeypatch.setattr(retry, "notice", lambda message: print(message, file=sys.stderr))
    return noted
