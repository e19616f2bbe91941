"""What the GPU tests share."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import torchshards as ts

from support import plain

ON_THE_KERNEL = [pytest.mark.gpu, pytest.mark.kernel]


def random_corpus(documents, longest=700):
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, longest, documents)
    return ts.from_tokens(generator.integers(0, 65536, length) for length in lengths)


def count_wrong(found, expected):
    """Of the batches in `found`, which must not be empty."""
    torch.cuda.synchronize()
    assert found
    return sum(plain(ours) != plain(theirs) for ours, theirs in zip(found, expected, strict=False))


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
