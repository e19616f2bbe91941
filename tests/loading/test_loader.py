import gc
import json
import os
import pickle
import shutil
import threading
from itertools import chain, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchshards as ts
from torchshards.common import machine

from support import plain, reference, row_ids, wait_until, write_tokens


def loader(rows, batch_size, **options):
    return ts.Loader(rows, batch_size, **{"fields": ["row_ids"]} | options)


def numbered(count):
    return ts.from_tokens([range(count)]).windows(1)


def through_json(state):
    return json.loads(json.dumps(state))


@given(
    st.integers(1, 60),
    st.integers(1, 5),
    st.integers(1, 4),
    st.sampled_from([1, 3, None]),
    st.booleans(),
    st.integers(0, 3),
)
def test_each_rank_takes_its_contiguous_part_of_every_step(
    size, batch, world, epochs, drop, threads
):
    step_rows = batch * world
    if epochs and drop and size < step_rows:
        with pytest.raises(ts.DataError, match=f"needs {step_rows} rows.*there are {size}"):
            loader(numbered(size), batch, epochs=epochs, rank=0, world_size=world)
        return
    order = []
    for epoch in range(epochs or 1 + 8 * step_rows // size):
        order += [reference.shuffled_row(size, 7, epoch, p) for p in range(size)]
        if epochs:
            order = (
                order[: len(order) // step_rows * step_rows]
                if drop
                else order + [-1] * (-size % step_rows)
            )
    steps = np.reshape(order if epochs else order[: 8 * step_rows], (-1, world, batch))
    for rank in range(world):
        options = {"epochs": epochs, "drop_last": drop, "threads": threads}
        found = loader(numbered(size), batch, seed=7, rank=rank, world_size=world, **options)
        assert row_ids(found, None if epochs else 8) == steps[:, rank].tolist()
        assert epochs is None or len(found) == len(steps)


@pytest.mark.parametrize("drop_last", [True, False])
def test_short_documents_give_every_rank_the_same_number_of_steps(drop_last):
    rows = ts.from_tokens([range(10 + i % 10) for i in range(100)]).windows(10)
    loaders = [ts.Loader(rows, 2, rank=r, world_size=4, drop_last=drop_last) for r in range(4)]
    assert {(len(each), len(list(each))) for each in loaders} == {(19 - drop_last,) * 2}


def test_a_finished_loader_goes_on_to_fresh_epochs_and_an_unfinished_one_continues():
    unbroken = row_ids(loader(numbered(10), 3, epochs=8))
    passes = loader(numbered(10), 3, epochs=2)
    assert row_ids(passes) == unbroken[:6]
    assert row_ids(passes, 2) + row_ids(passes) == unbroken[6:12]
    assert row_ids(passes, len(passes)) == unbroken[12:18]  # never asked for one more
    assert row_ids(passes) == unbroken[18:]


def test_an_endless_loader_has_no_length_but_is_true():
    endless = loader(numbered(3), 8, epochs=None)
    with pytest.raises(TypeError, match="endless"):
        len(endless)
    assert endless


@pytest.mark.parametrize(
    "options", [{"epochs": None}, {"epochs": 3}, {"epochs": 3, "drop_last": False}]
)
def test_restoring_after_every_single_step_gives_the_unbroken_run(options):
    rows = ts.from_tokens([range(1, n) for n in range(5, 16)]).padded(9, prompt_lengths=(0, 8))
    options = options | {"fields": ["input_ids", "prompt_lengths"], "seed": 2**64 - 5}
    unbroken = [plain(batch) for batch in islice(ts.Loader(rows, 4, **options), 12)]
    state = ts.Loader(rows, 4, **options).state_dict()
    for step, expected in enumerate(unbroken):
        restored, sought = ts.Loader(rows, 4, **options), ts.Loader(rows, 4, **options)
        restored.load_state_dict(through_json(state))
        sought.seek(np.int64(step))
        assert restored.state_dict() == state and restored.step == step
        assert plain(next(iter(restored))) == plain(next(iter(sought))) == expected
        state = restored.state_dict()
        assert state == sought.state_dict() and len(json.dumps(state)) < 600


def test_a_state_knows_whether_its_loop_had_ended():
    running, restored = loader(numbered(10), 3), loader(numbered(10), 3)
    inside = [running.state_dict() for _ in running]
    restored.load_state_dict(inside[-1])
    assert row_ids(restored) == []  # as the saved loop would have found
    restored.load_state_dict(running.state_dict())
    assert row_ids(restored) == row_ids(running) != []


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 4)), max_size=5),
    st.sampled_from([None, 40]),
)
def test_no_row_is_lost_or_repeated_across_world_and_batch_sizes(phases, epochs):
    rows, state, seen = numbered(37), None, []
    for batch, world, steps in phases:
        ranks = [
            loader(rows, batch, rank=r, world_size=world, epochs=epochs, drop_last=False)
            for r in range(world)
        ]
        for each in ranks if state else ():
            each.load_state_dict(state)
        for step in zip(*(row_ids(each, steps) for each in ranks), strict=True):
            seen += [row for row in chain(*step) if row >= 0]
        state = through_json(ranks[0].state_dict())
        assert all(each.state_dict() == state for each in ranks)
    assert seen == [reference.shuffled_row(37, 0, *divmod(p, 37)) for p in range(len(seen))]


