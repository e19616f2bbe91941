import itertools
import json
import os
import pickle
import random
import shutil
import signal
import threading
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from torch.utils.data import DataLoader

import torchshards as ts
from torchshards.cli import main
from torchshards.storage.cache.folder import Cache
from torchshards.storage.lock import mark_in_use

from support import (
    DATA,
    no_warnings_shown,
    plain,
    row_ids,
    run_python,
    sample_texts,
    snapshot,
    start_python,
    texts_of,
    wait_until,
    write_jsonl,
    write_tokens,
)
from support.foreign import (
    FIXTURES,
    HINTS,
    READABLE,
    check_against_fixture,
    expected_of,
    write_mds,
    write_megatron,
)

TOKENS, LENGTH = 2**22, 256  # 16 MiB of ids that count upwards
QUARTER = TOKENS


@pytest.fixture
def counting_url(http):
    for number, part in enumerate(np.arange(TOKENS).reshape(4, -1)):
        write_tokens(http.root / f"part-{number}.uint32.bin", part, "uint32")
    return f"{http.url}/part-*.bin"


def check_epoch(rows, **options):
    seen = []
    for batch in ts.Loader(
        rows, 64, shuffle="block", fields=["input_ids", "targets", "row_ids"], **options
    ):
        assert torch.equal(
            batch["input_ids"], batch["row_ids"][:, None] * LENGTH + torch.arange(LENGTH)
        )
        seen += batch["row_ids"].tolist()
    assert sorted(seen) == list(range(len(rows)))


def pieces_in(cache):
    return [path for path in (cache / "pieces-v1").glob("*-*") if path.exists()]


@pytest.mark.parametrize("name", READABLE)
def test_every_format_reads_over_http(name, http):
    shutil.copytree(FIXTURES / name, http.root / "a b")
    opened, hints = expected_of(name)["open"], HINTS.get(name, {})
    corpus = ts.open(f"{http.url}/a%20b/{opened}", **hints)
    check_against_fixture(corpus, name)
    assert corpus.fingerprint == ts.open(FIXTURES / name / opened, **hints).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("name", READABLE[::3])
def test_formats_read_from_s3(name, s3):
    s3.put(FIXTURES / name, s3.url)
    opened, hints = expected_of(name)["open"], HINTS.get(name, {})
    corpus = ts.open(f"{s3.url}/{opened}", storage_options=s3.options, **hints)
    check_against_fixture(pickle.loads(pickle.dumps(corpus)), name)
    assert corpus.fingerprint == ts.open(FIXTURES / name / opened, **hints).fingerprint


@pytest.mark.parametrize("use_index", [True, False])
@pytest.mark.parametrize("shuffle", [True, "block"])
def test_shuffled_documents_are_the_same_as_on_disk(http, shuffle, use_index):
    lengths = np.random.default_rng(0).integers(1, 3000, 7000)
    ids = np.arange(1, lengths.sum() + 1, dtype=np.int32)
    ids[np.cumsum(lengths) - 1] = 0
    write_megatron(http.root / "a", ids, lengths)
    loaders = [
        ts.Loader(
            ts.open(path, eos_id=0, use_index=use_index).windows(
                {0: 512, 1e6: 4096}, shuffle_documents=True
            ),
            64,
            shuffle=shuffle,
            fields=["input_ids", "targets", "position_ids"],
        )
        for path in (http.root / "a.bin", f"{http.url}/a.bin")
    ]
    for local, remote in zip(*loaders, strict=True):
        assert all(torch.equal(local[field], remote[field]) for field in local)
    assert loaders[1].progress()["tokens"] > 0.97 * len(ids)


def test_any_other_fsspec_protocol_will_do(tmp_path):
    import fsspec

    files, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    files.put(str(FIXTURES / "hf_list_int32/data"), url, recursive=True)
    check_against_fixture(ts.open(url), "hf_list_int32")
    files.pipe(f"{url}.bin", bytes(200_000))
    corpus = ts.open(f"{url}.bin")
    files.pipe(f"{url}.bin", b"\1" * 200_000)
    with pytest.raises(ts.DataError, match="changed on the server"):
        corpus.tokens()
    with pytest.raises(ts.DataError, match="nonsense://a: cannot be opened"):
        ts.open("nonsense://a")


