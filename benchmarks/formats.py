"""Other tools' files against our own, for shuffled int64 [32, 2048] batches from the page cache.

    python benchmarks/formats.py

The same documents, of 700 tokens on average, are written in every layout at 2 and 4 bytes a token.
It needs 5 GiB of disk under build/bench (or TORCHSHARDS_BENCH_DATA).
"""

import gzip
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import torchshards as ts

import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.foreign import write_mds, write_megatron, write_samples

TOKENS, BATCH, LENGTH = 2**26, 32, 2048
SHARD_BYTES = 64 << 20  # what Mosaic and litdata write


def in_shards(tokens: np.ndarray, ends: np.ndarray) -> list[list[np.ndarray]]:
    documents = np.split(tokens, ends[:-1])
    size = -(-len(documents) // (tokens.nbytes // SHARD_BYTES))
    return [documents[first : first + size] for first in range(0, len(documents), size)]


def ours(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    dtype = f"uint{8 * tokens.itemsize}"
    ts.prepare(iter(np.split(tokens, ends[:-1])), folder, None, dtype=dtype)


def megatron(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    write_megatron(folder / "data", tokens, np.diff(ends, prepend=0))


def llmc(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    header = np.zeros(256, "<i4")
    header[:3] = *((20240520, 1) if tokens.itemsize == 2 else (20240801, 7)), len(tokens)
    (folder / "data.bin").write_bytes(header.tobytes() + tokens.tobytes())


def nanogpt(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    tokens.tofile(folder / f"data.uint{8 * tokens.itemsize}.bin")


def datatrove(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    tokens.tofile(folder / "data.ds")
    ends.astype("<u8").tofile(folder / "data.ds.index")


def dolma(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    tokens.tofile(folder / "part.npy")
    lines = (f"{start},{end},id,path,1\r\n" for start, end in zip([0, *ends], ends, strict=False))
    (folder / "part.csv.gz").write_bytes(gzip.compress("".join(lines).encode()))


def npy(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    np.save(folder / "data.npy", tokens)


def huggingface(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    table = pa.table(
        {"input_ids": pa.ListArray.from_arrays(np.append(0, ends).astype("i4"), tokens)}
    )
    with pa.ipc.new_stream(folder / "data.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def mds(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    write_mds(folder, in_shards(tokens, ends))


def packed_mds(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    """As llm-foundry writes it: every sample is a row."""
    mds(folder, tokens, np.arange(LENGTH, len(tokens) + 1, LENGTH))


def litdata(folder: Path, tokens: np.ndarray, ends: np.ndarray) -> None:
    chunks = []
    for number, items in enumerate(in_shards(tokens, ends)):
        name = f"chunk-0-{number}.bin"
        write_samples(folder / name, [item.tobytes() for item in items])
        chunks.append({"filename": name, "chunk_size": len(items), "dim": sum(map(len, items))})
    code = 5 if tokens.itemsize == 2 else 2
    config = {"data_format": [f"no_header_numpy:{code}"], "item_loader": "TokensLoader"}
    (folder / "index.json").write_text(json.dumps({"chunks": chunks, "config": config}))


WRITERS: dict[str, Callable[[Path, np.ndarray, np.ndarray], None]] = {
    "torchshards": ours,
    "Megatron": megatron,
    "llm.c": llmc,
    "nanoGPT": nanogpt,
    "datatrove": datatrove,
    "Dolma": dolma,
    "NumPy": npy,
    "Hugging Face": huggingface,
    "MDS": mds,
    "MDS, packed samples": packed_mds,
    "litdata": litdata,
}


def compare(dtype: str) -> None:
    tokens = np.fromfile(harness.random_tokens(TOKENS), np.uint16).astype(dtype)
    ends = np.cumsum(np.random.default_rng(0).geometric(1 / 700, TOKENS // 600))
    ends = np.append(ends[ends < TOKENS], TOKENS)
    sources: dict[str, Iterator[object]] = {}
    for name, write in WRITERS.items():
        folder = harness.DATA / "formats" / f"{write.__name__}-{dtype}"
        if not folder.exists():
            shutil.rmtree(unfinished := folder.with_suffix(".part"), ignore_errors=True)
            unfinished.mkdir(parents=True)
            write(unfinished, tokens, ends)
            unfinished.rename(folder)
        harness.settle(folder)
        start = time.perf_counter()
        rows = ts.open(folder).windows(LENGTH, across_files=True)
        print(f"{name}, {dtype}: opens in {time.perf_counter() - start:.3f} s")
        for batch in ts.Loader(rows, BATCH, fields=["input_ids", "row_ids"]):
            assert np.array_equal(batch["input_ids"], tokens.reshape(-1, LENGTH)[batch["row_ids"]])
        sources[name] = iter(ts.Loader(rows, BATCH, epochs=None, fields=["input_ids"]))

    def measure(batches: Iterator[object]) -> float:
        return harness.steps_per_second(batches.__next__, 0.2) * BATCH * LENGTH / 1e6

    samples = harness.interleave({name: partial(measure, b) for name, b in sources.items()}, 11)
    harness.show(f"{dtype}, M tokens/s", samples)
    for name in list(WRITERS)[1:]:
        harness.compare(f"{name} over ours", samples[name], samples["torchshards"], "0.8")


if __name__ == "__main__":
    print(harness.describe_machine())
    for chosen in ("uint16", "int32"):
        compare(chosen)
