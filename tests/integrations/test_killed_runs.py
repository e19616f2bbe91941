"""On each real trainer, a killed run that resumes on two ranks equals an unbroken one on one."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import torchshards as ts

from support import ROOT, sample_texts, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.torchrun]
JOBS = Path(__file__).parent / "jobs"


def python_of(environment):
    python = ROOT / ".venv" / environment / "bin/python"
    if not python.exists():
        assert not os.environ.get("CI"), f"{environment} is missing"
        pytest.skip(f"needs {environment}, which `make test-trainers` installs")
    return python


def prepare(folder):
    """An epoch is four steps of 12 packed rows, which differ in their counts of targets."""
    texts = sample_texts(200, words=6)
    count = next(
        n for n in range(20, 200) if len(ts.from_texts(texts[:n], "bytes").packed(32)) == 48
    )
    ts.prepare(iter(texts[:count]), folder / "train", "bytes")
    ts.prepare(iter(sample_texts(9, 1, words=20)), folder / "validation", "bytes")
    (folder / "train.toml").write_text(
        'length = 32\n[sources.a]\npath = "train"\nrows = "packed"\n'
    )


def notes_in(folder):
    """By run and step. The rows are those of all ranks."""
    runs = defaultdict(lambda: defaultdict(lambda: {"rows": []}))
    for log in sorted(folder.glob("rank-*.jsonl")):
        for note in map(json.loads, log.read_text().splitlines()):
            step = runs[note.pop("run")][note.pop("step")]
            step["rows"] = sorted(step["rows"] + note.pop("rows", []))
            step.update(note)
    return runs


@pytest.mark.parametrize(
    "trainer", ["transformers", "lightning", "torchtitan-0.3.0", "torchtitan-0.4.0"]
)
def test_batches_losses_and_validation_are_those_of_an_unbroken_run(tmp_path, trainer):
    name, has_own_environment, _ = trainer.partition("-")
    python = python_of(trainer) if has_own_environment else sys.executable
    prepare(tmp_path)
    killed = torchrun(1, JOBS / f"on_{name}.py", tmp_path, python=python)
    assert "SIGKILL" in killed.stderr, killed.stderr
    resumed = torchrun(2, JOBS / f"on_{name}.py", tmp_path, python=python)
    assert resumed.returncode == 0, resumed.stderr

    runs = notes_in(tmp_path)
    unbroken = runs["unbroken"]
    every_row = ts.open(tmp_path / "train").packed(32).__getitems__(range(48))
    epoch = [row for step in range(4) for row in unbroken[step]["rows"]]
    assert sorted(epoch) == sorted(row.tolist() for row in every_row)
    assert unbroken[5]["validation"] < unbroken[1]["validation"] - 0.01
    for run, steps in {
        "killed": range(5),
        "mid-epoch": range(3, 7),
        "epoch's end": range(4, 7),
    }.items():
        assert sorted(step for step, notes in runs[run].items() if notes["rows"]) == list(steps)
        for step in steps:
            found, expected = runs[run][step], unbroken[step]
            figures = {
                key: pytest.approx(expected[key], rel=2e-5) for key in expected.keys() - {"rows"}
            }
            assert "loss" in found and found == figures | {"rows": expected["rows"]}, (run, step)
