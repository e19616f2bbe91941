import os
import re
import subprocess
import sys

import pytest

from support import DATA, ROOT

pytestmark = pytest.mark.slow


def run(name, *arguments, **variables):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_learns_and_resumes_offline(tmp_path):
    output = run("demo.py", "--seconds=1", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "uses bytes" in output and "exactly the batch" in output and "M tokens/s" in output
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < first - 1


def test_tinystories_from_local_files(tmp_path, gpt2):
    files = DATA / "padded_rows"
    output = run(
        "tinystories.py",
        tmp_path,
        "--train",
        files / "train.txt",
        "--validation",
        files / "val.txt",
    )
    assert output.count("a batch of [32, ") == 2
    assert output.splitlines()[-1].strip() in " ".join((files / "val.txt").read_text().split())