def test_seeking_far_ahead_and_inside_a_loop():
    endless = loader(numbered(1000), 3, epochs=None, rank=1, world_size=2)
    batches = iter(endless)
    next(batches)
    endless.seek(10**18)
    first = 6 * 10**18 + 3
    expected = [reference.shuffled_row(1000, 0, *divmod(first + i, 1000)) for i in range(3)]
    assert next(batches)["row_ids"].tolist() == expected


def test_resuming_works_after_a_move_and_is_refused_after_a_replacement(tmp_path):
    (tmp_path / "a").mkdir()
    write_tokens(tmp_path / "a/tokens.bin", range(4000))
    first = loader(ts.open(tmp_path / "a").windows(4), 5)
    row_ids(first, 3)
    state, rest = first.state_dict(), row_ids(first)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    moved = loader(ts.open(tmp_path / "b").windows(4), 5)
    moved.load_state_dict(state)
    assert row_ids(moved) == rest
    write_tokens(tmp_path / "b/tokens.bin", [*range(2500), 0, *range(2501, 4000)])
    with pytest.raises(ts.DataError, match="fingerprint was"):
        loader(ts.open(tmp_path / "b").windows(4), 5).load_state_dict(state)


def test_a_state_from_other_settings_is_refused_with_what_differs():
    corpus = ts.from_tokens([range(8)] * 8)
    state = loader(corpus.windows(8), 2).state_dict()
    others = {
        "seed was 0 and is now 1": loader(corpus.windows(8), 2, seed=1),
        "shuffle was feistel and is now none": loader(corpus.windows(8), 2, shuffle=False),
        "length was 8 and is now 4": loader(corpus.windows(4), 2),
        "kind was windows and is now packed": loader(corpus.packed(8), 2),
        "num_tokens was 64 and is now 32": loader(corpus.head(4).windows(8), 2),
    }
    for difference, other in others.items():
        with pytest.raises(ts.DataError, match=difference):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    "damage",
    [{"offset": 11}, {"offset": -1}, {"epoch": "x"}, {"run": None}, {"version": 99}, {"format": 1}],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage):
    each = loader(numbered(10), 2)
    row_ids(each, 2)
    before = each.state_dict()
    with pytest.raises(ts.DataError):
        each.load_state_dict(before | damage)
    assert each.state_dict() == before


