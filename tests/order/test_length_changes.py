"""Runs of shuffled documents whose length changes, at a resume or on a schedule."""

import json
import pickle
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchshards as ts
from torchshards.cli import main
from torchshards.tokens.row_kinds import ShuffledWindows

from support import plain, reference, write_tokens
from support.reference_documents import ShuffledDocuments

pytestmark = pytest.mark.filterwarnings("ignore:.*out of each epoch")

STRIP_TOKENS = 8
FIELDS = ["input_ids", "targets", "source_ids", "row_ids"]
# All ids differ, but for the 0 that ends each document.
DOCUMENTS = {
    name: [[*range(first + 20 * n, first + 20 * n + n * 7 % 13), 0] for n in range(count)]
    for name, first, count in [("a", 1000, 90), ("b", 10_000, 30), ("c", 20_000, 9)]
}


@pytest.fixture(autouse=True)
def short_strips(monkeypatch):
    monkeypatch.setattr(ShuffledWindows, "strip_tokens", STRIP_TOKENS)


def windows(length, name="a"):
    return ts.from_tokens(DOCUMENTS[name]).windows(length, shuffle_documents=True)


def mix(length, *arguments, names="abc", **options):
    return ts.Mix({name: windows(length, name) for name in names}, *arguments, **options)


def loader(rows, batch_size, after=None, **options):
    made = ts.Loader(rows, batch_size, **{"epochs": None, "fields": FIELDS} | options)
    if after is not None:
        made.load_state_dict(json.loads(json.dumps(after.state_dict())))
    return made


def take(batches, steps=None):
    return [plain(batch) for batch in islice(batches, steps)]


def shapes(batches):
    return [(len(batch["input_ids"]), len(batch["input_ids"][0])) for batch in batches]


def tokens_in(batches):
    return [token for batch in batches for row in batch["input_ids"] for token in row if token]


def reference_source(name, in_mix, **options):
    key = reference.source_key(name) if in_mix else 0
    return ShuffledDocuments(DOCUMENTS[name], 0, key, STRIP_TOKENS, **options)


def check_rows(batch, sources):
    """Each row must be the next of its source."""
    for source in sources:
        source.set_length(len(batch["input_ids"][0]))
    for ids, targets, number, row_id in zip(*(batch[field] for field in FIELDS), strict=True):
        if number >= 0:
            expected_id, (cells, following) = sources[number].draw()
            assert (row_id, ids) == (expected_id, [token for token, _ in cells])
            assert targets == [*ids[1:], following[0]]


def take_on_all_ranks(loaders, steps):
    return [
        {field: [row for part in parts for row in part[field]] for field in FIELDS}
        for parts in zip(*(take(each, steps) for each in loaders), strict=True)
    ]


lengths = st.integers(1, 40)
schedules = lengths | st.dictionaries(st.sampled_from([90, 400, 1500]), lengths).flatmap(
    lambda later: lengths.map(lambda first: {0: first, **later})
)


@pytest.mark.parametrize("in_mix", [False, True])
@settings(max_examples=60)
@given(data=st.data())
def test_any_history_matches_the_reference_and_replays(in_mix, data):
    draw, names = data.draw, "abc" if in_mix else "a"
    bits = draw(st.sampled_from([0, 2, 10]))
    shuffle = {"shuffle": "block", "shuffle_window": 2 ** (21 + bits)} if bits < 10 else {}
    sources = [reference_source(name, in_mix, track_bits=bits) for name in names]
    history, last = [], None
    for _ in range(draw(st.integers(2, 6))):
        length, world_size, size = draw(schedules), draw(st.integers(1, 3)), draw(st.integers(1, 5))
        weights = draw(st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any))
        rows = mix(length, weights) if in_mix else windows(length)
        options = {"world_size": world_size, "threads": 0, **shuffle}
        if draw(st.booleans()):
            options |= {"epochs": 999, "drop_last": False}
        ranks = [loader(rows, size, last, rank=rank, **options) for rank in range(world_size)]
        for batch in take_on_all_ranks(ranks, draw(st.integers(0, 12))):
            check_rows(batch, sources)
            history.append(batch)
        last = ranks[-1]

    progress = last.progress()
    given = [
        (source, len(row))
        for batch in history
        for source, row in zip(batch["source_ids"], batch["input_ids"], strict=True)
    ]
    for number, found in enumerate(progress["sources"].values()):
        assert found["tokens"] == sum(length for source, length in given if source == number)
    replay = loader(rows, 1, last, **shuffle)
    replay.seek(0)
    assert take(replay, len(history)) == history


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("before", "after"), [(4, 13), (13, 4), (5, 100), (7, 1)])
def test_a_resumed_pass_ends_with_its_epoch_and_repeats_nothing(before, after, drop_last):
    options = {"epochs": 1, "drop_last": drop_last}
    served = take(first := loader(windows(before), 3, **options), 5)
    served += take(second := loader(windows(after), 2, first, **options))
    stored, seen = sum(map(len, DOCUMENTS["a"])), tokens_in(served)
    in_rows = sum(
        len(row)
        for batch in served
        for row, row_id in zip(batch["input_ids"], batch["row_ids"], strict=True)
        if row_id >= 0
    )
    assert len(set(seen)) == len(seen) and 0 <= stored - in_rows < after * (1 + drop_last)
    assert second.progress()["sources"]["rows"]["epochs"] == 1
    assert len(take(second)) == len(second)


