"""Installs outside the checkout, as a user would. It needs the package index."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

from support import ROOT

pytestmark = pytest.mark.slow

MAIN_JOB = """
import importlib.util, os, sys, torch, torchshards as ts
assert ts.__file__.startswith(sys.prefix), ts.__file__
assert os.path.isfile(ts.include_paths()[0] + "/torchshards/gather.h")
(batch,) = ts.Loader(ts.open("corpus").windows(3), 1)
has_kernel = importlib.util.find_spec("torchshards._cuda") is not None
print(batch["input_ids"].tolist(), os.path.realpath(torch.__file__), has_kernel)
"""


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch):
    monkeypatch.setenv("TORCHSHARDS_OPTIMISE", "0")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of just what is, or is about to be, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("csrc", "torchshards"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=folder)
    return folder


def install_and_run_the_main_job(folder, requirement, **variables):
    """In a new environment that already has this torch. Says whether the kernel was built."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    packages = sysconfig.get_path("purelib", vars={"base": str(folder / "env")})
    for path in Path(site.getsitepackages()[0]).iterdir():
        if "torchshards" not in path.name and not Path(packages, path.name).exists():
            Path(packages, path.name).symlink_to(path)
    commands = folder / "env/bin"
    output = run(
        commands / "python",
        "-m",
        "pip",
        "install",
        requirement,
        cwd=folder,
        env=os.environ | variables,
    )
    assert "Installing collected packages: torchshards\n" in output
    (folder / "text.txt").write_text("hi")
    run(
        commands / "torchshards",
        "prepare",
        "text.txt",
        "-o",
        "corpus",
        "--tokenizer=bytes",
        cwd=folder,
    )
    output, _, has_kernel = run(commands / "python", "-c", MAIN_JOB, cwd=folder).rpartition(" ")
    assert output == f"[[104, 105, 256]] {os.path.realpath(torch.__file__)}"
    return has_kernel == "True\n"


def test_an_sdist_builds_a_wheel_that_runs(repository, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, repository)
    (sdist,) = tmp_path.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"torchshards/py.typed", "torchshards/_C.pyi", "torchshards/_cuda.pyi"} <= names
    has_nvcc = shutil.which("nvcc") is not None and os.environ.get("TORCHSHARDS_CUDA") != "0"
    assert install_and_run_the_main_job(tmp_path, wheel) >= has_nvcc


def test_a_git_url_installs_without_a_working_nvcc(repository, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\nexit 1")
    (tmp_path / "bin/nvcc").chmod(0o755)
    variables = {"CUDA_HOME": str(tmp_path), "TORCHSHARDS_CUDA": "auto"}
    assert not install_and_run_the_main_job(tmp_path, f"git+file://{repository}", **variables)
