"""torchdata's StatefulDataLoader and nodes. Neither reads files, so they wrap a NumPy gather."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from ..common import BATCH, ROWS, Data, Run, forever, token_rows, widen

SETTINGS = [
    {"api": "StatefulDataLoader", "fetch": "row", "workers": 0},
    {"api": "StatefulDataLoader", "fetch": "batch", "workers": 0},
    {"api": "StatefulDataLoader", "fetch": "batch", "workers": 2},
    {"api": "nodes", "fetch": "batch", "workers": 0},
    {"api": "nodes", "fetch": "batch", "workers": 2},
]


class Rows(Dataset):
    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> np.ndarray:
        return self.matrix[row]


class BatchedRows(Rows):
    def __getitems__(self, rows: list[int]) -> np.ndarray:
        return self.matrix[rows]


class ShuffledBatches:
    """A sampler of whole batches, which spares nodes a step for each row."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Any:
        return iter(np.random.default_rng(self.epoch).permutation(ROWS).reshape(-1, BATCH))


def start(data: Data, state: dict[str, Any] | None, api: str, fetch: str, workers: int) -> Run:
    matrix = token_rows(data.tokens)
    if api == "nodes":
        order = nodes.SamplerWrapper(ShuffledBatches())
        loader = nodes.Loader(
            nodes.ParallelMapper(
                order, lambda rows: widen(matrix[rows]), workers, prebatch=8 if workers else None
            )
        )
    else:
        loader = StatefulDataLoader(
            (BatchedRows if fetch == "batch" else Rows)(matrix),
            BATCH,
            shuffle=True,
            generator=torch.Generator().manual_seed(0),
            num_workers=workers,
            persistent_workers=workers > 0,
            collate_fn=widen,
        )
    if state:
        loader.load_state_dict(state)
    return Run(
        forever(loader),
        note=f"a true shuffle; has no reader, so this is our NumPy gather of each {fetch} in it",
        index="a permutation in memory",
        resume="load_state_dict",
        save=loader.state_dict,
    )
