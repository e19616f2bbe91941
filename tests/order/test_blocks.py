import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchshards as ts

from support import no_warnings_shown, row_ids, sha256_int64, write_tokens
from support.foreign import write_mds

BLOCK = 64 << 10  # of a corpus this small


def order_of(rows, batch_size=64, **options):
    options = {"shuffle": "block", "drop_last": False, "fields": ["row_ids"]} | options
    return [
        row for step in row_ids(ts.Loader(rows, batch_size, **options)) for row in step if row >= 0
    ]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    generator = np.random.default_rng(0)
    shards = [
        [np.ones(n, "u4") for n in generator.integers(1, 3000, count)] for count in (300, 1, 170)
    ]
    return ts.open(write_mds(tmp_path_factory.mktemp("mds"), shards))


@settings(max_examples=40)
@given(st.data())
def test_every_row_comes_once_an_epoch(documents, data):
    corpus = data.draw(st.sampled_from([documents, documents.head(9), *documents.split(0.3)]))
    length = data.draw(st.sampled_from([100, 2048, 40_000]))
    cuts = [
        lambda: corpus.windows(min(length, 2048)),
        lambda: corpus.windows(min(length, 2048), across_files=True),
        lambda: corpus.padded(length, min_length=900),
        lambda: corpus.padded(length, overflow="split"),
        lambda: corpus.packed(length),
    ]
    with no_warnings_shown():
        rows = data.draw(st.sampled_from(cuts))()
    window = data.draw(st.sampled_from([None, 1, 10**5, 1e12]))
    order = order_of(rows, shuffle_window=window, epochs=2, seed=data.draw(st.integers(0, 9)))
    assert sorted(order[: len(rows)]) == sorted(order[len(rows) :]) == list(range(len(rows)))


@pytest.mark.parametrize("window", [1, 4, 16])
def test_no_more_blocks_than_the_window_are_open_at_once(counting, window):
    rows = counting(2**14, 64)
    blocks = np.array(order_of(rows, shuffle_window=window * BLOCK // 4)) * 64 * 4 // BLOCK
    spans = np.array([np.flatnonzero(blocks == block)[[0, -1]] for block in range(64)])
    positions = np.arange(len(rows))[:, None]
    assert ((spans[:, 0] <= positions) & (positions <= spans[:, 1])).sum(1).max() == window
    batches = blocks.reshape(-1, 32)[100:-100]
    assert np.mean([len(set(batch)) for batch in batches]) >= 0.8 * window


def test_a_row_is_as_likely_early_as_late(counting):
    rows = counting(512, 512)
    places = np.array([np.argsort(order_of(rows, 512, seed=seed)) for seed in range(200)])
    # Each mean of 200 uniform places has a standard deviation of 10.5.
    assert np.abs(places.mean(0) - 255.5).max() < 45


def test_the_order_is_frozen_and_the_same_for_any_batch_size_or_ranks(counting):
    rows = counting(2**13, 64)
    order = order_of(rows, seed=3)
    assert sha256_int64(order) == "4da70a8bbd9d6b7432ddfb17759abc1151c46ae87222d4d3610312160cfb6bcc"
    assert order_of(rows, 7, seed=3) == order
    halves = [np.reshape(order_of(rows, 8, seed=3, rank=r, world_size=2), (-1, 8)) for r in (0, 1)]
    assert np.hstack(halves).flatten().tolist() == order


def test_a_state_resumes_only_with_its_own_window(counting):
    def loader(**options):
        return ts.Loader(counting(2**13, 64), 8, shuffle="block", fields=["row_ids"], **options)

    first, second = loader(shuffle_window=1e5), loader(shuffle_window=100_000)
    row_ids(first, 500)
    second.load_state_dict(first.state_dict())
    assert row_ids(first) == row_ids(second)
    with pytest.raises(ts.DataError, match="shuffle was block:100000"):
        loader().load_state_dict(first.state_dict())


def test_packed_rows_keep_to_their_group_of_documents(tmp_path):
    tokens = np.repeat(np.arange(1, 5), 3 * 2**16)
    tokens[2::3] = 0
    rows = ts.open(write_tokens(tmp_path / "a.bin", tokens), eos_id=0).packed(96)
    batches = ts.Loader(rows, 64, shuffle="block", shuffle_window=1, fields=["input_ids"])
    groups = np.concatenate([batch["input_ids"][:, 0] for batch in batches])
    assert np.count_nonzero(np.diff(groups)) == 3


def test_bad_arguments(counting):
    with pytest.raises(ValueError, match="only with"):
        ts.Loader(counting(8), 1, shuffle_window=5)
    with pytest.raises(ValueError, match="needs a Loader"):
        ts.BatchSampler(8, 1, shuffle="block")


@pytest.mark.parametrize(
    ("overflow", "released"), [("truncate", "188e476af08f3680"), ("split", "0ae70863996d1aed")]
)
def test_empty_documents_at_the_edges_of_blocks_keep_their_released_order(overflow, released):
    documents = [each for n in range(2400) for each in [np.ones(512, int)] + [[]] * (n % 3 == 0)]
    rows = ts.from_tokens(documents).padded(200, overflow=overflow)
    loader = ts.Loader(rows, 100, shuffle="block", shuffle_window=2, fields=["row_ids"])
    assert sha256_int64(np.concatenate(row_ids(loader)))[:16] == released
