"""`make test` runs this folder twice: with tokenizers 0.x and with 1.x."""

import base64
import json
import pickle
import sys

import huggingface_hub
import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken_ext import openai_public

import torchshards as ts
from torchshards.text.tokenizers import hub, tiktoken_encodings
from torchshards.text.tokenizers.tokenizer import backend_of

from support import documents_of, sample_texts

# The last two are letters of Unicode 17, which gigatoken knows and the other engines do not.
AWKWARD = [
    "a<|endoftext|>b",
    " ",
    "\r\n\r\n x",
    "it'S 1234567",
    "\x00\x1c\x85",
    "a\u088f's",
    "\U00033479't",
]


@pytest.fixture(scope="module")
def oracle(gpt2):
    """tiktoken itself, from the hub's files."""
    files = [str(hub.require(hub.GPT2, name)) for name in ("merges.txt", "vocab.json")]
    merged = tiktoken.load.data_gym_to_mergeable_bpe_ranks(*files)
    specials = {"<|endoftext|>": 50256}
    return tiktoken.Encoding(
        "oracle",
        pat_str=openai_public.r50k_pat_str,
        mergeable_ranks=merged,
        special_tokens=specials,
    )


@pytest.fixture(scope="module", params=["gpt2", "tiktoken:gpt2"])
def in_bulk(request, gpt2):
    tokenizer = ts.load_tokenizer(request.param)
    backend_of(tokenizer).prepare_for_bulk()
    assert (
        backend_of(tokenizer).bulk_encode != backend_of(tokenizer).reference_encode
    )  # gigatoken is at work
    return tokenizer


@given(st.text() | st.sampled_from(AWKWARD))
def test_gpt2_gives_tiktokens_ids_and_round_trips(gpt2, oracle, text):
    assert gpt2.encode(text) == oracle.encode_ordinary(text)
    assert gpt2.decode(gpt2.encode(text)) == text
    assert gpt2.encode(text, bos=True, eos=True) == [50256, *oracle.encode_ordinary(text), 50256]


@given(st.lists(st.text(), max_size=5))
def test_the_fast_engine_gives_the_same_ids(in_bulk, oracle, texts):
    found = backend_of(in_bulk).encode_batch(texts + AWKWARD).split()
    assert [ids.tolist() for ids in found] == list(map(oracle.encode_ordinary, texts + AWKWARD))


@pytest.mark.slow
def test_prepare_writes_the_same_with_and_without_the_fast_engine(gpt2, tmp_path, monkeypatch):
    texts = sample_texts(200) + AWKWARD
    fast = ts.prepare(iter(texts), tmp_path / "fast", "gpt2", workers=2)
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert (
        ts.prepare(iter(texts), tmp_path / "plain", "gpt2", workers=2).fingerprint
        == fast.fingerprint
    )


@given(st.text())
def test_bytes_round_trip(text):
    tokenizer = ts.load_tokenizer("bytes")
    assert tokenizer.encode(text, eos=True) == [*text.encode(), 256]
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "tiktoken:gpt2", "bytes"])
def test_a_corpus_decodes_offline_and_tokenizers_pickle(gpt2, tmp_path, monkeypatch, name):
    corpus = ts.prepare(iter(["naïve 🙂"]), tmp_path / "out", name)
    monkeypatch.setattr(hub, "fetch", None)
    stored = ts.load_tokenizer(tmp_path / "out")
    assert stored.decode(corpus.document(0)) == "naïve 🙂<|endoftext|>"
    assert (
        pickle.loads(pickle.dumps(stored)).encode("naïve 🙂", eos=True)
        == corpus.document(0).tolist()
    )
    with pytest.raises(ValueError, match="-100 is not an id"):
        stored.decode([-100])


