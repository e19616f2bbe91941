"""The main job, for an installed wheel. `.ci/wheel` runs it where there is no compiler."""

import json
import lzma
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch

import torchshards as ts
from torchshards import _cuda


def main(folder):
    assert ts.__file__.startswith(sys.prefix) and _cuda.launches() == 0
    assert not any(map(shutil.which, ("cc", "gcc", "g++", "clang", "nvcc")))
    with lzma.open(Path(__file__).parents[1] / "examples/data/devil.jsonl.xz") as lines:
        entries = list(map(json.loads, lines))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(entries), folder / "text.parquet")
    command = [
        "torchshards",
        "prepare",
        "text.parquet",
        "-o",
        "corpus",
        "--keep",
        "word",
        "--quiet",
    ]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    corpus, tokenizer = ts.open(folder / "corpus"), ts.load_tokenizer("gpt2")
    assert tokenizer.decode(corpus.document(7)[:-1]) == entries[7]["text"]
    assert corpus.column("word").to_pylist() == [entry["word"] for entry in entries]
    rows = corpus.windows(128, shuffle_documents=True)
    first, resumed = ts.Loader(rows, 8), ts.Loader(rows, 4, rank=1, world_size=2)
    list(islice(first, 5))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for whole, half in zip(first, resumed, strict=True):
        assert torch.equal(whole["input_ids"][4:], half["input_ids"])
        assert torch.equal(half["input_ids"][:, 1:], half["targets"][:, :-1])
    assert resumed.step == len(rows) // 8
    print(f"torch {torch.__version__}: prepared {corpus.num_tokens:,} tokens, loaded and resumed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
