"""What the trainer examples share. Start any of them, kill it, and start it again:

    torchrun --nproc-per-node 2 examples/trainers/ddp.py CORPUS CORPUS... --folder run

Each rank notes the rows of every step in the folder, so that runs can be compared.
"""

import argparse
import atexit
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import torchshards as ts

FIELDS = ("input_ids", "targets", "source_ids", "row_ids")
CHECKPOINT_EVERY = 4

parser = argparse.ArgumentParser()
parser.add_argument("corpora", nargs="+", type=Path)
parser.add_argument("--folder", type=Path, required=True)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--die-at", type=int, help="be killed at this step, as if pre-empted")
options = parser.parse_args()
options.folder.mkdir(parents=True, exist_ok=True)
# gloo's threads free the last collective's tensors a moment after it has returned. That needs the
# GIL, and a thread that asks for it while Python shuts down aborts the process.
atexit.register(time.sleep, 0.5)


def make_mix() -> ts.Mix:
    return ts.Mix({path.name: ts.open(path).windows(16) for path in options.corpora})


def make_model() -> nn.Module:
    vocab_size = ts.open(options.corpora).vocab_size
    return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))


def loss_of(model: nn.Module, batch: dict[str, torch.Tensor], step: int) -> torch.Tensor:
    if step == options.die_at:
        os.kill(os.getpid(), signal.SIGKILL)
    with (options.folder / f"rank-{os.environ['RANK']}.jsonl").open("a") as log:
        rows = torch.stack([batch["source_ids"], batch["row_ids"]], 1).tolist()
        print(json.dumps({"step": step, "rows": rows}), file=log)
    logits = model(batch["input_ids"])
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
