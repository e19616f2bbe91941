"""Compiles bare.cpp and calls it for an epoch at a time, so that Python costs it nothing."""

import contextlib
import ctypes
import mmap
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ..common import BATCH, LENGTH, ROWS, Data, Run, token_rows

SETTINGS = [
    {"rows_ahead": ahead, "bypass_l2": bypass} for ahead in (1, 2) for bypass in (False, True)
]
FLAGS = ["-O3", "-march=native", "-Wall", "-Wextra", "-Werror", "-std=c++17", "-pthread"]
HUGE_PAGE = 2**21


def convert(tokens: Path, folder: Path) -> None:
    source, library = Path(__file__).with_suffix(".cpp"), folder / "bare.so"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *FLAGS, "-shared", "-fPIC", source, "-o", library], check=True)


def output_buffers() -> torch.Tensor:
    """In one huge page where the kernel allows it, which spreads them evenly over the cache."""
    memory = mmap.mmap(-1, 2 * HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    offset = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
    array = np.frombuffer(memory, np.int64, 2 * BATCH * LENGTH, offset)
    return torch.from_numpy(array).view(2, BATCH, LENGTH)


def epochs(data: Data, rows_ahead: int, bypass_l2: bool) -> Iterator[torch.Tensor]:
    gather = ctypes.CDLL(str(data.folder / "bare.so")).gather
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    gather.argtypes, gather.restype = [pointer, pointer, size, size, ctypes.c_bool, pointer], None
    matrix, out = token_rows(data.tokens), output_buffers()
    order = np.resize(np.random.default_rng(0).permutation(ROWS), ROWS + rows_ahead)
    addresses = matrix.ctypes.data, order.ctypes.data
    while True:
        for checked in out:  # each thread's last batch in turn
            gather(*addresses, ROWS // BATCH, rows_ahead, bypass_l2, out.data_ptr())
            yield checked


def start(data: Data, state: None, rows_ahead: int, bypass_l2: bool) -> Run:
    return Run(
        epochs(data, rows_ahead, bypass_l2),
        note="no loader: two threads overwrite one buffer each, in an order drawn beforehand",
        index="",
        resume="",
        stride=ROWS // BATCH,
    )
