"""Mosaic Streaming's StreamingDataset, and its LocalDataset, over MDS shards."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..common import BATCH, LENGTH, ROWS, Data, Run, Source, forever, row_lists, token_rows, widen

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
# Left out as slower: reading in place, which opens a shard on the server for every row, and most
# ways of iterating, which add a lock for every row. The one that is kept shuffles within a shard,
# so that the first batch waits for only one.
ONE_SHARD_AT_A_TIME = {"shuffle_algo": "py1s", "num_canonical_nodes": 1, "predownload": 64 * BATCH}
COLD_SETTINGS = {
    "slow": [{"api": "by index", "workers": 8}, {"api": "by index", "workers": 0}],
    "s3": [
        {"api": "by index", "workers": 0},
        {"api": "by index", "workers": 2},
        {"api": "iterated", "workers": 2, **ONE_SHARD_AT_A_TIME},
    ],
}


def convert(tokens: Path, folder: Path) -> None:
    # With the type and the shape in the column, a sample has no header to decode.
    columns = {"tokens": f"ndarray:uint16:{LENGTH}"}
    with streaming.MDSWriter(out=str(folder), columns=columns) as writer:
        for row in token_rows(tokens):
            writer.write({"tokens": row})


def collate(rows: list[dict[str, np.ndarray]]) -> np.ndarray:
    """Workers hand over uint16, which costs less than an int64 tensor in shared memory."""
    return np.array([row["tokens"] for row in rows])


def streaming_loader(dataset: streaming.StreamingDataset, workers: int) -> DataLoader:
    return streaming.StreamingDataLoader(
        dataset,
        BATCH,
        num_workers=workers,
        collate_fn=lambda rows: [collate(rows)],  # it counts the rows of the first item
    )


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
    loader = streaming_loader(dataset, workers)
    if state:
        loader.load_state_dict(state)
    return Run(
        (widen(rows) for [rows] in forever(loader)),
        note="shuffles shards, then rows over a block of them; a lock and an open for each row",
        index="the epoch's order in shared memory",
        resume="load_state_dict",
        save=loader.state_dict,
    )


class ByIndex(Dataset):
    """Hides that a StreamingDataset is iterable, since a DataLoader would refuse it a sampler."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        return self.dataset.get_item(row)


def cold_epoch(source: Source, api: str, workers: int, **options: Any) -> Iterator[torch.Tensor]:
    """The api "by index" fetches a shard when it is first read, and takes no lock for a row."""
    dataset = streaming.StreamingDataset(
        remote=source.location, local=source.cache, batch_size=BATCH, shuffle=True, **options
    )
    if api == "iterated":
        return (widen(rows) for [rows] in streaming_loader(dataset, workers))
    order = itertools.islice(row_lists(None), ROWS // BATCH)
    loader = DataLoader(
        ByIndex(dataset), batch_sampler=order, num_workers=workers, collate_fn=collate
    )
    return map(widen, loader)
