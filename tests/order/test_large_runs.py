"""The states of runs with many files, sources and changes: few samples, and a short history."""

import base64
import json
import shutil
import zlib

import numpy as np
import pytest

import torchshards as ts
from torchshards.order import packed_plan

from support import DATA, row_ids, write_tokens
from support.foreign import write_megatron


def run_in(state):
    return json.loads(state["run"])


def numbered_sources(count):
    return {f"s{n}": ts.from_tokens([range(n, n + 40)]).windows(4) for n in range(count)}


def changing_mix(sources, changes, draw):
    generator = np.random.default_rng(0)
    weights, stages = draw(generator, sources), {}
    for change in range(changes):
        weights[generator.choice(sources, 3)] = draw(generator, 3)
        stages[100 * change] = weights.tolist()
    return ts.Mix(numbered_sources(sources), stages=stages, max_epochs=50)


def whole_weights(generator, count):
    return generator.integers(0, 100, count)


@pytest.mark.parametrize("draw", [whole_weights, np.random.Generator.random])
def test_a_long_history_is_stored_in_little_room_and_resumes(draw):
    mix = changing_mix(200, 110, draw)
    loader, resumed = (ts.Loader(mix, 16, epochs=None, fields=["row_ids"]) for _ in range(2))
    loader.seek(90)
    state = loader.state_dict()
    assert len(json.dumps(run_in(state)["plan"])) < 1.5 * 200 * 110
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state and row_ids(resumed, 30) == row_ids(loader, 30)


def test_any_plan_is_unpacked_as_it_was(monkeypatch):
    monkeypatch.setattr(packed_plan, "_MOST_PLAIN_NUMBERS", 0)
    generator = np.random.default_rng(1)

    def numbers(fewest):
        names = generator.choice(list("abcdéf"), generator.integers(fewest, 7), replace=False)
        return {str(n): int(generator.integers(1, 2 ** generator.integers(1, 63))) for n in names}

    for _ in range(100):
        plan = [
            {"start": start, "stages": [(at, numbers(1)) for at in range(3)], "caps": numbers(0)}
            for start in range(generator.integers(1, 5))
        ]
        assert (
            packed_plan.unpacked(json.loads(json.dumps(packed_plan.packed_if_long(plan)))) == plan
        )


@pytest.mark.parametrize(
    "text",
    [b"[" + b"0," * 9_000_000 + b"0]", b'[["a"],[[0,[[0,[1,0,1]]],[]]]]'],
    ids=["huge", "ratio"],
)
def test_a_packed_plan_that_is_huge_or_malformed_is_refused(text):
    loader = ts.Loader(ts.Mix(numbered_sources(2)), 2)
    state = loader.state_dict() | {"format": "torchshards-loader-state", "version": 1}
    run = run_in(state) | {"plan": {"zlib": base64.b64encode(zlib.compress(text)).decode()}}
    with pytest.raises(ts.DataError, match="damaged"):
        loader.load_state_dict(state | {"run": json.dumps(run)})


def test_a_frozen_state_of_a_large_run_resumes(tmp_path):
    frozen = json.loads((DATA / "frozen/state-of-a-large-run.json").read_text())
    assert "zlib" in run_in(frozen["state"])["plan"]
    loader = ts.Loader(mix_of_files(tmp_path), 8, epochs=None, fields=["row_ids"])
    loader.load_state_dict(frozen["state"])
    assert row_ids(loader, 20) == frozen["next"]


def mix_of_files(folder, count=6):
    """Megatron's files, which have an index beside them."""
    for n in range(count):
        if not (folder / f"{n}.bin").exists():
            write_megatron(folder / str(n), np.arange(n, n + 9000, dtype="i4"), [90] * 100)
    rows = {
        str(n): ts.open(folder / str(n)).windows(8, shuffle_documents=True) for n in range(count)
    }
    return ts.Mix(rows, stages={0: [1] * count, 800: list(range(count))})


def test_a_state_resumes_when_the_number_of_sources_changes_the_samples(tmp_path):
    def loader(count):
        return ts.Loader(mix_of_files(tmp_path, count), 8, epochs=None)

    small, large, again = loader(2), loader(9), loader(2)
    small.seek(5)
    large.load_state_dict(small.state_dict())
    assert "probes" not in run_in(small.state_dict())["sources"]["0"]
    assert run_in(large.state_dict())["sources"] == run_in(loader(9).state_dict())["sources"]
    again.load_state_dict(large.state_dict())
    assert again.progress()["sources"] == small.progress()["sources"]

    write_tokens(tmp_path / "1.bin", np.ones(9000), "int32")
    with pytest.raises(ts.DataError, match="in '1', the content's fingerprint was"):
        loader(9).load_state_dict(small.state_dict())


def test_exclusions_follow_their_files_to_a_source_with_other_samples(tmp_path):
    saved = ts.Loader(mix_of_files(tmp_path, 2), 8, epochs=None)
    saved.exclude([3], source="1")
    rows = mix_of_files(tmp_path, 9).sources | {"again": ts.open(tmp_path / "1").windows(8)}
    resumed = ts.Loader(ts.Mix(rows), 8, epochs=None)
    resumed.load_state_dict(saved.state_dict())
    assert [each[1] for each in run_in(resumed.state_dict())["exclusions"]] == ["1", "again"]


def test_a_large_mix_samples_little_of_each_file(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    tokens = np.random.default_rng(0).integers(100, 50_000, 2**19)
    paths = [write_tokens(tmp_path / f"{n}.bin", tokens + n) for n in range(40)]
    ts.Loader(ts.open(paths[0]).windows(8), 2).state_dict()  # Imports count as reading.
    before = bytes_read()
    ts.Loader(ts.Mix({p.name: ts.open(p).windows(8) for p in paths}), 2).state_dict()
    assert bytes_read() - before < 8 << 20


def test_a_state_can_be_saved_after_the_files_are_gone(tmp_path):
    (tmp_path / "data").mkdir()
    loader = ts.Loader(mix_of_files(tmp_path / "data"), 8, epochs=None)
    shutil.rmtree(tmp_path / "data")
    assert loader.state_dict()["step"] == 0
