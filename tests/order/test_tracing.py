"""From documents to steps and back, and exclusions, against the batches that were really given."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchshards as ts
from torchshards.cli import main
from torchshards.tokens.row_kinds import ShuffledWindows

from support import DATA, plain, write_tokens

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(out of each epoch|unused at the ends|still to come)"
)

# An id is 100 times one more than its document's number, plus its place in that. 0 is padding.
DOCUMENTS = [[100 * (n + 1) + i for i in range(n * 7 % 23)] for n in range(50)]
CORPUS = ts.from_tokens(DOCUMENTS)
KINDS = {
    "shuffled": lambda corpus, length: corpus.windows(length, shuffle_documents=True),
    "windows": lambda corpus, length: corpus.windows(length),
    "packed": lambda corpus, length: corpus.packed(length),
    "padded": lambda corpus, length: corpus.padded(length, min_length=2),
    "split": lambda corpus, length: corpus.padded(length, overflow="split"),
}


def numbers_in(rows):
    return sorted({token // 100 - 1 for row in rows for token in row if token})


def through_json(state):
    return json.loads(json.dumps(state))


@settings(max_examples=150)
@given(data=st.data())
def test_steps_and_documents_are_those_of_the_batches(monkeypatch, data):
    draw = data.draw
    monkeypatch.setattr(ShuffledWindows, "strip_tokens", draw(st.sampled_from([1, 16, 2**20])))
    in_mix, changes_length = draw(st.booleans()), draw(st.booleans())
    names = ["a", "b", "c"] if in_mix else ["rows"]
    views = [CORPUS, CORPUS.split(9)[0], CORPUS.select([*range(49, 0, -2), 3, 3, 4, 5])]
    kinds = st.just("shuffled") if changes_length else st.sampled_from(list(KINDS))
    made = {name: (KINDS[draw(kinds)], draw(st.sampled_from(views))) for name in names}
    shuffle, length = (
        draw(st.sampled_from([True, False, "affine", "block"])),
        draw(st.integers(3, 25)),
    )
    given, loader = {}, None
    for _ in range(draw(st.integers(1, 3))):
        length = draw(st.integers(3, 25)) if changes_length else length
        sources = {name: kind(view, length) for name, (kind, view) in made.items()}
        if in_mix:
            weights = [draw(st.integers(least, 4)) for least in (1, 0, 0)]
            rows = ts.Mix(sources, weights, stages={900: [1, 2, 3]}, max_epochs={"b": 1.5})
        else:
            rows = sources["rows"]
        ends = draw(
            st.sampled_from([{"epochs": None}, {"epochs": 99}, {"epochs": 99, "drop_last": False}])
        )
        fields, state = ["input_ids", "source_ids"], loader and through_json(loader.state_dict())
        loader = ts.Loader(
            rows, draw(st.integers(1, 7)), shuffle=shuffle, fields=fields, threads=0, **ends
        )
        if state:
            loader.load_state_dict(state)
        if draw(st.booleans()):
            loader.exclude(
                draw(st.sets(st.integers(0, 49), max_size=9)), draw(st.sampled_from(names))
            )
        if draw(st.booleans()):
            loader.skip(loader.step + 1, loader.step + 3)
        start, ahead = loader.step, loader.steps_of(3, names[0], before=loader.step + 30)
        for batch in map(plain, islice(loader, 30)):
            by_row = list(zip(batch["source_ids"], batch["input_ids"], strict=True))
            given[loader.step - 1] = {
                name: numbers_in(row for source, row in by_row if source == number)
                for number, name in enumerate(names)
            }
        assert ahead == [s for s in given if s < start + 30 and 3 in given[s][names[0]]]

    for step in range(0, loader.step, 3):
        assert plain(loader.documents_at(step)) == given.get(step, {name: [] for name in names})
    for name in names:
        for number in draw(st.lists(st.integers(0, 49), min_size=4, max_size=4)):
            expected = [step for step in given if number in given[step][name]]
            assert loader.steps_of(number, source=name, before=loader.step) == expected


@pytest.mark.parametrize("shuffle", [True, "block"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_corpus_of_many_files_blocks_and_packing_groups(tmp_path, kind, shuffle):
    lengths = np.random.default_rng(0).integers(2, 12, 70_000)
    ids = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    ids[np.cumsum(lengths) - 1] = 0
    for number, part in enumerate(np.split(ids, np.cumsum(lengths)[[999, 40_000]])):
        write_tokens(tmp_path / f"{number}.uint32.bin", part, "uint32")
    rows = KINDS[kind](ts.open(tmp_path, eos_id=0), 8)
    loader = ts.Loader(rows, 500, shuffle=shuffle, epochs=2, rank=1, world_size=2)
    steps = [b["input_ids"].numpy() for b in ts.Loader(rows, 1000, shuffle=shuffle, epochs=2)]
    for number in (0, 999, 1000, 30_000, 65_535, 65_536, 69_999):
        seen = {step for step, batch in enumerate(steps) if number + 1 in batch}
        found = loader.steps_of(number)
        # A row may have only the document's last token, which is 0 like that of all the others.
        assert seen <= set(found) and len(found) <= len(seen) + 2
        assert all(number in loader.documents_at(step)["rows"] for step in found)


def test_a_far_step_is_found_with_no_replay(tmp_path):
    with (tmp_path / "a.ds").open("wb") as file:
        file.truncate(2 * 10**12)
    (np.arange(1, 10**6 + 1, dtype="<u8") * 10**6).tofile(tmp_path / "a.ds.index")
    corpus = ts.open(tmp_path)
    mix = ts.Mix({"a": corpus.windows(512, shuffle_documents=True), "b": corpus.windows(512)})
    loader = ts.Loader(mix, 4, epochs=None)
    for name, numbers in loader.documents_at(10**9).items():
        assert 10**9 in loader.steps_of(numbers[0], source=name, before=10**9 + 1)


def shuffled(batch_size=4, length=8, **options):
    return ts.Loader(
        CORPUS.windows(length, shuffle_documents=True), batch_size, epochs=None, **options
    )


def seen_in(loader, steps):
    batches = [plain(batch) for batch in islice(loader, steps)]
    rows = [row for batch in batches for field in batch.values() for row in field]
    return set(numbers_in([max(0, token) for token in row] for row in rows))


def test_an_exclusion_holds_from_the_next_step_and_earlier_steps_replay():
    loader = shuffled(threads=2)
    batches = iter(loader)
    history = [plain(batch) for batch in islice(batches, 40)]
    loader.exclude(range(10, 20))
    history += [plain(batch) for batch in islice(batches, 40)]
    assert {*range(10, 20)} <= {*numbers_in(row for b in history[:40] for row in b["input_ids"])}
    assert not {*range(10, 20)} & {*numbers_in(row for b in history[40:] for row in b["input_ids"])}
    (resumed := shuffled(3, 13)).load_state_dict(through_json(loader.state_dict()))
    for each in (resumed, pickle.loads(pickle.dumps(loader))):
        assert {9, 20} <= (seen := seen_in(each, 40)) and not seen & {*range(10, 20)}
        each.seek(0)
        assert [plain(batch) for batch in islice(each, 80)] == history


def test_a_loaders_own_exclusions_outlast_loading_a_state_and_leave_its_past_alone():
    history = list(map(plain, islice(first := shuffled(), 40)))
    (second := shuffled()).exclude(12)
    second = pickle.loads(pickle.dumps(second))
    second.load_state_dict(first.state_dict())
    assert 12 not in seen_in(second, 60)
    second.seek(0)
    assert [plain(batch) for batch in islice(second, 40)] == history


def test_a_loaders_own_exclusion_does_not_wait_for_the_same_one_in_a_state():
    (first := shuffled()).seek(200)
    first.exclude(12)
    first.seek(10)
    first.load_state_dict(state := first.state_dict())
    assert 12 in seen_in(first, 60)  # It replays.
    (second := shuffled()).exclude(12)
    second.load_state_dict(state)
    assert 12 not in seen_in(second, 60)


def test_an_excluded_document_does_not_come_back_with_a_new_source_of_its_files():
    old, new = CORPUS.packed(8), CORPUS.select(range(30)).packed(16)
    (first := ts.Loader(ts.Mix({"old": old}), 4, epochs=None)).exclude(12, "old")
    others = {"old": old, "new": new, "other": ts.from_tokens(DOCUMENTS[:20]).packed(16)}
    second = ts.Loader(ts.Mix(others, [0, 1, 1]), 4, epochs=None)
    second.load_state_dict(first.state_dict())
    assert not second.steps_of(12, "new", 100)
    assert second.steps_of(11, "new", 100) and second.steps_of(12, "other", 100)


def test_an_excluded_document_that_is_truncated_stays_one_segment():
    rows = ts.from_tokens([[5, 6, 7, 8, 0], [1, 2, 0]], eos_id=0).padded(3)
    loader = ts.Loader(rows, 2, shuffle=False, fields=["input_ids", "cu_seqlens"], max_segments=2)
    loader.exclude(0)
    assert plain(next(iter(loader))) == {
        "input_ids": [[0, 0, 0], [1, 2, 0]],
        "cu_seqlens": [0, 3, 6],
    }


def test_a_later_exclusion_holds_at_once_if_the_steps_before_it_change():
    seen_in(loader := shuffled(), 90)
    loader.exclude([12])
    loader.seek(2)
    for resumed, is_replay in ((shuffled(), True), (shuffled(9), False)):
        resumed.load_state_dict(loader.state_dict())
        assert (12 in seen_in(resumed, 60)) == is_replay


def test_a_saved_exclusion_stays_readable():
    frozen = json.loads((DATA / "frozen/exclusions-v2.json").read_text())
    (loader := shuffled()).load_state_dict(frozen["state"])
    loader.seek(0)
    assert [plain(batch)["input_ids"] for batch in islice(loader, 6)] == frozen["steps"]


def test_exclusions_by_number_need_the_same_boundaries(tmp_path):
    path = write_tokens(tmp_path / "a.bin", [1, 2, 3, 4] * 50)
    (loader := ts.Loader(ts.open(path, eos_id=4).windows(4), 2)).exclude([3])
    with pytest.raises(ts.DataError, match="boundaries were 'after 4' and are now 'after 2'"):
        ts.Loader(ts.open(path, eos_id=2).windows(4), 2).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda loader: loader.exclude([50]), IndexError, "no document 50 of 50"),
        (lambda loader: loader.exclude([True] * 50), TypeError, "np.flatnonzero"),
        (lambda loader: loader.exclude([1], "web"), ValueError, "no source 'web'.* rows"),
        (lambda loader: loader.steps_of(-1), IndexError, "no document -1"),
        (lambda loader: loader.steps_of([1]), TypeError, "number must be an integer"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(shuffled())


def test_records_have_no_documents():
    loader = ts.Loader(ts.RecordCache(DATA / "frozen/records-v1", readonly=True), 1)
    with pytest.raises(TypeError, match="only rows of tokens"):
        loader.documents_at(0)


def test_the_command_line_goes_from_text_to_metadata_and_steps(tmp_path, capsys):
    records = [{"text": f"page {n} of many", "url": f"u{n}", "score": n % 2} for n in range(40)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    mixture, state = tmp_path / "mix.toml", tmp_path / "state.json"
    mixture.write_text(
        'length = 9\n[sources.web]\npath = "web"\nwhere = "score == 1"\nshuffle_documents = true'
    )

    def printed(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    printed(
        "prepare",
        tmp_path / "a.jsonl",
        "-o",
        tmp_path / "web",
        "--tokenizer=bytes",
        "--keep=url,score",
    )
    loader = ts.Loader(ts.Mix.from_toml(mixture), 4, epochs=None)
    history = list(islice(loader, 20))
    loader.exclude([3, 5, 7, 9, 11], "web")
    history += islice(loader, 20)
    state.write_text(json.dumps(loader.state_dict()))

    found = json.loads(printed("find", "page 13 ", mixture, "--state", state, "--json"))
    origin = {"input_file": str(tmp_path / "a.jsonl"), "input_record": 14}
    assert found["sources"]["web"]["documents"] == [
        {
            "document": 13,
            "metadata": {"url": "u13", "score": 1, **origin},
            "steps": loader.steps_of(13, "web"),
        }
    ]
    assert "11 documents, of which the first 2" in printed(
        "find", "page 1", tmp_path / "web", "--count=2"
    )
    assert "url: u39" in printed("find", "--ids", "51, 57", tmp_path / "web")
    assert "steps before 99: " in printed(
        "find", "page 13", mixture, "--batch-size=4", "--before=99"
    )
    assert "url: u2, score: 0" in printed("show", tmp_path / "web", "--document=2")
    for step in range(18, 30):
        rows = json.loads(printed("show", mixture, "--state", state, "--step", step, "--json"))[
            "rows"
        ]
        assert [row["ids"] for row in rows] == history[step]["input_ids"].tolist()
        pieces = [piece for row in rows for piece in row["pieces"] if "excluded" not in piece]
        urls = {values["url"] for piece in pieces for values in piece["metadata"]}
        assert urls == {f"u{number}" for number in loader.documents_at(step)["web"]}
    assert main(["show", str(tmp_path / "web"), "--state", str(state)]) == 1
    assert "is a selection of documents" in capsys.readouterr().err
    both = mixture.read_text() + '\n[sources.all]\npath = "web"\nshuffle_documents = true'
    mixture.write_text(both)
    (loader := ts.Loader(ts.Mix.from_toml(mixture), 4)).load_state_dict(
        json.loads(state.read_text())
    )
    state.write_text(json.dumps(loader.state_dict()))
    mixture.write_text("length = 9" + both[both.index("\n[sources.all]") :])
    found = json.loads(printed("find", "page 13 ", mixture, "--state", state, "--json"))
    assert list(found["sources"]) == ["all"]
