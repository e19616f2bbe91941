"""States that release 0.1.0 wrote, and the checksum of new ones."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import torchshards as ts

from support import DATA
from support.histories import drawn, histories, live_through

FROZEN = json.loads((DATA / "frozen/histories-v1.json").read_text())
HISTORIES = histories()
CONTENTS = ("step", "epoch", "offset", "position", "run")
WRONG = [None, True, -1, 0, 1.5, 2**63 - 1, 2**64, "", "x", [], [[]], [0], {}, {"x": 1}]


@pytest.mark.parametrize("name", HISTORIES)
def test_a_released_state_resumes_on_the_same_rows(name):
    resumed = HISTORIES[name][-1]()
    resumed.load_state_dict(FROZEN[name]["state"])
    assert drawn(resumed, 45) == FROZEN[name]["next"]


@pytest.mark.parametrize("name", HISTORIES)
def test_the_same_run_stores_the_same_names_and_values_as_the_release_did(name):
    state, released = live_through(HISTORIES[name]).state_dict(), FROZEN[name]["state"]
    assert state.keys() == released.keys()
    assert [state[key] for key in CONTENTS] == [released[key] for key in CONTENTS]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_released_distributed_checkpoint_resumes():
    resumed = HISTORIES["changing mix"][-1]()
    dcp.load({"loader": resumed}, checkpoint_id=DATA / "frozen/distributed-checkpoint-v1")
    assert drawn(resumed, 45) == FROZEN["changing mix"]["next"]


def test_a_state_with_a_checksum_stays_readable():
    saved = json.loads((DATA / "frozen/state-v2.json").read_text())
    resumed = HISTORIES["changing mix"][-1]()
    resumed.load_state_dict(saved)
    assert saved["version"] == 2 and drawn(resumed, 45) == FROZEN["changing mix"]["next"]


def test_a_state_survives_the_ways_in_which_trainers_store_it():
    state = live_through(HISTORIES["changing mix"]).state_dict()
    torch.save(state, file := io.BytesIO())
    for stored in (
        json.loads(json.dumps(state, sort_keys=True, indent=2)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        dict(reversed(state.items())),
        state | {"step": np.int64(state["step"]), "offset": torch.tensor(state["offset"])},
        state | {"model": object()},
    ):
        resumed = HISTORIES["changing mix"][-1]()
        resumed.load_state_dict(stored)
        assert resumed.state_dict() == state


def test_no_flipped_bit_of_a_state_is_loaded():
    loader = live_through(HISTORIES["feistel"])
    state, refused = loader.state_dict(), 0
    stored = json.dumps(state).encode()
    for bit in range(8 * len(stored)):
        damaged = bytearray(stored)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            parsed = json.loads(damaged)
        except ValueError:
            continue
        with pytest.raises(ts.DataError):
            loader.load_state_dict(parsed)
        refused += 1
    assert refused > 2500 and loader.state_dict() == state


@pytest.mark.parametrize("damage", [{"version": 1}, {"format": "torchshards-loader-state"}])
def test_losing_one_mark_of_the_checksum_does_not_make_a_state_an_unchecked_one(damage):
    loader = live_through(HISTORIES["feistel"])
    with pytest.raises(ts.DataError, match="checksum does not match"):
        loader.load_state_dict(loader.state_dict() | damage)


def edits_of(value, wrong):
    """Copies in which one part, at any depth, is missing or has a wrong value."""
    yield from wrong
    if isinstance(value, dict):
        for key, item in value.items():
            yield {other: kept for other, kept in value.items() if other != key}
            yield from (value | {key: edited} for edited in edits_of(item, wrong))
    if isinstance(value, list):
        for place, item in enumerate(value):
            before, after = value[:place], value[place + 1 :]
            yield before + after
            yield from ([*before, edited, *after] for edited in edits_of(item, wrong))


@pytest.mark.filterwarnings("ignore:.*a new name starts afresh")
@pytest.mark.parametrize("name", ["changing mix", "feistel"])
def test_a_malformed_released_state_raises_nothing_but_a_data_error(name):
    state = FROZEN[name]["state"]
    runs = map(json.dumps, edits_of(json.loads(state["run"]), WRONG))
    loaders, refused = [make() for make in HISTORIES[name]], 0
    for number, edited in enumerate([*edits_of(state, WRONG), *(state | {"run": r} for r in runs)]):
        loader = loaders[number % 2]  # one has the saved settings, and the other does not
        try:
            loader.load_state_dict(edited)
            loader.progress(), loader.state_dict()
        except ts.DataError:
            refused += 1
    assert refused > number / 2


def test_a_newer_state_says_so():
    loader, state = HISTORIES["feistel"][-1](), FROZEN["feistel"]["state"]
    newer_order = state["run"].replace('"order_version":1', '"order_version":99')
    for newer in ({"version": 3}, {"run": newer_order}):
        with pytest.raises(ts.DataError, match="newer torchshards"):
            loader.load_state_dict(state | newer)


def test_saving_a_state_that_is_past_the_limits_warns(monkeypatch):
    monkeypatch.setattr("torchshards.order.state._MAX_RUN_VALUES", 10)
    with pytest.warns(UserWarning, match="cannot be loaded again: its run has more than 10 values"):
        HISTORIES["feistel"][0]().state_dict()


def test_a_state_whose_sources_all_have_new_names_gets_advice_that_works():
    web, code, books = (ts.from_tokens([range(n)]).windows(1) for n in (9, 8, 7))

    def resume(sources, weights=None):
        loader = ts.Loader(ts.Mix(sources, weights), 2, fields=["source_ids", "row_ids"])
        loader.load_state_dict(state)
        return loader

    state = ts.Loader(ts.Mix({"web": web, "code": code}), 2).state_dict()
    with pytest.raises(
        ts.DataError, match=r"saved name \('W' was 'web', 'C' was 'code'\)"
    ) as error:
        resume({"W": web, "C": code})
    assert "new name" not in str(error.value)
    for sources in ({"books": books}, {"web": books}):
        with pytest.raises(ts.DataError, match=r"keep at least one saved source.*weight of 0"):
            resume(sources)
    assert drawn(resume({"web": web, "books": books}, [0, 1]), 1)[0][0] == [1, 1]


def test_a_pickled_loader_keeps_its_own_skips_apart_from_loaded_ones():
    rows = ts.from_tokens([range(8)]).windows(1)
    other, loader = (ts.Loader(rows, 1, shuffle=False, fields=["row_ids"]) for _ in range(2))
    start = other.state_dict()
    other.skip(1, 3)
    loader.skip(5, 7)
    loader.load_state_dict(other.state_dict())
    copy = pickle.loads(pickle.dumps(loader))
    assert [int(batch["row_ids"]) for batch in copy] == [0, 3, 4, 7]
    copy.load_state_dict(start)
    assert [int(batch["row_ids"]) for batch in copy] == [0, 1, 2, 3, 4, 7]


def unchecked(state, run):
    """A state of version 1, which has no checksum."""
    return state | {"format": "torchshards-loader-state", "version": 1, "run": json.dumps(run)}


def test_a_state_whose_earlier_steps_take_more_rows_than_it_has_had_is_refused():
    loader = live_through(HISTORIES["feistel"])
    run = json.loads((state := loader.state_dict())["run"])
    run["legs"][0][5] += 1  # the rows of a step
    with pytest.raises(ts.DataError, match="a leg starts before the one before it has ended"):
        loader.load_state_dict(unchecked(state, run))


def test_a_state_that_excludes_a_document_past_the_last_is_refused():
    loader = ts.Loader(ts.from_tokens([range(4), range(4)]).padded(4), 1)
    loader.exclude([1])
    run = json.loads((state := loader.state_dict())["run"])
    run["exclusions"][0][3] = "2"
    with pytest.raises(ts.DataError, match=r"excludes document 2 of 'rows', which has only 2"):
        loader.load_state_dict(unchecked(state, run))


def test_a_state_whose_length_changes_within_a_leg_is_refused():
    rows = ts.from_tokens([range(9)] * 40).windows({0: 4, 32: 8}, shuffle_documents=True)
    loader = ts.Loader(rows, 2)
    run = json.loads((state := loader.state_dict())["run"])
    run["lengths"][1][0] -= 4
    with pytest.raises(ts.DataError, match="its epochs do not hold its rows"):
        loader.load_state_dict(unchecked(state, run))


@pytest.mark.parametrize("window", [[], "", 0.0])
def test_a_window_that_is_no_count_is_refused(window):
    state = json.loads((DATA / "frozen/grown-series/state.json").read_text())["state"]
    run = json.loads(state["run"])
    run["growths"][0][5][1] = window
    with pytest.raises(ts.DataError, match="the window before a growth"):
        HISTORIES["feistel"][0]().load_state_dict(unchecked(state, run))
    run = json.loads(state["run"])
    run["sources"]["rows"]["the window that memory= allows"] = window
    with pytest.raises(ts.DataError, match="a source's window"):
        HISTORIES["feistel"][0]().load_state_dict(unchecked(state, run))
