"""litdata's StreamingDataset with its TokensLoader."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import obstore.store  # noqa: F401 (or each worker would import it while the clock runs)
import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache, downloader

from ..common import BATCH, LENGTH, Data, Run, Source, forever, token_rows, widen

SETTINGS = [{"workers": 0}, {"workers": 1}, {"workers": 2}]
# Left out as slower: reading in place with 0 or 4 workers, where too few requests overlap, and
# copying with 8. When it overlaps its downloads, it raises max_pre_download to every chunk itself.
THROUGH_THE_CACHE = [
    {"workers": 0},
    {"workers": 0, "overlap": False, "max_pre_download": 8},
    {"workers": 2},
]
COLD_SETTINGS = {
    "slow": [
        *({"copy": True, **setting} for setting in THROUGH_THE_CACHE),
        {"copy": False, "workers": 8, "max_pre_download": 8},  # a worker for each chunk
    ],
    "s3": THROUGH_THE_CACHE,
}
ROWS_A_CHUNK = 2**14  # 64 MiB, the size that litdata advises


def convert(tokens: Path, folder: Path) -> None:
    # Cache is the writer behind optimize(). Rows stored as arrays load faster than tensors do.
    cache = Cache(str(folder), chunk_size=ROWS_A_CHUNK * LENGTH, item_loader=TokensLoader())
    for number, row in enumerate(token_rows(tokens)):
        cache[number] = row
    cache.done()
    cache.merge()


def open_loader(location: str, cache: str, workers: int, **options: Any) -> StreamingDataLoader:
    dataset = StreamingDataset(
        location,
        cache_dir=cache,
        item_loader=TokensLoader(LENGTH),
        shuffle=True,
        drop_last=True,
        **options,
    )
    # Workers hand over uint16, which costs less than an int64 tensor in shared memory.
    return StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers, collate_fn=np.array)


def start(data: Data, state: dict[str, Any] | None, workers: int) -> Run:
    loader = open_loader(str(data.folder), str(data.scratch), workers)
    if state:
        loader.load_state_dict(state)
    return Run(
        map(widen, forever(loader)),
        note="shuffles 64 MiB chunks, blocks of 256 rows in each, and then the rows in each block",
        index="one chunk's order in memory",
        resume="load_state_dict",
        save=loader.state_dict,
    )


def cold_epoch(
    source: Source, workers: int, copy: bool = False, overlap: bool = True, **options: Any
) -> Iterator[torch.Tensor]:
    """`copy` reads a file system through the cache, and `overlap` fetches chunks together."""
    if source.s3:
        options["storage_options"] = {
            "endpoint_url": source.s3["endpoint_url"],
            "aws_access_key_id": source.s3["key"],
            "aws_secret_access_key": source.s3["secret"],
        }
        # Its fastest downloader, obstore, refuses a server without TLS, and litdata has no
        # argument to allow one.
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    if not overlap:
        os.environ["LITDATA_ASYNC_CHUNK_PREFETCH"] = "0"
    location = f"local:{source.location}" if copy else source.location
    return map(widen, open_loader(location, source.cache, workers, **options))
