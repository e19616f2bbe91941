"""A RecordCache against an uncompressed NPZ for each record, with a lock for each write.

    python benchmarks/records.py

Neither syncs to disk. Records are 20 KB: top-k logits, their ids and a score.
"""

import fcntl
import io
import os
import struct
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchshards as ts

import harness

COUNT, SHARDS = 2000, 16
RECORD = {
    "logits": torch.randn(100, 32).half(),
    "ids": torch.randint(50257, (100, 32), dtype=torch.int32),
    "input_ids": torch.randint(50257, (100,)),
    "score": 0.5,
}


class NpzCache:
    """At its best: the index is in memory, and every file stays open."""

    def __init__(self, folder: str) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self.files = [
            [os.open(f"{folder}/{shard}.{ending}", flags) for ending in ("bin", "idx", "idx.bin")]
            for shard in range(SHARDS)
        ]
        self.places: dict[int, tuple[int, int]] = {}

    def put(self, key: int, record: dict[str, Any]) -> None:
        np.savez(buffer := io.BytesIO(), **record)
        data, text, binary = self.files[key % SHARDS]
        fcntl.flock(data, fcntl.LOCK_EX)
        offset = os.lseek(data, 0, os.SEEK_END)
        size = os.write(data, buffer.getbuffer())
        os.write(text, f"{key}\t{offset}\t{size}\n".encode())
        os.write(binary, struct.pack("<3q", key, offset, size))
        fcntl.flock(data, fcntl.LOCK_UN)
        self.places[key] = size, offset

    def get(self, key: int) -> dict[str, Any]:
        with np.load(io.BytesIO(os.pread(self.files[key % SHARDS][0], *self.places[key]))) as file:
            return {name: torch.from_numpy(file[name]) for name in file.files}


def main() -> None:
    gets: dict[str, list[float]] = {"NPZ": [], "torchshards": [], "torchshards Loader": []}
    keys = np.random.default_rng(0).permutation(COUNT).tolist()

    def measure(name: str, kind: Any) -> float:
        with tempfile.TemporaryDirectory(dir=harness.DATA) as folder:
            cache, start = kind(folder), time.perf_counter()
            for key in range(COUNT):
                cache.put(key, RECORD)
            written = time.perf_counter()
            for key in keys:
                record = cache.get(key)
            gets[name].append(COUNT / (time.perf_counter() - written))
            assert torch.equal(record["logits"], RECORD["logits"])
            if name == "torchshards":
                batches = iter(ts.Loader(cache, 32, epochs=None))
                gets["torchshards Loader"].append(
                    32 * harness.steps_per_second(batches.__next__, 0.2)
                )
            else:
                for file in (file for files in cache.files for file in files):
                    os.close(file)
        return COUNT / (written - start)

    Path(harness.DATA).mkdir(parents=True, exist_ok=True)
    cases = {"NPZ": NpzCache, "torchshards": ts.RecordCache}
    puts = harness.interleave(
        {name: partial(measure, name, kind) for name, kind in cases.items()}, 9
    )
    for title, samples, target in (("put", puts, "5"), ("random get", gets, "15")):
        harness.show(f"{title}, records a second", samples)
        harness.compare("times NPZ", samples["torchshards"], samples["NPZ"], target)


if __name__ == "__main__":
    print(harness.describe_machine())
    main()
