"""What earlier releases stored must open, and give the same rows. Never regenerate these files."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards.cli import main

from support import DATA, no_warnings_shown, plain, snapshot, texts_of
from support.foreign import FIXTURES, HINTS, READABLE, expected_of, write_mds, write_megatron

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


def padded_packing():
    rows = ts.open(FROZEN / "corpus-v1").packed(64, pad_to_multiple=8, max_documents=2)
    return ts.Loader(rows, 1, seed=7, epochs=None, accumulation=2, fields=FIELDS)


def test_a_state_of_padded_packing_resumes_on_the_same_micro_batches():
    saved = json.loads((FROZEN / "padded-packing-v2.json").read_text())
    (loader := padded_packing()).load_state_dict(saved["state"])
    assert take(loader) == saved["next"]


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


def typed(value):
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), value.float().tolist()]
    return [type(value).__name__, repr(value.tolist() if hasattr(value, "tolist") else value)]


def test_a_version_1_record_cache_opens_and_takes_more(tmp_path):
    cache = ts.RecordCache(shutil.copytree(FROZEN / "records-v1", tmp_path / "copy"))
    found = {str(key): {n: typed(v) for n, v in cache.get(key).items()} for key in cache.keys()}  # noqa: SIM118
    assert found == json.loads((FROZEN / "records-v1.json").read_text())
    cache.put(99, {"x": 1})
    assert main(["verify", str(cache.path)]) == 0 and len(cache) == len(found) + 1


def later_readers(folder):
    """Blocks depend on where tokens lie in their files, so these are of several layouts."""
    lengths = np.arange(1, 1200) * 7919 % 900 + 1
    tokens = np.arange(lengths.sum(), dtype="i4")
    corpora = {
        "megatron": ts.open(write_megatron(folder / "a", tokens, lengths)),
        "mds": ts.open(write_mds(folder / "mds", [np.split(tokens, np.cumsum(lengths)[:-1])])),
    }
    with no_warnings_shown():
        rows = {
            f"{name} {kind}": getattr(corpus, kind)(300)
            for name, corpus in corpora.items()
            for kind in ("windows", "padded", "packed")
        }
    rows["mix"] = ts.Mix({name: rows[name] for name in ("mds windows", "megatron padded")})
    options = {"batch_size": 3, "seed": 5, "epochs": None, "fields": ["row_ids", "source_ids"]}
    readers = {name: ts.Loader(source, shuffle="block", **options) for name, source in rows.items()}
    readers["window"] = ts.Loader(
        rows["mds windows"], shuffle="block", shuffle_window=5e4, **options
    )
    readers["records"] = ts.Loader(ts.RecordCache(FROZEN / "records-v1", readonly=True), **options)
    options["fields"] = ["row_ids", "offsets"]
    for name, memory in (("series", "1GB"), ("series in a window", 12_000)):
        series = ts.open_series(FROZEN / "series", memory=memory)
        readers[name] = ts.Loader(series.padded(4, keep="random"), **options)
    return readers


def test_block_record_and_series_states_resume_on_the_same_rows(tmp_path):
    saved = json.loads((FROZEN / "more-states-v1.json").read_text())
    readers = later_readers(tmp_path)
    assert readers.keys() == saved.keys()
    for name, reader in readers.items():
        assert take(reader) == saved[name]["first"], name
        reader.load_state_dict(saved[name]["state"])
        assert take(reader) == saved[name]["next"], name


def test_other_tools_files_keep_their_fingerprints():
    found = {
        name: ts.open(
            FIXTURES / name / expected_of(name)["open"], **HINTS.get(name, {})
        ).fingerprint
        for name in READABLE
    }
    assert found == json.loads((FROZEN / "fingerprints-v1.json").read_text())
