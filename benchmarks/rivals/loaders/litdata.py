"""litdata's StreamingDataset with its TokensLoader."""

from pathlib import Path
from typing import Any

import numpy as np
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

from ..common import BATCH, LENGTH, Data, Run, forever, token_rows, widen

SETTINGS = [{"workers": 0}, {"workers": 1}, {"workers": 2}]
ROWS_A_CHUNK = 2**14  # 64 MiB, the size that litdata advises


def convert(tokens: Path, folder: Path) -> None:
    # Cache is the writer behind optimize(). Rows stored as arrays load faster than tensors do.
    cache = Cache(str(folder), chunk_size=ROWS_A_CHUNK * LENGTH, item_loader=TokensLoader())
    for number, row in enumerate(token_rows(tokens)):
        cache[number] = row
    cache.done()
    cache.merge()


def start(data: Data, state: dict[str, Any] | None, workers: int) -> Run:
    dataset = StreamingDataset(
        str(data.folder),
        cache_dir=str(data.scratch),
        item_loader=TokensLoader(LENGTH),
        shuffle=True,
        drop_last=True,
    )
    # Workers hand over uint16, which costs less than an int64 tensor in shared memory.
    loader = StreamingDataLoader(
        dataset, batch_size=BATCH, num_workers=workers, collate_fn=np.array
    )
    if state:
        loader.load_state_dict(state)
    return Run(
        map(widen, forever(loader)),
        note="shuffles 64 MiB chunks, blocks of 256 rows in each, and then the rows in each block",
        index="one chunk's order in memory",
        resume="load_state_dict",
        save=loader.state_dict,
    )