def test_a_length_begins_after_the_step_that_reaches_its_tokens():
    scheduled = loader(windows({0: 4, 30: 10, 100: 3}), {0: 3, 56: 2, 110: 5})
    assert shapes(take(scheduled, 8)) == [(3, 4)] * 3 + [(3, 10), (2, 10), (2, 10), (2, 3), (5, 3)]
    assert scheduled.progress()["tokens"] == 36 + 30 + 40 + 6 + 15


def test_a_schedule_gives_what_resuming_at_the_same_steps_gives():
    weights = [5, 2, 1]
    expected = take(first := loader(mix(4, weights), 3), 5)
    expected += take(second := loader(mix(9, weights), 3, first), 4)
    expected += take(loader(mix(2, weights), 3, second), 300)
    scheduled = loader(mix({0: 4, 60: 9, 168: 2}, weights), 3)
    found = take(scheduled, 7)
    assert found + take(pickle.loads(pickle.dumps(scheduled)), 302) == expected


def test_stages_and_ramps_count_tokens_after_a_resume():
    stages, ramp = {200: [0, 1, 0]}, {0: 2, 280: 1}
    take(first := loader(mix(4, [1, 0, 0], stages=stages), ramp), 5)
    later = take(loader(mix(20, [1, 0, 0], stages=stages), ramp, first), 8)
    assert [batch["source_ids"] for batch in later] == [[0, 0]] * 4 + [[1, 1]] * 2 + [[1]] * 2


def test_a_cap_counts_epochs_at_any_length():
    options = {"names": "ab", "max_epochs": {"a": 1, "b": 2}}
    served = take(first := loader(mix(3, **options), 4, drop_last=False), 20)
    served += take(second := loader(mix(11, **options), 4, first, drop_last=False))
    seen = tokens_in(served)
    assert {seen.count(token) for token in seen if token < 10_000} == {1}
    assert max(seen.count(token) for token in seen) == 2
    assert [each["epochs"] for each in second.progress()["sources"].values()] == [1, 2]


def test_a_state_saved_after_a_seek_back_goes_on_replaying():
    history = take(first := loader(windows(4), 3), 5)
    history += take(second := loader(windows(9), 2, first), 5)
    second.seek(2)
    assert take(loader(windows(9), 2, second), 8) == history[2:]


def test_a_replay_goes_on_under_a_schedule_whose_changes_are_past():
    history = take(first := loader(windows(4), 3), 9)
    (second := loader(windows({0: 2, 50: 4}), 3, first)).seek(2)
    assert take(loader(windows({0: 2, 50: 4}), 3, second), 7) == history[2:]


def test_skipped_steps_are_passed_over_and_saved_skips_move_with_the_tokens():
    whole = take(loader(windows({0: 4, 40: 8}), 2), 12)
    skipping = loader(windows({0: 4, 40: 8}), 2)
    skipping.skip(3, 7)
    assert take(skipping, 8) == whole[:3] + whole[7:]

    take(first := loader(windows(4), 2), 5)
    first.skip(9, 13)  # tokens 72 to 104, which are steps 7 and 8 at twice the length
    with pytest.warns(UserWarning, match="those steps will hold other text"):
        assert take(loader(windows(8), 2, first), 5) == whole[5:7] + whole[9:]


def test_other_kinds_refuse_a_new_length_and_their_way_out_works():
    corpus = ts.from_tokens(DOCUMENTS["b"])
    old = {"a": windows(4), "b": corpus.packed(4)}
    history = take(first := loader(ts.Mix(old), 4), 6)
    with pytest.raises(ts.DataError, match=r"Keep 'b' in the Mix as before, with a weight of 0"):
        loader(ts.Mix({"a": windows(8), "b": corpus.packed(8)}), 4, first)
    new = {"a": windows(8), "b": corpus.packed(4), "long b": corpus.packed(8)}
    history += take(second := loader(ts.Mix(new, [1, 0, 1]), 4, first), 6)
    assert history[-1]["source_ids"].count(2) == 2 and shapes(history)[5:7] == [(4, 4), (4, 8)]
    of_a = [token for token in tokens_in(history) if token < 10_000]
    assert len(set(of_a)) == len(of_a)
    second.seek(0)
    assert take(second, 12) == history


