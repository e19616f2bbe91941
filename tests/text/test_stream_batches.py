"""Batches of a stream against a Loader's, and mixtures of streams."""

import json
import pickle
from collections import Counter
from itertools import islice

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torchdata.stateful_dataloader import StatefulDataLoader

import torchshards as ts
from torchshards.text import encoder
from torchshards.tokens.fields import FIELDS

from support import DATA, no_warnings_shown, plain, sample_texts, write_jsonl

OFFERED = [name for name in FIELDS if name != "row_ids"]
TEXTS = sample_texts(60)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "BUFFER_BYTES", 2)  # Each file is then a bundle.
    return [write_jsonl(tmp_path / f"{n:02}.jsonl", TEXTS[n : n + 3]) for n in range(0, 60, 3)]


def corpus_of(texts):
    return ts.from_tokens([[*text.encode(), 256] for text in texts], eos_id=256)


@pytest.mark.parametrize("mask_boundaries", [False, True])
@pytest.mark.parametrize(
    ("rows", "length", "keep_eos"),
    [
        ("windows", 1, True),
        ("windows", 77, True),
        ("documents", 99, True),
        ("documents", 99, False),
    ],
)
def test_batches_equal_a_loaders(files, rows, length, keep_eos, mask_boundaries):
    corpus = corpus_of(TEXTS)
    with no_warnings_shown():
        same = (
            corpus.windows(length)
            if rows == "windows"
            else corpus.padded(length, keep_eos=keep_eos)
        )
    options = {"fields": OFFERED, "mask_boundaries": mask_boundaries, "drop_last": False}
    size = 700 // length
    stream = ts.stream(files, "bytes", length, rows=rows, shuffle_buffer=0, keep_eos=keep_eos)
    expected = list(map(plain, ts.Loader(same, size, shuffle=False, **options)))
    assert list(map(plain, stream.batches(size, pad_id=256, **options))) == expected
    if rows == "documents":
        cut = [row for batch in expected for row in batch["input_ids"] if row[-2] != 256]
        assert Counter(row[-1] == 256 for row in cut).most_common(1)[0][0] == keep_eos


def test_ranks_count_the_targets_of_the_whole_step(files):
    options = {"fields": ["num_targets", "step_targets"], "mask_boundaries": True}
    ranks = [
        ts.stream(files, "bytes", 50, rank=r, world_size=3).batches(4, **options) for r in range(3)
    ]
    for step in zip(*ranks, strict=True):
        assert {b["step_targets"] for b in step} == {sum(b["num_targets"] for b in step)}


@pytest.mark.parametrize("length", [1, 16])
def test_batches_resume_anywhere(files, length):
    def batches():
        stream = ts.stream(files, "bytes", length, shuffle_buffer=5, epochs=2)
        return stream.batches(
            700 // length, fields=["targets", "position_ids"], mask_boundaries=True
        )

    first = batches()
    saved = [(plain(batch), first.state_dict()) for batch in first]
    for step in range(0, len(saved), 3):
        second = pickle.loads(pickle.dumps(batches()))
        second.load_state_dict(saved[step][1])
        assert list(map(plain, islice(second, 2))) == [b for b, _ in saved[step + 1 : step + 3]]


def test_batches_pass_on_the_epoch(files):
    first, second = (ts.stream(files, "bytes", 99).batches(4) for _ in range(2))
    second.set_epoch(1)
    assert list(map(plain, first)) != list(map(plain, first)) == list(map(plain, second))


def test_a_batch_that_fails_loses_no_row(files):
    stream = ts.stream(files, "bytes", 200)
    expected = plain(next(iter(ts.stream(files, "bytes", 200).batches(4))))
    with pytest.raises(ts.DataError, match="max_segments=4"):
        next(iter(stream.batches(4, fields=["cu_seqlens"], max_segments=4)))
    assert plain(next(iter(stream.batches(4)))) == expected
    with pytest.raises(ValueError, match="no row_ids"):
        stream.batches(4, fields=["row_ids"])


def test_a_state_knows_whether_truncation_keeps_the_end_of_text(files):
    streams = [ts.stream(files, "bytes", 9, rows="documents", keep_eos=k) for k in (True, False)]
    for one, other in (streams, streams[::-1]):
        with pytest.raises(ts.DataError, match="other keep_eos"):
            one.load_state_dict(other.state_dict())


def test_bos_is_not_ignored_for_ids(tmp_path):
    (path := tmp_path / "ids.jsonl").write_text('{"text": [50256, 5]}\n{"text": [7, 8]}\n')
    with pytest.raises(ts.DataError, match=r"ids.jsonl.*2: holds ids.*bos=True"):
        list(ts.stream(path, "gpt2", 2, bos=True))
    with pytest.raises(ts.DataError, match="bos=True"):
        ts.prepare(path, tmp_path / "out", None, bos=True)


def numbered(name, count, **options):
    """A stream whose rows spell its name and their number."""
    texts = [f"{name}{number:03}" for number in range(count)]
    return ts.stream(texts_input(texts), "bytes", 5, shuffle_buffer=7, **options)


def texts_input(texts):
    return [{"text": text} for text in texts]


def spelled(rows):
    return [bytes(row[:4].tolist()).decode() for row in rows]


def mix_of(weights, **options):
    streams = {name: numbered(name, 40, epochs=None, **options) for name in weights}
    return ts.StreamMix(streams, weights)