def write_word_tokenizer(folder, added=()):
    flags = {
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": False,
    }
    definition = {
        "version": "1.0",
        "truncation": {
            "max_length": 1,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        },
        "added_tokens": [
            {"id": 70000 + i, "content": content, **flags} for i, content in enumerate(added)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "unk_token": "w0",
            "vocab": {f"w{i}": i for i in range(70001 - len(added))},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder / "tokenizer.json"


@pytest.mark.slow
@pytest.mark.parametrize("added", [(), ("<new>",)])
def test_an_id_of_70000_reads_back_and_saved_truncation_is_ignored(tmp_path, added):
    path, text = write_word_tokenizer(tmp_path, added), f"w5 {added[0] if added else 'w70000'}"
    with pytest.raises(ValueError, match="no known EOS id"):
        ts.prepare(iter([text]), tmp_path / "out", path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "w2"}}')
    assert documents_of(ts.prepare(iter([text]), tmp_path / "out", tmp_path)) == [[5, 70000, 2]]
    with pytest.raises(ts.DataError, match="do not fit uint16"):
        ts.prepare(iter([text]), tmp_path / "out", path, dtype="uint16")


@pytest.mark.slow
def test_other_libraries_objects_are_taken(gpt2, oracle):
    import tokenizers

    objects = [oracle, tokenizers.Tokenizer.from_file(str(hub.require(hub.GPT2, "tokenizer.json")))]
    if tokenizers.__version__.startswith("0."):  # transformers refuses 1.x
        from transformers import PreTrainedTokenizerFast

        objects.append(
            PreTrainedTokenizerFast(tokenizer_object=objects[1], eos_token="<|endoftext|>")
        )
    for given_object in objects:
        assert ts.load_tokenizer(given_object).encode(AWKWARD[0], eos=True) == gpt2.encode(
            AWKWARD[0], eos=True
        )


@pytest.mark.filterwarnings("ignore:.*(is dropped|has 257 ranks)")
def test_a_rank_file_needs_its_pattern_unless_its_name_gives_it(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"34"]
    lines = b"".join(
        b"%s %d\r\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces)
    )
    for name in ("mine.tiktoken", "cl100k_base.tiktoken"):
        (tmp_path / name).write_bytes(lines)
    with pytest.raises(ts.DataError, match="pattern="):
        ts.load_tokenizer(tmp_path / "mine.tiktoken")
    assert ts.load_tokenizer(tmp_path / "mine.tiktoken", pattern=r"\d+").encode(
        "1234", eos=True
    ) == [49, 50, 256, 257]
    assert ts.load_tokenizer(f"tiktoken:{tmp_path}/cl100k_base.tiktoken").encode(
        "1234", eos=True
    ) == [49, 50, 51, 52, 100257]


@pytest.mark.parametrize("name", tiktoken_encodings.PUBLISHED)
def test_named_encodings_and_our_table_agree_with_tiktokens_definitions(monkeypatch, name):
    single_bytes = {bytes([byte]): byte for byte in range(256)}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **kwargs: single_bytes)
    definition = getattr(openai_public, name)() | {"explicit_n_vocab": None}
    assert tiktoken_encodings.PUBLISHED[name][:2] == (
        definition["pat_str"],
        definition["special_tokens"]["<|endoftext|>"],
    )
    if name != "r50k_base":
        monkeypatch.setattr(tiktoken, "get_encoding", lambda name: tiktoken.Encoding(**definition))
        assert ts.load_tokenizer(f"tiktoken:{name}").encode("a", eos=True) == [
            97,
            tiktoken_encodings.PUBLISHED[name].eos_id,
        ]


@pytest.mark.parametrize("path", ["tokenizer.json", "./gpt2", "models/a/b", "/missing"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "fetch", None)
    with pytest.raises(ts.DataError, match="no such tokenizer"):
        ts.load_tokenizer(path)


def test_an_unreachable_hub_gives_the_way_out(monkeypatch):
    def offline(*arguments):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(ts.DataError, match=r"no network.*tokenizer\.json"):
        ts.load_tokenizer("nobody/nothing")


def test_special_pieces_of_a_unigram_model_stay_text(tmp_path):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    vocabulary = [["<unk>", 0.0], ["</s>", 0.0], *([letter, -5.0] for letter in "a</s>")]
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "</s>", "special": True, **flags}],
        "model": {"type": "Unigram", "unk_id": 0, "vocab": vocabulary, "byte_fallback": False},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = ts.load_tokenizer(tmp_path)
    assert tokenizer.encode("a</s>", eos=True) == [2, 3, 4, 5, 6, 1]
    assert tokenizer.decode([1]) == "</s>"
