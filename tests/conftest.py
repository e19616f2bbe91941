import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import torchshards as ts

import cuda_simulator
from support import write_tokens
from support.servers import FlakyServer, S3Server, find_weed

os.environ.update(RAY_USAGE_STATS_ENABLED="0", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1," + os.getenv("no_proxy", "")
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    # Shrinking a failure can take minutes. The example as found is enough to go on.
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_collection_modifyitems(config, items):
    cannot_run = "real_gpu" if cuda_simulator.FOLDER else "simulator"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(cannot_run)])
    items[:] = [item for item in items if not item.get_closest_marker(cannot_run)]
    # The files that compile for minutes go first, or one worker would be left alone with them.
    items.sort(key=lambda item: item.path.name not in ("test_packaging.py", "test_sanitizers.py"))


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


@pytest.fixture(autouse=True)
def simulated_devices():
    if not cuda_simulator.FOLDER:
        yield
        return
    from cuda_simulator.host_operators import HostOperators

    with HostOperators():
        yield
    for index in range(torch.cuda.device_count()):
        torch.cuda.synchronize(index)
    assert not cuda_simulator.take_faults()


@pytest.fixture(autouse=True)
def kernel_launches(request):
    """The fallback gives right batches too, so a test of the kernel must show that it ran."""
    if not request.node.get_closest_marker("kernel"):
        yield
        return
    from torchshards.loading.kernel import checked_kernels

    kernels = checked_kernels(torch.device("cuda", 0))
    assert kernels, "the kernel never launched: see `torchshards doctor`"
    before = kernels.launches()
    yield
    assert kernels.launches() > before, "the kernel never launched"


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


@pytest.fixture
def http(tmp_path, monkeypatch):
    """Serves the folder `http.root`."""
    monkeypatch.setenv("TORCHSHARDS_CACHE", str(tmp_path / "cache"))
    with FlakyServer(tmp_path / "served") as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not (weed := find_weed()):
        assert not os.environ.get("CI"), "SeaweedFS is missing"
        pytest.skip("needs SeaweedFS: put `weed` on PATH, or in .venv/seaweedfs/bin")
    with S3Server(weed, tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, tmp_path, monkeypatch):
    """The same, with a prefix of this test's own at `s3.url`."""
    monkeypatch.setenv("TORCHSHARDS_CACHE", str(tmp_path / "cache"))
    s3_server.url = f"s3://bucket/{tmp_path.name}"
    return s3_server
