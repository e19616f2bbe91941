import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchshards as ts
from torchshards.text.tokenizers import hub
from torchshards.text.tokenizers.tokenizer import backend_of

from support import DATA, documents_of

FOLDER = DATA / "padded_rows"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
pytestmark = pytest.mark.usefixtures("gpt2")


def is_story(text):
    return (text[0].isupper() or text[0] in "\"'") and not (
        "walked into the " in text and "Together, they" in text
    )


STORIES = {
    "marker": "<|endoftext|>",
    "collapse_whitespace": True,
    "min_characters": 80,
    "filter": is_story,
}


@pytest.fixture(scope="module")
def small(gpt2):
    return ts.load_tokenizer(FOLDER / "tiktoken_compact_384.json")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED["vocabularies"])
def test_building_encoding_and_decoding_match_the_fixtures(tmp_path, name):
    expected = EXPECTED["vocabularies"][name]
    built = ts.build_vocabulary(FOLDER / expected["built_from"], expected["vocab_size"], **STORIES)
    assert built.compact_to_gpt2 == json.loads((FOLDER / name).read_text())["compact_to_gpt2"]
    built.save(tmp_path / "saved.json")
    for vocabulary in (
        ts.load_tokenizer(tmp_path / "saved.json"),
        ts.load_tokenizer(FOLDER / name),
    ):
        for case in expected["encode"]:
            assert vocabulary.encode(case["text"], bos=True) == case["ids"]
        for case in expected["encode"] + expected["decode"]:
            assert vocabulary.decode(case["ids"]) == case["text"]


@pytest.mark.slow
@pytest.mark.parametrize("prefix", EXPECTED["splits"])
def test_prepared_stories_begin_as_the_cached_rows_do(tmp_path, monkeypatch, prefix):
    split = EXPECTED["splits"][prefix]
    corpus = ts.prepare(
        FOLDER / split["source"], tmp_path, FOLDER / split["vocabulary"], bos=True, **STORIES
    )
    monkeypatch.setattr(hub, "fetch", None)
    stored = ts.load_tokenizer(tmp_path)
    assert list(map(stored.decode, documents_of(corpus))) == EXPECTED["documents"][split["source"]]
    cached = documents_of(ts.open(FOLDER / prefix))
    ours = [document for document in documents_of(corpus) if len(document) > 16][: len(cached)]
    assert [row[: len(other) - 1] for row, other in zip(ours, cached, strict=True)] == [
        row[:-1] for row in cached
    ]
    assert list(map(stored.decode, cached)) == split["decoded"]
    assert corpus.padded(4096)[0][-1] == 0


@pytest.mark.slow
@given(st.lists(st.text(), max_size=4))
def test_any_text_round_trips_alone_and_in_bulk(small, texts):
    together = [ids.tolist() for ids in backend_of(small).encode_batch(texts).split()]
    assert together == [small.encode(text) for text in texts]
    assert list(map(small.decode, together)) == texts


def test_pieces(small):
    assert [small.id_to_piece(i) for i in (0, 2, 4 + ord("a"), 4 + 0xC3)] == [
        "<pad>",
        "<eos>",
        "a",
        r"\xc3",
    ]
    assert "".join(map(small.id_to_piece, small.encode("the cat"))) == "the cat"


def test_bad_sizes_and_files_are_refused(tmp_path):
    with pytest.raises(ValueError, match="at least 260"):
        ts.build_vocabulary(iter(["text"]), 259)
    (tmp_path / "bad.json").write_text('{"compact_to_gpt2": [-1, -2, -3, -4, 5, 5]}')
    with pytest.raises(ts.DataError, match="distinct"):
        ts.load_tokenizer(tmp_path / "bad.json")
