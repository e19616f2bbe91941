"""JSONL to finished shards with GPT-2's tokenizer, timing whole processes.

    python benchmarks/preparing.py TEXT.jsonl [--tokenizers-1 FOLDER] [--datatrove PYTHON]

FOLDER holds tokenizers 1.x (`make setup` puts it in .venv/tokenizers-1). PYTHON is an interpreter
with datatrove. Every case's tokens are checked against the tiktoken script's.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

import harness

CPUS = len(os.sched_getaffinity(0))
OUTPUT = harness.DATA / "prepared"

TIKTOKEN_SCRIPT = """
import itertools, json, sys
import numpy as np, tiktoken
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
text, output, cpus, merges, vocabulary = sys.argv[1:]
ranks = data_gym_to_mergeable_bpe_ranks(merges, vocabulary)
encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
with open(text, "rb") as lines, open(output + "/tokens.bin", "wb") as out:
    while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 1024)]:
        for ids in encoding.encode_ordinary_batch(texts, num_threads=int(cpus)):
            ids.append(50256)
            out.write(np.array(ids, np.uint16).data)
"""

DATATROVE_SCRIPT = """
import os, sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
text, output, tokenizer = sys.argv[1:]
reader = JsonlReader(os.path.dirname(text), glob_pattern=os.path.basename(text), recursive=False)
writer = DocumentTokenizer(output, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>",
                           shuffle_documents=False)
LocalPipelineExecutor([reader, writer], tasks=1, logging_dir=output + "/logs").run()
"""


def start(command: list[object], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir(parents=True)
    with (harness.DATA / "preparing.log").open("wb") as log:
        return subprocess.Popen(
            list(map(str, command)), env=os.environ | variables, stdout=log, stderr=log
        )


def tokens_written() -> str:
    digest = hashlib.sha256()
    for path in sorted([*OUTPUT.glob("*.bin"), *OUTPUT.glob("*.ds")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def ours(text: Path) -> list[object]:
    return [
        sys.executable,
        "-m",
        "torchshards",
        "prepare",
        text,
        "-o",
        OUTPUT,
        "--tokenizer",
        "gpt2",
    ]


def peak_megabytes(text: Path) -> float:
    """The most that the process and its workers held together, with shared pages counted once."""
    process, peak = start(ours(text), {}), 0
    while process.poll() is None:
        try:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            maps = [
                Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in [process.pid, *children]
            ]
            peak = max(peak, sum(int(found.split("\nPss:")[1].split()[0]) for found in maps))
        except (OSError, IndexError):  # one of them has just ended
            pass
        time.sleep(0.05)
    assert process.returncode == 0
    return peak * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=lambda path: Path(path).resolve())
    parser.add_argument("--tokenizers-1", type=Path)
    parser.add_argument("--datatrove", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(harness.describe_machine())
    text, size = options.text, options.text.stat().st_size
    gpt2 = partial(hf_hub_download, "openai-community/gpt2")

    script = [sys.executable, "-c", TIKTOKEN_SCRIPT, text, OUTPUT, CPUS]
    cases = {
        "tiktoken script": ([*script, gpt2("merges.txt"), gpt2("vocab.json")], {}),
        "torchshards, with gigatoken": (ours(text), {}),
    }
    if options.tokenizers_1:
        alone = {
            "PYTHONPATH": str(options.tokenizers_1.resolve()),
            "TORCHSHARDS_FAST_TOKENIZER": "0",
        }
        cases["torchshards, tokenizers 1.x alone"] = (ours(text), alone)
    if options.datatrove:
        command = [options.datatrove, "-c", DATATROVE_SCRIPT, text, OUTPUT, gpt2("tokenizer.json")]
        cases["datatrove"] = (command, {})
    written: dict[str, str] = {}

    def measure(name: str) -> float:
        process = start(*cases[name])
        began = time.perf_counter()
        assert process.wait() == 0, (harness.DATA / "preparing.log").read_text()
        seconds = time.perf_counter() - began
        written[name] = tokens_written()
        return size / 1e6 / seconds

    samples = harness.interleave({name: partial(measure, name) for name in cases}, options.rounds)
    harness.show(f"{size / 1e6:.0f} MB of JSONL, MB/s", samples, 1)
    for name in list(cases)[1:]:
        same = written[name] == written["tiktoken script"]
        assert same or name == "datatrove", f"{name} gave other tokens than tiktoken"
        title = f"{name} ({'the same' if same else 'OTHER'} ids), over tiktoken"
        harness.compare(title, samples[name], samples["tiktoken script"], "6 for torchshards")

    larger = harness.DATA / "ten-times.jsonl"
    larger.write_bytes(text.read_bytes() * 10)
    memory = {
        "1x": partial(peak_megabytes, text),
        "10x (the same text ten times)": partial(peak_megabytes, larger),
    }
    harness.show("Peak memory of all processes, MB", harness.interleave(memory, 3))
    larger.unlink()


if __name__ == "__main__":
    main()
