"""What the jobs share. Each takes a folder that test_killed_runs.py has filled.

Alone, a job trains in large batches, and then with accumulation until it is killed. On two ranks,
it resumes the killed run from two of its checkpoints.
"""

import json
import os
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

FOLDER = Path(sys.argv[1])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LENGTH, STEP_ROWS, STEPS, EPOCH_STEPS, KILLED_AT = 32, 12, 7, 4, 5


@dataclass
class Run:
    name: str
    accumulation: int
    resumes_at: int = 0

    @property
    def batch_size(self):
        return STEP_ROWS // RANKS // self.accumulation

    def note(self, step, **facts):
        if self.name == "killed" and step == KILLED_AT and "rows" in facts:
            os.kill(os.getpid(), signal.SIGKILL)
        with (FOLDER / f"rank-{RANK}.jsonl").open("a") as log:
            print(json.dumps({"run": self.name, "step": step, **facts}), file=log)


def sample_in_the_manual(trainer):
    page = (Path(__file__).parents[3] / "docs/trainers.md").read_text()
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    return next(block for block in blocks if f"integrations.{trainer}" in block)


def finish():
    """gloo's threads can abort Python's ordinary exit, if they are still freeing tensors."""
    torch.distributed.barrier()
    os._exit(0)


RUNS = (
    [Run("unbroken", 1), Run("killed", 3)]
    if RANKS == 1
    else [Run("mid-epoch", 2, EPOCH_STEPS - 1), Run("epoch's end", 2, EPOCH_STEPS)]
)
