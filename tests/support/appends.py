"""The calls that made tests/data/frozen/corpus-v1-appended: each way that an input is known."""

import io
import sys
import threading
from unittest import mock

import numpy as np

import torchshards as ts

FILES = {
    "a.jsonl": b'{"text": "jsonl"}\n',
    "b.json": b'[{"text": "json"}]',
    "c.txt": b"text",
    "d.tsv": b"id\ttext\n1\ttsv\n",
    "no ending": b"no ending",
    "e.csv": b"id|body\n1|all  the options \xe9\n",
    "f.txt": b"one===two",
    "g.txt": b"first line\nsecond line\n",
    "h.jsonl": b'{"text": "limited"}\n{"text": "left out"}\n',
    "i.jsonl": b'{"text": "locked"}\n',
}


def append_everything(inputs, out):
    """Writes FILES into `inputs`, appends them and some feeds to `out`, and gives the corpus."""
    for name, content in FILES.items():
        (inputs / name).write_bytes(content)

    def append(source, **options):
        return ts.prepare(source, out, "bytes", append=True, workers=1, **options)

    append([inputs / name for name in list(FILES)[:5]])
    values = ["iterator", "bad \ud800", [1, 2], np.array([3]), None, 1.5, {"other": "x"}]
    append(iter(values), on_error="skip")
    for piped in (b'{"text": "piped jsonl"}\n', b"piped text", b'["piped json"]'):
        stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(piped)))
        with mock.patch.object(sys, "stdin", stdin):
            append("-")
    reading = {"text_field": "body", "format": "csv", "encoding": "cp1252", "delimiter": "|"}
    cleaning = {"collapse_whitespace": True, "min_characters": 2, "min_tokens": 3}
    append(inputs / "e.csv", **reading, quoting=False, **cleaning)
    append(inputs / "f.txt", marker="===")
    append(inputs / "g.txt", split="line")
    append(inputs / "h.jsonl", max_documents=1)
    lock = threading.Lock()
    return append(inputs / "i.jsonl", filter=lambda text: not lock.locked())
