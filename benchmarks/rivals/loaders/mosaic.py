"""Mosaic Streaming's StreamingDataset, and its LocalDataset, over MDS shards."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from ..common import BATCH, LENGTH, Data, Run, forever, row_lists, token_rows, widen

# Its image datasets import torchvision, which would bring another torch with it.
sys.modules["streaming.vision"] = ModuleType("streaming.vision")

import streaming  # noqa: E402

SETTINGS = [
    {"api": "StreamingDataset", "workers": 0, "predownload": 8 * BATCH},  # its defaults
    {"api": "StreamingDataset", "workers": 2, "predownload": 8 * BATCH},
    {"api": "StreamingDataset", "workers": 2, "predownload": 64 * BATCH},
    {"api": "LocalDataset", "workers": 0},
    {"api": "LocalDataset", "workers": 2},
]


def convert(tokens: Path, folder: Path) -> None:
    # With the type and the shape in the column, a sample has no header to decode.
    columns = {"tokens": f"ndarray:uint16:{LENGTH}"}
    with streaming.MDSWriter(out=str(folder), columns=columns) as writer:
        for row in token_rows(tokens):
            writer.write({"tokens": row})


def collate(rows: list[dict[str, np.ndarray]]) -> np.ndarray:
    """Workers hand over uint16, which costs less than an int64 tensor in shared memory."""
    return np.array([row["tokens"] for row in rows])


def start(data: Data, state: Any, api: str, workers: int, predownload: int | None = None) -> Run:
    if api == "LocalDataset":
        dataset = streaming.LocalDataset(str(data.folder))
        loader = DataLoader(
            dataset, batch_sampler=row_lists(state), num_workers=workers, collate_fn=collate
        )
        return Run(
            map(widen, loader),
            note="a true shuffle by our sampler, with no streaming; opens a shard for each row",
            index="a permutation in memory",
        )
    dataset = streaming.StreamingDataset(
        local=str(data.folder), batch_size=BATCH, shuffle=True, predownload=predownload
    )
    loader = streaming.StreamingDataLoader(
        dataset,
        BATCH,
        num_workers=workers,
        collate_fn=lambda rows: [collate(rows)],  # it counts the rows of the first item
    )
    if state:
        loader.load_state_dict(state)
    return Run(
        (widen(rows) for [rows] in forever(loader)),
        note="shuffles shards, then rows over a block of them; a lock and an open for each row",
        index="the epoch's order in shared memory",
        resume="load_state_dict",
        save=loader.state_dict,
    )
