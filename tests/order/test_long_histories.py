"""Many skips, batch sizes and capped sources: the right rows, for about linear work."""

import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchshards as ts
from torchshards import _C

from support import reference, row_ids

ROWS = ts.from_tokens([range(5000)]).windows(1)


def in_order(batch_size):
    return ts.Loader(ROWS, batch_size, shuffle=False, epochs=None, fields=["row_ids"], threads=0)


def lines_run_by(work, size):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work(size)
    finally:
        sys.settrace(earlier)
    return count


def many_skips(size):
    loader = in_order(1)
    for step in reversed(range(size)):
        loader.skip(2 * step, 2 * step + 1)
    assert row_ids(loader, size) == [[2 * step + 1] for step in range(size)]


def long_ramp(size):
    loader = in_order({3 * step: 1 + step % 2 for step in range(size)})
    assert [row for step in row_ids(loader, size) for row in step][:size] == list(range(size))


def long_ramp_of_accumulation(size):
    ramp = {3 * step: 1 + step % 2 for step in range(size)}
    loader = ts.Loader(ROWS, 1, accumulation=ramp, shuffle=False, fields=["row_ids"], threads=0)
    assert row_ids(loader, size) == [[row] for row in range(size)]


def many_capped_sources(size):
    rows = ts.from_tokens([range(500)]).windows(1)
    mix = ts.Mix({str(n): rows for n in range(size)}, range(1, size + 1), max_epochs=1)
    loader = ts.Loader(mix, 50, epochs=None)
    next(iter(loader))
    loader.seek(10 * size)
    assert {source["rows"] for source in loader.progress()["sources"].values()} == {500}
    assert list(loader) == []


@pytest.mark.parametrize(
    "work", [many_skips, long_ramp, long_ramp_of_accumulation, many_capped_sources]
)
def test_four_times_as_much_takes_about_four_times_the_work(work):
    work(3)  # The first use imports modules, whose lines would count.
    assert lines_run_by(work, 400) < 5 * lines_run_by(work, 100)


def test_a_run_starts_without_working_out_when_each_source_will_drop_out(monkeypatch):
    made, interleave = [], _C.Interleave
    monkeypatch.setattr(_C, "Interleave", lambda weights: made.append(1) or interleave(weights))
    mix = ts.Mix({str(n): ROWS for n in range(2000)}, range(1, 2001), max_epochs=1)
    assert len(row_ids(ts.Loader(mix, 8, fields=["row_ids"]), 3)) == 3
    assert len(made) < 100


@pytest.mark.parametrize("batch_size", [1, 7, 200])
def test_capped_sources_drop_out_as_the_rule_says(batch_size):
    sizes = {f"{n:03}": 1 + n * 5 % 7 for n in range(160)}
    weights = {name: 1 + int(name) * 13 % 17 for name in sizes}
    expected, drawn = [], Counter()
    while left := [name for name in sizes if drawn[name] < sizes[name]]:
        for position in range(sum(sizes.values())):
            name = left[reference.dealt_to([weights[name] for name in left], position)]
            if drawn[name] == sizes[name]:
                break
            expected.append((int(name), reference.source_row(name, sizes[name], 0, drawn[name])))
            drawn[name] += 1
    sources = {name: ts.from_tokens([range(size)]).windows(1) for name, size in sizes.items()}
    mix = ts.Mix(sources, weights, max_epochs=1)
    loader = ts.Loader(mix, batch_size, drop_last=False, fields=["source_ids", "row_ids"])
    found = [pair for b in loader for pair in zip(*(v.tolist() for v in b.values()), strict=True)]
    assert found[: len(expected)] == expected and set(found[len(expected) :]) <= {(-1, -1)}
    assert [int(row) for row in mix] == [row for _, row in expected]


AMOUNTS = st.integers(1, 9) | st.integers(1, 2**59)


@given(st.lists(st.tuples(AMOUNTS, AMOUNTS | st.just(0)), min_size=1, max_size=9), AMOUNTS)
def test_an_interval_is_as_long_as_the_caps_allow(sources, most):
    weights, limits = np.array(sources, np.uint64).T
    interleave = _C.Interleave(weights)
    longest = interleave.longest_within(limits, most)
    assert longest <= most and (interleave.counts(longest) <= limits).all()
    assert longest == most or (interleave.counts(longest + 1) > limits).any()


def test_rolling_back_in_one_loader_skips_only_what_the_earlier_state_does():
    run, used = in_order(8), in_order(16)
    run.skip(100, 110)
    row_ids(run, 50)
    early = run.state_dict()
    row_ids(run, 140)
    used.load_state_dict(run.state_dict())
    used.load_state_dict(early)
    taken = [row for step in row_ids(used, 150) for row in step]
    assert taken == [*range(400, 800), *range(880, 2880)]


def test_a_skip_that_was_asked_of_the_loader_outlasts_a_roll_back():
    loader = in_order(1)
    start = loader.state_dict()
    row_ids(loader, 4)
    loader.skip(1, 3)
    loader.load_state_dict(start)
    assert row_ids(loader, 3) == [[0], [3], [4]]


def test_a_skip_without_end_moves_to_another_batch_size():
    old, new = in_order(8), ts.Loader(ROWS, 4, shuffle=False, fields=["row_ids"])
    old.skip(1, 2**63 - 1)
    new.load_state_dict(old.state_dict())
    assert [batch["row_ids"].tolist() for batch in islice(new, 9)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
