"""Real processes: torchrun, fork, signals and exits."""

import json
import signal
from itertools import islice

import pytest

import torchshards as ts

from support import reference, run_python, start_python, torchrun, write_tokens

pytestmark = pytest.mark.slow

JOB = """
import json, pathlib, sys
import torch, torch.distributed as dist, torchshards as ts
folder, batch_size, steps = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
loader = ts.Loader(ts.open(folder / "tokens.bin").windows(4), batch_size, seed=5, epochs=None)
if (folder / "state.json").exists():
    loader.load_state_dict(json.loads((folder / "state.json").read_text()))
seen = []
for _, batch in zip(range(steps), loader):
    parts = [torch.empty_like(batch["input_ids"]) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, batch["input_ids"])
    seen += (torch.cat(parts)[:, 0] // 4).tolist()
states = [None] * dist.get_world_size()
dist.all_gather_object(states, loader.state_dict())
assert all(state == states[0] for state in states)
if dist.get_rank() == 0:
    (folder / "state.json").write_text(json.dumps(states[0]))
    (folder / "seen.json").write_text(json.dumps(seen))
dist.destroy_process_group()
"""


@pytest.mark.torchrun
def test_a_torchrun_job_resumes_on_other_world_and_batch_sizes(tmp_path):
    write_tokens(tmp_path / "tokens.bin", range(4 * 101))
    (tmp_path / "job.py").write_text(JOB)
    seen = []
    for ranks, batch_size, steps in [(2, 5, 7), (3, 4, 6)]:
        result = torchrun(ranks, tmp_path / "job.py", tmp_path, batch_size, steps)
        assert result.returncode == 0, result.stderr
        seen += json.loads((tmp_path / "seen.json").read_text())
    alone = ts.Loader(ts.open(tmp_path / "tokens.bin").windows(4), 9, seed=5, epochs=None)
    alone.load_state_dict(json.loads((tmp_path / "state.json").read_text()))
    seen += [int(row[0]) // 4 for batch in islice(alone, 8) for row in batch["input_ids"]]
    assert seen == [reference.shuffled_row(101, 5, *divmod(p, 101)) for p in range(70 + 72 + 72)]


ENDLESS = """
import threading, time, torchshards as ts
loader = ts.Loader(ts.from_tokens([range(2**20)]).windows(2**12), 256, epochs=None, threads=2)
batches = iter(loader)
kept = next(batches)
"""
# These batches hold no tensor. torch itself aborts if a daemon thread frees one as Python exits.
IN_A_DAEMON_THREAD = """
counts = ts.Loader(loader.rows, 256, epochs=None, threads=2, fields=["num_targets"])
threading.Thread(target=lambda: all(counts), daemon=True).start()
time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("for batch in batches: raise KeyError('in the loop')", 1),
        (IN_A_DAEMON_THREAD, 0),
        ("print('ready', flush=True)\nfor batch in batches: pass", -signal.SIGINT),
    ],
    ids=["no close", "exception", "daemon thread", "ctrl-c"],
)
def test_the_process_exits_cleanly(ending, status):
    def default_interrupt():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits it as ignored

    with start_python(ENDLESS + ending, preexec_fn=default_interrupt) as process:
        if process.stdout.readline():
            process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == status, errors
    assert errors.strip().endswith({0: "", 1: "'in the loop'"}.get(status, "KeyboardInterrupt"))
    assert bool(errors) == bool(status)


def test_a_forked_child_carries_on_and_leaves_the_parent_alone():
    code = """
        import os, sys, torchshards as ts
        rows = ts.from_tokens([range(100)]).windows(1)
        loader = ts.Loader(rows, 2, fields=["row_ids"], threads=2)
        next(iter(loader))
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        print([batch["row_ids"].tolist() for batch in loader], flush=True)
    """
    child, parent = run_python(code).splitlines()
    assert child == parent and len(json.loads(child)) == 49


def test_someone_elses_bus_error_still_kills_the_process(tmp_path):
    code = """
        import faulthandler, os, resource, sys, numpy as np, torchshards as ts
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        from torchshards.tokens.view import view_of
        native = view_of(ts.open(sys.argv[1])).native
        native.tokens(0, 1)
        faulthandler.enable()  # now each handler has displaced the other once
        native.tokens(0, 1)
        mapped = np.memmap(sys.argv[1], mode="r")
        os.truncate(sys.argv[1], 0)
        mapped.sum()
    """
    with start_python(code, write_tokens(tmp_path / "tokens.bin", range(9000))) as process:
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGBUS and "Bus error" in errors


LATE = """
import sys, warnings
import torch.distributed as dist, torchshards as ts
from torch.testing._internal.distributed.fake_pg import FakeStore
rows = ts.from_tokens([range(8)]).windows(2)
early = [ts.Loader(rows, 1), ts.Loader(rows, 1, world_size=1), ts.stream(sys.argv[1], "bytes", 2)]
dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
for batches in [*early, ts.Loader(rows, 1)]:
    with warnings.catch_warnings(record=True) as caught:
        next(iter(batches))
    print(any("read the same rows" in str(warning.message) for warning in caught))
"""


def test_a_loader_or_stream_that_was_made_before_the_process_group_warns(tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    assert run_python(LATE, tmp_path / "a.txt").split() == ["True", "False", "True", "False"]
