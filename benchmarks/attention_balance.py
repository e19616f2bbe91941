"""How much assign="cost" shortens the slowest rank's attention, for rows of 32,768 tokens.

    python benchmarks/attention_balance.py text.jsonl

real_text.py makes the text. Each rank's time is that of causal attention within each segment of
its batch, on the CPU, for one head of 16 dimensions. Of each step's ranks, the two with the largest
sums of squared lengths are timed, one after the other.
"""

import sys
import tempfile
import time
from itertools import islice

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import torchshards as ts

import harness

LENGTH, RANKS, STEPS, TIMED_STEPS = 32768, 8, 200, 8


def attention_seconds(segments: list[int], queries: torch.Tensor) -> float:
    start = time.perf_counter()
    for length in segments:
        part = queries[:, :, :length]
        scaled_dot_product_attention(part, part, part, is_causal=True)
    return time.perf_counter() - start


def squared_lengths(segments: list[int]) -> int:
    return int(np.square(segments).sum())


def segments_by_step(rows: ts.Rows, batch_size: int, assign: str) -> list[list[list[int]]]:
    """For each step and rank, the lengths of the batch's segments."""
    options = {"world_size": RANKS, "assign": assign, "fields": ["cu_seqlens"], "epochs": None}
    loaders = [ts.Loader(rows, batch_size, rank=rank, **options) for rank in range(RANKS)]
    return [
        [batch["cu_seqlens"].diff().tolist() for batch in step]
        for step in islice(zip(*loaders, strict=False), STEPS)
    ]


def compare(title: str, rows: ts.Rows, batch_size: int) -> None:
    queries = torch.randn(1, 1, LENGTH, 16)
    steps = {assign: segments_by_step(rows, batch_size, assign) for assign in ("position", "cost")}
    timed: dict[str, list[float]] = {assign: [] for assign in steps}
    for step in range(TIMED_STEPS):
        for assign in list(steps)[:: 1 if step % 2 else -1]:
            busiest = sorted(steps[assign][step], key=squared_lengths)[-2:]
            timed[assign].append(max(attention_seconds(rank, queries) for rank in busiest))
    modelled = {
        assign: sum(max(map(squared_lengths, step)) for step in its_steps)
        for assign, its_steps in steps.items()
    }
    before, after = sum(timed["position"]), sum(timed["cost"])
    print(
        f"  {title}, {batch_size} rows a rank: {before:.1f} s by position and {after:.1f} s by "
        f"cost, {1 - after / before:.0%} less; by squared lengths, "
        f"{1 - modelled['cost'] / modelled['position']:.0%} less",
        flush=True,
    )


if __name__ == "__main__":
    print(harness.describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        corpus = ts.prepare(sys.argv[1], scratch, "gpt2")
        print(f"\nThe slowest of {RANKS} ranks: {TIMED_STEPS} steps timed and {STEPS} modelled")
        for batch_size in (2, 4):
            compare(
                "shuffled documents", corpus.windows(LENGTH, shuffle_documents=True), batch_size
            )
            compare("packed", corpus.packed(LENGTH), batch_size)
