"""Grain's MapDataset. It has no reader for token files, so it wraps a NumPy gather."""

from typing import Any

import grain

from ..common import BATCH, ROWS, Data, Run, token_rows, widen

SETTINGS = [
    {"fetch": "row", "threads": 0},
    {"fetch": "batch", "threads": 0},
    {"fetch": "batch", "threads": 1},
    {"fetch": "batch", "threads": 2},
]


def start(data: Data, state: dict[str, Any] | None, fetch: str, threads: int) -> Run:
    matrix = token_rows(data.tokens)
    if fetch == "row":
        source, collate = grain.MapDataset.source(matrix), widen
    else:
        source, collate = grain.MapDataset.range(ROWS), lambda rows: widen(matrix[rows])
    batches = source.shuffle(seed=0).repeat().batch(BATCH, batch_fn=collate)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
    iterator = iter(batches.to_iter_dataset(options))
    if state:
        iterator.set_state(state)
    return Run(
        iterator,
        note=f"a computed permutation of all rows, around our NumPy gather of each {fetch}",
        index="none",
        resume="set_state",
        save=iterator.get_state,
    )
