"""Damage in the cache is never served, and caches that release 0.1 left still work."""

import hashlib
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards import _C
from torchshards.storage.cache.folder import Cache
from torchshards.storage.remote.download import download

from support import DATA, write_tokens
from support.foreign import write_megatron

FROZEN = DATA / "frozen/cache-v1"
TOKENS = 100_000


def pieces_in(tmp_path):
    return sorted((tmp_path / "cache/pieces-v1").glob("*-*"))


def overwrite(path, offset, data):
    """In place and with its old times, as a failing disk would."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def url(http):
    write_tokens(http.root / "a.uint32.bin", range(TOKENS), "uint32")
    return f"{http.url}/a.uint32.bin"


@pytest.mark.parametrize("reader", ["tokens", "rows", "loader"])
def test_an_overwritten_piece_is_fetched_again(http, url, tmp_path, reader):
    corpus = ts.open(url)
    read = {
        "tokens": corpus.tokens,
        "rows": lambda: torch.cat(list(corpus.windows(1000))),
        "loader": lambda: torch.cat(
            [b["input_ids"] for b in ts.Loader(corpus.windows(500), 8, shuffle=False, threads=0)]
        ).flatten(),
    }[reader]
    assert torch.equal(read(), torch.arange(TOKENS))
    overwrite(next(p for p in pieces_in(tmp_path) if p.name.endswith("-1")), 20_480, bytes(4096))
    http.log.clear()
    assert torch.equal(read(), torch.arange(TOKENS))
    assert len(http.log) == 1


def test_no_flipped_bit_in_any_cached_file_is_served(http, tmp_path):
    lengths, generator = np.full(200, 200), np.random.default_rng(0)
    write_megatron(http.root / "a", np.arange(40_000, dtype="i4"), lengths)
    fingerprint = ts.open(http.root / "a").fingerprint
    for _ in range(8):
        corpus = ts.open(f"{http.url}/a")
        assert torch.equal(corpus.tokens(), torch.arange(40_000))
        assert corpus.document_lengths().tolist() == lengths.tolist()
        assert corpus.fingerprint == fingerprint
        for piece in pieces_in(tmp_path):
            content = piece.read_bytes()
            at = generator.integers(len(content))
            overwrite(piece, at, bytes([content[at] ^ 1 << generator.integers(8)]))


def test_a_sound_copy_of_another_piece_is_not_served(url, tmp_path):
    corpus = ts.open(url)
    corpus.tokens()
    first, second = (p for p in pieces_in(tmp_path) if p.name[-2:] in ("-1", "-2"))
    assert first.stat().st_size == second.stat().st_size
    overwrite(first, 0, second.read_bytes())
    assert torch.equal(corpus.tokens(), torch.arange(TOKENS))


def test_a_disk_that_damages_every_piece_is_an_error(url, monkeypatch):
    corpus, writev = ts.open(url), os.writev
    monkeypatch.setattr(os, "writev", lambda file, parts: writev(file, [bytes(len(parts[0]))]))
    with pytest.raises(ts.DataError, match=r"damaged.*cache_dir="):
        corpus.tokens(50_000, 50_001)


def test_a_pieces_checksums_are_these():
    content, name = np.random.default_rng(0).bytes(4000), b"0" * 32 + b"-"
    blocks = [content[:1536], content[1536:3072], content[3072:]]
    expected = struct.pack("<3I", *(_C.crc32c(block, _C.crc32c(name, 7)) for block in blocks))
    parts = [content[:1], b"", content[1:3072], content[3072:]]
    assert _C.piece_checksums(b"/any/folder/" + name, 7, parts) == expected
    assert _C.size_with_checksums(4000) == 4012


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_download_that_was_written_to_is_fetched_again(http, is_pinned):
    (http.root / "a.txt").write_bytes(content := b"text " * 100)
    url = f"{http.url}/a.txt" + is_pinned * f"#sha256={hashlib.sha256(content).hexdigest()}"
    copy = download(url)
    http.fault = lambda path: (304, {}) if "If-None-Match" in http.seen[-1][1] else None
    for data, fetched in ((content, 1), (b"next " * 100, 2), (content[:50], 3)):
        copy.write_bytes(data)
        os.utime(copy, (fetched, fetched))
        assert download(url).read_bytes() == content and len(http.log) == fetched


def test_the_first_releases_pieces_make_room_like_any_others(url, tmp_path):
    shutil.copytree(FROZEN / "pieces-v1", tmp_path / "cache/pieces-v1")
    old = pieces_in(tmp_path)
    assert torch.equal(ts.open(url, cache_size=300_000).tokens(), torch.arange(TOKENS))
    assert old and not any(piece.exists() for piece in old)


def test_pieces_have_other_names_than_the_first_releases(tmp_path):
    """Else each version would take the other's for cut short, and replace them without end."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    assert hashlib.sha256(f"{boot}key".encode()).hexdigest()[:32] not in Cache(tmp_path).prefix(
        "key"
    )


@pytest.mark.parametrize("state", ["complete", "partial"])
def test_the_first_releases_downloads_are_kept_or_resumed(http, tmp_path, state):
    url, content = f"{http.url}/a.txt", b"0123456789" * 20
    name = hashlib.sha256(url.encode()).hexdigest()[:32]
    shutil.copytree(FROZEN / f"download-{state}", tmp_path / "cache/downloads" / name)
    rest = 206, {"ETag": '"frozen"', "Content-Range": "bytes 100-199/200"}, content[100:]
    http.fault = lambda path: (304, {}) if state == "complete" else rest
    assert download(url).read_bytes() == content
    ((_, headers),) = http.seen
    assert headers["If-None-Match" if state == "complete" else "If-Range"] == '"frozen"'
