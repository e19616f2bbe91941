"""OLMo-core's NumpyFSLDataLoader, whose format is the bare token file."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from olmo_core.data import DataCollator, NumpyFSLDataLoader, NumpyFSLDataset

from ..common import BATCH, LENGTH, Data, Run, stack
from harness import EOS_ID, VOCAB_SIZE

SETTINGS = [
    {"workers": 0, "threads": 4, "pad": True},  # its defaults
    {"workers": 0, "threads": 0, "pad": True},
    {"workers": 0, "threads": 0, "pad": False},
    {"workers": 2, "threads": 0, "pad": False},
]


def unpadded(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Stands in for DataCollator, which pads every row even when all are full."""
    return {"input_ids": stack(rows, "input_ids")}


def epochs(loader: NumpyFSLDataLoader, epoch: int) -> Iterator[torch.Tensor]:
    while True:
        loader.reshuffle(epoch)
        for batch in loader:
            yield batch["input_ids"]
        loader.reset()
        epoch += 1


def start(data: Data, state: dict[str, Any] | None, workers: int, threads: int, pad: bool) -> Run:
    dataset = NumpyFSLDataset(
        str(data.tokens),
        sequence_length=LENGTH,
        pad_token_id=EOS_ID,
        eos_token_id=EOS_ID,
        vocab_size=VOCAB_SIZE,
        dtype=np.uint16,
    )
    loader = NumpyFSLDataLoader(
        dataset,
        collator=DataCollator(EOS_ID) if pad else unpadded,
        global_batch_size=BATCH * LENGTH,
        work_dir=data.scratch,
        num_workers=workers,
        num_threads=threads,
    )
    if state:
        loader.load_state_dict(state)
    return Run(
        epochs(loader, state["epoch"] if state else 1),
        note="a true shuffle; opens the file anew for each row",
        index="a permutation in a file",
        resume="load_state_dict, with its index file kept",
        save=loader.state_dict,
    )
