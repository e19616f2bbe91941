"""The examples in each command's --help, and the pictures of `info` and `plan`."""

import glob
import json
import shlex
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import torchshards as ts
from torchshards.cli import main, make_parser
from torchshards.storage.codecs import zstd

from support import no_warnings_shown, sample_texts

COMMANDS = make_parser()[1]
MIXTURE = """
length = 64
[sources.web]
path = "data/web"
weight = 3
[sources.books]
path = "data/web"
weight = 1
[[stages]]
from_tokens = 150e9
weights = { web = 1, books = 1 }
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, gpt2):
    monkeypatch.chdir(tmp_path)
    pages = [
        {"text": text, "url": "a", "meta": {"score": 1}} for text in sample_texts(600, words=80)
    ]
    Path("text.jsonl").write_text("".join(json.dumps(page) + "\n" for page in pages))
    Path("web").mkdir()
    Path("web/0.jsonl.zst").write_bytes(zstd().compress(Path("text.jsonl").read_bytes()))
    loader = ts.Loader(ts.prepare("text.jsonl", "data/web", gpt2, workers=1).windows(64), 2)
    list(islice(loader, 20))
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    Path("mix.toml").write_text(MIXTURE)


@pytest.mark.slow
def test_every_command_has_examples_that_run(folder):
    for name, parser in COMMANDS.items():
        examples = parser.format_help().partition("examples:")[2].strip().splitlines()
        assert examples, name
        for words in map(shlex.split, examples):
            assert words[:2] == ["torchshards", name]
            with no_warnings_shown():
                assert main([found for w in words[1:] for found in glob.glob(w) or [w]]) == 0, words
    assert (
        Path("lengths.png").read_bytes()[:4] == Path("schedule.png").read_bytes()[:4] == b"\x89PNG"
    )


def test_plots_show_the_lengths_and_the_stages(folder, monkeypatch, capsys):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: drawn.append(figure))
    assert main(["info", "data/web", "--plot", "a.svg"]) == 0
    counts, edges, _ = drawn[0].axes[0].patches[0].get_data()
    assert (
        counts.tolist() == np.histogram(ts.open("data/web").document_lengths(), edges)[0].tolist()
    )
    assert counts.sum() == 600

    assert main(["plan", "mix.toml", "--tokens", "300B", "--plot", "a.pdf"]) == 0
    (outline,) = drawn[1].axes[0].collections[0].get_paths()
    for tokens, share in ((140e9, 0.75), (160e9, 0.5)):
        assert outline.contains_points(
            [(tokens, share - 0.01), (tokens, share + 0.01)]
        ).tolist() == [True, False]
    assert [text.get_text() for text in drawn[1].legends[0].texts] == ["web", "books"]
    assert main(["info", "data/web", "--plot", "a.txt"]) == 1 and ".png" in capsys.readouterr().err
