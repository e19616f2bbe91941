"""Every field of every kind of rows, on every path, against plain Python."""

import math
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import torchshards as ts
from torchshards import _C
from torchshards.loading import feeds
from torchshards.tokens.formats.base import Description, TokenFile
from torchshards.tokens.row_kinds import ShuffledWindows

import cuda_simulator
from support import no_warnings_shown, plain, reference, write_tokens
from support.devices import ON_THE_KERNEL
from support.doubles import LateLink, host_kernels, loader_through
from support.reference_documents import ShuffledDocuments

EOS = 9
PATHS = [
    *(f"cpu {level}" for level in _C.simd_levels()),
    *("kernel on host", "kernel on host resident", "fallback"),
    *(pytest.param(path, marks=ON_THE_KERNEL) for path in ("cuda", "cuda resident")),
    pytest.param("cuda fallback resident", marks=pytest.mark.gpu),
]


@pytest.fixture(params=PATHS)
def make_loader(request, monkeypatch):
    path, resident = request.param, request.param.endswith("resident")
    if path.startswith("cpu"):
        _C.set_simd_level(path.split()[1])
        yield ts.Loader
        _C.set_simd_level(_C.simd_levels()[0])
    elif path.startswith("cuda"):
        if "fallback" in path:
            monkeypatch.setattr(feeds, "checked_kernels", lambda device: None)
        yield lambda *args, **options: ts.Loader(*args, device="cuda", resident=resident, **options)
    else:
        kernels = host_kernels() if path.startswith("kernel") else None
        yield lambda *args, **options: loader_through(
            LateLink(), kernels, *args, resident, **options
        )


