"""corpus.find, against Python's own search of the texts and the ids."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchshards as ts
from torchshards import _C
from torchshards.tokens import search

from support import DATA, ROOT, documents_of, no_warnings_shown, sample_texts, write_tokens
from support.foreign import FIXTURES, HINTS, READABLE, expected_of


def holding(documents, ids):
    return [
        number
        for number, document in enumerate(documents)
        if any(document[i : i + len(ids)] == ids for i in range(len(document)))
    ]


@pytest.mark.parametrize("level", _C.simd_levels())
@settings(max_examples=60)
@given(
    documents=st.lists(st.lists(st.integers(97, 99), max_size=90), min_size=1, max_size=12),
    ids=st.lists(st.integers(97, 99), min_size=1, max_size=7),
)
def test_ids_and_bytes_are_found_within_documents(monkeypatch, level, documents, ids):
    monkeypatch.setattr(search, "_TOKENS_IN_A_JOB", 150)
    corpus = ts.from_tokens(documents)
    _C.set_simd_level(level)
    try:
        assert corpus.find(ids).tolist() == holding(documents, ids)
        assert corpus.find(bytes(ids).decode(), tokenizer="bytes").tolist() == holding(
            documents, ids
        )
    finally:
        _C.set_simd_level(_C.simd_levels()[0])


@pytest.mark.parametrize("name", READABLE)
def test_ids_are_found_in_every_format(name):
    expected = expected_of(name)
    with no_warnings_shown():
        corpus = ts.open(
            FIXTURES / name / expected["open"], eos_id=expected["eos_id"], **HINTS.get(name, {})
        )
    documents = documents_of(corpus)
    for ids in (max(documents, key=len)[3:6], documents[-1][-1:], [2**32 - 1]):
        assert corpus.find(ids).tolist() == holding(documents, ids)


TEXTS = [*(ROOT / "docs/formats.md").read_text().split("\n\n"), *sample_texts(40)]


def some_parts_of(texts):
    random = np.random.default_rng(0)
    for text in random.choice(texts, 25):
        start = random.integers(len(text))
        yield str(text)[start : start + random.integers(1, 20)]


@pytest.mark.parametrize("name", ["gpt2", "bytes", "corpus-v1-tiktoken", "corpus-v1-compact"])
def test_text_is_found_wherever_its_tokens_begin_and_end(name, gpt2, tmp_path):
    with no_warnings_shown():
        tokenizer = DATA / "frozen" / name if "corpus" in name else name
        corpus = ts.prepare(iter(TEXTS), tmp_path, tokenizer, shard_size=3000, workers=1)
    for sought in ["naï", "好 🙂", "ebr", "<|endoftext|>", *some_parts_of(TEXTS)]:
        assert corpus.find(sought).tolist() == [n for n, text in enumerate(TEXTS) if sought in text]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("google-t5/t5-small", {"ick brown f": [0], "The quick": [0], " the": [1], "dog. T": []}),
        ("google-bert/bert-base-uncased", {"THE QUICK": [0], "over, the": [1], "dog. T": []}),
    ],
)
def test_tokenizers_that_mark_words_and_normalise(name, found):
    with no_warnings_shown():
        corpus = ts.from_texts(["The quick brown fox", "jumps over, the dog.", "Then"], name)
    assert {sought: corpus.find(sought).tolist() for sought in found} == found


def test_a_view_gives_the_numbers_of_the_corpus_as_opened():
    corpus = ts.from_texts(["ab", "b", "ab", "a", "ab"], "bytes")
    assert corpus.select([4, 1, 4, 0]).find("ab").tolist() == [0, 4]
    assert corpus.head(3).find([97]).tolist() == [0, 2]
    assert corpus.select([]).find("a").tolist() == []


def test_what_cannot_be_sought_is_refused_with_a_way_out(tmp_path):
    corpus = ts.open(write_tokens(tmp_path / "a.bin", [5, 6, 7] * 9), eos_id=7)
    with pytest.raises(ts.DataError, match="Pass tokenizer=, or look for ids"):
        corpus.find("text")
    with pytest.raises(ValueError, match="at least one id"):
        corpus.find([])
    with pytest.raises(ValueError, match="needs some text"):
        corpus.find("", tokenizer="bytes")


@pytest.mark.slow
def test_text_that_a_tokenizer_does_not_know_is_refused():
    corpus = ts.from_texts(["The fox", "中文"], "google-t5/t5-small")
    with pytest.raises(ValueError, match="has no tokens for some of '🦄'"):
        corpus.find("🦄")