@pytest.mark.parametrize("shuffle_documents", [False, True])
def test_fixed_windows_refuse_a_new_length(shuffle_documents):
    corpus = ts.from_tokens(DOCUMENTS["a"])
    rows = corpus.windows(8, shuffle_documents=shuffle_documents)
    with pytest.raises(ts.DataError, match=r"Only a source that began as .* Start a new run"):
        loader(rows, 2, loader(corpus.windows(4), 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ts.from_tokens([range(99)]).windows({0: 4, 9: 8}), "with shuffle_documents"),
        (lambda: windows({5: 4}), "must start at 0 tokens"),
        (lambda: windows({0: 8, 1: 16, 2: 32}), "count tokens, not steps"),
        (lambda: windows({0: 4, 99: 0}), "length"),
        (lambda: ts.Mix({"a": windows({0: 4, 99: 8}), "b": windows(4)}), "the same schedule"),
        (
            lambda: loader(windows({0: 4, 99: 8}), 2, out={"targets": torch.zeros(2, 4).long()}),
            "the length cannot have a schedule",
        ),
    ],
)
def test_a_bad_schedule_is_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


MIXTURE = """
length = 4
[sources.a]
path = "a.bin"
eos_id = 0
shuffle_documents = true
[sources.b]
path = "b.bin"
eos_id = 0
shuffle_documents = true
[[stages]]
from_tokens = 60
length = 9
[[stages]]
from_tokens = 168
length = 2
weights = [1, 3]
"""


@pytest.fixture
def mixture_file(tmp_path):
    for name in "ab":
        write_tokens(tmp_path / f"{name}.bin", [t for each in DOCUMENTS[name] for t in each])
    (tmp_path / "mix.toml").write_text(MIXTURE)
    return tmp_path / "mix.toml"


def printed(capsys, *arguments):
    main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_mixture_file_schedules_lengths(mixture_file, capsys):
    in_python = mix({0: 4, 60: 9, 168: 2}, names="ab", stages={168: [1, 3]})
    expected = take(from_python := loader(in_python, 3), 40)
    assert take(loader(ts.Mix.from_toml(mixture_file), 3), 40) == expected
    progress = from_python.progress()
    planned = printed(capsys, "plan", mixture_file, "--tokens", progress["tokens"])
    for name in "ab":
        assert planned["sources"][name]["tokens"] == progress["sources"][name]["tokens"]
    for step in (0, 6, 39):
        shown = printed(capsys, "show", mixture_file, "--step", step, "--batch-size", 3)
        assert [row["ids"] for row in shown["rows"]] == expected[step]["input_ids"]


def test_the_way_out_for_fixed_rows_works_in_a_mixture_file(mixture_file):
    old = 'length = 4\n[sources.a]\npath = "a.bin"\n'
    mixture_file.write_text(old)
    history = take(first := loader(ts.Mix.from_toml(mixture_file), 3), 2)
    new = 'length = 4\nweight = 0\n[sources.long]\npath = "a.bin"\nweight = 1'
    mixture_file.write_text(old.replace("4", "9") + new)
    history += take(second := loader(ts.Mix.from_toml(mixture_file), 3, first), 2)
    second.seek(0)
    assert take(second, 4) == history and shapes(history) == [(3, 4)] * 2 + [(3, 9)] * 2


def test_a_forgotten_flag_is_named():
    with pytest.raises(ts.DataError, match="Pass shuffle_documents=True"):
        loader(ts.from_tokens(DOCUMENTS["a"]).windows(8), 2, loader(windows(4), 2))


def test_show_finds_the_rows_of_a_saved_run_in_their_files(mixture_file, capsys):
    path, state = mixture_file.with_name("a.bin"), mixture_file.with_name("state.json")
    corpus = ts.open(path, eos_id=0)
    history = take(first := loader(corpus.windows(5, shuffle_documents=True), 2), 4)
    history += take(second := loader(corpus.windows(12, shuffle_documents=True), 3, first), 40)
    state.write_text(json.dumps(second.state_dict()))
    for step in (1, 4, 43):
        rows = printed(capsys, "show", path, "--state", state, "--step", step)["rows"]
        assert [row["ids"] for row in rows] == history[step]["input_ids"]
        for row in rows:
            spans = [(piece["first_token"], piece["num_tokens"]) for piece in row["pieces"]]
            stored = corpus.tokens().tolist()
            assert [t for start, count in spans for t in stored[start:][:count]] == row["ids"]
