"""Micro-batches are the batches of a Loader without accumulation, cut into parts."""

import copy
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import torchshards as ts

from support import no_warnings_shown, plain, row_ids, write_tokens

FIELDS = ["input_ids", "targets", "row_ids", "source_ids"]


def masked_corpus(seed=0, count=150):
    random = np.random.default_rng(seed)
    documents = [random.integers(1, 50, random.integers(1, 30)) for _ in range(count)]
    return ts.from_tokens(
        documents, loss_masks=[[*(random.random(len(d) - 1) < 0.7), True] for d in documents]
    )


def rows_of(kind):
    corpus = masked_corpus()
    with no_warnings_shown():
        return {
            "windows": corpus.windows(8),
            "shuffled": corpus.windows(8, shuffle_documents=True),
            "padded": corpus.padded(8, prompt_lengths=(1, 4), mask_prompt=True),
            "packed": corpus.packed(16, pad_to_multiple=4),
            "mix": ts.Mix({"a": corpus.packed(8), "b": masked_corpus(1).windows(8)}, max_epochs=1),
        }[kind]


def steps_of(loader, count=None):
    """Each step's micro-batches, told apart by `is_accumulating`."""
    steps, step = [], []
    for batch in loader:
        step.append(plain(batch))
        if not loader.is_accumulating:
            steps.append(step)
            step = []
        if len(steps) == count:
            break
    assert not step
    return steps


def joined(step):
    return {name: [row for batch in step for row in batch[name]] for name in FIELDS}


@settings(max_examples=60)
@given(
    st.sampled_from(["windows", "shuffled", "padded", "packed", "mix"]),
    st.tuples(*[st.integers(1, 4)] * 3),
    st.sampled_from(["position", "locality", "cost"]),
    st.tuples(*[st.booleans()] * 3),
)
def test_a_step_is_one_large_batch_and_counts_the_targets_of_all_ranks(kind, sizes, assign, flags):
    rows, (size, accumulation, ranks), (drop_last, masked, excludes) = rows_of(kind), sizes, flags
    options = {"drop_last": drop_last, "mask_boundaries": masked, "assign": assign, "epochs": 2}
    counts, found = [], []
    for rank in range(ranks):
        options |= {"rank": rank, "world_size": ranks, "fields": [*FIELDS, "step_targets"]}
        large = ts.Loader(rows, size * accumulation, **options)
        small = ts.Loader(rows, size, accumulation=accumulation, **options)
        for loader in (large, small) if excludes else ():
            loader.exclude(range(0, 150, 3), "a" if kind == "mix" else "rows")
        assert len(small) == accumulation * len(large)
        assert (small.batch_size, small.accumulation) == (size, accumulation)
        expected, steps = steps_of(large), steps_of(small)
        assert list(map(joined, steps)) == list(map(joined, expected))
        assert {len(step) for step in steps} == {accumulation}
        assert small.state_dict() == large.state_dict()
        counts.append([np.sum(np.array(step[0]["targets"]) != -100) for step in expected])
        found.append([{batch["step_targets"] for batch in step} for step in steps])
    assert found == [[{total} for total in np.sum(counts, 0).tolist()]] * ranks


def test_targets_are_counted_in_files_that_have_only_separators(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 6, 4000)
    rows = ts.open(write_tokens(tmp_path / "tokens.bin", tokens), eos_id=0).windows(10)
    options = {"mask_boundaries": True, "fields": ["step_targets"], "rank": 1, "world_size": 2}
    found = [batch["step_targets"] for batch in ts.Loader(rows, 5, accumulation=2, **options)]
    whole = ts.Loader(rows, 20, mask_boundaries=True)
    assert found[::2] == found[1::2] == [int((b["targets"] != -100).sum()) for b in whole]


def test_the_gradient_is_that_of_one_large_batch():
    torch.manual_seed(0)
    rows, model = rows_of("packed"), torch.nn.Embedding(50, 50, dtype=torch.float64)

    def loss(batch, reduction):
        return cross_entropy(model(batch["input_ids"]).mT, batch["targets"], reduction=reduction)

    (expected,) = torch.autograd.grad(loss(next(iter(ts.Loader(rows, 12))), "mean"), model.weight)
    for rank in range(2):
        options = {"rank": rank, "world_size": 2, "fields": [*FIELDS, "step_targets"]}
        for batch in islice(ts.Loader(rows, 2, accumulation=3, **options), 3):
            (loss(batch, "sum") / batch["step_targets"]).backward()
    torch.testing.assert_close(model.weight.grad, expected)


