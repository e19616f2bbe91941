"""The manual's samples run, and its links lead somewhere."""

import json
import re
import shutil
import subprocess
import sys

import fsspec
import numpy as np
import pytest

import torchshards as ts
from torchshards.storage.codecs import zstd

from support import ROOT, no_warnings_shown, sample_texts, write_tokens
from support.foreign import FIXTURES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_commands(page, folder):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("torchshards "):
            subprocess.run(f"{sys.executable} -m {line}", shell=True, cwd=folder, check=True)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "web").mkdir()
    texts = sample_texts(4000, words=80)
    pages = [
        {"text": text, "url": f"https://example.com/{number}", "meta": {"score": number % 6}}
        for number, text in enumerate(texts)
    ]
    turns = [{"role": ("user", "assistant")[n % 2], "content": texts[n]} for n in range(400)]
    chats = [{"messages": turns[first : first + 4]} for first in range(0, len(turns), 4)]
    for name, records in {"text.jsonl": pages, "chat.jsonl": chats}.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    text = (folder / "text.jsonl").read_bytes()
    (folder / "web/0.jsonl.zst").write_bytes(zstd().compress(text))
    tokens = np.random.default_rng(0).integers(49_900, 50_257, 2**18)
    write_tokens(folder / "train.bin", tokens)
    for name in ("web", "code"):
        for path in (FIXTURES / "megatron_uint16").glob("corpus*"):
            shutil.copy(path, folder / path.name.replace("corpus", name))
    shutil.copytree(FIXTURES / "litdata_numpy_uint16/data", folder / "litdata-chunks")
    shutil.copytree(FIXTURES / "mds_fixed_uint32/data", folder / "mds-shards")
    run_commands(ROOT / "README.md", folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_samples_run(page, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    for sample in blocks(page, "toml"):
        (workspace / re.match(r"# (\S+)", sample)[1]).write_text(sample)
    namespace = {}
    with no_warnings_shown():
        exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), namespace)
    run_commands(page, workspace)
    assert "ts" in namespace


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
def test_the_object_storage_sample_runs(s3, workspace, monkeypatch):
    s3.put(workspace / "web", f"{s3.url}/text")
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    (sample,) = blocks(ROOT / "docs/storage.md", "py")
    namespace = {"ts": ts}
    with no_warnings_shown():
        exec(sample.replace("s3://bucket", s3.url).replace("/scratch", str(workspace)), namespace)
    assert next(iter(namespace["loader"]))["input_ids"].shape == (32, 2048)
