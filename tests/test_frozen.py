"""What earlier releases stored must open, and give the same rows. Never regenerate these files."""

import json
import shutil
from itertools import islice

import pytest

import torchshards as ts
from torchshards.cli import main

from support import DATA, no_warnings_shown, plain, snapshot, texts_of

FROZEN = DATA / "frozen"
FIELDS = ["input_ids", "source_ids", "row_ids", "prompt_lengths"]


def plain_rows(resumed):
    train = ts.open(FROZEN / "corpus-v1").split(2, seed=4)[0]
    return ts.Loader(train.packed(12), 2, seed=7, epochs=2, fields=FIELDS)


def mix(resumed):
    corpus = ts.open(FROZEN / "corpus-v1")
    with no_warnings_shown():
        sources = {"a": corpus.windows(8), "b": corpus.padded(8, prompt_lengths=(1, 7))}
    weights = [1, 2] if resumed else [0.7, 0.3]
    mixed = ts.Mix(sources, weights, stages={200: [5, 1]}, max_epochs={"b": 1})
    return ts.Loader(mixed, 3 if resumed else 2, seed=-1, epochs=None, fields=FIELDS)


def stream(resumed):
    return ts.stream(FROZEN / "text.jsonl", "bytes", 8, shuffle_buffer=5, seed=3)


READERS = {"rows": plain_rows, "mix": mix, "stream": stream}


def take(reader):
    return [plain(item) if isinstance(item, dict) else item.tolist() for item in islice(reader, 6)]


@pytest.mark.parametrize("name", READERS)
def test_a_version_1_state_resumes_on_the_same_rows(name):
    saved = json.loads((FROZEN / "states-v1.json").read_text())[name]
    reader = READERS[name](resumed=True)
    reader.load_state_dict(saved["state"])
    assert take(reader) == saved["next"]


def test_a_version_1_corpus_opens_verifies_and_needs_no_rebuild(tmp_path):
    texts = [json.loads(line)["text"] for line in (FROZEN / "text.jsonl").read_text().splitlines()]
    assert texts_of(ts.open(FROZEN / "corpus-v1")) == texts
    assert main(["verify", str(FROZEN / "corpus-v1")]) == 0
    copy = shutil.copytree(FROZEN / "corpus-v1", tmp_path / "copy")
    ts.prepare(FROZEN / "text.jsonl", copy, "bytes", shard_size=300)
    assert snapshot(copy, hidden=False) == snapshot(FROZEN / "corpus-v1")
    assert texts_of(ts.prepare(iter(["more"]), copy, "bytes", append=True)) == [*texts, "more"]


@pytest.mark.parametrize("kind", ["tiktoken", "compact"])
def test_stored_tokenizers_decode_their_corpus(kind):
    folder = FROZEN / f"corpus-v1-{kind}"
    assert ts.load_tokenizer(folder).decode(ts.open(folder).document(0)[:-1]) == "Text naïve"