def test_skip_seek_and_tracing_count_whole_steps():
    rows = rows_of("packed")
    large, small = (ts.Loader(rows, 6 // n, accumulation=n, fields=FIELDS) for n in (1, 3))
    for loader in (large, small):
        loader.skip(2, 5)
    assert len(small) == 3 * len(large)
    assert list(map(joined, steps_of(small, 4))) == list(map(joined, steps_of(large, 4)))
    assert small.step == 7 and small.steps_of(3) == large.steps_of(3)
    next(iter(small))
    for loader in (large, small):
        loader.seek(1)
    assert list(map(joined, steps_of(small))) == list(map(joined, steps_of(large)))


def test_ramps_and_lengths_change_between_steps():
    with no_warnings_shown():
        rows = masked_corpus().windows({0: 4, 300: 8}, shuffle_documents=True)
    large = ts.Loader(rows, {0: 4, 100: 12, 700: 10}, fields=FIELDS)
    ramps = {"batch_size": {0: 4, 300: 2}, "accumulation": {0: 1, 100: 3, 300: 6, 700: 5}}
    small = ts.Loader(rows, fields=FIELDS, **ramps)
    count, steps = len(small), steps_of(small)
    assert list(map(joined, steps)) == list(map(joined, steps_of(large)))
    shapes = [(len(step), *np.shape(step[0]["input_ids"])) for step in steps]
    assert list(dict.fromkeys(shapes)) == [(1, 4, 4), (3, 4, 4), (6, 2, 8), (5, 2, 8)]
    assert count == sum(map(len, steps))


def test_part_way_through_a_step(counting):
    rows = counting(24)
    make = lambda size, n: ts.Loader(rows, size, accumulation=n, shuffle=False, fields=["row_ids"])  # noqa: E731
    loader = make(2, 3)
    assert row_ids(loader, 4)[-1] == [6, 7] and loader.step == 1 and loader.is_accumulating
    resumed = make(3, 2)
    resumed.load_state_dict(loader.state_dict())
    assert row_ids(resumed, 2) == [[6, 7, 8], [9, 10, 11]]  # The step's gradients were lost.
    with pytest.raises(ValueError, match="step 1 cannot be skipped"):
        loader.skip(0, 2)
    loader.skip(2, 3)
    assert row_ids(copy.copy(loader), 3) == row_ids(loader, 3) == [[8, 9], [10, 11], [18, 19]]


def test_an_exclusion_waits_for_the_step_that_has_begun():
    rows = ts.from_tokens([[n, n] for n in range(1, 9)]).padded(2)
    loader = ts.Loader(rows, 1, accumulation=4, shuffle=False, fields=["lengths", "step_targets"])
    next(batches := iter(loader))
    loader.exclude([2, 5])
    found = [(batch["lengths"].item(), batch["step_targets"]) for batch in batches]
    assert found == [(2, 4)] * 3 + [(2, 3), (0, 3), (2, 3), (2, 3)]


def test_a_micro_batch_that_fails_is_tried_again(tmp_path):
    path = write_tokens(tmp_path / "tokens.bin", range(8))
    loader = ts.Loader(
        ts.open(path).windows(1),
        2,
        accumulation=4,
        shuffle=False,
        threads=0,
        fields=["row_ids"],
        out={"row_ids": (out := torch.zeros(2, dtype=torch.int64))},
    )
    assert row_ids(loader, 1) == [[0, 1]]
    out.resize_(3)
    with pytest.raises(ValueError, match="has the shape"):
        row_ids(loader, 1)
    out.resize_(2)
    assert row_ids(loader) == [[2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("accumulation", "message"),
    [(0, "accumulation must"), ({5: 2}, "must start at 0"), (9, "times accumulation 18")],
)
def test_bad_values_are_refused(counting, accumulation, message):
    with pytest.raises(ValueError, match=message):
        ts.Loader(counting(8), 2, accumulation=accumulation)