def test_batches_and_their_views_belong_to_the_caller(counting):
    with ts.Loader(counting(4000, 16), 8, fields=["input_ids", "row_ids"]) as each:
        kept = [(batch["row_ids"].tolist(), batch["input_ids"][1:, 3].numpy()) for batch in each]
    del each
    gc.collect()
    assert all(view.tolist() == [16 * row + 3 for row in ids[1:]] for ids, view in kept)


def test_memory_is_recycled_and_writing_to_a_batch_harms_nothing(counting):
    addresses = set()
    for batch in ts.Loader(counting(4000, 16), 8, fields=["input_ids", "row_ids"]):
        assert torch.equal(batch["input_ids"][:, 0], batch["row_ids"] * 16)
        addresses.add(batch["input_ids"].fill_(-1).data_ptr())
    assert len(addresses) < 40


def test_threads_end_on_close_and_when_the_loader_is_dropped():
    gc.collect()
    before = len(os.listdir("/proc/self/task"))
    closed, dropped = (loader(numbered(100), 2, threads=3) for _ in range(2))
    row_ids(closed, 1), row_ids(dropped, 1)
    assert len(os.listdir("/proc/self/task")) == before + 6
    closed.close()
    del dropped
    wait_until(lambda: len(os.listdir("/proc/self/task")) == before)
    assert closed.state_dict()["offset"] == 2
    with pytest.raises(ValueError, match="closed"):
        iter(closed)


def test_closing_from_another_thread_ends_the_loop():
    endless = loader(numbered(100_000), 50_000, epochs=None)
    closer = threading.Timer(0.05, endless.close)
    with pytest.raises(ValueError, match="closed"):
        for step, _ in enumerate(endless):
            if step == 0:
                closer.start()
    closer.join()


def test_a_pickled_loader_continues_where_it_was(counting):
    original = loader(counting(30), 4)
    row_ids(original, 2)
    assert row_ids(pickle.loads(pickle.dumps(original))) == row_ids(original)


def test_rank_and_world_size_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="rank is not known"):
        loader(numbered(16), 2)
    monkeypatch.setenv("RANK", "3")
    assert row_ids(loader(numbered(16), 2, shuffle=False)) == [[6, 7], [14, 15]]
    assert len(loader(numbered(16), 2, world_size=1)) == 8


@pytest.mark.parametrize(
    ("cpus", "ranks", "threads"), [(1, 1, 1), (4, 1, 3), (24, 8, 2), (8, 8, 1), (192, 8, 4)]
)
def test_default_threads_follow_affinity_and_local_ranks(monkeypatch, cpus, ranks, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)))
    monkeypatch.setattr(machine, "_cpu_quotas", list)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert machine.reader_threads() == loader(numbered(4), 1).threads == threads


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.0}, "batch_size"),
        ({"batch_size": 2**31, "epochs": None}, "too many tokens"),
        ({"epochs": 0}, "epochs"),
        ({"drop_last": "false"}, "drop_last must be True or False"),
        ({"mask_boundaries": "False"}, "mask_boundaries must be True or False"),
        ({"fields": ["label"]}, "unknown field 'label'"),
        ({"fields": []}, "fields is empty"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"threads": -1}, "threads"),
        ({"device": "meta"}, "device must be"),
        ({"out": {"input_ids": torch.zeros(2, 1)}}, "contiguous torch.int64"),
        ({"out": {"labels": torch.zeros(2, 1)}}, "not in fields"),
        ({"rows": ts.from_tokens([[1]])}, "corpus.windows"),
    ],
)
def test_bad_arguments_are_refused_at_once(bad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ts.Loader(**{"rows": numbered(8), "batch_size": 2} | bad)


def test_asking_for_cuda_without_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="sees no CUDA device"):
        loader(numbered(8), 2, device="cuda")


def test_an_iterator_ends_with_its_pass_even_if_another_finished_it():
    shared = loader(numbered(8), 2)
    stale = iter(shared)
    next(stale)
    assert (len(list(shared)), list(stale)) == (3, [])
