"""The idea of nanoGPT's get_batch: every row starts at an offset drawn at random."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ..common import BATCH, LENGTH, TOKENS, Data, Run

# nanoGPT maps the file anew for every batch, to keep the process's resident memory down.
SETTINGS = [{"remap": True}, {"remap": False}]


def batches(path: Path, skip: int, remap: bool) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    torch.randint(TOKENS - LENGTH, (skip, BATCH), generator=generator)
    tokens = None
    while True:
        if remap or tokens is None:
            tokens = np.memmap(path, np.uint16, "r")
        offsets = torch.randint(TOKENS - LENGTH, (BATCH,), generator=generator).tolist()
        rows = [tokens[offset : offset + LENGTH].astype(np.int64) for offset in offsets]
        yield torch.stack(list(map(torch.from_numpy, rows)))


def start(data: Data, state: int | None, remap: bool) -> Run:
    return Run(
        batches(data.tokens, state or 0, remap),
        note="draws with replacement, so an epoch's worth misses 37% of the tokens; no targets",
        index="none",
        resume="has no state, so the random draws are skipped",
    )