def test_a_manifest_needs_no_list_of_files(http):
    http.lists = False
    shutil.copytree(DATA / "frozen/corpus-v1", http.root / "corpus")
    assert texts_of(ts.open(f"{http.url}/corpus/")) == texts_of(ts.open(http.root / "corpus"))
    assert main(["verify", f"{http.url}/corpus"]) == 0


@pytest.mark.slow
def test_a_block_shuffled_epoch_fetches_about_once_and_keeps_to_the_limit(
    http, counting_url, tmp_path
):
    rows, sizes = ts.open(counting_url, cache_size=QUARTER).windows(LENGTH), []

    def measure(path):
        if len(http.log) % 8 == 0:
            with ts.storage.lock.exclusive(tmp_path / "cache/pieces-v1/locks/bytes"):
                sizes.append(sum(piece.stat().st_size for piece in pieces_in(tmp_path / "cache")))

    http.fault = measure
    check_epoch(rows)
    assert 4 * TOKENS <= http.sent() <= 1.1 * 4 * TOKENS
    assert QUARTER / 2 < max(sizes) <= QUARTER


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["megatron", "mds"])
@pytest.mark.parametrize("kind", ["windows", "padded"])
def test_documents_are_the_same_as_on_disk_and_cost_little_more(http, layout, kind):
    lengths = np.random.default_rng(0).integers(1, 400, TOKENS // 200)
    tokens = np.arange(lengths.sum(), dtype="i4")
    if layout == "megatron":
        write_megatron(http.root / "a", tokens, lengths)
    else:
        write_mds(http.root, [np.split(tokens, np.cumsum(lengths)[:-1])])
    options = {"shuffle": "block", "fields": ["input_ids", "targets", "position_ids"]}
    local, remote = (
        ts.Loader(getattr(ts.open(place, cache_size=QUARTER), kind)(LENGTH), 64, **options)
        for place in (http.root, http.url)
    )
    for ours, theirs in zip(remote, local, strict=True):
        assert all(torch.equal(ours[field], theirs[field]) for field in ours)
    assert http.sent() <= 1.2 * tokens.nbytes


def test_reads_of_any_size_and_place_are_exact(counting_url):
    corpus, generator = ts.open(counting_url, cache_size="1MB"), random.Random(0)
    for _ in range(60):
        start = max(
            0, generator.randrange(TOKENS // 2**15) * 2**15 + generator.randint(-1100, 1100)
        )
        stop = min(TOKENS, start + generator.choice([1, 1024, 1025, 3000, 100_000]))
        assert torch.equal(corpus.tokens(start, stop), torch.arange(start, stop))


def test_pieces_are_fetched_ahead_but_the_first_batch_needs_few(http, counting_url):
    rows = ts.open(counting_url, cache_size=QUARTER).windows(LENGTH)
    http.log.clear()
    loader = iter(ts.Loader(rows, 4, shuffle="block", threads=0))
    next(loader)
    assert len(http.log) <= 2
    next(loader)
    wait_until(lambda: len(http.log) >= 8)  # with no further step taken
    time.sleep(0.2)
    assert len(http.log) < 14  # the budget, and no more


def test_a_window_wider_than_the_budget_does_not_stop_the_fetching_ahead(http, counting_url):
    options = {"shuffle": "block", "shuffle_window": 7 * TOKENS // 10, "fields": ["row_ids"]}
    local = ts.Loader(ts.open(http.root).windows(LENGTH), 64, **options)
    remote = ts.Loader(
        ts.open(counting_url, cache_size=4 * TOKENS).windows(LENGTH), 64, threads=0, **options
    )
    row_ids(remote, 100)
    needed = len(np.unique(np.array(row_ids(local, 125)) // 128))  # rows a piece
    wait_until(lambda: sum(size > 2**17 - 1 for *_, size in http.log) >= needed)


def test_a_state_moves_between_disk_and_server_and_holds_no_url(http, counting_url):
    def loader(place, **options):
        sources = {"a": ts.open(place).windows(LENGTH), "b": ts.open(place).windows(LENGTH)}
        return ts.Loader(ts.Mix(sources), 8, shuffle="block", fields=["input_ids"], **options)

    remote, local = loader(f"{counting_url}?token=hush"), loader(http.root)
    next(iter(remote))
    assert "hush" not in json.dumps(remote.state_dict()) + repr(remote.rows.sources["a"].corpus)
    assert all(path.endswith("token=hush") for path, _ in http.seen)
    local.load_state_dict(remote.state_dict())
    assert plain(next(iter(local))) == plain(next(iter(remote)))


def test_passing_faults_are_retried(http, counting_url):
    generator = random.Random(0)
    http.fault = lambda path: generator.choice([503, 429, "drop", "cut", "cut", 0.02, *[None] * 14])
    check_epoch(ts.open(counting_url).windows(LENGTH))
    assert len(http.seen) > len(http.log) > 128


def test_a_lasting_fault_is_a_clear_error_and_loses_no_step(http, counting_url, monkeypatch):
    monkeypatch.setenv("TORCHSHARDS_RETRY_SECONDS", "0.2")
    url = counting_url.replace("://", "://me:hunter2@") + "?signature=hush"
    loader = ts.Loader(ts.open(url).windows(LENGTH), 4, fields=["input_ids"])
    for status in (503, 401):
        http.fault = lambda path: status  # noqa: B023
        for attempt in (lambda: next(iter(loader)), lambda: ts.open(url)):
            with pytest.raises(ts.DataError, match=rf"{http.url}.*{status}") as caught:
                attempt()
            shown = "".join(traceback.format_exception(caught.value))
            assert "hunter2" not in shown and "hush" not in shown
    http.fault = lambda path: None
    twin = ts.Loader(ts.open(http.root).windows(LENGTH), 4, fields=["input_ids"])
    assert plain(next(iter(loader))) == plain(next(iter(twin)))
    assert http.seen[-1][1]["Authorization"] == "Basic bWU6aHVudGVyMg=="


@pytest.mark.parametrize("etags", [True, False])
def test_a_replaced_file_is_never_served_stale(http, etags):
    http.etags, url = etags, f"{http.url}/a.bin"
    write_tokens(http.root / "a.bin", [1] * 200_000)
    corpus = ts.open(url)
    assert corpus.tokens(0, 2).tolist() == [1, 1]
    write_tokens(http.root / "b.bin", [2] * 200_000).rename(http.root / "a.bin")
    assert set(ts.open(url).tokens().tolist()) == {2}
    if etags:
        with pytest.raises(ts.DataError, match=r"a\.bin: changed on the server"):
            corpus.tokens()


@pytest.mark.slow
def test_a_replaced_object_is_never_spliced(s3):
    s3.files.pipe(f"{s3.url}/a.bin", b"\1\0" * 200_000)
    corpus = ts.open(s3.url, storage_options=s3.options)
    assert corpus.tokens(0, 2).tolist() == [1, 1]
    for size in (200_000, 10):
        s3.files.pipe(f"{s3.url}/a.bin", b"\2\0" * size)
        with pytest.raises(ts.DataError, match=r"a\.bin: changed on the server"):
            corpus.tokens()
    assert ts.open(s3.url, storage_options=s3.options).tokens().tolist() == [2] * 10


@pytest.mark.slow
def test_s3_mistakes_are_named(s3):
    with pytest.raises(ts.DataError, match="nothing: no such file"):
        ts.open(f"{s3.url}/nothing", storage_options=s3.options)
    with pytest.raises(ts.DataError, match="credentials") as caught:
        ts.open("s3://bucket/ready", storage_options=s3.options | {"secret": "wrong-secret"})
    assert "wrong-secret" not in str(caught.value)


def test_a_server_that_ignores_range_is_asked_for_each_file_once(http, counting_url):
    http.ranges = False
    with pytest.warns(UserWarning, match="ignores Range"):
        assert torch.equal(ts.open(counting_url).tokens(2**19, 2**19 + 9), 2**19 + torch.arange(9))
    with no_warnings_shown():
        check_epoch(ts.open(counting_url).windows(LENGTH))


@pytest.mark.parametrize(
    "name",
    [
        "../secret.bin",
        "/secret.bin",
        "a/../../secret.bin",
        "%2e%2e/secret.bin",
        "..\\secret.bin",
        "http://127.0.0.1/secret.bin",
    ],
)
def test_a_remote_manifest_cannot_lead_outside_its_prefix(http, name):
    write_tokens(http.root / "secret.bin", [1, 2])
    counts = {"token_count": 2, "document_count": 1}
    manifest = {"format": "mini-diffusion-lm-packed-manifest-v1", "dtype": "uint16", **counts}
    (http.root / "data").mkdir()
    (http.root / "data/manifest.json").write_text(
        json.dumps(manifest | {"shards": [{"path": name, **counts}]})
    )
    with pytest.raises(ts.DataError):
        ts.open(f"{http.url}/data")
    assert {path for path, *_ in http.log} == {"/data/manifest.json"}


def test_too_small_a_cache_is_warned_of_or_refused(counting_url):
    rows = ts.open(counting_url, cache_size="1MB").windows(LENGTH)
    with pytest.warns(UserWarning, match='shuffle="block"'):
        loader = ts.Loader(rows, 16, fields=["input_ids", "row_ids"])
    for batch in itertools.islice(loader, 3):
        assert torch.equal(batch["input_ids"][:, 0], batch["row_ids"] * LENGTH)
    with pytest.raises(ts.DataError, match="cache_size="):
        ts.open(counting_url, cache_size=10_000).tokens(0, 1)


def test_only_our_own_unused_pieces_are_evicted(tmp_path):
    cache = Cache.of(tmp_path, 3 * 4096)
    mine = [tmp_path / "notes.txt", cache.folder / "train.bin"]
    for path in mine:
        path.write_bytes(bytes(50_000))
    pieces = [Path(f"{cache.prefix('key')}{number}") for number in range(9)]
    cache.fill(pieces[0], 4096, lambda: [bytes(4096)])
    in_use = mark_in_use(pieces[0])
    for piece in pieces[1:]:
        cache.fill(piece, 4096, lambda: [bytes(4096)])
    assert in_use and pieces[0].exists() and pieces[-1].exists() and len(pieces_in(tmp_path)) <= 3
    assert all(path.exists() for path in mine)


def test_a_cache_that_is_damaged_or_cleared_heals(counting_url, tmp_path):
    corpus = ts.open(counting_url)
    for harm in (
        lambda: [os.truncate(p, 100) for p in pieces_in(tmp_path / "cache")],
        lambda: shutil.rmtree(tmp_path / "cache"),
    ):
        corpus.tokens(0, 100_000)
        wait_until(lambda: "pieces-v1" not in Path("/proc/self/maps").read_text())
        harm()
        assert torch.equal(corpus.tokens(0, 100_000), torch.arange(100_000))


def test_closing_does_not_wait_for_a_stalled_server(http, counting_url):
    loader = ts.Loader(ts.open(counting_url).windows(LENGTH), 64, shuffle=False)
    next(iter(loader))
    stalled = threading.Event()
    http.fault = lambda path: stalled.wait() and None
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        loader.seek(200)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            next(iter(loader))
        loader.close()
    finally:
        stalled.set()
        signal.signal(signal.SIGINT, handler)


READ_EPOCH = """
    import sys, torch, torchshards as ts
    rows = ts.open(sys.argv[1], cache_size=int(sys.argv[2])).windows(256)
    place = dict(rank=int(sys.argv[3]), world_size=int(sys.argv[4]))
    for batch in ts.Loader(rows, 32, shuffle="block", fields=["input_ids", "row_ids"], **place):
        assert torch.equal(batch["input_ids"], batch["row_ids"][:, None] * 256 + torch.arange(256))
"""


@pytest.mark.slow
def test_ranks_on_a_machine_fetch_each_piece_once(http, counting_url):
    http.fault = lambda path: 0.01
    ranks = [start_python(READ_EPOCH, counting_url, 10**8, rank, 2) for rank in range(2)]
    assert [(rank.communicate()[1], rank.returncode) for rank in ranks] == [("", 0)] * 2
    fetched = Counter(entry for entry in http.log if entry[2] > 1)
    assert len(fetched) >= 128 and set(fetched.values()) == {1}


@pytest.mark.slow
def test_a_killed_process_leaves_nothing_in_the_way(http, counting_url, tmp_path):
    http.fault = lambda path: 0.02
    with start_python(READ_EPOCH, counting_url, QUARTER, 0, 1) as process:
        wait_until(lambda: len(http.log) > 50)
        process.kill()
    abandoned = pieces_in(tmp_path / "cache")[0].with_name(f"{'0' * 32}-1.part")
    abandoned.write_bytes(bytes(9999))
    http.fault = lambda path: None
    check_epoch(ts.open(counting_url, cache_size=QUARTER).windows(LENGTH))
    assert not abandoned.exists()
    wait_until(lambda: not list(abandoned.parent.glob("*.part")))  # A fetch ahead may be running.


@pytest.mark.slow
def test_exit_in_mid_download_is_prompt_and_clean(http, counting_url):
    http.fault = lambda path: 0.2 if len(http.log) > 12 else None
    code = """
        import sys, torchshards as ts
        batches = iter(ts.Loader(ts.open(sys.argv[1]).windows(256), 8, shuffle="block"))
        print(next(batches)["input_ids"].shape[0])
    """
    assert run_python(code, counting_url) == "8\n"


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_dataloader_workers_read_from_s3(s3, context):
    s3.files.pipe(f"{s3.url}/a.uint32.bin", np.arange(2**18, dtype="u4").tobytes())
    rows = ts.open(s3.url, storage_options=s3.options).windows(1024)
    assert rows[0][5] == 5
    loader = DataLoader(rows, 64, num_workers=1, multiprocessing_context=context)
    assert torch.equal(torch.cat(list(loader)).flatten(), torch.arange(2**18))


@pytest.mark.slow
def test_prepare_from_and_to_s3(s3, tmp_path):
    texts, inputs = sample_texts(300), tmp_path / "in"
    (inputs / "deeper").mkdir(parents=True)
    write_jsonl(inputs / "a.jsonl", texts[:200])
    pa.parquet.write_table(pa.table({"text": texts[200:]}), inputs / "deeper/b.parquet")
    (inputs / "README.md").write_text("not data")
    s3.put(inputs, f"{s3.url}/in")
    options = {"tokenizer": "bytes", "shard_size": 10_000, "storage_options": s3.options}
    corpus = ts.prepare(f"{s3.url}/in", f"{s3.url}/out", **options)
    assert texts_of(corpus) == texts
    assert corpus.fingerprint == ts.prepare(inputs, tmp_path / "out", **options).fingerprint
    assert not any(snapshot(tmp_path / "cache/uploads").values())

    before = s3.files.ls(f"{s3.url}/out", detail=True)
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    ts.prepare(f"{s3.url}/in", f"{s3.url}/out", **options)
    assert s3.files.ls(f"{s3.url}/out", detail=True) == before
    more = ts.prepare(iter(["more"]), f"{s3.url}/out", append=True, **options)
    assert texts_of(more) == [*texts, "more"]

    s3.files.pipe(f"{s3.url}/in/a.jsonl", b'{"text": "new"}')
    assert texts_of(ts.prepare(f"{s3.url}/in/*.jsonl", f"{s3.url}/out", **options)) == ["new"]
    assert texts_of(corpus) == texts  # an open corpus keeps its files


def test_files_that_only_look_alike_are_told_apart(tmp_path):
    for name, token in (("a", 1), ("b", 2)):
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr("train.bin", bytes([token, 0]) * 100)
        corpus = ts.open("zip://train.bin", storage_options={"fo": str(tmp_path / f"{name}.zip")})
        assert corpus.tokens().tolist() == [token] * 100
        os.utime(write_jsonl(tmp_path / f"{name}.jsonl", [name]), (9, 9))
        assert texts_of(
            ts.prepare(f"local://{tmp_path}/{name}.jsonl", tmp_path / "out", "bytes")
        ) == [name]


@pytest.mark.parametrize(
    "url",
    ["s3://me:hush@bucket/a", "s3://bucket/a?Signature=hush", "http://me:hush/hush@127.0.0.1/a"],
)
def test_a_url_that_cannot_hold_its_secret_is_refused_without_it(url):
    with pytest.raises(ValueError, match=r"storage_options|%2F") as caught:
        ts.open(
            url, storage_options={"endpoint_url": "http://127.0.0.1:1"} if "s3" in url else None
        )
    assert "hush" not in str(caught.value)


def test_a_piece_is_whole_after_short_writes_of_many_parts(tmp_path, monkeypatch):
    parts, writev = [bytes([n % 256]) * (n % 7) for n in range(3000)], os.writev
    monkeypatch.setattr(os, "writev", lambda file, some: writev(file, [b"".join(some)[:1001]]))
    cache = Cache(tmp_path)
    cache.fill(piece := Path(cache.prefix("key") + "0"), sum(map(len, parts)), lambda: parts)
    assert piece.read_bytes() == b"".join(parts)
