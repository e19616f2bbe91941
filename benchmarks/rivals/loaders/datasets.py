"""Hugging Face datasets: a memory-mapped Arrow table, indexed with a batch of rows at a time."""

from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import torch
from torch.utils.data import DataLoader

from ..common import BATCH, LENGTH, Data, Run, row_lists, token_rows, widen

SETTINGS = [
    {"form": "torch", "workers": 0},
    {"form": "numpy", "workers": 0},
    {"form": "arrow", "workers": 0},
    {"form": "arrow", "workers": 2},
]


def convert(tokens: Path, folder: Path) -> None:
    column = pa.FixedSizeListArray.from_arrays(pa.array(token_rows(tokens).ravel()), LENGTH)
    # Given a fingerprint, it does not hash the whole table.
    dataset = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="tokens")
    dataset.save_to_disk(str(folder), num_shards=1)


def from_arrow(table: pa.Table) -> torch.Tensor:
    return widen(table.column(0).combine_chunks().values.to_numpy().reshape(BATCH, LENGTH))


def from_columns(columns: dict[str, Any]) -> torch.Tensor:
    return torch.as_tensor(columns["input_ids"])  # these formats widen integers themselves


def start(data: Data, state: int | None, form: str, workers: int) -> Run:
    dataset = datasets.load_from_disk(str(data.folder)).with_format(form)
    collate = from_arrow if form == "arrow" else from_columns
    if workers:
        loader = DataLoader(
            dataset, None, sampler=row_lists(state), num_workers=workers, collate_fn=collate
        )
    else:
        loader = (collate(dataset[rows]) for rows in row_lists(state))
    return Run(
        iter(loader),
        note="a true shuffle; the row length is fixed when the table is written",
        index="a permutation in memory",
    )
