"""Input past a limit is refused in bounded memory, or skipped and counted."""

import json
import random
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import torchshards as ts
from torchshards.storage.codecs import zstd
from torchshards.text import encoder
from torchshards.text.prepare import plan
from torchshards.text.read import chunks, decoding, delimited, json_values, readers, tables
from torchshards.text.read.json_extent import JsonExtent

from support import run_python, texts_of

MIB = 1 << 20
LIMIT = 2000


def repeated(start, unit, mebibytes, end=b""):
    """A few kilobytes of zstd that unpack to that size."""
    frames = [zstd().compress(part) for part in (start, unit * (MIB // len(unit)), end)]
    return frames[0] + frames[1] * mebibytes + frames[2]


def tar_header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def write_bombs(folder):
    """Gives what each file's refusal must say."""
    nested = b"text"
    for name in ("a.txt", "a.tar", "a.tar", "a.tar"):
        nested = (tar_header(name, len(nested)) + nested).ljust(
            len(nested) // 512 * 512 + 2048, b"\0"
        )
    warc = b"WARC/1.0\r\nWARC-Type: conversion\r\n"
    files = {
        "lines.csv.zst": (repeated(b'text\n"', b"\n", 4000), "64 MiB"),
        "cells.csv.zst": (repeated(b'text\n"', b'a\nb","', 4000), "cells"),
        "wide.csv.zst": (repeated(b"text\n", b"ab,", 60), "cells"),
        "values.jsonl.zst": (repeated(b'{"text": "a"}\n{"a": [', b"{},", 60), "JSON values"),
        "values.json.zst": (repeated(b'[{"a": [', b"[],", 4000), "JSON values"),
        "deep.json": (b"[" * 10**6, "nested too deeply"),
        "deep.jsonl": (b'{"text": %s}' % (b"[" * 1000 + b"]" * 1000), "nested"),
        "padded.jsonl": (json.dumps({"text": ["x" * MIB, *"y" * 10**5]}).encode(), "neither text"),
        "file.tar.zst": (repeated(tar_header("a.txt", 4000 * MIB), b"x", 4000), "64 MiB"),
        "name.tar.zst": (repeated(tar_header("a", 4000 * MIB, b"L"), b"x", 4000), "header"),
        "nested.tar": (nested, "inside one another"),
        "record.wet.zst": (
            repeated(warc + b"Content-Length: 4000000000\r\n\r\n", b"x", 4000),
            "64 MiB",
        ),
        "header.wet.zst": (repeated(warc, b"x", 4000), "header"),
    }
    for name, (content, _) in files.items():
        (folder / name).write_bytes(content)

    long = pa.array(["x" * 65 * MIB])
    coded = pa.table({"text": pa.DictionaryArray.from_arrays(np.zeros(256, "i4"), long)})
    pa.parquet.write_table(
        coded,
        folder / "rows.parquet",
        compression="zstd",
        store_schema=False,
        write_statistics=False,
    )
    zeros = pa.py_buffer(np.zeros(300 * MIB, "u1"))  # never touched, so it takes no memory
    offsets = pa.py_buffer(np.arange(301, dtype="i4") * MIB)
    batch = pa.table({"text": pa.Array.from_buffers(pa.binary(), 300, [None, offsets, zeros])})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    for name, table, new in [
        ("rows.arrow", coded, pa.ipc.new_file),
        ("batch.arrow", batch, pa.ipc.new_file),
        ("stream.arrow", batch, pa.ipc.new_stream),
    ]:
        with new(folder / name, table.schema, options=options) as writer:
            writer.write_table(table)
    expected = {"rows.parquet": "64 MiB", "rows.arrow": "64 MiB"}
    expected |= {"batch.arrow": "256 MiB", "stream.arrow": "256 MiB"}
    return expected | {name: message for name, (_, message) in files.items()}


UNDER_A_CAP = """
import json, os, resource, sys
os.environ.update(OPENBLAS_NUM_THREADS="1", ARROW_DEFAULT_MEMORY_POOL="system")
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
import torchshards as ts
refusals = {}
for name in sys.argv[2:]:
    try:
        ts.prepare(f"{sys.argv[1]}/{name}", f"{sys.argv[1]}/out", "bytes", workers=1)
    except ts.DataError as error:
        refusals[name] = str(error)
print(json.dumps(refusals))
"""


@pytest.mark.slow
def test_small_files_that_unpack_to_gigabytes_are_refused_under_a_1_gb_cap(tmp_path):
    expected = write_bombs(tmp_path)
    refusals = json.loads(run_python(UNDER_A_CAP, tmp_path, *expected))
    for name, message in expected.items():
        assert name in refusals[name] and message in refusals[name].partition(name)[2]


@pytest.fixture
def small_limits(monkeypatch):
    limits = {"MAX_DOCUMENT_BYTES": LIMIT, "MAX_RECORD_BYTES": LIMIT + 256, "BUFFER_BYTES": 256}
    limits |= {"_LONG_VALUE": 256, "MAX_JSON_VALUES": 500, "MAX_CSV_CELLS": 500}
    for module in (chunks, decoding, delimited, encoder, json_values, readers, tables):
        for name in limits.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, limits[name])


def as_csv(texts):
    return "text,id\n" + "".join('"{}",1\n'.format(text.replace('"', '""')) for text in texts)


WRITERS = {
    "a.jsonl": lambda texts: "".join(json.dumps({"text": text}) + "\n" for text in texts),
    "a.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1),
    "a.csv": as_csv,
    "line.txt": lambda texts: "\n".join(text.replace("\n", " ") for text in texts),
    "paragraph.txt": "\n\n".join,
    "marker.txt": "<|end|>".join,
}
OPTIONS = {
    "line.txt": {"split": "line"},
    "paragraph.txt": {"split": "paragraph"},
    "marker.txt": {"marker": "<|end|>"},
}


@pytest.mark.parametrize("size", [LIMIT + 1, 9 * LIMIT])
@pytest.mark.parametrize("name", [*WRITERS, "a.parquet", "iterator"])
def test_a_document_over_the_limit_is_refused_or_skipped_and_counted(
    small_limits, tmp_path, name, size
):
    too_long = ('say "a\\", ]}\n' + "x" * 300) * size
    texts = ["one", too_long[: size - 1] + ".", "y" * LIMIT, "three"]
    if name in WRITERS:
        (tmp_path / name).write_text(WRITERS[name](texts))
    pa.parquet.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")

    def prepare(**options):
        source = iter(texts) if name == "iterator" else tmp_path / name
        options |= OPTIONS.get(name, {})
        return ts.prepare(source, tmp_path / "out", "bytes", workers=1, **options)

    with pytest.raises(ts.DataError, match=r"over the limit .*--on-error skip"):
        prepare()
    with pytest.warns(UserWarning, match="over the limit .* skipped"):
        corpus = prepare(on_error="skip")
    assert texts_of(corpus) == ["one", "y" * LIMIT, "three"]
    assert corpus.summary["skipped_malformed"] == 1


def test_a_line_over_the_limit_is_skipped_once_where_a_file_is_shared_out(
    small_limits, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "_SMALLEST_TASK", 1)
    (tmp_path / "a.jsonl").write_text(WRITERS["a.jsonl"](["one", "x" * 9 * LIMIT, "three"]))
    with pytest.warns(UserWarning, match="line 2: a document here is over the limit"):
        corpus = ts.prepare(
            tmp_path / "a.jsonl",
            tmp_path / "out",
            "bytes",
            on_error="skip",
            shard_size=200,
            workers=1,
        )
    assert texts_of(corpus) == ["one", "three"] and corpus.summary["skipped_malformed"] == 1


@pytest.mark.filterwarnings("ignore:.*over the limit")
@pytest.mark.parametrize(("name", "start"), [("a.csv", 'text\none\n"'), ("a.json", '["one", "')])
def test_a_quote_that_never_closes_is_not_skipped_with_the_rest_of_the_file(
    small_limits, tmp_path, name, start
):
    (tmp_path / name).write_text(start + "more rows " * LIMIT)
    with pytest.raises(ts.DataError, match="cut short"):
        ts.prepare(tmp_path / name, tmp_path / "out", "bytes", on_error="skip")


@pytest.mark.parametrize("ids", [False, True])
def test_a_parquet_page_that_unpacks_too_far_is_refused(tmp_path, monkeypatch, ids):
    monkeypatch.setattr(tables, "MAX_UNPACKED_BYTES", MIB)
    monkeypatch.setattr(tables, "MAX_DOCUMENT_BYTES", MIB)
    monkeypatch.setattr(tables, "MAX_EXPANSION", 20)
    rows = [[7] * 2000] * 200 if ids else [f"{number}{'x' * 10_000}" for number in range(200)]

    def prepare(**layout):
        layout |= {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        pa.parquet.write_table(pa.table({"text": rows}), tmp_path / "a.parquet", **layout)
        return ts.prepare(tmp_path / "a.parquet", tmp_path / "out", "bytes", workers=1)

    assert prepare(data_page_size=50_000, write_batch_size=1).num_documents == 200
    with pytest.raises(ts.DataError, match=r"a page of .* unpacks to"):
        prepare(data_page_size=8 * MIB)


def test_the_end_of_a_json_value_is_found_wherever_its_buffers_end():
    generator = random.Random(0)

    def value(depth):
        text = "".join(generator.choices('\\"[]{},:a', k=generator.randrange(6)))
        kind = generator.randrange(3) if depth else 0
        items = [value(depth - 1) for _ in range(generator.randrange(4) if kind else 0)]
        return [text, items, {f"{text}{n}": item for n, item in enumerate(items)}][kind]

    for _ in range(200):
        text, size = json.dumps(value(3)).encode(), generator.randrange(1, 9)
        extent, followed = JsonExtent(), text + b', "next"]'
        ends = (
            start + end
            for start in range(0, len(followed), size)
            if (end := extent.end_in(followed[start : start + size])) is not None
        )
        assert next(ends) == len(text)
