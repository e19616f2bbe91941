"""A `filter` may use a tokenizer, and corpora and stream states store the hash of that filter.

If a tokenizer's hash changed, such a corpus would be rebuilt, and a repeated append would not be
recognised. The hashes here are those that the first release gave. Pickles are no stored format.
"""

import pickle
from types import SimpleNamespace

import pytest

import torchshards as ts
from torchshards.common import fingerprint
from torchshards.text.tokenizers.tokenizer import backend_of

from support import DATA, no_warnings_shown

FROZEN = DATA / "frozen"
OWN = SimpleNamespace(encode=str.encode, vocab_size=300)
RANKS = FROZEN / "tokenizers-v1/own.tiktoken"
# What is loaded, its kind in a manifest, its hash, and its hash with eos_id=2.
CASES = {
    "bytes": ("bytes", "bytes", "403001d7dca9e9d2", "b0ef63668a7e4d28"),
    "user's object": (OWN, "user", "a6cced36054a751c", "289612f5b64218e1"),
    "tokenizer.json": (
        FROZEN / "tokenizers-v1/typed",
        "huggingface",
        "ac9290e0c7de05d8",
        "df60ef97d8ab51d5",
    ),
    "rank file": (RANKS, "tiktoken", "cc030b07aebefed8", "8d1de91e92e61092"),
    "stored bytes": (FROZEN / "corpus-v1", "bytes", "ab63b17618352634", "1c8555b9a6e3f793"),
    "stored ranks": (
        FROZEN / "corpus-v1-tiktoken",
        "tiktoken",
        "51656e951b258851",
        "ed0754796d9715fe",
    ),
    "stored compact": (
        FROZEN / "corpus-v1-compact",
        "compact",
        "29e55f92d7ae9c6b",
        "29e55f92d7ae9c6b",
    ),
}


def load(given, **options):
    return ts.load_tokenizer(given, pattern="r50k_base", **options)


def hash_of(tokenizer):
    return fingerprint.of_object(tokenizer)[:16]


@pytest.mark.parametrize(("given", "kind", "plain", "with_eos"), CASES.values(), ids=CASES)
def test_a_tokenizer_has_its_released_kind_and_hash(given, kind, plain, with_eos):
    assert backend_of(load(given)).kind == kind
    assert (hash_of(load(given)), hash_of(load(given, eos_id=2))) == (plain, with_eos)


def test_a_rank_file_that_prepare_has_used_has_its_released_hash(tmp_path):
    tokenizer = load(RANKS)
    with no_warnings_shown():
        ts.prepare(iter(["ab"]), tmp_path, tokenizer, workers=1)
    assert hash_of(tokenizer) == "4f1f67889da8d9cf"


@pytest.mark.slow
def test_a_compact_vocabulary_that_has_loaded_gpt2_has_its_released_hash(gpt2):
    vocabulary = load(FROZEN / "corpus-v1-compact")
    vocabulary.encode("ab")
    assert hash_of(vocabulary) == "3d0f003868930694"


@pytest.mark.parametrize("given", [case[0] for case in CASES.values()], ids=CASES)
def test_a_pickled_tokenizer_keeps_its_class_ids_and_fingerprint(given):
    def described(tokenizer):
        ids = tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id
        return type(tokenizer), repr(tokenizer), ids, backend_of(tokenizer).fingerprint()

    tokenizer = load(given, bos_id=5, eos_id=260)
    assert described(pickle.loads(pickle.dumps(tokenizer))) == described(tokenizer)
