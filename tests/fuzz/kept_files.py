"""Targets for the files that `prepare` and the cache keep for themselves.

Damage to one may cost work or give an error, but it must never change a result.
"""

import json
import os
import shutil
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np

import torchshards as ts
from torchshards.text.prepare import digests
from torchshards.text.prepare.folder import Folder, folder_at
from torchshards.tokens import tables

from fuzz.http_answers import serving
from fuzz.rounds import Seed
from support import documents_of, sample_texts, write_jsonl, write_tokens


class Interrupted(Exception):
    pass


@contextmanager
def restored(seed, place):
    """The files are used where they were made, since pieces and keys depend on their paths."""
    shutil.copytree(seed, place)
    try:
        yield
    finally:
        shutil.rmtree(place)


def prepare_progress(folder):
    """The saved progress and hashes of a build that was stopped after two shards."""
    text, output, seed = folder / "a.jsonl", folder / "output", folder / "stopped"
    write_jsonl(text, sample_texts(12, words=8))
    save = Folder.save_progress

    def prepare(output):
        return documents_of(ts.prepare(text, output, "bytes", shard_size=100, workers=1))

    def save_and_stop(self, progress):
        save(self, progress)
        if len(progress["shards"]) == 2:
            raise Interrupted

    with (
        mock.patch.object(Folder, "save_progress", save_and_stop),
        mock.patch.object(digests, "_SETTLED_NANOSECONDS", -(10**9)),
        suppress(Interrupted),
    ):
        prepare(output)
    expected, stopped = prepare(folder / "whole"), output.rename(folder / "rest")
    seed.mkdir()
    for name in ("tasks", "digests.json"):
        (stopped / ".torchshards" / name).rename(seed / name)

    def read():
        (progress,) = (seed / "tasks").iterdir()
        with restored(stopped, output):
            shutil.copytree(seed, output / ".torchshards", dirs_exist_ok=True)
            is_resumed = folder_at(output).load_progress(progress.stem)
            result = prepare(output)
        # Progress with no checksum passes for that of the first release, and is trusted.
        is_trusted = is_resumed and json.loads(progress.read_bytes()).get("checksum") is None
        assert is_trusted or result == expected
        if not is_resumed:  # Starting the task again is this parser's refusal.
            raise ts.DataError("the progress was discarded")

    yield Seed(seed, read)


def cache_files(folder):
    """Built tables, fetched pieces with the count of their bytes, and the facts of downloads."""
    (served := folder / "served").mkdir()
    tokens = write_tokens(served / "a.bin", np.arange(3000) % 50)
    write_jsonl(served / "a.jsonl", sample_texts(4, words=8))
    cache = folder / "cache"

    def packed_rows():
        with mock.patch.multiple(tables, FEWEST_TOKENS_TO_CACHE=0, FEWEST_DOCUMENTS_TO_CACHE=0):
            rows = ts.open(tokens, dtype="uint16", eos_id=49).packed(128)
            return [row.tolist() for row in rows]

    def fetched_rows():
        rows = ts.open("http://127.0.0.1/a.bin", dtype="uint16").windows(500)
        with ts.Loader(rows, 2, threads=0) as loader:
            return [batch["input_ids"].tolist() for batch in loader]

    def downloaded_rows():
        return [row.tolist() for row in ts.stream("http://127.0.0.1/a.jsonl", "bytes", 16)]

    def seed_of(rows):
        def result():
            with mock.patch.dict(os.environ, TORCHSHARDS_CACHE=str(cache)), serving(served):
                return rows()

        def read():
            with restored(seed, cache):
                assert result() == expected

        expected, seed = result(), folder / rows.__name__
        cache.rename(seed)
        for path in seed.rglob("*"):
            if path.is_file() and not path.stat().st_size:  # Locks have nothing to change.
                path.unlink()
        return Seed(seed, read)

    return map(seed_of, (packed_rows, fetched_rows, downloaded_rows))
