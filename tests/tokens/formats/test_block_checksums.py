"""Block checksums, and the checks that a large corpus leaves until a file is first used."""

import json
import shutil

import numpy as np
import pytest

import torchshards as ts
from torchshards.storage.block_checksums import BlockChecksums

from support import DATA, documents_of, plain
from support.damage import drop_block_checksums, flip_bit
from support.servers import FlakyServer

DOCUMENTS = np.random.default_rng(0).integers(1, 50_000, (120, 1000))


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    return crc ^ 0xFFFFFFFF


def table_of(data):
    return b"".join(
        crc32c(data[at : at + 4096]).to_bytes(4, "little") for at in range(0, len(data), 4096)
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    ts.prepare(iter(DOCUMENTS), folder, dtype="uint16", shard_size=10_000, workers=1)
    return folder


@pytest.fixture
def server(tmp_path):
    with FlakyServer(tmp_path / "served") as server:
        server.manifest = f"{server.url}/corpus/manifest.json"
        yield server


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    """Twelve shards of five blocks each. Ask for `server` first, if they are to be served."""
    monkeypatch.setenv("TORCHSHARDS_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(
        original, tmp_path / "served/corpus", ignore=shutil.ignore_patterns(".*")
    )


def shard_file(folder, number, key="tokens"):
    shards = json.loads((folder / "manifest.json").read_text())["shards"]
    return folder / shards[number][key]["path"]


def epoch(corpus, **options):
    return [plain(batch) for batch in ts.Loader(corpus.packed(1000), 4, **options)]


def test_a_table_is_the_same_however_its_file_is_written():
    generator = np.random.default_rng(1)
    for size in (0, 1, 4095, 4096, 4097, 13_000):
        data, checksums = generator.bytes(size), BlockChecksums()
        for part in np.split(
            np.frombuffer(data, np.uint8), np.sort(generator.integers(0, size + 1, 6))
        ):
            checksums.update(part.data)
        assert checksums.table() == table_of(data)


def test_the_frozen_corpus_has_the_documented_tables_and_reads_with_them():
    frozen = DATA / "frozen/corpus-with-checksums"
    files = [shard_file(frozen, 0, key).read_bytes() for key in ("tokens", "ends", "loss_mask")]
    assert shard_file(frozen, 0, "checksums").read_bytes() == b"".join(map(table_of, files))
    corpus = ts.open(frozen, verify_reads=True)
    assert documents_of(corpus) == [list(range(1, 2500)), [7, 8, 9]]
    assert next(iter(ts.Loader(corpus.windows(8), 1, shuffle=False)))["targets"][0, 0] == -100


def test_prepare_writes_those_tables(folder):
    files = [shard_file(folder, 3, key).read_bytes() for key in ("tokens", "ends")]
    assert shard_file(folder, 3, "checksums").read_bytes() == b"".join(map(table_of, files))


@pytest.mark.parametrize("reads", ["hinted", "explicit", "unmapped"])
def test_verified_reads_give_the_same_batches_and_refuse_any_flipped_bit(folder, reads):
    expected, generator = epoch(ts.open(folder)), np.random.default_rng(2)
    assert epoch(ts.open(folder, reads=reads, verify_reads=True)) == expected
    for key in ("tokens", "tokens", "ends", "checksums"):
        path = shard_file(folder, int(generator.integers(12)), key)
        bit = int(generator.integers(8 * path.stat().st_size))
        flip_bit(path, bit)
        with pytest.raises(ts.DataError, match=path.name):
            epoch(ts.open(folder, reads=reads, verify_reads=True))
        flip_bit(path, bit)


def test_verifying_needs_checksums(folder):
    drop_block_checksums(folder)
    with pytest.raises(ts.DataError, match="has no block checksums for verify_reads"):
        ts.open(folder, verify_reads=True)


def test_fetched_pieces_are_always_checked_and_a_damaged_one_is_not_cached(server, folder):
    expected, path = epoch(ts.open(folder)), shard_file(folder, 5)
    flip_bit(path, 8 * 9000)
    with pytest.raises(ts.DataError, match=f"{path.name}: bytes 0 to 20,000 do not match"):
        epoch(ts.open(server.manifest))
    flip_bit(path, 8 * 9000)
    assert epoch(ts.open(server.manifest)) == expected


@pytest.mark.timeout(60)
def test_a_piece_never_waits_for_its_own_lock_to_fetch_its_checksums(server, folder, monkeypatch):
    monkeypatch.setattr("torchshards.storage.cache.folder._LOCKS", 1)
    assert epoch(ts.open(server.manifest)) == epoch(ts.open(folder))


def test_opening_and_a_state_need_only_the_manifest(folder):
    def state():
        return ts.Loader(ts.open(folder).windows(100, shuffle_documents=True), 4).state_dict()

    expected = state()
    for path in folder.glob("shard-*"):
        path.unlink()
    assert state() == expected


def test_a_remote_corpus_is_opened_by_its_manifest_alone(server, folder):
    asked = []
    server.fault = asked.append
    state = ts.Loader(ts.open(server.manifest).windows(100), 4).state_dict()
    assert asked and not any("shard" in name for name in asked)
    assert state == ts.Loader(ts.open(folder).windows(100), 4).state_dict()


@pytest.mark.parametrize("reads", ["hinted", "explicit", "unmapped"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, other: path.unlink(), "cannot be read"),
        (lambda path, other: path.write_bytes(path.read_bytes()[:-2]), "its manifest describes"),
        (lambda path, other: shutil.copy(other, path), "does not match its checksum"),
    ],
    ids=["missing", "cut short", "swapped"],
)
def test_a_wrong_file_is_refused_when_it_is_first_used(folder, damage, message, reads):
    path, intact = shard_file(folder, 5), shard_file(folder, 5).read_bytes()
    damage(path, shard_file(folder, 6))
    corpus, served = ts.open(folder, reads=reads), []
    loader = ts.Loader(corpus.windows(1000), 1, shuffle=False)
    with pytest.raises(ts.DataError, match=f"{path.name}.*{message}"):
        served.extend(batch["input_ids"][0].tolist() for batch in loader)
    assert served == DOCUMENTS[:50].tolist()
    path.write_bytes(intact)
    assert [batch["input_ids"][0].tolist() for batch in loader] == DOCUMENTS[50:].tolist()


def test_a_small_index_with_no_block_checksums_is_hashed_when_it_is_first_used(folder):
    drop_block_checksums(folder)
    flip_bit(path := shard_file(folder, 2, "ends"), 64 * 4)
    corpus = ts.open(folder)
    with pytest.raises(ts.DataError, match=f"{path.name}: its checksum is not the manifest's"):
        corpus.document(21)


def test_a_state_samples_shards_that_have_no_block_checksums(folder):
    drop_block_checksums(folder)
    state = ts.Loader(ts.open(folder).windows(100), 4).state_dict()
    shutil.copy(shard_file(folder, 3), shard_file(folder, 2))
    with pytest.raises(ts.DataError, match="fingerprint was"):
        ts.Loader(ts.open(folder).windows(100), 4).load_state_dict(state)


def test_an_append_examines_every_shard(folder):
    shard_file(folder, 9).unlink()
    with pytest.raises(ts.DataError, match=shard_file(folder, 9).name):
        ts.prepare(iter([[1, 2]]), folder, dtype="uint16", append=True)
