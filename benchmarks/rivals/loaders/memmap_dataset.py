"""The usual first attempt: a Dataset that slices one row from a memmap, in a DataLoader."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..common import ROWS, Data, Run, row_lists, token_rows, widen

SETTINGS = [
    {"workers": 0, "cast": "row"},
    {"workers": 0, "cast": "batch"},
    {"workers": 1, "cast": "batch"},
    {"workers": 2, "cast": "batch"},
]


class NarrowRows(Dataset):
    def __init__(self, path: Path) -> None:
        self.matrix = token_rows(path)

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> np.ndarray:
        return self.matrix[row]


class WideRows(NarrowRows):
    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.from_numpy(self.matrix[row].astype(np.int64))


def start(data: Data, state: int | None, workers: int, cast: str) -> Run:
    dataset, collate = (WideRows, None) if cast == "row" else (NarrowRows, np.array)
    loader = DataLoader(
        dataset(data.tokens),
        batch_sampler=row_lists(state),
        num_workers=workers,
        collate_fn=collate,
    )
    return Run(
        iter(loader) if cast == "row" else map(widen, loader),
        note="a true shuffle; one Python call for each row",
        index="a permutation in memory",
    )
