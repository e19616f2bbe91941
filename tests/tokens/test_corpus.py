import numpy as np
import pytest
import torch

import torchshards as ts

from support import documents_of, reference, write_tokens


def test_from_tokens_takes_ids_as_given():
    corpus = ts.from_tokens([[5, 6, 7], [], np.array([8, 70000]), torch.tensor([65535])])
    assert (corpus.num_tokens, corpus.num_documents, corpus.dtype) == (6, 4, "uint32")
    assert documents_of(corpus) == [[5, 6, 7], [], [8, 70000], [65535]]
    assert corpus.document(-1).tolist() == [65535] and corpus.document(1).dtype == torch.int64
    assert corpus.tokens(2, 5).tolist() == [7, 8, 70000]
    assert ts.from_tokens([[65535]]).dtype == "uint16"
    for read in (
        lambda: corpus.tokens(0, 7),
        lambda: corpus.tokens(-1, 2),
        lambda: corpus.document(4),
    ):
        with pytest.raises(IndexError):
            read()


def test_from_tokens_keeps_its_own_copy():
    ids = np.array([1, 70000], np.uint32)
    corpus = ts.from_tokens([ids])
    ids[0] = 9
    assert corpus.tokens().tolist() == [1, 70000]


@pytest.mark.parametrize(
    "documents",
    [[1, 2], [[-1]], [[2**32]], [[2**70]], [[1.5]], ["text"], [[[1], [2, 3]]], [[True]]],
)
def test_from_tokens_refuses_what_it_would_have_to_change(documents):
    with pytest.raises(ts.DataError, match="document 0"):
        ts.from_tokens(documents)


@pytest.mark.parametrize("eos_first", [False, True])
def test_documents_are_found_by_their_separator_through_a_long_file(tmp_path, eos_first):
    tokens = np.random.default_rng(0).integers(1, 3000, 2**21 + 50)
    tokens[[0, 2**20 - 1, 2**20, 2**20 + 1, 2**21 - 1, -1]] = 7  # at the seams of the scan
    corpus = ts.open(write_tokens(tmp_path / "a.bin", tokens), eos_id=7, eos_first=eos_first)
    assert documents_of(corpus) == reference.split_at(tokens.tolist(), 7, eos_first)
    assert corpus.num_documents is None


def test_documents_need_an_index_or_a_separator_that_occurs(tmp_path):
    path = write_tokens(tmp_path / "a.bin", range(10))
    for use in (
        lambda c: c.document(0),
        lambda c: c.padded(4),
        lambda c: c.packed(4),
        lambda c: c.split(1),
    ):
        with pytest.raises(ts.DataError, match="eos_id="):
            use(ts.open(path))
    with pytest.raises(ts.DataError, match="cannot hold eos_id"):
        ts.open(path, eos_id=65536 + 3)
    with pytest.warns(UserWarning, match="right id"):
        ts.Loader(ts.open(path, eos_id=77).windows(5), 1, mask_boundaries=True)


def test_an_index_still_counts_beside_a_file_that_has_none(tmp_path):
    ts.prepare(iter(["aa", "bb"]), tmp_path / "out", "bytes", eos=False)
    corpus = ts.open([tmp_path / "out", write_tokens(tmp_path / "a.bin", [256, 1, 2, 3])])
    (batch,) = ts.Loader(corpus.windows(4), 2, shuffle=False, fields=["position_ids"])
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1], [0, 0, 1, 2]]
    with pytest.raises(ts.DataError, match="Drop eos_first"):
        ts.open(tmp_path / "out", eos_first=True)


def test_a_subset_of_a_bare_file_knows_its_documents(tmp_path):
    corpus = ts.open(write_tokens(tmp_path / "a.bin", [5, 0, 6, 0, 7, 0]), eos_id=0)
    assert (corpus.num_documents, corpus.head(2).num_documents) == (None, 2)
