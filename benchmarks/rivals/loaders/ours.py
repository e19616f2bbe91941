"""torchshards, with its defaults."""

from operator import itemgetter
from typing import Any

from torchshards import Loader
from torchshards import open as open_corpus

from ..common import BATCH, LENGTH, Data, Run

SETTINGS: list[dict[str, Any]] = [{}]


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