def test_proportions_are_exact_and_sources_are_numbered():
    batches = mix_of({"b": 1, "a": 3}).batches(8, fields=["input_ids", "source_ids"])
    for batch in islice(batches, 20):
        names = [text[0] for text in spelled(batch["input_ids"])]
        assert names == ["ba"[n] for n in batch["source_ids"]] and names.count("a") == 6


def test_a_mixture_resumes_on_other_ranks_and_with_other_streams():
    whole, first = spelled(islice(mix_of({"a": 5, "b": 2}), 40)), mix_of({"a": 5, "b": 2})
    seen = spelled(islice(first, 11))
    ranks = [mix_of({"b": 2, "a": 5}, rank=rank, world_size=3) for rank in range(3)]
    for mix in ranks:
        mix.load_state_dict(json.loads(json.dumps(first.state_dict())))
    seen += [text for group in islice(zip(*ranks, strict=True), 6) for text in spelled(group)]
    assert seen == whole[:29] and ranks[0].state_dict() == ranks[2].state_dict()

    state = ranks[0].state_dict()
    for weights in ({"b": 1, "c": 1}, {"a": 1, "c": 0}):
        (mix := mix_of(weights)).load_state_dict(state)
        seen += spelled(islice(mix, 20))
        state = mix.state_dict()
    for name in "abc":
        own = [text for text in seen if text[0] == name]
        assert own == spelled(islice(numbered(name, 40, epochs=None), len(own))) and len(own) >= 10
    with pytest.raises(ts.DataError, match="shares no stream"):
        mix_of({"z": 1}).load_state_dict(state)


def short_mix():
    return ts.StreamMix({"a": numbered("a", 4), "b": numbered("b", 20)}, [1, 1])


def test_a_stream_that_ends_drops_out_and_every_row_comes_once():
    mix = short_mix()
    with pytest.warns(UserWarning, match="'a' has ended"):
        saved = [(text, mix.state_dict()) for row in mix for text in spelled([row])]
    assert len({text for text, _ in saved}) == len(saved) == 24
    with no_warnings_shown():
        assert len(list(mix)) == 24
        for done, (_, state) in enumerate(saved, 1):
            (resumed := short_mix()).load_state_dict(state)
            assert spelled(resumed) == [text for text, _ in saved[done:]]


def test_a_stream_that_ended_comes_back_with_more_epochs():
    with no_warnings_shown():
        list(islice(first := short_mix(), 15))
    streams = {"a": numbered("a", 4, epochs=None), "b": numbered("b", 20)}
    (second := ts.StreamMix(streams, [1, 1])).load_state_dict(first.state_dict())
    assert Counter(text[0] for text in spelled(islice(second, 8))) == {"a": 4, "b": 4}


@pytest.mark.parametrize("make", [short_mix, lambda: numbered("a", 24)])
def test_a_state_on_a_short_last_batch_resumes_at_the_end_of_its_loop(make):
    first, second = (make().batches(7, drop_last=False) for _ in range(2))
    with no_warnings_shown():
        states = [first.state_dict() for _ in first]
        second.load_state_dict(states[-1])
        assert len(states) == 4 and not list(second)
        assert list(map(plain, second)) == list(map(plain, first)) != []
    with pytest.warns(UserWarning, match="24 rows for this rank do not fill a batch"):
        assert not list(make().batches(25))


def test_a_stateful_dataloader_resumes_a_mixture_in_workers(files):
    def loader():
        halves = {"a": files[:4], "b": files[4:]}
        streams = {name: ts.stream(half, "bytes", 99) for name, half in halves.items()}
        batches = ts.StreamMix(streams, [1, 2]).batches(4)
        return StatefulDataLoader(batches, batch_size=None, num_workers=2)

    with no_warnings_shown():
        first = loader()
        saved = [(plain(batch), first.state_dict()) for batch in first]
        for done in (3, len(saved) - 1):
            (second := loader()).load_state_dict(saved[done - 1][1])
            assert list(map(plain, second)) == [batch for batch, _ in saved[done:]]


def test_a_worker_with_none_of_an_endless_stream_does_not_change_the_shares(tmp_path):
    files = {"a": write_jsonl(tmp_path / "a.jsonl", TEXTS)}
    mix = ts.StreamMix({n: ts.stream(f, "bytes", 9, epochs=None) for n, f in files.items()}, [1])
    with pytest.raises(ts.DataError, match="'a' has no text for one of"), no_warnings_shown():
        list(islice(torch.utils.data.DataLoader(mix, batch_size=None, num_workers=2), 4))


def test_accelerate_cannot_share_the_batches_of_a_mixture_again():
    batches = mix_of({"a": 1}, rank=0, world_size=2).batches(2)
    options = {"num_processes": 2, "process_index": 0, "dispatch_batches": False}
    with pytest.raises(ts.DataError, match="Accelerate shares"):
        next(iter(prepare_data_loader(torch.utils.data.DataLoader(batches), **options)))


def test_a_frozen_state_of_a_mixture_resumes():
    frozen = json.loads((DATA / "frozen/stream-mix-state-v2.json").read_text())
    (mix := mix_of({"a": 5, "b": 2})).load_state_dict(frozen["state"])
    assert spelled(islice(mix, 12)) == frozen["next"]


@pytest.mark.gpu
def test_batches_arrive_on_the_device(files):
    batch = next(iter(ts.stream(files, "bytes", 9).batches(2, device="cuda")))
    assert batch["targets"].device == torch.device("cuda", 0)
    assert plain(batch) == plain(next(iter(ts.stream(files, "bytes", 9).batches(2))))
