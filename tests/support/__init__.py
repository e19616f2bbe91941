"""Helpers that tests share."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
import warnings
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np

from torchshards.storage.lock import exclusive
from torchshards.tokens.view import view_of

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


def build_native(target):
    out = ROOT / "build" / "native" / sys.implementation.cache_tag
    command = ["make", f"-j{len(os.sched_getaffinity(0))}", "-C", ROOT / "tests" / "native"]
    command += [f"OUT={out}", f"PYTHON={sys.executable}", out / target]
    out.mkdir(parents=True, exist_ok=True)
    with exclusive(out / f"{target.partition('/')[0]}.lock"):  # tests run side by side
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return out / target


def write_tokens(path, tokens, dtype="uint16"):
    np.asarray(tokens, dtype).tofile(path)
    return path


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def sample_texts(count, seed=0, words=40):
    generator = np.random.default_rng(seed)
    choices = np.array(["the", "naïve", "cat", "sat.", "你好", "42", "it's", "\n", "🙂", "Zebra"])
    return [
        f"Text {number}: " + " ".join(generator.choice(choices, generator.integers(1, words))) + "."
        for number in range(count)
    ]


def documents_of(corpus):
    ends = np.cumsum(corpus.document_lengths())
    return [
        part.tolist()
        for part in np.split(view_of(corpus).native.tokens(0, corpus.num_tokens), ends)[:-1]
    ]


def texts_of(corpus):
    """Of a corpus made with the byte tokenizer."""
    documents = documents_of(corpus)
    assert all(document[-1] == 256 for document in documents)
    return [bytes(document[:-1]).decode() for document in documents]


def plain(batch):
    return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in batch.items()}


def row_ids(loader, steps=None):
    return [batch["row_ids"].tolist() for batch in islice(loader, steps)]


def sha256_int64(values):
    return hashlib.sha256(np.asarray(values, "<i8").tobytes()).hexdigest()


def snapshot(folder, hidden=True):
    """Every file's content, by name."""
    files = folder.rglob("*") if hidden else folder.glob("[!.]*")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files if path.is_file()}


@contextmanager
def no_warnings_shown():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def run_python(code, *arguments, **options):
    with start_python(code, *arguments, **options) as process:
        try:
            output, errors = process.communicate(timeout=240)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output


def torchrun(ranks, *arguments, python=sys.executable):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=240, env=variables
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
