"""Corpora that the first release prepared: right ones stay finished, and wrong ones do not."""

import shutil

import pytest

import torchshards as ts
from torchshards.text.tokenizers.corrections import still_valid
from torchshards.text.tokenizers.tokenizer import backend_of
from torchshards.tokens.formats.prepared import load_manifest

from support import DATA, documents_of, no_warnings_shown, snapshot

FROZEN = DATA / "frozen/tokenizers-v1"
# The tokenizer, the text, the eos_id that was given, and the right ids.
CALLS = {
    "typed": ("typed", "tags", None, [2, 4, 5, 6, 7, 3, 1]),
    "ranks": ("own.tiktoken", "plain", None, [256, 257]),
    "untyped-plain": ("untyped", "plain", None, [2, 3, 1]),
    "gemma-eos-given": ("gemma", "plain", 2, [0, 1, 2]),
    "config-eos-given": ("config", "plain", 3, [0, 1, 3]),
    "untyped-tags": ("untyped", "tags", None, [2, 4, 5, 6, 7, 3, 1]),
    "encoder": ("encoder", "plain", None, [0, 1, 4]),
    "config": ("config", "plain", None, [0, 1, 3]),
}
WRONG = ["untyped-tags", "encoder", "config"]


def tokenizer_for(name):
    source, _, eos_id, _ = CALLS[name]
    return ts.load_tokenizer(FROZEN / source, eos_id=eos_id, pattern="r50k_base")


def prepare_again(name, folder, **options):
    text = FROZEN / f"{CALLS[name][1]}.txt"
    with no_warnings_shown():
        return documents_of(ts.prepare(text, folder, tokenizer_for(name), workers=1, **options))


def copy_of(name, tmp_path):
    return shutil.copytree(FROZEN / "corpora" / name, tmp_path / name)


@pytest.mark.parametrize("name", [name for name in CALLS if name not in WRONG])
def test_a_right_corpus_is_neither_rebuilt_nor_doubled(tmp_path, name):
    folder = copy_of(name, tmp_path)
    assert prepare_again(name, folder) == [CALLS[name][3]]
    before = load_manifest(FROZEN / "corpora" / name).content
    assert load_manifest(folder).content["tasks"] == before["tasks"]
    if name in ("typed", "ranks", "untyped-plain"):
        assert snapshot(folder, hidden=False) == snapshot(FROZEN / "corpora" / name)
    assert prepare_again(name, folder, append=True) == [CALLS[name][3]]


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_corpus_is_rebuilt_and_not_appended_to(tmp_path, name):
    folder = copy_of(name, tmp_path)
    assert documents_of(ts.open(folder)) != [CALLS[name][3]]
    with pytest.raises(ts.DataError, match="prepared with another"):
        prepare_again(name, folder, append=True)
    assert prepare_again(name, folder) == [CALLS[name][3]]


@pytest.mark.parametrize("name", CALLS)
def test_only_a_right_corpus_keeps_its_recipe(name):
    manifest, tokenizer = load_manifest(FROZEN / "corpora" / name), tokenizer_for(name)
    saved = manifest.content["recipe"]
    recipe = saved | {"bos_id": tokenizer.bos_id, "eos_id": tokenizer.eos_id}
    recipe["tokenizer"] = backend_of(tokenizer).fingerprint()
    assert (recipe | still_valid(tokenizer, recipe, manifest) == saved) == (name not in WRONG)


@pytest.mark.parametrize("name", CALLS)
def test_a_stored_tokenizer_loads_with_the_ids_of_its_corpus(name):
    corpus, stored = (
        ts.open(FROZEN / "corpora" / name),
        ts.load_tokenizer(FROZEN / "corpora" / name),
    )
    assert (stored.eos_id, stored.vocab_size) == (corpus.eos_id, corpus.vocab_size)
    assert stored.decode(documents_of(corpus)[0])[0] == "a"
    assert stored.encode((FROZEN / f"{CALLS[name][1]}.txt").read_text()) == CALLS[name][3][:-1]


def test_gpt2_keeps_its_fingerprints(gpt2):
    assert backend_of(gpt2).fingerprint().startswith("8414cab9")
    assert backend_of(ts.load_tokenizer("tiktoken:gpt2")).fingerprint().startswith("0078cc90")


def test_an_append_never_lowers_vocab_size(tmp_path):
    wider = ts.load_tokenizer("bytes")
    wider.vocab_size = 300
    ts.prepare(iter([[290]]), tmp_path, wider)
    assert ts.prepare(iter(["a"]), tmp_path, "bytes", append=True).vocab_size == 300
