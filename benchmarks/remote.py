"""A block-shuffled epoch from S3 on loopback, with a cache a quarter of the corpus's size.

    python benchmarks/remote.py [traffic] [quality]

`traffic` needs SeaweedFS (see CONTRIBUTING.md) and 3 GiB of disk.
"""

import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from large_corpora import prepared_documents

import torchshards as ts
from torchshards.dataset import source_of
from torchshards.order.shuffles import Shuffle
from torchshards.storage.remote.store import Store

import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.servers import S3Server, find_weed

TOKENS, FILES, BATCH, LENGTH = 2**29, 16, 32, 2048
SIZE, ROUNDS = 2 * TOKENS, 5


def count_reads(sizes: list[int]) -> None:
    read = Store.read

    def counted(*arguments: object) -> list[bytes]:
        parts = read(*arguments)
        sizes.append(sum(map(len, parts)))
        return parts

    Store.read = counted


def traffic() -> None:
    matrix = np.memmap(harness.random_tokens(TOKENS), np.uint16, "r").reshape(-1, LENGTH)
    sizes: list[int] = []
    facts: dict[str, list[float]] = defaultdict(list)
    count_reads(sizes)
    with (
        tempfile.TemporaryDirectory(dir=harness.DATA) as scratch,
        S3Server(find_weed(), Path(scratch)) as server,
    ):
        folder = prepared_documents(TOKENS, FILES)
        server.put(folder, "bucket/data")
        keys = [f"bucket/data/{path.name}" for path in sorted(folder.glob("*.bin"))]
        target = Path(scratch, "target")

        def download(threads: int, part_bytes: int) -> float:
            def fetch(job: tuple[str, int]) -> None:
                data = server.files.cat_file(job[0], start=job[1], end=job[1] + part_bytes)
                (target / f"{Path(job[0]).name}.{job[1]}").write_bytes(data)

            jobs = [(key, at) for key in keys for at in range(0, SIZE // FILES, part_bytes)]
            with ThreadPoolExecutor(threads) as pool:
                return timed(lambda: list(pool.map(fetch, jobs)))

        def get() -> float:
            return timed(lambda: server.files.get(keys, f"{target}/"))

        def epoch(check: bool = False) -> None:
            sizes.clear()
            start = time.perf_counter()
            options = {"storage_options": server.options, "cache_size": SIZE // 4}
            rows = ts.open("s3://bucket/data", cache_dir=target, **options).windows(LENGTH)
            fields = ["input_ids", "row_ids"] if check else None
            with ts.Loader(rows, BATCH, shuffle="block", fields=fields) as loader:
                for batch in loader:
                    if check:
                        assert np.array_equal(batch["input_ids"], matrix[batch["row_ids"]])
                    elif loader.step == 1:
                        facts["seconds to the first batch"].append(time.perf_counter() - start)
                        facts["windows fetched by then"].append(sum(sizes) / (SIZE / 128 * 12))
            facts["bytes fetched over the corpus's"].append(sum(sizes) / SIZE)

        def timed(work: Callable[[], object]) -> float:
            target.mkdir()
            start = time.perf_counter()
            work()
            seconds = time.perf_counter() - start
            time.sleep(0.5)  # the loader reads a little beyond its last step
            shutil.rmtree(target)
            return SIZE / 1e6 / seconds

        cases = {
            "download, s3fs get": get,
            **{f"download, {n} threads, 8 MiB": partial(download, n, 8 << 20) for n in (4, 16)},
            "torchshards": partial(timed, epoch),
        }
        timed(partial(epoch, check=True))
        facts.clear()
        samples = harness.interleave(cases, ROUNDS)
    harness.show("1 GiB in 16 objects, opening included, MB/s", samples)
    best = harness.best(samples, "download")
    harness.compare(f"over {best}", samples["torchshards"], samples[best], "0.8")
    harness.show("The epoch (target: at most 1.1 of the corpus)", facts, 3)


def quality() -> None:
    """Of one sparse file. Neighbours are rows from the same 8 MiB, which are likely to be alike."""
    rows_a_step, steps = 1024, 2000
    print(
        f"\n100 G tokens, {steps:,} steps of {rows_a_step:,} rows from mid-epoch, 10 for each seed"
    )
    with tempfile.TemporaryDirectory(dir=harness.DATA) as scratch:
        with Path(scratch, "a.bin").open("wb") as file:
            file.truncate(2 * 10**11)
        source = source_of(ts.open(scratch).windows(LENGTH))
        for name in ("feistel", "block", f"block:{2**27}", f"block:{2**34}", "none"):
            orders = (Shuffle.from_json(name).order_of(source, seed) for seed in range(steps // 10))
            drawn = [order.rows(0, len(source) // 2, 10 * rows_a_step) for order in orders]
            rows = np.concatenate(drawn).astype(np.int64)
            by_step = rows.reshape(steps, rows_a_step)
            blocks = np.mean([len(np.unique(step // 2048)) for step in by_step])
            # Of a source that fills the first tenth of the files.
            share = (by_step < len(source) // 10).mean(1)
            print(
                f"  {name:<20}{blocks:6.0f} blocks a step; a 10% source's share of a step is off "
                f"by {np.sqrt(np.mean((share - 0.1) ** 2)):.1%} (rms); "
                f"lag-1 correlation {np.corrcoef(rows[1:], rows[:-1])[0, 1]:+.4f}"
            )


if __name__ == "__main__":
    print(harness.describe_machine())
    harness.DATA.mkdir(parents=True, exist_ok=True)
    ts.Loader  # noqa: B018 (imported before any clock starts)
    benchmarks = {"traffic": traffic, "quality": quality}
    for chosen in sys.argv[1:] or benchmarks:
        benchmarks[chosen]()
