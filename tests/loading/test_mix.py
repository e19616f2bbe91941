import json
import math
import pickle
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import torchshards as ts

from support import plain, reference

SIZES = {"web": 23, "code": 7, "books": 11, "math": 1}


@cache
def numbered(count, length=1):
    return ts.from_tokens([range(count * length)]).windows(length)


def mix_of(weights, **options):
    return ts.Mix({name: numbered(SIZES[name]) for name in weights}, weights, **options)


def loader(mix, batch_size, state=None, **options):
    made = ts.Loader(
        mix, batch_size, **{"epochs": None, "fields": ["source_ids", "row_ids"]} | options
    )
    if state:
        made.load_state_dict(json.loads(json.dumps(state)))
    return made


def steps_of(each, count=None):
    """Each step's (source name, row), without fillers."""
    names = list(each.rows.sources)
    pairs = (
        zip(b["source_ids"].tolist(), b["row_ids"].tolist(), strict=True)
        for b in islice(each, count)
    )
    return [[(names[source], row) for source, row in step if row >= 0] for step in pairs]


def flat(steps):
    return [pair for step in steps for pair in step]


def shares(pairs):
    return Counter(name for name, _ in pairs)


def assert_each_source_follows_its_own_order(pairs, seed=0):
    for name, count in shares(pairs).items():
        expected = [reference.source_row(name, SIZES[name], seed, draw) for draw in range(count)]
        assert [row for source, row in pairs if source == name] == expected


@pytest.mark.parametrize("epochs", [None, 4])
@pytest.mark.parametrize(
    "weights",
    [(3, 1), (0.75, 0.25), (np.float32(0.3), np.float32(0.1)), tuple(torch.tensor([6, 2]))],
)
def test_three_to_one_gives_twelve_and_four_in_every_batch(weights, epochs):
    mix = mix_of(dict(zip(("web", "code"), weights, strict=True)))
    ranks = [steps_of(loader(mix, 4, rank=r, world_size=4, epochs=epochs), 4) for r in range(4)]
    assert [shares(flat(step)) for step in zip(*ranks, strict=True)] == [{"web": 12, "code": 4}] * 4
    assert all(shares(step) == {"web": 3, "code": 1} for rank in ranks for step in rank)


