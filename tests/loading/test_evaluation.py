"""The EvalLoader scores every target once, as if documents were run one by one."""

import math
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import torchshards as ts

from support import DATA, no_warnings_shown, plain, sample_texts, write_tokens

LAYOUTS = [{}, {"packed": True}, {"trim_to_multiple": 4}]


def numbered(lengths, first=1):
    """Documents whose ids all differ."""
    ends = np.cumsum([first, *lengths]).tolist()
    return [list(range(start, end)) for start, end in pairwise(ends)]


def pairs_in(batch):
    counts = batch["targets"] != -100
    sources = batch["source_ids"][:, None].expand_as(counts)
    columns = (sources, batch["input_ids"], batch["targets"], batch["position_ids"])
    return zip(*(column[counts].tolist() for column in columns), strict=True)


@settings(max_examples=80)
@given(
    st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=12), min_size=1, max_size=3),
    st.integers(1, 12),
    st.tuples(st.integers(1, 5), st.integers(1, 4)),
    st.sampled_from(LAYOUTS),
    st.booleans(),
    st.integers(0, 3),
)
def test_every_target_is_scored_once(lengths, length, sizes, layout, has_masks, most):
    assume(all(max(each) > 1 for each in lengths))
    if layout.get("packed") and most:
        layout = layout | {"pad_to_multiple": math.gcd(length, 4), "max_documents": most}
    (size, ranks), sources = sizes, [numbered(each) for each in lengths]
    with no_warnings_shown():
        corpora = {
            f"s{9 - n}": ts.from_tokens(
                documents,
                loss_masks=[[t % 3 > 0 for t in d] for d in documents] if has_masks else None,
            )
            for n, documents in enumerate(sources)
        }
    expected = Counter(
        (n, before, token, place % length)
        for n, documents in enumerate(sources)
        for document in documents
        for place, (before, token) in enumerate(pairwise(document))
        if token % 3 or not has_masks
    )
    loaders = [
        ts.EvalLoader(corpora, length, size, rank=rank, world_size=ranks, **layout)
        for rank in range(ranks)
    ]
    found = [list(loader) for loader in loaders]
    assert {len(batches) for batches in found} == {len(loaders[0])}
    assert Counter(p for batches in found for b in batches for p in pairs_in(b)) == expected

    tallies = [loaders[0].tally(b, b["targets"] * 0.5) for batches in found for b in batches]
    results = loaders[0].reduce(tallies)
    assert list(results) == list(corpora)
    for n, result in enumerate(results.values()):
        targets = [token for source, _, token, _ in expected if source == n]
        loss = pytest.approx(np.mean(targets) / 2 if targets else math.nan, nan_ok=True)
        assert result == {
            "loss": loss,
            "targets": len(targets),
            "bytes": None,
            "bits_per_byte": None,
        }


def test_every_loop_starts_from_the_beginning():
    loader = ts.EvalLoader(ts.from_tokens(numbered([9] * 7)), 4, 2)
    everything = list(map(plain, loader))
    next(unfinished := iter(loader))
    assert list(map(plain, islice(loader, 2))) == everything[:2]
    assert list(map(plain, loader)) == everything and plain(next(unfinished)) == everything[1]


def test_files_without_an_index_are_parted_by_their_separator(tmp_path):
    path = write_tokens(tmp_path / "val.bin", [0, 1, 2, 3, 4, 0, 5, 0])
    (batch,) = ts.EvalLoader(ts.open(path, eos_id=0, eos_first=True), 2)
    assert [pair[1:3] for pair in pairs_in(batch)] == [(0, 1), (1, 2), (2, 3), (3, 4), (0, 5)]
    with pytest.raises(ts.DataError, match="eos_id="):
        ts.EvalLoader(ts.open(path), 2)


def test_bytes_are_those_of_the_scored_text():
    texts = sample_texts(20)
    loader = ts.EvalLoader(ts.from_texts(texts, "bytes"), 16, packed=True)
    result = loader.reduce(loader.tally(b, torch.full(b["targets"].shape, 2.0)) for b in loader)
    size = sum(len(text.encode()) for text in texts)  # Each loses its first byte, and gains an end.
    assert result["rows"] == {
        "loss": 2,
        "targets": size,
        "bytes": size - len(texts),
        "bits_per_byte": pytest.approx(2 * size / math.log(2) / (size - len(texts))),
    }


def test_figures_that_would_be_wrong_are_refused():
    corpus = ts.from_tokens(numbered([9] * 7))
    loader = ts.EvalLoader(corpus, 4, 2)
    tallies = [
        loader.tally(b, torch.where(b["targets"] < 0, math.nan, 1).flatten()) for b in loader
    ]
    assert loader.reduce(tallies)["rows"]["loss"] == 1
    assert loader.reduce(tallies[:1], allow_partial=True)["rows"]["targets"] == 8
    for wrong in (tallies[1:], tallies * 2):
        with pytest.raises(ValueError, match="rows of 'rows', which has 21"):
            loader.reduce(wrong)
    with pytest.raises(ValueError, match='reduction="none"'):
        loader.tally(next(iter(loader)), torch.tensor(1.0))
    with pytest.raises(ValueError, match="shift_labels"):
        ts.EvalLoader(corpus, 4, fields=["input_ids", "labels"])
    with pytest.raises(TypeError, match="takes a corpus"):
        ts.EvalLoader(corpus.packed(4), 4)
    with pytest.raises(ts.DataError, match="nothing to predict"):
        ts.EvalLoader(ts.from_tokens([[1], []]), 4)


@pytest.mark.slow
def test_distilgpt2_gives_the_figures_of_documents_run_one_by_one(gpt2):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    stories = (DATA / "padded_rows/train.txt").read_text().split("<|endoftext|>")
    texts = {"stories": [text.strip() for text in stories[:3]], "odd": sample_texts(4)}
    corpora, length, expected = {k: ts.from_texts(v, gpt2) for k, v in texts.items()}, 32, {}
    assert corpora["odd"].document_lengths().max() > length
    for name, corpus in corpora.items():
        nats = size = targets = 0
        for number, text in enumerate(texts[name]):
            ids = corpus.document(number)
            size += len(text.encode()) - len(gpt2.decode(ids[:1]).encode())
            for start in range(0, len(ids) - 1, length):
                part = ids[None, start : start + length + 1]
                with torch.no_grad():
                    nats += model(part, labels=part).loss.item() * (part.numel() - 1)
                targets += part.numel() - 1
        figures = {"loss": nats / targets, "bits_per_byte": nats / math.log(2) / size}
        expected[name] = pytest.approx(figures | {"targets": targets, "bytes": size}, rel=1e-5)

    for layout in LAYOUTS:
        tallies = []
        for rank in range(2):
            loader = ts.EvalLoader(corpora, length, 3, rank=rank, world_size=2, **layout)
            for batch in loader:
                positions = {"position_ids": batch["position_ids"]} if "packed" in layout else {}
                with torch.no_grad():
                    logits = model(batch["input_ids"], use_cache=False, **positions).logits
                losses = cross_entropy(
                    logits.flatten(0, 1), batch["targets"].flatten(), reduction="none"
                )
                tallies.append(loader.tally(batch, losses))
        assert loader.reduce(tallies) == expected
