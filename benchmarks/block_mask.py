"""Making FlexAttention's BlockMask on the CPU: ts.block_mask against create_block_mask.

python benchmarks/block_mask.py
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import torchshards as ts

import harness

MEAN_DOCUMENT_TOKENS = 1000


def make_batch(length: int) -> dict[str, torch.Tensor]:
    lengths = np.random.default_rng(0).geometric(1 / MEAN_DOCUMENT_TOKENS, 1000)
    rows = ts.from_tokens(np.zeros(n, np.uint16) for n in lengths).packed(length)
    return next(iter(ts.Loader(rows, 1, fields=["position_ids", "document_ids"])))


def milliseconds(make: Callable[[], BlockMask]) -> float:
    began = time.perf_counter()
    make()
    return (time.perf_counter() - began) * 1000


def compare(length: int) -> None:
    batch = make_batch(length)
    arguments = (ts.document_mask_mod(batch), 1, None, length, length, "cpu")
    makers = {
        "ts.block_mask": partial(ts.block_mask, batch),
        "eager": partial(create_block_mask, *arguments),
        "compiled": partial(torch.compile(create_block_mask, dynamic=False), *arguments),
    }
    ours, *others = (make().as_tuple() for make in makers.values())  # this also compiles
    for theirs in others:
        pairs = zip(ours, theirs, strict=True)
        assert all(torch.equal(a, b) for a, b in pairs if isinstance(a, torch.Tensor))
    samples = harness.interleave({k: partial(milliseconds, v) for k, v in makers.items()}, 5)
    harness.show(f"[1, {length}], ms", samples, 2)
    harness.compare("eager over ours", samples["eager"], samples["ts.block_mask"], "50")
    harness.compare("compiled over ours", samples["compiled"], samples["ts.block_mask"], "none")


if __name__ == "__main__":
    print(f"{harness.describe_machine()}, torch {torch.__version__}")
    compare(8192)
    compare(32768)
    longest = partial(milliseconds, partial(ts.block_mask, make_batch(131072)))
    harness.show("[1, 131072], ms", harness.interleave({"ts.block_mask": longest}, 5), 2)
