"""Shuffled float32 [256, 3, 1024] batches, with their observed mask, from nested float64 files.

    python benchmarks/series.py [plain] [lz4] [memory]

Series have 1 to 3 channels of 256 to 1,280 steps. It needs 8 GiB of disk.
"""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import torchshards as ts

import harness

BATCH, CHANNELS, LENGTH, ROWS_A_FILE = 256, 3, 1024, 1024
FIELDS = ["values", "observed", "lengths"]


def written(files: int, compression: str | None, decimals: int | None = None) -> Path:
    """Random walks, which do not compress at all unless they are rounded."""
    folder = harness.DATA / f"series-{files}-{compression}{'' if decimals is None else decimals}"
    generator = np.random.default_rng(0)
    shapes = generator.integers((1, 256), (CHANNELS + 1, 1281), (files * ROWS_A_FILE, 2))
    if len(list(folder.glob("*.arrow"))) != files:
        walks = (generator.normal(size=shape).cumsum(1) for shape in shapes)
        walks = walks if decimals is None else (walk.round(decimals) for walk in walks)
        ts.write_series(folder, walks, rows_per_file=ROWS_A_FILE, compression=compression)
    return folder


def columns_of(folder: Path) -> list[pa.ListArray]:
    files = (pa.ipc.open_file(pa.memory_map(str(path))) for path in sorted(folder.glob("*.arrow")))
    return [file.get_batch(0)["values"] for file in files]


def finished(values: np.ndarray, lengths: np.ndarray) -> dict[str, torch.Tensor]:
    return dict(
        zip(FIELDS, map(torch.from_numpy, (values, values == values, lengths)), strict=True)
    )


def by_pylist(columns: list[pa.ListArray], rows: np.ndarray) -> dict[str, torch.Tensor]:
    values, lengths = np.full((BATCH, CHANNELS, LENGTH), np.nan, np.float32), np.zeros(BATCH, int)
    for number, row in enumerate(rows.tolist()):
        series = np.array(columns[row // ROWS_A_FILE].slice(row % ROWS_A_FILE, 1).to_pylist()[0])
        kept = series[:, -LENGTH:]
        values[number, : len(kept), : kept.shape[1]] = kept
        lengths[number] = kept.shape[1]
    return finished(values, lengths)


def by_slicing(
    buffers: list[tuple[list[int], list[int], np.ndarray]], rows: np.ndarray
) -> dict[str, torch.Tensor]:
    values, lengths = np.full((BATCH, CHANNELS, LENGTH), np.nan, np.float32), np.zeros(BATCH, int)
    for number, row in enumerate(rows.tolist()):
        channels, steps, flat = buffers[row // ROWS_A_FILE]
        first, end = channels[row % ROWS_A_FILE : row % ROWS_A_FILE + 2]
        kept = flat[steps[first] : steps[end]].reshape(end - first, -1)[:, -LENGTH:]
        values[number, : end - first, : kept.shape[1]] = kept
        lengths[number] = kept.shape[1]
    return finished(values, lengths)


def plain() -> None:
    harness.settle(folder := written(32, None))
    columns, rows = columns_of(folder), ts.open_series(folder).padded(LENGTH, channels=CHANNELS)
    buffers = [
        (c.offsets.to_pylist(), c.values.offsets.to_pylist(), c.values.values.to_numpy())
        for c in columns
    ]
    ways = {"to_pylist": partial(by_pylist, columns), "NumPy slices": partial(by_slicing, buffers)}
    ours = next(iter(ts.Loader(rows, BATCH, fields=[*FIELDS, "row_ids"])))
    for way in ways.values():
        theirs = way(ours["row_ids"].numpy())
        assert all(np.array_equal(ours[name], theirs[name], equal_nan=True) for name in FIELDS)

    def shuffled(way: partial) -> Iterator[object]:
        while True:
            yield from map(way, np.random.default_rng(0).permutation(len(rows)).reshape(-1, BATCH))

    sources = {name: shuffled(way) for name, way in ways.items()}
    sources["torchshards"] = iter(ts.Loader(rows, BATCH, epochs=None, fields=FIELDS))
    cases = {
        name: lambda b=b: BATCH * harness.steps_per_second(b.__next__, 0.5)
        for name, b in sources.items()
    }
    samples = harness.interleave(cases, 9)
    harness.show("Uncompressed, 400 MB, series a second", samples)
    for name, target in (("to_pylist", "20"), ("NumPy slices", "3")):
        harness.compare(f"times {name}", samples["torchshards"], samples[name], target)


def epoch(folder: Path, memory: str) -> None:
    rows = ts.open_series(folder, memory=memory).padded(LENGTH, channels=CHANNELS)
    for _batch in ts.Loader(rows, BATCH, fields=FIELDS):
        pass


def lz4() -> None:
    for decimals in (None, 3):
        compare_lz4(decimals)


def compare_lz4(decimals: int | None) -> None:
    harness.settle(folder := written(160, "lz4", decimals))

    def decompress(open_file: object, threads: bool) -> None:
        for path in sorted(folder.glob("*.arrow")):
            options = pa.ipc.IpcReadOptions(use_threads=threads)
            pa.ipc.open_file(open_file(str(path)), options=options).read_all()

    def speed(work: partial) -> float:
        start = time.perf_counter()
        work()
        return 160 * ROWS_A_FILE / (time.perf_counter() - start)

    cases = {
        f"pyarrow, {kind.__name__}, use_threads={threads}": partial(decompress, kind, threads)
        for kind in (pa.memory_map, pa.OSFile)
        for threads in (True, False)
    }
    cases["torchshards"] = partial(epoch, folder, "512MiB")
    samples = harness.interleave({name: partial(speed, work) for name, work in cases.items()}, 5)
    harness.show(
        f"LZ4, 2 GB, {decimals=}, memory=512MiB, opening included, series a second", samples
    )
    best = harness.best(samples, "pyarrow")
    harness.compare(f"over {best}", samples["torchshards"], samples[best], "0.7")


def memory() -> None:
    print("\nPeak anonymous memory and page tables in an epoch, with memory=128MiB, MB")
    for compression in (None, "lz4"):
        folders = [str(written(files, compression)) for files in (16, 160)]
        peaks = [
            subprocess.check_output([sys.executable, __file__, "--peak", f]).decode()
            for f in folders
        ]
        print(f"  compression={compression}: {peaks[0]} for 200 MB of data, {peaks[1]} for 2 GB")


def peak(folder: str) -> None:
    most = 0
    for _batch in ts.Loader(ts.open_series(folder, memory="128MiB").padded(LENGTH), BATCH):
        sizes = re.findall(r"(?:RssAnon|VmPTE):\s*(\d+)", Path("/proc/self/status").read_text())
        most = max(most, sum(map(int, sizes)))
    print(round(most * 1024 / 1e6), end="")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        peak(sys.argv[2])
    else:
        print(harness.describe_machine())
        benchmarks = {"plain": plain, "lz4": lz4, "memory": memory}
        for chosen in sys.argv[1:] or benchmarks:
            benchmarks[chosen]()
