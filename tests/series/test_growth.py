"""Resuming over a folder that has grown, and sharing one budget of memory."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchshards as ts

from support import DATA, row_ids

FILE_ROWS = 6


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Series n has 8 steps of the value n, and its record batch takes about 700 bytes."""
    series = np.arange(60)[:, None].repeat(8, 1)
    folder = tmp_path_factory.mktemp("growing")
    return ts.write_series(folder, series, rows_per_file=FILE_ROWS, compression="lz4")


def loader_of(files, count, is_mixed, batch_size, memory="1GiB", **options):
    rows = ts.open_series(files[:count], memory=memory).padded(4)
    if is_mixed:
        rows = ts.Mix({"other": ts.open_series(files[0]).padded(4), "growing": rows})
    return ts.Loader(rows, batch_size, fields=["row_ids", "source_ids"], threads=0, **options)


def take(loader, steps):
    """Each step's rows of the growing source, through as many loops as that takes."""
    found = []
    while len(found) < steps:
        for batch in islice(loader, steps - len(found)):
            found.append(
                batch["row_ids"][batch["source_ids"] == isinstance(loader.rows, ts.Mix)].tolist()
            )
    return found


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 14), st.integers(1, 7)), min_size=2, max_size=4
    ),
    st.booleans(),
    st.sampled_from([True, False, "block", "affine"]),
    st.sampled_from([None, 1]),
    st.sampled_from(["1GiB", 4000]),
)
def test_each_epoch_has_every_row_once_and_earlier_steps_replay(
    files, legs, is_mixed, shuffle, epochs, memory
):
    options = {"shuffle": shuffle, "epochs": epochs, "drop_last": False, "memory": memory}
    count, state, steps, size, epoch, finished = 2, None, [], 0, [], 0
    for more, taken, batch_size in [*legs, (0, 40, 7)]:
        count += more
        loader = loader_of(files, count, is_mixed, batch_size, **options)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        steps += (new := take(loader, taken))
        for row in (row for step in new for row in step):
            # An epoch that has had all its rows may end there, or go on to the new ones.
            if sorted(epoch) == list(range(size)) and (row < size or size == count * FILE_ROWS):
                epoch, finished = [], finished + 1
            size = count * FILE_ROWS if row >= size or not epoch else size
            assert row not in epoch
            epoch.append(row)
            size = max(size, count * FILE_ROWS) if len(epoch) < size else size
        state = loader.state_dict()
    assert finished > 2
    loader.seek(0)
    assert take(loader, len(steps)) == steps


def test_the_epoch_ends_as_it_would_have_and_goes_on_to_the_new_rows(files):
    first = loader_of(files, 4, False, 4)
    row_ids(first, 2)
    (second := loader_of(files, 7, False, 2)).load_state_dict(first.state_dict())
    rest, found = np.ravel(row_ids(first)).tolist(), np.ravel(row_ids(second)).tolist()
    assert found[:16] == rest and sorted(found[16:]) == list(range(24, 42)) != found[16:]
    assert second.progress()["sources"]["rows"]["epochs"] == 1
    following = np.ravel(row_ids(second)).tolist()
    assert sorted(following) == list(range(42)) and max(following[:10]) >= 24
    for others in (files[:3], files[1:]):
        with pytest.raises(ts.DataError, match="different run"):
            loader_of(others, 9, False, 4).load_state_dict(first.state_dict())


def test_windows_and_limits_on_epochs_follow_the_new_size(files):
    def loader(count):
        rows = ts.open_series(files[:count], memory=4000).windows(2, 2)
        return ts.Loader(ts.Mix({"a": rows}, max_epochs=2), 3, epochs=None, fields=["row_ids"])

    first, second = loader(3), loader(9)
    seen = row_ids(first, 5)
    second.load_state_dict(first.state_dict())
    assert np.bincount(np.ravel(seen + row_ids(second))).tolist() == [2] * 9 * FILE_ROWS * 3


