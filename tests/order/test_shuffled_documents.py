"""What an epoch of shuffled documents holds, with strips of their real size."""

import hashlib
import json
import pickle
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchshards as ts
from torchshards.tokens.row_kinds import ShuffledWindows

from support import DATA, documents_of, no_warnings_shown, plain, reference, write_tokens
from support.foreign import FIXTURES, HINTS, READABLE, expected_of
from support.reference_documents import ShuffledDocuments, epoch_of

EOS = 0


def numbered(tmp_path, tokens, mean=700, indexed=False):
    """A corpus in which each id is its own position, but for the EOS at each document's end."""
    lengths = 2 + np.random.default_rng(0).geometric(1 / mean, 2 * tokens // mean + 9)
    ends = np.cumsum(lengths)
    ends = np.append(ends[ends < tokens - 1], tokens)
    ids = np.arange(1, tokens + 1, dtype=np.uint32)
    ids[ends - 1] = EOS
    if indexed:
        return ts.from_tokens(np.split(ids, ends[:-1])), ends
    return ts.open(write_tokens(tmp_path / "a.uint32.bin", ids, "uint32"), eos_id=EOS), ends


def epochs_of(rows, count, **options):
    loader = ts.Loader(rows, len(rows), fields=["input_ids"], epochs=count, **options)
    return [batch["input_ids"].numpy() for batch in loader]


def neighbours_in(rows):
    follows_eos = rows[:, 1:-1] == EOS
    return set(zip(rows[:, :-2][follows_eos], rows[:, 2:][follows_eos], strict=True))


@pytest.mark.parametrize("tokens", [100_000, 2**23 - 1, 2**23, 12_345_678])
def test_each_epoch_has_every_token_once_with_other_neighbours_and_other_cuts(tmp_path, tokens):
    corpus, ends = numbered(tmp_path, tokens, mean=150 if tokens < 10**6 else 700)
    epochs = epochs_of(corpus.windows(512, shuffle_documents=True), 2)
    for rows in epochs:
        counts = np.bincount(rows.ravel())
        assert counts[1:].max() == 1 and counts[EOS] <= len(ends) and tokens - rows.size < 512
    first, second = map(neighbours_in, epochs)
    assert len(first) > 0.9 * len(ends) and len(first & second) < 0.02 * len(first)
    assert np.isin(epochs[0][:, 0], epochs[1][:, 0]).mean() < 0.02


def test_an_index_and_eos_id_give_the_same_rows(tmp_path):
    found = [
        epochs_of(
            numbered(tmp_path, 9_000_000, indexed=i)[0].windows(999, shuffle_documents=True), 1
        )
        for i in (False, True)
    ]
    assert np.array_equal(*found)


@pytest.mark.parametrize("tokens", [130, 391, 1000, 4100, 9000])
def test_regions_of_several_blocks_match_the_reference(monkeypatch, tokens):
    monkeypatch.setattr(ShuffledWindows, "strip_tokens", 1)
    documents = [list(range(start, min(start + 3, tokens))) for start in range(0, tokens, 3)]
    rows = ts.from_tokens(documents).windows(tokens, shuffle_documents=True)
    for epoch, found in enumerate(epochs_of(rows, 2, seed=4)):
        expected = epoch_of([n // 3 for n in range(tokens)], reference.derive(4, 0, epoch), 1)
        assert found[0].tolist() == [position for position, _ in expected]


def test_the_order_is_frozen(tmp_path):
    frozen = json.loads((DATA / "frozen/shuffled-documents-v1.json").read_text())
    loader = frozen_run(tmp_path)
    assert hashes_of(loader, 30) == frozen["steps"]
    loader.load_state_dict(frozen["state_after_10_steps"])
    assert hashes_of(loader, 20) == frozen["steps"][10:]


def frozen_run(tmp_path):
    ids = np.arange(20_000_000, dtype=np.uint32)
    ids[ids * 7 % 1009 == 0] = EOS
    corpus = ts.open(write_tokens(tmp_path / "a.uint32.bin", ids, "uint32"), eos_id=EOS)
    mix = ts.Mix({"a": corpus.windows({0: 2048, 3e7: 1000}, shuffle_documents=True)})
    return ts.Loader(mix, 1000, seed=7, epochs=None, fields=["input_ids"])


def hashes_of(loader, steps):
    return [hashlib.sha256(b["input_ids"].numpy()).hexdigest()[:16] for b in islice(loader, steps)]


def test_a_step_draws_evenly_on_a_corpus_that_is_sorted_by_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(ShuffledWindows, "strip_tokens", 256)
    corpus, _ = numbered(tmp_path, 4_000_000, mean=40)
    rows = corpus.windows(8, shuffle_documents=True)
    firsts = [b["input_ids"][:, 0] for b in islice(ts.Loader(rows, 1024), 400)]
    shares = np.array([(first[first != EOS] > 3_600_000).double().mean() for first in firsts])
    assert np.sqrt(np.mean((shares - 0.1) ** 2)) < 1.5 * np.sqrt(0.1 * 0.9 / 1024)


@pytest.mark.parametrize("name", READABLE)
def test_every_format_matches_the_reference(name, monkeypatch):
    monkeypatch.setattr(ShuffledWindows, "strip_tokens", 16)
    with no_warnings_shown():
        expected = expected_of(name)
        options = {"eos_id": expected["eos_id"], **HINTS.get(name, {})}
        corpus = ts.open(FIXTURES / name / expected["open"], **options)
        rows = corpus.windows(7, shuffle_documents=True)
    source = ShuffledDocuments(documents_of(corpus), 0, strip_tokens=16)
    source.set_length(7)
    expected = [[token for token, _ in source.draw()[1][0]] for _ in range(len(rows))]
    assert epochs_of(rows, 1)[0].tolist() == expected


@pytest.mark.parametrize(
    ("options", "as_reference"),
    [
        ({"shuffle": False}, {"fixed": True}),
        ({"shuffle": "block"}, {"track_bits": 3}),
        ({"shuffle": "block", "shuffle_window": 2**26}, {"track_bits": 5}),
        ({"shuffle": "block", "shuffle_window": 1}, {"track_bits": 0}),
    ],
)
def test_the_loaders_other_shuffles(options, as_reference):
    documents = [list(range(9 * n, 9 * n + 9)) for n in range(40)]
    rows = ts.from_tokens(documents).windows(4, shuffle_documents=True)
    source = ShuffledDocuments(documents, 0, **as_reference)
    source.set_length(4)
    for found in epochs_of(rows, 2, **options):
        assert found.tolist() == [[token for token, _ in source.draw()[1][0]] for _ in range(90)]


def test_ranks_and_threads_do_not_change_the_order(tmp_path):
    rows = numbered(tmp_path, 9_000_000)[0].windows(256, shuffle_documents=True)
    whole = [b["input_ids"] for b in islice(ts.Loader(rows, 24, threads=0), 50)]
    ranks = [ts.Loader(rows, 8, rank=r, world_size=3, threads=r + 1) for r in range(3)]
    for expected, parts in zip(whole, zip(*ranks, strict=False), strict=False):
        assert torch.equal(torch.cat([part["input_ids"] for part in parts]), expected)
    assert ranks[0].step == 50


def test_ten_trillion_tokens_need_no_index(tmp_path):
    for number in range(10):
        with (tmp_path / f"{number}.bin").open("wb") as file:
            file.truncate(2 * 10**12)
    with no_warnings_shown():
        rows = ts.open(tmp_path, eos_id=1).windows(2048, shuffle_documents=True)
    loader = ts.Loader(rows, 2, threads=0, fields=["lengths", "row_ids"])
    loader.seek(10**9)
    assert len(rows) == 10**13 // 2048
    assert plain(next(iter(loader))) == {"lengths": [2048] * 2, "row_ids": [2e9, 2e9 + 1]}


def test_as_a_dataset_it_has_the_first_epoch_and_a_mix_has_them_all(tmp_path):
    rows = numbered(tmp_path, 5000, mean=20)[0].windows(50, shuffle_documents=True)
    copied = pickle.loads(pickle.dumps(rows))
    assert np.array_equal(next(iter(DataLoader(copied, 100))), epochs_of(rows, 1)[0])
    mix = ts.Mix({"a": rows})
    for epoch, expected in enumerate(epochs_of(mix, 2)):
        mix.set_epoch(epoch)
        assert np.array_equal(torch.cat(list(DataLoader(mix, 30, num_workers=1))), expected)


def test_a_rows_last_target_starts_another_row(tmp_path):
    rows = ts.from_tokens([range(*ends) for ends in pairwise(range(0, 401, 5))])
    (batch,) = ts.Loader(rows.windows(8, shuffle_documents=True), 50)
    assert sorted(batch["targets"][:, -1]) == sorted(batch["input_ids"][:, 0])


def test_what_cannot_be_shuffled_is_refused_with_a_way_out(tmp_path):
    path = write_tokens(tmp_path / "a.bin", range(1000))
    with pytest.raises(ts.DataError, match="eos_id="):
        ts.open(path).windows(8, shuffle_documents=True)
    with pytest.raises(ts.DataError, match=r"do not fill a window of 1,001\. Use a shorter"):
        ts.open(path, eos_id=5).windows({0: 8, 500: 1001}, shuffle_documents=True)
    with pytest.warns(UserWarning, match=r"leave 400 tokens \(40\.0%\) out of each epoch"):
        ts.open(path, eos_id=5).windows(600, shuffle_documents=True)
