"""Runs whose states use every stored field. tests/data/frozen has them as release 0.1.0 saved them.

Each is a list of phases. A phase makes a Loader, which loads the state of the phase before.
"""

from itertools import islice

import numpy as np

import torchshards as ts

from support import no_warnings_shown

FIELDS = ["source_ids", "row_ids"]
STEPS_IN_A_PHASE = 7


def corpus(documents, first=0):
    lengths = np.arange(documents) * 7 % 11 + 2
    return ts.from_tokens([range(first + n, first + n + size) for n, size in enumerate(lengths)])


def loader(rows, batch_size, skips=(), **options):
    made = ts.Loader(rows, batch_size, fields=FIELDS, seed=11, **options)
    for start, stop in skips:
        made.skip(start, stop)
    return made


def changing_mix():
    a, b = corpus(40).windows(4, across_files=True), corpus(30, 1).head(25).packed(4)
    c = corpus(50, 2).split(9, seed=3)[1].padded(4, overflow="split", min_length=3)
    d = corpus(20, 3).split(2)[0].padded(4)
    first = ts.Mix({"a": a, "b": b, "c": c}, [3, 2, 1], stages={60: [1, 0, 4]}, max_epochs={"c": 1})
    stages = {300: [1, 5, 1], 500: [2, 1, 0]}
    second = ts.Mix({"d": d, "a": a, "b": b}, [0.5, 0.25, 0.125], stages=stages, max_epochs=2.5)
    return [
        lambda: loader(first, {0: 2, 40: 3, 900: 5}, [(2, 4), (30, 33)], epochs=None),
        lambda: loader(second, {0: 4, 400: 6}, epochs=9, drop_last=False),
    ]


def plain_rows(**options):
    rows = corpus(60).packed(6)
    return [
        lambda: loader(rows, {0: 4, 60: 7}, [(1, 2), (20, 22)], epochs=9, **options),
        lambda: loader(rows, 5, epochs=None, **options),
    ]


def many_capped_sources():
    """More sources drop out than one schedule covers."""
    sources = {f"s{n}": ts.from_tokens([range(1 + n * 5 % 7)]).windows(1) for n in range(150)}
    weights = [1 + n * 13 % 17 for n in range(150)]
    mix = ts.Mix(sources, weights, stages={200: weights[::-1]}, max_epochs=2)
    return [lambda: loader(mix, 24, epochs=None, drop_last=False)]


def histories():
    with no_warnings_shown():
        return {
            "changing mix": changing_mix(),
            "feistel": plain_rows(),
            "in order": plain_rows(shuffle=False),
            "affine": plain_rows(shuffle="affine"),
            "block": plain_rows(shuffle="block"),
            "block with a window": plain_rows(shuffle="block", shuffle_window=50),
            "many capped sources": many_capped_sources(),
        }


def drawn(batches, steps):
    return [[batch[field].tolist() for field in FIELDS] for batch in islice(batches, steps)]


def live_through(phases):
    """The last phase's Loader, at the end of that phase."""
    running = None
    for make in phases:
        earlier, running = running, make()
        if earlier:
            running.load_state_dict(earlier.state_dict())
        drawn(running, STEPS_IN_A_PHASE)
    return running
