"""Short forms of benchmarks/soak.py, and proof that its checks can fail."""

import mmap
import os
import re
import runpy
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from support import ROOT

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "benchmarks" / "soak.py"


def soak(arguments):
    command = [sys.executable, SCRIPT, *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def test_killed_ranks_lose_and_repeat_no_row():
    result = soak("kills --kills 50 --documents 2000")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"shuffle=(\w+): 50 kills", result.stdout) == ["True", "block"]


def test_killed_ranks_that_change_length_lose_and_repeat_no_token():
    result = soak("lengths --lengths 30 --tokens 400000")
    assert result.returncode == 0, result.stderr
    assert int(re.match(r"30 kills, and steps at (\d+) different", result.stdout)[1]) > 10


@pytest.mark.parametrize(
    "command", ["kills --kills 2 --documents 2000", "lengths --lengths 2 --tokens 400000"]
)
def test_resuming_one_step_late_is_caught(command):
    result = soak(f"{command} --late")
    assert result.returncode == 1
    assert re.match(r"failed: \w+ row \d+ came again", result.stderr), result.stderr


def test_an_exclusion_that_is_forgotten_is_caught():
    result = soak("lengths --lengths 8 --tokens 400000 --forget")
    assert result.returncode == 1 and "has an excluded document" in result.stderr


@pytest.mark.parametrize(("command", "count"), [("steps", 50_000), ("loaders", 100)])
def test_nothing_grows(command, count):
    result = soak(f"{command} --{command} {count}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.splitlines()[-2].split()[0] == f"{count:,}"


@pytest.mark.parametrize("resource", ["memory_kib", "descriptors", "threads", "mappings"])
def test_a_leak_is_caught(resource):
    script = runpy.run_path(str(SCRIPT))

    def leaking(held):
        yield 1
        # Far more than is allowed, since what earlier tests left may be freed meanwhile.
        for _ in range(64):
            if resource == "memory_kib":
                held.enter_context(mmap.mmap(-1, 2**20, mmap.MAP_PRIVATE)).write(bytes(2**20))
            elif resource == "descriptors":
                held.callback(os.close, os.open(SCRIPT, os.O_RDONLY))
            elif resource == "mappings":
                held.enter_context(mmap.mmap(-1, 1))
            else:
                (waiting := threading.Timer(240, int)).start()
                held.callback(waiting.join)
                held.callback(waiting.cancel)
        yield 2

    # Only this one is held to its level: threads, for one, take memory and mappings too.
    limits = dict.fromkeys(script["Usage"]._fields, 2**40)
    del limits[resource]
    with ExitStack() as held, pytest.raises(script["Failure"], match=f"{resource} grew"):
        script["watch"]("rounds", leaking(held), script["SLACK"]._replace(**limits))
