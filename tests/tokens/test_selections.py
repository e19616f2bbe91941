"""Views of chosen documents. Their rows are compared with the reference in test_fields.py."""

import copy
import json
import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchshards as ts

from support import documents_of, plain

DOCUMENTS = [[*range(20 * n, 20 * n + n * 7 % 11)] for n in range(300)]


@settings(max_examples=60)
@given(data=st.data())
def test_views_compose_and_keep_their_documents_numbers(data):
    draw, random = data.draw, np.random.default_rng(data.draw(st.integers(0, 2**32)))
    view, numbers = ts.from_tokens(DOCUMENTS), np.arange(len(DOCUMENTS))
    for how in draw(st.lists(st.sampled_from(["mask", "positions", "head", "split"]), max_size=4)):
        if len(numbers) < 2:
            break
        if how == "mask":
            which = random.random(len(numbers)) < draw(st.sampled_from([0, 0.5, 0.95, 1]))
        elif how == "positions":
            starts = random.integers(0, len(numbers), draw(st.integers(1, 150)))
            which = (starts[:, None] + np.arange(draw(st.integers(1, 3)))).ravel() % len(numbers)
        if how == "head":
            view, numbers = view.head(len(numbers) // 2), numbers[: len(numbers) // 2]
        elif how == "split":
            side, places = draw(st.integers(0, 1)), ts.from_tokens([[0]] * len(numbers))
            view, numbers = (
                view.split(0.3)[side],
                numbers[places.split(0.3)[side].document_numbers()],
            )
        else:
            view, numbers = view.select(which), numbers[which]
    for each in (view, pickle.loads(pickle.dumps(view)), copy.copy(view)):
        assert each.document_numbers().dtype == np.int64 and each.fingerprint == view.fingerprint
        assert each.document_numbers().tolist() == numbers.tolist()
        assert documents_of(each) == [DOCUMENTS[number] for number in numbers]


def test_a_large_selection_is_right():
    random = np.random.default_rng(0)
    lengths = random.integers(0, 4, 30_000)
    documents = np.split(np.arange(lengths.sum()), np.cumsum(lengths)[:-1])
    corpus, mask = ts.from_tokens(documents), random.random(len(lengths)) < 0.6
    for which in (mask, np.flatnonzero(mask), random.permutation(len(lengths))):
        expected = [documents[number].tolist() for number in np.arange(len(lengths))[which]]
        assert documents_of(corpus.select(which)) == expected


def test_masks_and_positions_may_come_from_any_library():
    corpus = ts.from_tokens(DOCUMENTS[:4])
    flags = [False, True, False, True]
    given = [flags, torch.tensor(flags), pa.array([None, *flags[1:]]), pa.chunked_array([flags])]
    given += [[1, 3], range(1, 4, 2), {3, 1}, torch.tensor([1, 3]), pa.array([1, 3])]
    given += [np.repeat(flags, 2)[::2], np.array([1, 3], np.uint8)]
    assert [corpus.select(which).document_numbers().tolist() for which in given] == [[1, 3]] * 11


@pytest.mark.parametrize(
    ("which", "error", "message"),
    [
        ([True, False], ValueError, "2 flags, but there are 4 documents"),
        ([0, 4], IndexError, "no document 4 of 4"),
        ([-1], IndexError, "no document -1"),
        ([0.5], TypeError, "a boolean mask or positions"),
        (pa.array([1, None]), TypeError, "a boolean mask or positions"),
        (3, TypeError, "a boolean mask or positions"),
    ],
)
def test_a_bad_choice_is_refused(which, error, message):
    with pytest.raises(error, match=message):
        ts.from_tokens(DOCUMENTS[:4]).select(which)


@pytest.mark.parametrize("kind", ["windows", "padded", "packed"])
def test_a_state_knows_a_view_by_its_documents(kind):
    def loader(view):
        return ts.Loader(getattr(view, kind)(8), 2)

    corpus, numbers = ts.from_tokens(DOCUMENTS), np.arange(len(DOCUMENTS))
    first = loader(corpus.select(numbers % 6 == 0))
    next(iter(first))
    state, expected = first.state_dict(), plain(next(iter(first)))
    for same in (corpus.select(numbers[::6]), corpus.select(numbers[::2]).select(numbers[:150:3])):
        (resumed := loader(same)).load_state_dict(state)
        assert plain(next(iter(resumed))) == expected
    with pytest.raises(ts.DataError, match="subsets was"):
        loader(corpus.select(numbers[::6][::-1])).load_state_dict(state)


@pytest.fixture
def scored(tmp_path):
    records = [
        {"text": f"document {n}", "meta": {"score": n % 5 / 2, "lang": "en" if n % 3 else "de"}}
        for n in range(60)
    ]
    del records[7]["meta"]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return ts.prepare(tmp_path / "a.jsonl", tmp_path / "web", "bytes", keep="meta", shard_size=99)


def mixture_with(folder, keys):
    (folder / "mix.toml").write_text(
        f'length = 4\n[sources.web]\npath = "web"\nrows = "packed"\n{keys}'
    )
    return ts.Mix.from_toml(folder / "mix.toml")


def test_a_mixture_file_names_a_split_and_conditions(scored, tmp_path):
    keys = """split = "train"\nvalidation = 0.2\nsplit_seed = 3
    where = ["meta.score >= 1", "meta.lang == 'en'"]"""
    train = scored.split(0.2, seed=3)[0].document_numbers()
    found = mixture_with(tmp_path, keys).sources["web"].corpus.document_numbers()
    assert found.tolist() == [n for n in train if n % 5 >= 2 and n % 3 and n != 7]
    held_out = mixture_with(tmp_path, 'split = "validation"\nvalidation = 5').sources["web"].corpus
    assert held_out.fingerprint == scored.split(5)[1].fingerprint


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('where = "meta.score = 1"', "is not a condition"),
        ('where = "meta.score > 1 and meta.score < 2"', "For several, give a list"),
        ('where = "meta.scroe > 1"', r"no column 'meta.scroe' \(found: .*meta.score"),
        ('where = "meta.lang > 1"', "cannot be compared with 1"),
        ('where = "meta.score > 9"', "no document meets"),
        ('split = "train"', "a split needs two keys"),
        ('split = "test"\nvalidation = 1', "split must be one of"),
    ],
)
def test_a_bad_view_in_a_mixture_file_is_refused(scored, tmp_path, keys, message):
    with pytest.raises(ts.DataError, match=f"source 'web': .*{message}"):
        mixture_with(tmp_path, keys)


def test_score_buckets_let_a_run_change_its_filter_with_no_repeats(scored):
    scores = scored.column("meta.score").fill_null(0).to_numpy()
    buckets = {"low": scored.select(scores < 1), "high": scored.select(scores >= 1)}
    rows, seen, state = {name: view.padded(12) for name, view in buckets.items()}, [], None
    for weights, steps in (([1, 1], 10), ([0, 1], 12)):
        loader = ts.Loader(ts.Mix(rows, weights), 2, epochs=None)
        if state:
            loader.load_state_dict(state)
        seen += [tuple(row) for b in islice(loader, steps) for row in b["input_ids"].tolist()]
        state = loader.state_dict()
    assert len(set(seen)) == len(seen) == 44


def test_a_mask_of_integers_is_warned_of():
    with pytest.warns(UserWarning, match="takes those as positions"):
        ts.from_tokens(DOCUMENTS).select(np.arange(300) % 2)