def draw_files(draw):
    """Each file's documents, and its type."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    files = []
    for dtype in draw(st.lists(st.sampled_from(["uint16", "uint32"]), min_size=1, max_size=3)):
        top = np.iinfo(dtype).max
        ids = [0, 1, EOS, 32768, top, top - 1, *random.integers(0, top, 30).tolist()]
        longest = draw(st.sampled_from([1, 6, 70]))
        documents = [
            random.choice(ids, random.integers(0, longest + 1)).tolist()
            + [EOS] * int(random.random() < 0.7)
            for _ in range(draw(st.integers(0, 40)))
        ]
        files.append((documents, dtype))
    return files


def draw_corpus(draw, folder):
    """A corpus, its documents file by file, and the id that truncation keeps."""
    files = draw_files(draw)
    flat = [[token for document in documents for token in document] for documents, _ in files]
    paths = [
        write_tokens(folder / f"{i}.{dtype}.bin", flat[i], dtype)
        for i, (_, dtype) in enumerate(files)
    ]
    boundaries = draw(st.sampled_from(["index", "index", "eos after", "eos first"]))
    if boundaries == "index":
        documents = [documents for documents, _ in files]
        ends = [np.cumsum([len(d) for d in file], dtype=np.uint64) for file in documents]
        described = [
            TokenFile(paths[i], files[i][1], [len(flat[i])], ends=ends[i])
            for i in range(len(files))
        ]
        corpus = ts.Corpus("test", [Description("test", described)], EOS, False, None)
    else:
        documents = [reference.split_at(tokens, EOS, boundaries == "eos first") for tokens in flat]
        corpus = ts.open(paths, eos_id=EOS, eos_first=boundaries == "eos first")
    total = sum(map(len, documents))
    if total > 1 and draw(st.integers(0, 3)) == 0:
        chosen = draw(st.lists(st.integers(0, total - 1), min_size=1, max_size=60))
        everything = [document for file in documents for document in file]
        corpus, documents = corpus.select(chosen), [[everything[number] for number in chosen]]
    elif total > 1 and draw(st.booleans()):
        count, side = draw(st.integers(1, total - 1)), draw(st.integers(0, 2))
        held_out = {reference.shuffled_row(total, 3, 0, i, source=2**64 - 1) for i in range(count)}
        kept = [set(range(total)) - held_out, held_out, set(range(count))][side]
        corpus = (*corpus.split(count, seed=3), corpus.head(count))[side]
        numbers = iter(range(total))
        documents = [[document for document in file if next(numbers) in kept] for file in documents]
    return corpus, documents, None if boundaries == "eos first" else EOS


@pytest.mark.parametrize("kind", ["windows", "padded", "packed"])
@settings(max_examples=15 if cuda_simulator.FOLDER else 60)  # it runs these three times
@given(data=st.data())
def test_batches_match_the_reference(make_loader, kind, data):
    with tempfile.TemporaryDirectory() as folder, no_warnings_shown():
        check_one_case(make_loader, kind, data.draw, Path(folder))


def check_one_case(make_loader, kind, draw, folder):
    corpus, files, kept_id = draw_corpus(draw, folder)
    documents = [document for file in files for document in file]
    length, options, trim, prompt = draw(st.integers(1, 45)), {}, None, (0, 0, 1)
    if kind == "windows":
        options["across_files"] = draw(st.booleans())
        expected_rows = reference.windows(files, length, **options)
    elif kind == "packed":
        divisors = [n for n in range(1, length + 1) if length % n == 0]
        options["pad_to_multiple"] = draw(st.just(1) | st.sampled_from(divisors))
        options["max_documents"] = draw(st.none() | st.integers(1, 5))
        expected_rows = reference.packed(documents, length, **options)
        options["pad_id"] = draw(st.integers(-1, 3))
    else:
        options["overflow"] = draw(st.sampled_from(["truncate", "split"]))
        options["min_length"] = draw(st.integers(0, 4))
        expected_rows = reference.padded(documents, length, kept_id, **options)
        trim = options["trim_to_multiple"] = draw(st.none() | st.integers(1, 16))
        prompt = (draw(st.integers(0, 4)), draw(st.integers(4, 30)), draw(st.integers(1, 3)))
        options.update(
            prompt_lengths=prompt[:2], min_completion=prompt[2], mask_prompt=draw(st.booleans())
        )
    assume(expected_rows)
    rows = getattr(corpus, kind)(length, **options)
    assert len(rows) == len(expected_rows)
    assert rows.num_tokens == sum(
        token is not None for cells, _ in expected_rows for token, _ in cells
    )

    fields = draw(
        st.just(reference.FIELDS) | st.lists(st.sampled_from(reference.FIELDS), min_size=1)
    )
    size, masked = draw(st.integers(1, 9)), draw(st.booleans())
    size = max(size, len(rows) // 6)
    pad_id = options.get("pad_id", EOS)
    max_segments = draw(st.none() | st.integers(size * length, size * length + 300))
    asked = {"fields": fields, "mask_boundaries": masked, "max_segments": max_segments}
    loader = make_loader(rows, size, seed=1, epochs=2, drop_last=False, **asked)
    steps = [(epoch, first) for epoch in (0, 1) for first in range(0, len(rows), size)]
    for (epoch, first), batch in zip(steps, loader, strict=True):
        positions = range(first, first + size)
        ids = [
            reference.shuffled_row(len(rows), 1, epoch, p) if p < len(rows) else -1
            for p in positions
        ]
        lengths = [len(expected_rows[i][0]) if i >= 0 else 0 for i in ids]
        prompts = [
            reference.prompt_length(1, epoch, i % 2**64, n, *prompt)
            for i, n in zip(ids, lengths, strict=True)
        ]
        width = min(length, -(-max(1, *lengths) // trim) * trim) if trim else length
        expected = reference.batch(
            expected_rows, ids, width, pad_id, masked, prompts, options.get("mask_prompt")
        )
        if max_segments:
            bounds = expected["cu_seqlens"] + [size * width] * max_segments
            expected |= {"cu_seqlens": bounds[: max_segments + 1], "max_seqlen": length}
        assert plain(batch) == {name: expected[name] for name in fields}
    everything = reference.batch(expected_rows, range(len(rows)), length, pad_id)
    assert torch.stack(rows.__getitems__(range(len(rows)))).tolist() == everything["input_ids"]


@settings(max_examples=15 if cuda_simulator.FOLDER else 60)
@given(data=st.data())
def test_shuffled_documents_match_the_reference(make_loader, monkeypatch, data):
    with tempfile.TemporaryDirectory() as folder, no_warnings_shown():
        check_shuffled_documents(make_loader, monkeypatch, data.draw, Path(folder))


def check_shuffled_documents(make_loader, monkeypatch, draw, folder):
    corpus, files, _ = draw_corpus(draw, folder)
    assume(corpus.num_tokens)
    strip_tokens, masked = draw(st.sampled_from([1, 3, 20, 2**20])), draw(st.booleans())
    monkeypatch.setattr(ShuffledWindows, "strip_tokens", strip_tokens)
    source = ShuffledDocuments([d for file in files for d in file], 1, strip_tokens=strip_tokens)
    fields = draw(
        st.just(reference.FIELDS) | st.lists(st.sampled_from(reference.FIELDS), min_size=1)
    )
    earlier = None
    for _ in range(3):
        length = draw(st.integers(1, min(45, corpus.num_tokens)))
        rows = corpus.windows(length, shuffle_documents=True)
        size = max(draw(st.integers(1, 9)), len(rows) // 5)
        loader = make_loader(rows, size, seed=1, epochs=None, fields=fields, mask_boundaries=masked)
        if earlier:
            loader.load_state_dict(earlier.state_dict())
        source.set_length(length)
        for batch in islice(earlier := loader, draw(st.integers(1, 4))):
            numbers, drawn = zip(*(source.draw() for _ in range(size)), strict=True)
            expected = reference.batch(drawn, range(size), length, None, masked)
            expected["row_ids"] = list(numbers)
            assert plain(batch) == {name: expected[name] for name in fields}


def test_types_and_a_worked_example(make_loader):
    rows = ts.from_tokens([[1, 2, 3], [4, 5], [6, 7]]).packed(5, pad_id=0)
    (batch,) = make_loader(rows, 2, shuffle=False, fields=reference.FIELDS, mask_boundaries=True)
    assert plain(batch) == {
        "input_ids": [[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]],
        "targets": [[2, 3, -100, 5, -100], [7, -100, -100, -100, -100]],
        "labels": [[-100, 2, 3, -100, 5], [-100, 7, -100, -100, -100]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]],
        "lengths": [5, 2],
        "position_ids": [[0, 1, 2, 0, 1], [0, 1, 0, 1, 2]],
        "document_ids": [[0, 0, 0, 1, 1], [2, 2, -1, -1, -1]],
        "cu_seqlens": [0, 3, 5, 7, 10],
        "max_seqlen": 3,
        "loss_mask": [[1, 1, 0, 1, 0], [1, 0, 0, 0, 0]],
        "num_targets": 4,
        "step_targets": 4,
        "row_ids": [0, 1],
        "source_ids": [0, 0],
        "prompt_lengths": [0, 0],
    }
    assert {type(batch.pop(name)) for name in ("max_seqlen", "num_targets", "step_targets")} == {
        int
    }
    special = {"attention_mask": torch.bool, "loss_mask": torch.bool, "cu_seqlens": torch.int32}
    for name, tensor in batch.items():
        assert tensor.dtype == special.get(name, torch.int64) and tensor.is_contiguous()


def test_out_receives_every_batch_at_one_address(make_loader, counting, request):
    where = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    rows, out = counting(12), {"input_ids": torch.zeros(3, 4, dtype=torch.int64, device=where)}
    for batch, expected in zip(make_loader(rows, 3, out=out), ts.Loader(rows, 3), strict=True):
        assert batch["input_ids"] is out["input_ids"]
        assert plain(batch) == plain(expected)


def test_out_takes_cu_seqlens_of_a_fixed_size(make_loader, request):
    where = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    rows = ts.from_tokens([[1, 2, 3], [4], [5, 6, 7, 8], [9], [10], [11, 12]]).windows(4)
    out = {"cu_seqlens": torch.zeros(4, dtype=torch.int32, device=where)}
    options = {"fields": ["cu_seqlens", "max_seqlen"], "shuffle": False, "out": out}
    found = [
        (out["cu_seqlens"].tolist(), batch["max_seqlen"])
        for batch in make_loader(rows, 1, max_segments=3, **options)
    ]
    assert found == [([0, 3, 4, 4], 4), ([0, 4, 4, 4], 4), ([0, 1, 2, 4], 4)]
    with pytest.raises(ValueError, match="Pass max_segments="):
        make_loader(rows, 1, **options)


def test_more_segments_than_max_segments_are_an_error_that_loses_no_batch(make_loader):
    rows = ts.from_tokens([[1, 2, 3], [4], [5], [6], [7, 8]]).windows(4)
    options = {"fields": ["cu_seqlens"], "shuffle": False}
    batches = iter(loader := make_loader(rows, 1, max_segments=2, **options))
    assert plain(next(batches)) == {"cu_seqlens": [0, 3, 4]}
    with pytest.raises(ts.DataError, match="has 3 segments, which is more than max_segments=2"):
        next(batches)
    roomier = make_loader(rows, 1, max_segments=3, **options)
    roomier.load_state_dict(loader.state_dict())
    assert list(map(plain, roomier)) == [{"cu_seqlens": [0, 1, 2, 4]}]
    with pytest.raises(ValueError, match="too few for 2 rows"):
        make_loader(rows, 2, max_segments=1, **options)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int64"])
def test_an_id_outside_the_vocabulary_is_an_error_with_its_place(make_loader, tmp_path, dtype):
    tokens = np.arange(4500) % 200
    size, length, options = np.dtype(dtype).itemsize, 45, {"shuffle": False}
    for place in range(4051, 4051 + length, 1 if make_loader is ts.Loader else 11):
        damaged = np.where(np.arange(4500) == place, 200, tokens)
        path = write_tokens(tmp_path / f"{place}.bin", damaged, dtype)
        rows = ts.open(path, dtype=dtype, vocab_size=200).windows(length)
        with pytest.raises(ts.DataError, match=rf"{place}\.bin: .* 200 at byte {place * size},"):
            list(make_loader(rows, 50, **options))
    unchecked = make_loader(rows, 50, check_ids=False, **options)
    assert [
        t for b in unchecked for row in b["input_ids"].tolist() for t in row
    ] == damaged.tolist()


@pytest.mark.parametrize(
    "asked",
    [{"fields": [name]} for name in ("position_ids", "document_ids", "cu_seqlens", "max_seqlen")]
    + [{"mask_boundaries": True}],
)
def test_unknown_boundaries_are_an_error_that_says_what_to_pass(counting, asked):
    with pytest.raises(ts.DataError, match="eos_id="):
        ts.Loader(counting(8), 2, **asked)


def test_autograd_refuses_a_batch_that_out_has_overwritten(make_loader, counting, request):
    where = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    out = {"input_ids": torch.zeros(1, 4, dtype=torch.int64, device=where)}
    batches = iter(make_loader(counting(4), 1, out=out))
    loss = torch.nn.Embedding(16, 2, device=where)(next(batches)["input_ids"]).sum()
    next(batches)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_mix_of_kinds_and_widths_gives_each_row_as_its_source_does(make_loader, tmp_path):
    narrow, wide = (
        [[1, 2, EOS], [3, EOS], [65535, *range(10, 18), EOS]] * 2,
        [[70000, 5, EOS], [2**32 - 1]] * 3,
    )
    bare = ts.open(write_tokens(tmp_path / "a.bin", [t for d in narrow for t in d]), eos_id=EOS)
    sources = {
        "z": bare.windows(5),
        "y": ts.from_tokens(wide).packed(5, pad_id=1),
        "x": bare.padded(5, pad_id=2),
    }
    expected = [
        reference.windows([narrow], 5),
        reference.packed(wide, 5),
        reference.padded(narrow, 5, EOS),
    ]
    for batch in make_loader(
        ts.Mix(sources), 7, epochs=3, fields=reference.FIELDS, mask_boundaries=True
    ):
        found, origins = plain(batch), batch["source_ids"].tolist()
        rows = [expected[s][r] for s, r in zip(origins, found["row_ids"], strict=True)]
        wanted = reference.batch(rows, range(7), 5, None, mask_boundaries=True)
        wanted["input_ids"] = [
            [s if t is None else t for t in row]
            for s, row in zip(origins, wanted["input_ids"], strict=True)
        ]
        assert found == wanted | {"source_ids": origins, "row_ids": found["row_ids"]}
        assert set(origins) == {0, 1, 2}


@pytest.mark.filterwarnings("ignore:the sources of this Mix have different vocabularies")
def test_each_source_is_checked_against_its_own_vocabulary_in_every_field(tmp_path):
    def source(name, last, **options):
        path = write_tokens(tmp_path / name, [1] * 4000 + [last, 1, 1, 1])
        return ts.open(path, **options).windows(4)

    sound = {
        "large": source("a.bin", 900, vocab_size=1000),
        "unknown": source("b.bin", 60_000),
        "end of text past the vocabulary": source("c.bin", 50, vocab_size=50, eos_id=50),
    }
    assert len(list(ts.Loader(ts.Mix(sound), 3))) == 1001
    damaged = source("d.bin", 900, vocab_size=900)
    for read in (
        lambda: list(ts.Loader(ts.Mix(sound | {"small": damaged}), 4)),
        lambda: list(ts.Loader(damaged, 1000, shuffle=False)),  # only as the last row's target
        lambda: damaged[1000],
    ):
        with pytest.raises(ts.DataError, match=r"d\.bin: has the id 900 at byte 8000"):
            read()


@settings(max_examples=15 if cuda_simulator.FOLDER else 50)
@given(data=st.data())
def test_loss_masks_and_exclusions_change_only_their_own_tokens(make_loader, data):
    draw, random = data.draw, np.random.default_rng(data.draw(st.integers(0, 2**32)))
    ends = np.cumsum(
        random.integers(0, draw(st.sampled_from([4, 30, 200])), 25) + (np.arange(25) < 9)
    )
    documents = np.split(np.arange(10, 10 + ends[-1]), ends[:-1])
    flags = np.repeat(random.random(ends[-1]) < 0.6, draw(st.sampled_from([1, 9, 150])))[: ends[-1]]
    masks = np.split(flags, ends[:-1]) if draw(st.booleans()) else None
    chosen = draw(st.none() | st.just([*range(9), *random.integers(0, 25, 20)]))
    length, excluded = draw(st.integers(1, min(140, ends[8]))), draw(st.sets(st.integers(0, 24)))
    kind, options = draw(
        st.sampled_from(
            [
                ("windows", {}),
                ("windows", {"shuffle_documents": True}),
                ("packed", {}),
                ("packed", {"pad_to_multiple": math.gcd(length, 12), "max_documents": 3}),
                ("padded", {"overflow": "split", "trim_to_multiple": 4}),
                ("padded", {"prompt_lengths": (1, 9), "mask_prompt": True}),
            ]
        )
    )

    def mix(loss_masks):
        corpus = ts.from_tokens(documents, loss_masks=loss_masks)
        rows = getattr(corpus.select(chosen) if chosen else corpus, kind)(length, **options)
        text = ts.from_tokens([range(50_000, 50_200)]).padded(length, trim_to_multiple=4)
        return ts.Mix({"a": rows, "text": text}, [5, 1])

    fields = draw(
        st.just(reference.FIELDS) | st.lists(st.sampled_from(reference.FIELDS), min_size=1)
    )
    asked = {"batch_size": 7, "epochs": None, "mask_boundaries": draw(st.booleans())}
    with no_warnings_shown():
        unmasked = ts.Loader(mix(None), fields=reference.FIELDS, **asked)
        loader = make_loader(mix(masks), asked.pop("batch_size"), fields=fields, **asked)
    loader.exclude(excluded, "a")
    untrained = set(np.flatnonzero(~flags) + 10) if masks else set()
    left_out = {token for number in excluded for token in documents[number].tolist()}
    for before, after in islice(zip(unmasked, loader, strict=True), 4):
        expected = reference.masked_and_excluded(plain(before), untrained, left_out, pad_id=0)
        assert plain(after) == {name: expected[name] for name in fields}


@pytest.mark.parametrize("length", [300, 2500])
@pytest.mark.parametrize("kind", ["windows", "packed"])
def test_loss_masks_hold_in_a_batch_that_is_made_in_several_groups(make_loader, kind, length):
    random = np.random.default_rng(length)
    ends = np.cumsum(random.integers(1, 900, 140))
    flags = np.repeat(random.random(ends[-1]) < 0.5, random.integers(1, 40, ends[-1]))[: ends[-1]]
    documents, masks = (np.split(each, ends[:-1]) for each in (np.arange(ends[-1]), flags))
    with no_warnings_shown():
        unmasked, masked = (
            getattr(ts.from_tokens(documents, loss_masks=each), kind)(length)
            for each in (None, masks)
        )
    before = next(iter(ts.Loader(unmasked, 17, fields=reference.FIELDS)))
    after = next(iter(make_loader(masked, 17, fields=reference.FIELDS)))
    untrained = set(np.flatnonzero(~flags))
    assert plain(after) == reference.masked_and_excluded(plain(before), untrained, set(), pad_id=0)
