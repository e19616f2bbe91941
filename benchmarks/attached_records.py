"""Tokens with a 20 KB record for each row: `rows.attach` against a look-up in the loop.

    python benchmarks/attached_records.py

What counts is the time for which the training thread is held up. Between batches it sleeps, as it
does while a GPU works. The look-up is `get_many` of the batch's row_ids, and `default_collate`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate

import torchshards as ts

import harness

BATCH, LENGTH, TOP, ROWS = 32, 256, 20, 16_384
STEPS, MODEL_SECONDS = 200, 0.003


def teach(batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    ids = batch["input_ids"][..., None] + torch.arange(TOP)
    return {"top_logits": ids.bfloat16(), "top_ids": ids.short()}


def held_up(next_batch: Callable[[], object]) -> float:
    """Records for each second that the thread spends getting and dropping batches."""
    seconds = 0.0
    for _ in range(STEPS):
        time.sleep(MODEL_SECONDS)
        start = time.perf_counter()
        next_batch()
        seconds += time.perf_counter() - start
    return STEPS * BATCH / seconds


def main() -> None:
    rows = ts.open(harness.random_tokens(ROWS * LENGTH)).windows(LENGTH)
    cache = ts.fill_cache(harness.DATA / "attached-records", rows, teach, 256)
    harness.settle(harness.DATA / "attached-records")
    options = {"epochs": None, "fields": ["input_ids", "targets", "row_ids"]}
    tokens, attached = (
        iter(ts.Loader(each, BATCH, **options)) for each in (rows, rows.attach(cache))
    )

    def looked_up() -> dict[str, Any]:
        batch = next(tokens)
        return batch | default_collate(cache.get_many(batch["row_ids"]))

    ours, theirs = next(attached), looked_up()
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in ours)
    ways = {"get_many": looked_up, "attach": attached.__next__}
    for title, measure, target in (
        ("Records a second of the training thread's time", held_up, "5"),
        (
            "Records a second with no model",
            lambda way: BATCH * harness.steps_per_second(way, 0.5),
            "none",
        ),
    ):
        samples = harness.interleave({name: partial(measure, way) for name, way in ways.items()}, 9)
        harness.show(title, samples)
        harness.compare("times get_many", samples["attach"], samples["get_many"], target)


if __name__ == "__main__":
    print(harness.describe_machine())
    main()
