"""The CPU time of a clean build of this checkout, against that of another commit.

python benchmarks/building.py COMMIT [ROUNDS]

Each build runs in a fresh copy, without ccache. The CUDA kernel is built if there is an nvcc,
unless TORCHSHARDS_CUDA says otherwise. A round takes several minutes.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness

ROOT = Path(__file__).resolve().parents[1]
FOLDERS, FILES = ("csrc", "torchshards"), ("setup.py", "pyproject.toml", "README.md")


def copy_checkout(target: Path) -> None:
    for name in FOLDERS:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("*.so"))
    for name in FILES:
        shutil.copy(ROOT / name, target)


def copy_commit(commit: str, target: Path) -> None:
    archive = subprocess.check_output(["git", "archive", commit, *FOLDERS, *FILES], cwd=ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=target, check=True)


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def build(copy_to: Callable[[Path], None]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        copy_to(Path(folder))
        before = cpu_seconds_of_children()
        subprocess.run(
            [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"],
            cwd=folder,
            env=os.environ | {"CCACHE_DISABLE": "1"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return cpu_seconds_of_children() - before


def main(commit: str, rounds: str = "1") -> None:
    print(harness.describe_machine())
    copies = {"this": copy_checkout, commit: partial(copy_commit, commit)}
    samples = harness.interleave({k: partial(build, v) for k, v in copies.items()}, int(rounds))
    mode = os.environ.get("TORCHSHARDS_CUDA", "auto")
    harness.show(f"A clean build with TORCHSHARDS_CUDA={mode}, CPU seconds", samples)
    harness.compare(f"this over {commit}", samples["this"], samples[commit], "0.5 or less")


if __name__ == "__main__":
    main(*sys.argv[1:])
