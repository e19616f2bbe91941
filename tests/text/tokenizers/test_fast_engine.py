"""gigatoken is used only where it gives the ids of the tokenizer's own engine."""

import json

import numpy as np
import pytest

import torchshards as ts
from torchshards.text.tokenizers.base import Encoded
from torchshards.text.tokenizers.fast import accelerate
from torchshards.text.tokenizers.tokenizer import backend_of

from support.tokenizer_files import added, hub_file, write_ranks


def in_bulk(tokenizer, texts):
    backend_of(tokenizer).prepare_for_bulk()
    return [ids.tolist() for ids in backend_of(tokenizer).encode_batch(texts).split()]


@pytest.mark.slow
def test_new_combining_marks_under_nfc_give_the_same_ids():
    tokenizer = ts.load_tokenizer(hub_file("answerdotai/ModernBERT-base"))
    marks = ["\u0d3b", "\u1acb", "\u0301", "\u0334", "\u0323", "\U00011935", "\U00011930"]
    texts = [f"{base}{a}{b}" for base in "ae\xe9" for a in marks for b in marks]
    expected = list(map(tokenizer.encode, texts))
    assert in_bulk(tokenizer, texts) == expected
    assert backend_of(tokenizer).bulk_encode != backend_of(tokenizer).reference_encode


@pytest.mark.parametrize(("flag", "others"), [("lstrip", 0), ("single_word", 300)])
def test_added_tokens_with_matching_rules_give_the_same_ids(tmp_path, flag, others):
    definition = json.loads(hub_file("answerdotai/ModernBERT-base").read_bytes())
    definition["added_tokens"] += [added(50368 + i, f"<{i}>", False) for i in range(others)]
    definition["added_tokens"].append(added(50368 + others, "zz9", False, **{flag: True}))
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer, texts = ts.load_tokenizer(tmp_path), ["1" + " " * 27 + "zz9", "azz9b"]
    expected = list(map(tokenizer.encode, texts))
    assert in_bulk(tokenizer, texts) == expected


def test_a_panic_at_a_token_that_no_merge_makes_falls_back(tmp_path):
    path = write_ranks(tmp_path / "own.tiktoken", [b"hello"])
    assert in_bulk(ts.load_tokenizer(path, pattern="cl100k_base"), ["hello!"]) == [[256, 33]]


def exact(texts):
    return Encoded.join(list(text.encode()) for text in texts)


def failing_with(error):
    class Engine:
        def encode(self, text):
            if text == "fail":
                raise error
            return np.frombuffer(text.encode(), np.uint8)

    encode = accelerate(lambda gigatoken: Engine(), exact, [])
    assert encode is not exact
    return encode


@pytest.mark.parametrize("error", [OSError, type("PanicException", (BaseException,), {})])
def test_a_failure_in_mid_run_falls_back(error):
    assert bytes(failing_with(error)(["a", "fail"]).tokens.tolist()) == b"afail"


def test_an_interrupt_is_not_taken_for_a_failure():
    with pytest.raises(KeyboardInterrupt):
        failing_with(KeyboardInterrupt)(["fail"])
