"""The stored format of cached pieces, with their names and checksums, does not change."""

import shutil

import numpy as np
import pytest

import torchshards as ts
from torchshards.storage.cache import folder
from torchshards.storage.remote.path import RemotePath

from support import DATA, write_tokens

FROZEN = DATA / "frozen/cache-crc32c-v1"
TOKENS = np.arange(1, 36_001)  # two pieces; the third file holds the file's header


@pytest.fixture
def corpus(http, tmp_path, monkeypatch):
    # A piece's name depends on the boot and on the server's address, which differ in every run.
    monkeypatch.setattr(folder, "_boot", lambda: "frozen boot\n")
    monkeypatch.setattr(RemotePath, "cache_key", "frozen file")
    shutil.copytree(FROZEN, tmp_path / "cache")
    write_tokens(http.root / "a.uint16.bin", TOKENS)
    return ts.open(f"{http.url}/a.uint16.bin")


def pieces_in(cache):
    return {piece.name: piece.read_bytes() for piece in cache.glob("pieces-v1/*-*")}


def test_stored_pieces_are_read_and_not_fetched_again(corpus, http, tmp_path):
    http.log.clear()
    assert np.array_equal(corpus.tokens(), TOKENS)
    assert http.log == []
    assert pieces_in(tmp_path / "cache") == pieces_in(FROZEN)


def test_new_pieces_are_stored_like_the_frozen_ones(corpus, http, tmp_path):
    shutil.rmtree(tmp_path / "cache")
    assert np.array_equal(ts.open(f"{http.url}/a.uint16.bin").tokens(), TOKENS)
    assert pieces_in(tmp_path / "cache") == pieces_in(FROZEN)