@given(
    st.lists(st.integers(1, 9) | st.integers(1, 2**59), min_size=4, max_size=4),
    st.integers(0, 2**58),
)
def test_the_order_matches_the_reference_anywhere(weights, step):
    names, divisor = sorted(SIZES), math.gcd(*weights)
    mix = mix_of(dict(reversed(list(zip(names, weights, strict=True)))))
    each = loader(mix, 8, seed=3)
    assert_each_source_follows_its_own_order(flat(steps_of(each, 6)), seed=3)
    each.seek(step)
    expected = [
        names[reference.dealt_to([w // divisor for w in weights], 8 * step + i)] for i in range(8)
    ]
    assert [name for name, _ in steps_of(each, 1)[0]] == expected


def test_256_sources_never_drift_more_than_a_few_rows():
    weights, rows = np.random.default_rng(0).random(256) ** 4, numbered(5)
    (batch,) = islice(loader(ts.Mix({str(n): rows for n in range(256)}, weights), 20_000), 1)
    counts = np.cumsum(np.eye(256)[batch["source_ids"].numpy()], axis=0)
    assert np.abs(counts - np.arange(1, 20_001)[:, None] * weights / weights.sum()).max() < 3


def test_a_tiny_weight_is_honoured_and_a_zero_one_is_never_drawn():
    each = loader(mix_of({"code": 1, "web": 1e-12, "books": 0}), 1)
    assert shares(flat(steps_of(each, 50))) == {"code": 50}
    each.seek(7 * 10**12)
    assert {name: s["rows"] for name, s in each.progress()["sources"].items()} == {
        "code": 7 * 10**12 - 7,
        "web": 7,
        "books": 0,
    }


def test_weights_follow_size_with_a_temperature():
    sources = {"large": numbered(900), "small": numbered(100)}
    assert ts.Mix(sources).weights == {"large": 0.9, "small": 0.1}
    assert ts.Mix(sources, temperature=2).weights == pytest.approx({"large": 0.75, "small": 0.25})
    one_epoch = flat(steps_of(loader(ts.Mix(sources), 64, epochs=1, drop_last=False)))
    assert len(set(one_epoch)) == len(one_epoch) == 1000


def test_a_capped_source_drops_out_and_the_others_keep_their_proportions():
    pairs = flat(
        steps_of(loader(mix_of({"web": 3, "books": 1, "code": 4}, max_epochs={"code": 1.5}), 4), 20)
    )
    assert shares(pairs)["code"] == 10 and shares(pairs[40:]) == {"web": 30, "books": 10}
    assert_each_source_follows_its_own_order(pairs)


@pytest.mark.parametrize(("drop_last", "rows"), [(True, 56), (False, 60)])
def test_a_mix_ends_when_every_source_is_capped(drop_last, rows):
    each = loader(mix_of({"web": 1, "code": 1}, max_epochs=2), 8, drop_last=drop_last)
    pairs = flat(steps_of(each))
    assert len(pairs) == rows and max(Counter(pairs).values()) == 2
    assert steps_of(loader(each.rows, 8, each.state_dict(), drop_last=drop_last)) == []
    with pytest.raises(ts.DataError, match="max_epochs"):
        iter(each)
    longer = loader(mix_of({"web": 1, "code": 1}), 8, each.state_dict())
    assert_each_source_follows_its_own_order(pairs + flat(steps_of(longer, 5)))


def test_stages_change_the_weights_at_their_token_count():
    sources = {"web": numbered(23, 10), "code": numbered(7, 10)}
    mix = ts.Mix(sources, [1, 0], stages={200: [1, 1], 6e2: {"web": 0, "code": 1}})
    pairs = flat(steps_of(loader(mix, 7), 10))
    assert list(map(shares, (pairs[:20], pairs[20:60], pairs[60:]))) == [
        {"web": 20},
        {"web": 20, "code": 20},
        {"code": 10},
    ]
    assert_each_source_follows_its_own_order(pairs)


WEIGHTS = st.dictionaries(st.sampled_from(list(SIZES)), st.integers(0, 5)).map(
    lambda more: more | {"web": 2}
)
PHASES = st.lists(
    st.tuples(WEIGHTS, st.integers(1, 4), st.integers(1, 3), st.integers(0, 6)),
    min_size=1,
    max_size=5,
)


@given(PHASES, st.sampled_from([None, 99]))
def test_changing_everything_at_each_resume_repeats_nothing_and_can_be_replayed(phases, epochs):
    state, history = None, []
    for weights, batch, world, count in phases:
        options = {"world_size": world, "epochs": epochs, "drop_last": False}
        ranks = [
            loader(mix_of(weights), batch, state, rank=rank, **options) for rank in range(world)
        ]
        steps = list(map(flat, zip(*(steps_of(each, count) for each in ranks), strict=True)))
        found = shares(flat(steps))
        for name, weight in weights.items():
            assert abs(found[name] - found.total() * weight / sum(weights.values())) < 2
        history += steps
        state = ranks[0].state_dict()
        assert all(each.state_dict() == state for each in ranks)
    assert_each_source_follows_its_own_order(flat(history))
    replay = loader(mix_of(dict.fromkeys(SIZES, 1)), 5, state, epochs=epochs, drop_last=False)
    replay.seek(0)
    assert steps_of(replay, len(history)) == history


def test_resuming_an_unchanged_mix_is_the_unbroken_run_and_its_state_does_not_grow():
    mix = mix_of({"web": 7, "code": 3, "books": 1}, stages={30: [1, 1, 1]}, max_epochs={"code": 2})
    state, seen, runs = None, [], set()
    for _ in range(25):
        each = loader(mix, 3, state)
        seen += steps_of(each, 1)
        runs.add((state := each.state_dict())["run"])
    assert seen == steps_of(loader(mix, 3), 25) and len(runs) == 1


def test_resuming_refuses_other_data_under_an_old_name_and_replays_only_what_it_has():
    first = loader(mix_of({"web": 1, "code": 1}), 4)
    steps_of(first, 2)
    state = first.state_dict()
    with pytest.raises(ts.DataError, match="in 'code', num_tokens was 7 and is now 8"):
        loader(ts.Mix({"web": numbered(23), "code": numbered(8)}), 4, state)
    with pytest.raises(ts.DataError, match="its sources were code, web"):
        loader(mix_of({"books": 1}), 4, state)
    with pytest.raises(ts.DataError, match="it was of a Mix"):
        loader(numbered(23), 4, state)
    without = loader(mix_of({"web": 1}), 4, state)
    without.seek(1)
    with pytest.raises(ts.DataError, match="source 'code'"):
        steps_of(without, 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_keeps_the_whole_history(tmp_path):
    each = loader(mix_of({"web": 1, "code": 1}), 4)
    for weight in (2, 3):
        steps_of(each, 3)
        each = loader(mix_of({"web": weight, "books": 1}), weight, each.state_dict())
    each.skip(9, 12)
    dcp.save({"loader": each}, checkpoint_id=tmp_path)
    fresh = loader(each.rows, 3)
    dcp.load({"loader": fresh}, checkpoint_id=tmp_path)
    assert fresh.state_dict() == each.state_dict()


def test_a_mix_is_a_picklable_dataset_in_the_loaders_order():
    mix = ts.Mix({"a": numbered(9, 3), "b": ts.from_tokens([[70000]] * 3).padded(3)}, [1, 2])
    (batch,) = ts.Loader(mix, len(mix))
    assert len(mix) == 12
    assert torch.equal(torch.stack(list(pickle.loads(pickle.dumps(mix)))), batch["input_ids"])
    assert torch.equal(next(iter(torch.utils.data.DataLoader(mix, 12))), batch["input_ids"])


def test_progress_counts_each_source_and_the_share_of_time_waited(monkeypatch):
    clock = iter(range(1, 100))
    monkeypatch.setattr("torchshards.loading.driver.perf_counter", lambda: next(clock))
    each = loader(
        ts.Mix({"a": numbered(8, 5), "b": numbered(100, 5)}, [3, 1]), 8, rank=1, world_size=2
    )
    assert each.progress()["wait_share"] == 0
    steps_of(each, 3)
    assert each.progress() == {
        "step": 3,
        "rows": 48,
        "tokens": 240,
        "wait_share": 2 / 5,
        "sources": {
            "a": {"rows": 36, "tokens": 180, "epochs": 4, "percent": 50},
            "b": {"rows": 12, "tokens": 60, "epochs": 0, "percent": 12},
        },
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"weights": [1, bad]}, "weight of 'b'")
            for bad in (-1, math.nan, math.inf, "2", None, True)
        ),
        ({"weights": [0, 0]}, "above 0"),
        ({"weights": [1]}, "1 weights for 2"),
        ({"weights": {"a": 1}}, "leave out 'b'"),
        ({"weights": {"a": 1, "b": 1, "c": 1}}, "names 'c'"),
        ({"weights": [1, 1], "temperature": 2}, "only one of"),
        ({"temperature": 0}, "temperature"),
        ({"stages": {5: [1, -1]}}, "weight of 'b'"),
        ({"stages": {-5: [1, 1]}}, "a key of stages"),
        ({"max_epochs": {"a": 0.01}}, "allows no row"),
        ({"max_epochs": {"c": 1}}, "names 'c'"),
        ({"sources": {}}, "at least one"),
        ({"sources": {"a": numbered(2, 2), "b": numbered(2, 3)}}, "one length"),
        ({"sources": {"a": ts.from_tokens([[1]])}}, "corpus.windows"),
    ],
)
def test_bad_mixtures_are_refused_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ts.Mix(**{"sources": {"a": numbered(3), "b": numbered(3)}} | options)