def test_a_frozen_state_of_a_run_that_grew_replays(tmp_path):
    frozen = json.loads((DATA / "frozen/grown-series/state.json").read_text())
    rows = ts.open_series(DATA / "frozen/grown-series", memory=1000).windows(
        2, 2, random_shift=True
    )
    loader = ts.Loader(rows, 3, epochs=None, fields=["future"])
    loader.load_state_dict(frozen["state"])
    loader.seek(0)
    assert [batch["future"].flatten().tolist() for batch in islice(loader, 30)] == frozen["steps"]


def test_an_unfinished_file_is_left_out_only_when_asked(tmp_path):
    written = ts.write_series(tmp_path, np.zeros((3, 2)), rows_per_file=1)
    written[1].write_bytes(written[1].read_bytes()[:-20])
    with pytest.raises(ts.DataError, match="cut short"):
        ts.open_series(tmp_path)
    with pytest.warns(UserWarning, match=r"last 2 of 3 files are left out.*00000001"):
        series = ts.open_series(tmp_path, growing=True)
    assert len(series) == len(pickle.loads(pickle.dumps(series))) == 1


def test_the_block_shuffle_refuses_a_length_that_would_reorder_the_epoch(files):
    def loader(length):
        return ts.Loader(
            ts.open_series(files).padded(length), 2, shuffle="block", shuffle_window=100
        )

    with pytest.raises(ts.DataError, match="another order at 8"):
        loader(8).load_state_dict(loader(4).state_dict())


def test_one_budget_covers_a_mix(files):
    def mix(names, memory):
        parts = {"a": files, "b": files[::-1], "c": files[1:], "small": files[:1]}
        return ts.Mix(
            {name: ts.open_series(parts[name]).padded(4) for name in names}, memory=memory
        )

    shared = pickle.loads(pickle.dumps(mix(["a", "b", "small"], 9000)))
    loader, held = ts.Loader(shared, 6, threads=0), []
    kept = [rows._source.files._pieces for rows in shared.sources.values()]
    for batch in loader:
        held.append(sum(pieces._bytes for pieces in kept))
        assert batch["values"][:, 0, 0].tolist() == batch["series_id"].tolist()
    assert (
        6000
        < max(held)
        <= 9000
        < sum(r._source.files.decoded_bytes for r in shared.sources.values())
    )
    ts.Loader(mix(["a", "b", "c"], 9000), 6).load_state_dict(loader.state_dict())
    with pytest.raises(ts.DataError, match="memory= gives it"):
        ts.Loader(mix(["a", "b", "c"], 4500), 6).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="Mix of series"):
        ts.Mix({"a": ts.from_tokens([range(4)]).windows(2)}, memory=99)


def test_ranks_that_share_by_locality_agree_in_an_epoch_that_outgrew_the_memory(files):
    options = {"memory": 2500, "world_size": 2, "assign": "locality"}
    seen = []
    for rank in range(2):
        first, second = (loader_of(files, n, False, 3, rank=rank, **options) for n in (3, 9))
        seen += row_ids(first, 1)
        second.load_state_dict(first.state_dict())
        seen += row_ids(second)
    assert [bool(loader.rows._source.window) for loader in (first, second)] == [False, True]
    assert sorted(np.ravel(seen)) == list(range(9 * FILE_ROWS))


def test_a_source_that_was_used_up_still_gives_its_new_rows(files):
    def loader(count):
        mix = ts.Mix({"a": ts.open_series(files[:count]).padded(4)}, max_epochs=1)
        return ts.Loader(mix, 3, epochs=None, fields=["row_ids"])

    first, second = loader(2), loader(4)
    seen = row_ids(first, 4)
    second.load_state_dict(first.state_dict())
    assert sorted(np.ravel(seen + row_ids(second))) == list(range(24))


def test_the_newest_json_lines_may_be_unfinished(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text('{"target": [1]}\n')
    with pytest.warns(UserWarning, match=r"b\.jsonl: is the newest"):
        assert len(ts.open_series(tmp_path, growing=True)) == 1
