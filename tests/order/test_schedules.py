"""Batch-size ramps and skipped steps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchshards as ts

from support import reference, row_ids

ROWS = ts.from_tokens([range(19 * 2)]).windows(2)
RAMPS = st.dictionaries(
    st.integers(1, 40).map(lambda rows: 2 * rows), st.integers(1, 6), max_size=3
)
SKIPS = st.lists(st.tuples(st.integers(0, 25), st.integers(0, 9)), max_size=3)


def expected_steps(ramp, epochs, drop_last):
    """One position at a time."""
    position, steps = 0, []
    while len(steps) < 60 if epochs is None else position < 19 * epochs:
        size = ramp[max(tokens for tokens in ramp if tokens <= 2 * position)]
        left = size if epochs is None else 19 - position % 19
        if left < size and drop_last:
            position += left
            if position == 19 * epochs:
                break
            left = 19
        count = min(size, left)
        rows = [
            reference.shuffled_row(19, 0, *divmod(p, 19)) for p in range(position, position + count)
        ]
        steps.append(rows + [-1] * (size - count))
        position += count
    return steps


@given(RAMPS, SKIPS, st.sampled_from([None, 1, 4]), st.booleans(), st.integers(0, 12))
def test_ramps_and_skips_hold_through_len_seek_and_resume(
    ramp, skips, epochs, drop_last, stop_after
):
    ramp = ramp | {0: 3}
    steps = expected_steps(ramp, epochs, drop_last)
    kept = [s for s in range(len(steps)) if not any(a <= s < a + n for a, n in skips)]
    expected = [steps[s] for s in kept]
    first, second = (
        ts.Loader(ROWS, ramp, epochs=epochs, drop_last=drop_last, fields=["row_ids"])
        for _ in range(2)
    )
    for start, count in skips:
        first.skip(start, start + count)
    assert epochs is None or len(first) == len(expected)
    taken = row_ids(first, min(stop_after, len(expected)))
    second.load_state_dict(first.state_dict())
    assert taken + row_ids(second, None if epochs else len(expected) - len(taken)) == expected
    for step in kept[::5]:
        second.seek(step)
        assert (second.batch_size, row_ids(second, 1), second.step) == (
            len(steps[step]),
            [steps[step]],
            step + 1,
        )


def test_a_skip_can_be_made_inside_the_loop():
    loader, steps = ts.Loader(ROWS, 2, shuffle=False, fields=["row_ids"]), []
    for batch in loader:
        steps.append(int(batch["row_ids"][0]) // 2)
        if loader.step == 2:
            loader.skip(2, 7)
    assert steps == [0, 1, 7, 8]


def test_a_ramp_must_start_at_zero_and_old_steps_must_fit_the_ranks():
    with pytest.raises(ValueError, match="start at 0"):
        ts.Loader(ROWS, {10: 2})
    old, new = ts.Loader(ROWS, 3), ts.Loader(ROWS, 2, rank=0, world_size=2)
    next(iter(old))
    new.load_state_dict(old.state_dict())
    new.seek(0)
    with pytest.raises(ValueError, match="step 0 had 3 rows"):
        next(iter(new))


@pytest.mark.parametrize(("batch_size", "first_row"), [(1, 12), (2, 12), (3, 13)])
def test_a_pending_skip_avoids_the_same_rows_at_another_batch_size(batch_size, first_row):
    old, new = (
        ts.Loader(ROWS, size, shuffle=False, fields=["row_ids"]) for size in (4, batch_size)
    )
    next(iter(old))
    old.skip(1, 3)
    new.load_state_dict(old.state_dict())
    assert row_ids(new, 1)[0][0] == first_row
