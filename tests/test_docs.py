"""The manual's samples run and print what it shows, and its links lead somewhere.

Each page runs in its own copy of the sample data, from top to bottom. An `output` block holds what
the sample before it prints. In it, `...` stands for anything, and the amount of space is free.
A `py` block is not run, nor is any command but `torchshards`.
"""

import doctest
import glob
import re
import shlex
import shutil
import subprocess
import sys

import fsspec
import pytest

import torchshards as ts
from torchshards import cli

from support import DATA, ROOT, no_warnings_shown
from support.foreign import FIXTURES

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands_in(sample):
    lines = sample.replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("torchshards ")]


def has_samples(page):
    return any(
        kind == "python" or (kind == "sh" and commands_in(text)) for kind, text in blocks_of(page)
    )


def run_command(line):
    words = shlex.split(line, comments=True)[1:]
    expanded = [
        name for word in words for name in sorted(glob.glob(word) if "*" in word else ()) or [word]
    ]
    assert cli.main(expanded) == 0, line


def is_shown(printed, shown):
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return bool(shown.strip(". \n")) and doctest.OutputChecker().check_output(
        shown, printed, options
    )


@pytest.fixture(scope="module")
def sample_data(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("manual")
    subprocess.run([sys.executable, ROOT / "examples/sample_data.py", folder], check=True)
    for name in ("web", "code"):
        for path in (FIXTURES / "megatron_uint16").glob("corpus*"):
            shutil.copy(path, folder / path.name.replace("corpus", name))
    stand_ins = {  # for the reader's own files, in moving.md
        "litdata-chunks": "token_files/litdata_numpy_uint16/data",
        "mds-shards": "token_files/mds_fixed_uint32/data",
        "packed-tokens": "packed_tokens/manifest_uint16",
        "npz-cache": "record_cache/uncompressed",
        "steps": "arrow_series/equal_length",
        "sawtooth": "arrow_series/ragged",
        "stories": "padded_rows",
    }
    for name, original in stand_ins.items():
        shutil.copytree(DATA / original, folder / name)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_samples, PAGES)), ids=lambda page: page.name)
def test_samples_run_and_print_what_is_shown(page, sample_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample_data, tmp_path / "work"))
    namespace, printed, faults = {}, "", []
    for kind, text in blocks_of(page):
        if kind == "output" and not is_shown(printed, text):
            faults.append(f"It shows:\n{text}but the sample prints:\n{printed}")
        with no_warnings_shown():
            if kind == "python":
                exec(compile(text, page.name, "exec"), namespace)
            for line in commands_in(text) if kind == "sh" else ():
                run_command(line)
        if kind == "toml":
            (tmp_path / "work" / re.match(r"# (\S+)", text)[1]).write_text(text)
        printed = capsys.readouterr().out.replace(f"{tmp_path}/work/", "")
    assert not faults, "\n".join(faults)


def test_a_wrong_or_empty_output_is_noticed():
    assert is_shown("a  1\nb 2\n", "a 1\nb ...\n")
    assert not is_shown("a 2\n", "a 1\n") and not is_shown("a\n", "...\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-")
            for h in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings


@pytest.mark.slow
def test_the_object_storage_sample_runs(s3, sample_data, tmp_path, monkeypatch):
    s3.put(sample_data / "web", f"{s3.url}/text")
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    sample = next(text for kind, text in blocks_of(ROOT / "docs/storage.md") if kind == "py")
    namespace = {"ts": ts}
    with no_warnings_shown():
        exec(sample.replace("s3://bucket", s3.url).replace("/scratch", str(tmp_path)), namespace)
    assert next(iter(namespace["loader"]))["input_ids"].shape == (32, 2048)
