import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchshards as ts

from support import write_tokens

os.environ.update(RAY_USAGE_STATS_ENABLED="0", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TORCHSHARDS_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def counting(tmp_path):
    """Makes windows over tokens that count upwards, so that row r starts with r * length."""

    def make(count, length=4):
        path = tmp_path / f"counting-{count}-{length}.bin"
        return ts.open(write_tokens(path, range(count * length), "uint32"), dtype="uint32").windows(
            length
        )

    return make


@pytest.fixture(scope="session")
def gpt2():
    try:
        return ts.load_tokenizer("gpt2")
    except ts.DataError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"GPT-2's tokenizer is not available: {error}")
