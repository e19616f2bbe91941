"""torchshards, with its defaults."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch

from torchshards import Loader
from torchshards import open as open_corpus

from ..common import BATCH, LENGTH, Data, Run, Source

SETTINGS: list[dict[str, Any]] = [{}]
COLD_SETTINGS = {place: [{"shuffle": "block"}, {"shuffle": True}] for place in ("slow", "s3")}


def start(data: Data, state: dict[str, Any] | None) -> Run:
    rows = open_corpus(data.tokens).windows(LENGTH)
    loader = Loader(rows, BATCH, epochs=None, fields=["input_ids"])
    if state:
        loader.load_state_dict(state)
    return Run(
        map(itemgetter("input_ids"), loader),
        note="a computed permutation of all rows; reads on a thread beside the caller's",
        index="none",
        resume="load_state_dict",
        save=loader.state_dict,
    )


def cold_epoch(source: Source, shuffle: bool | str) -> Iterator[torch.Tensor]:
    corpus = open_corpus(source.location, storage_options=source.s3, cache_dir=source.cache)
    with Loader(corpus.windows(LENGTH), BATCH, shuffle=shuffle, fields=["input_ids"]) as loader:
        yield from map(itemgetter("input_ids"), loader)
