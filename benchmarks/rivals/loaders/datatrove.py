"""datatrove's DatatroveFolderDataset in a DataLoader."""

from pathlib import Path

import numpy as np
from datatrove.pipeline.tokens.tokenizer import TokenizedFile
from datatrove.utils.dataset import DatatroveFolderDataset

from ..common import (
    LENGTH,
    ROWS,
    Data,
    Run,
    int64_rows_loader,
    row_lists,
    rows_in_order,
    token_rows,
)

SETTINGS = [
    {"shuffle": "on reading", "workers": 0},
    {"shuffle": "on writing", "workers": 0},
    {"shuffle": "on writing", "workers": 2},
]


def convert(tokens: Path, folder: Path) -> None:
    """Two copies, since datatrove is meant to read in order what it has shuffled on disk."""
    matrix = token_rows(tokens)
    orders = {"plain": range(ROWS), "shuffled": np.random.default_rng(0).permutation(ROWS)}
    for name, order in orders.items():
        file = TokenizedFile(str(folder / name), "tokens.ds", save_final_metadata=True)
        for row in order:
            file.write_bytes(matrix[row].tobytes())
        file.close()


def start(data: Data, state: int | None, shuffle: str, workers: int) -> Run:
    if shuffle == "on reading":
        name, order = "plain", row_lists(state)
        note, index = "a true shuffle; a seek and a read for each row", "a permutation in memory"
    else:
        name, order = "shuffled", rows_in_order(state)
        note, index = "reads a copy shuffled beforehand, in the same order every epoch", "none"
    # Its rows have one token more than seq_len.
    dataset = DatatroveFolderDataset(str(data.folder / name), LENGTH - 1, filename_pattern="*.ds")
    return Run(int64_rows_loader(dataset, "input_ids", order, workers), note, index)
