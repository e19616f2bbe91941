"""hf://, through the real driver and a stand-in for the Hub."""

import numpy as np
import pytest

import torchshards as ts
from torchshards.storage.cache.folder import Cache
from torchshards.storage.remote.path import locate

from support import write_tokens

URL = "hf://datasets/owner/data/a.bin"


def remote_file(hub):
    return locate(URL, hub.options, Cache.of())


@pytest.mark.parametrize("ranges", [True, False])
def test_a_read_gives_the_bytes_that_were_asked_for_and_fetches_no_more(hub, ranges):
    content, hub.ranges = np.random.default_rng(0).bytes(6 << 20), ranges
    (hub.root / "a.bin").write_bytes(content)
    assert remote_file(hub).fetch(5000, 9096) == content[5000:9096]
    assert hub.sent() == (4096 if ranges else len(content))
    assert hub.seen[-1][1]["authorization"] == "Bearer hf_stand_in"


def test_a_version_and_its_cached_pieces_follow_the_content_and_not_the_commit(hub):
    write_tokens(hub.root / "a.bin", range(300, 400))
    first = remote_file(hub)
    assert ts.open(URL, storage_options=hub.options).tokens().tolist() == list(range(300, 400))
    # As release 0.1 gave it. Prepared corpora know their inputs by it.
    assert first.version == "55e9c4c276aea407f37e38fd03ab796f5c43514fbe7a98d66ec21daa7421df4d"

    (hub.root / "README.md").write_text("another commit")
    hub.log.clear()
    assert str(remote_file(hub)) != str(first) and remote_file(hub).version == first.version
    assert ts.open(URL, storage_options=hub.options).tokens().tolist() == list(range(300, 400))
    assert not hub.log

    write_tokens(hub.root / "a.bin", range(400, 500))
    assert remote_file(hub).version != first.version
    assert ts.open(URL, storage_options=hub.options).tokens().tolist() == list(range(400, 500))


def test_after_a_time_out_it_asks_for_less_at_once(hub, hurry):
    content = np.random.default_rng(0).bytes(1 << 20)
    (hub.root / "a.bin").write_bytes(content)
    path, faults = remote_file(hub), iter(["stall"])
    assert path.is_file()
    hurry(3)
    hub.fault = lambda name: next(faults, None)
    assert path.fetch(0, len(content)) == content
    assert hub.log[0][2] == len(content) // 8 and hub.sent() == len(content)