def test_a_filled_last_step_replays_as_it_was_after_the_cap_is_raised():
    first = loader(mix_of({"code": 1}, max_epochs=1), 4, drop_last=False)
    history = steps_of(first)
    for mix in (first.rows, mix_of({"code": 1}, max_epochs=2)):
        later = loader(mix, 4, first.state_dict())
        more = steps_of(later)
        later.seek(0)
        assert steps_of(later) == history + more
        assert_each_source_follows_its_own_order(flat(history + more))


def test_replay_reaches_up_to_the_steps_of_a_removed_source_and_a_rename_is_warned_of():
    state, history = None, []
    for weights in ({"web": 1}, {"web": 1, "code": 1}, {"web": 1}):
        each = loader(mix_of(weights), 4, state)
        history += steps_of(each, 2)
        state = each.state_dict()
    each.seek(0)
    assert steps_of(each, 2) == history[:2]
    with pytest.warns(UserWarning, match="'Code' has the rows of the saved source 'code'"):
        loader(ts.Mix({"web": numbered(23), "Code": numbered(7)}), 4, state)


SETTINGS = st.tuples(
    WEIGHTS, st.sampled_from([2, 8, {0: 4, 22: 3}]), st.sampled_from([None, 1, 2]), st.booleans()
)


@settings(max_examples=300)
@given(st.lists(st.tuples(SETTINGS, st.none() | st.integers(0, 9), st.integers(0, 14)), max_size=5))
def test_whatever_came_before_a_checkpoint_resumes_to_the_unbroken_run(phases):
    state = None
    for (weights, batch_size, epochs, drop_last), sought, count in phases:
        everything = mix_of(dict.fromkeys(SIZES, 0) | weights if sought is not None else weights)
        make = partial(loader, everything, batch_size, epochs=epochs, drop_last=drop_last)
        running = make(state)
        if sought is not None:
            running.seek(sought)
        batches = iter(running)
        try:
            list(islice(batches, count))
        except ts.DataError as error:  # an earlier seek left it replaying a removed source
            assert "was not given" in str(error)
            return
        state = running.state_dict()
        resumed = make(state)
        assert resumed.state_dict() == state
        with suppress(ts.DataError):
            ended = len(rest := list(map(plain, islice(batches, 20)))) == 0
            assert ended or list(map(plain, islice(resumed, 20))) == rest


def test_a_refused_loop_leaves_the_open_iterator_usable():
    mix = ts.Mix({"a": ts.from_tokens([range(16)]).windows(4)}, max_epochs=1)
    loader = ts.Loader(mix, 2, epochs=None)
    batches = iter(loader)
    first, _ = next(batches), next(batches)
    with pytest.raises(ts.DataError, match="max_epochs"):
        iter(loader)
    loader.seek(0)
    assert next(batches)["input_ids"].equal(first["input_ids"])


def test_a_loop_over_samples_ends_when_the_mix_is_used_up(tmp_path):
    ts.write_series(tmp_path, [[number] for number in range(5)])
    samples = ts.Samples(ts.Mix({"a": ts.open_series(tmp_path).padded(1)}, max_epochs=1))
    assert sorted(row["series_id"] for row in samples) == list(range(5))
    with pytest.raises(ts.DataError, match="max_epochs"):
        samples.take(1)
