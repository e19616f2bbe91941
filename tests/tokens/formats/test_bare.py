import numpy as np
import pytest
import torch

import torchshards as ts

from support import write_tokens


def test_files_prefixes_folders_globs_and_lists(tmp_path):
    for number in (10, 2, 1):
        write_tokens(tmp_path / f"part-{number}.bin", [number])
    (tmp_path / "notes.txt").write_text("not tokens")
    assert ts.open(tmp_path).tokens().tolist() == [1, 2, 10]
    assert ts.open(f"{tmp_path}/part-1*.bin").tokens().tolist() == [1, 10]
    assert ts.open([tmp_path / "part-10", str(tmp_path / "part-2.bin")]).tokens().tolist() == [
        10,
        2,
    ]


@pytest.mark.parametrize("dtype", ["uint32", np.uint32, np.dtype("<u4"), torch.uint32])
def test_the_type_can_be_given_in_any_usual_way(tmp_path, dtype):
    path = write_tokens(tmp_path / "tokens.dat", [70000, 1], "uint32")
    assert ts.open(path, dtype=dtype).tokens().tolist() == [70000, 1]


@pytest.mark.parametrize("dtype", ["float32", ">u2", "nonsense"])
def test_other_types_are_refused(tmp_path, dtype):
    with pytest.raises(ValueError, match="dtype must be"):
        ts.open(write_tokens(tmp_path / "a.bin", [1, 2]), dtype=dtype)


@pytest.mark.parametrize(("written", "read"), [("uint32", None), ("uint16", "uint32")])
def test_a_width_that_looks_wrong_is_warned_of(tmp_path, written, read, recwarn):
    path = write_tokens(
        tmp_path / "a.bin", np.random.default_rng(0).integers(0, 50257, 400), written
    )
    ts.open(path, dtype=written)
    assert not recwarn
    with pytest.warns(UserWarning, match=f'dtype="{written}"'):
        ts.open(path, dtype=read)


@pytest.mark.parametrize(
    ("files", "opened", "message"),
    [
        ({}, "missing", "missing: no such file"),
        ({}, "*.bin", "no file matches"),
        ({"a.txt": b"text"}, ".", "no manifest and no .bin"),
        ({"a.jsonl": b"{}"}, "a.jsonl", "torchshards prepare"),
        ({"a.bin": b"odd"}, "a.bin", "not a whole number"),
        ({"a.bin": (20240520).to_bytes(4, "little") * 9}, "a.bin", "llm.c"),
        ({"a.bin": b"12", "a.idx": b"MMIDIDX"}, "a.bin", r"a\.idx"),
        ({"a.bin": b"\x1f\x8b\x08\x00"}, "a.bin", "gzip"),
        ({"pretrain_train.bin": b"12", "pretrain_val.bin": b"34"}, ".", "held-out"),
        ({"train.bin": b"12", "heldout.bin": b"34"}, ".", "held-out"),
        ({"train.bin": b"12", "val.bin": b"34"}, ".", "held-out"),
        ({"x_val_0.bin": b"12", "x_train_1.bin": b"34"}, ".", "held-out"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, files, opened, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ts.DataError, match=message):
        ts.open(tmp_path / opened)


@pytest.mark.parametrize(
    ("other", "message"), [("a.idx", "an index"), ("a.mask", "endings differ")]
)
def test_a_glob_does_not_take_side_files_for_tokens(tmp_path, other, message):
    for name in ("a.bin", other):
        write_tokens(tmp_path / name, [1, 2])
    with pytest.raises(ts.DataError, match=message):
        ts.open(tmp_path / "a.*", dtype="uint16")
