"""Row plans and found indexes are built once into the cache, and never used for other data."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import torchshards as ts
from torchshards import _C
from torchshards.tokens import tables

from support import plain, snapshot, write_tokens
from support.damage import flip_bit

EOS = 1
KINDS = {
    "packed": lambda corpus: corpus.packed(16),
    "packed, longer": lambda corpus: corpus.packed(17),
    "padded": lambda corpus: corpus.padded(16),
    "padded, long ones": lambda corpus: corpus.padded(16, min_length=9),
    "split": lambda corpus: corpus.padded(16, overflow="split"),
    "training split": lambda corpus: corpus.split(50)[0].packed(16),
    "other training split": lambda corpus: corpus.split(50, seed=1)[0].packed(16),
    "selection": lambda corpus: corpus.select(np.arange(300)[::-1]).packed(16),
}


@pytest.fixture
def data(tmp_path):
    """Two files of about 600 documents each, with an empty one between them."""
    (tmp_path / "data").mkdir()
    for number, size in enumerate((7000, 0, 8000)):
        tokens = np.random.default_rng(number).integers(1, 13, size) * 500 - 499
        write_tokens(tmp_path / f"data/{number}.bin", tokens)
    return tmp_path / "data"


@pytest.fixture
def open_cached(data, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "FEWEST_TOKENS_TO_CACHE", 0)
    monkeypatch.setattr(tables, "FEWEST_DOCUMENTS_TO_CACHE", 0)
    return lambda **options: open_data(data, **{"cache_dir": tmp_path / "cache"} | options)


def open_data(data, eos_id=EOS, **options):
    return ts.open(sorted(data.iterdir()), eos_id=eos_id, **options)


def first_steps(rows):
    loader = ts.Loader(rows, 64, drop_last=False, threads=0)
    return [plain(batch) for batch in loader], loader.state_dict()


def in_memory(rows_of, data, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "FEWEST_TOKENS_TO_CACHE", 10**9)
        patch.setattr(tables, "FEWEST_DOCUMENTS_TO_CACHE", 10**9)
        return first_steps(rows_of(open_data(data, **options)))


def stored(tmp_path):
    return [path for path in (tmp_path / "cache/tables-v1").iterdir() if path.is_file()]


pytestmark = pytest.mark.filterwarnings("ignore:.*has 0 bytes")


def test_stored_tables_give_the_rows_of_those_in_memory(data, open_cached, tmp_path, monkeypatch):
    before = snapshot(data)
    settings = [{}, {"eos_id": 501}, {"eos_first": True}]
    cases = [(kind, options) for kind in KINDS.values() for options in settings]
    expected = [in_memory(kind, data, **options) for kind, options in cases]
    assert [first_steps(kind(open_cached(**options))) for kind, options in cases] == expected
    assert len(stored(tmp_path)) == len(cases) + len(settings)
    monkeypatch.delattr(_C, "write_row_plan")
    monkeypatch.delattr(_C.Corpus, "write_ends")
    assert [first_steps(kind(open_cached(**options))) for kind, options in cases] == expected
    assert snapshot(data) == before


def test_ranks_that_start_together_build_once(open_cached, monkeypatch):
    built, build = [], _C.write_row_plan
    monkeypatch.setattr(_C, "write_row_plan", lambda *given: built.append(build(*given)))
    with ThreadPoolExecutor(6) as pool:
        sizes = set(pool.map(lambda _: len(open_cached().packed(16)), range(6)))
    assert len(built) == len(sizes) == 1


def test_a_change_that_no_sample_shows_gets_new_tables(data, open_cached):
    first_steps(open_cached().packed(16))
    tokens = np.fromfile(data / "2.bin", np.uint16)
    tokens[4100:4200] = EOS  # Opening samples the first, second and last of the file's four pages.
    write_tokens(data / "2.bin", tokens)
    os.utime(data / "2.bin", (5, 5))
    assert first_steps(open_cached().packed(16)) == in_memory(KINDS["packed"], data)


def test_an_assigned_eos_id_does_not_misname_a_table(data, open_cached):
    corpus = open_cached()
    corpus.eos_id = 501
    corpus.packed(16)
    expected = in_memory(KINDS["packed"], data, eos_id=501)
    assert first_steps(open_cached(eos_id=501).packed(16)) == expected


def test_a_stored_plan_does_not_vouch_for_an_index_that_has_changed(
    open_cached, tmp_path, monkeypatch
):
    monkeypatch.setattr("torchshards.tokens.formats.prepared.INDEX_BYTES_TO_CHECK", 0)
    folder = tmp_path / "prepared"
    ts.prepare(iter([[5, 6, 7, 8]] * 2000), folder, dtype="uint16", workers=1)
    ts.open(folder, cache_dir=tmp_path / "cache").packed(16)
    flip_bit(path := next(folder.glob("*.ends")), 64 * 700)
    with pytest.raises(ts.DataError, match=f"{path.name}: its checksum"):
        ts.open(folder, cache_dir=tmp_path / "cache").packed(16)


def test_a_run_outlives_the_deletion_of_its_tables(data, open_cached, tmp_path):
    rows = open_cached().packed(16)
    shutil.rmtree(tmp_path / "cache")
    assert first_steps(rows) == in_memory(KINDS["packed"], data)


def test_unmapped_reads_map_no_table(data, open_cached, tmp_path):
    rows = open_cached(reads="unmapped").packed(16)
    assert first_steps(rows) == in_memory(KINDS["packed"], data)
    readable = [line for line in Path("/proc/self/maps").read_text().splitlines() if " r" in line]
    assert not any(str(tmp_path / "cache") in line for line in readable)


def test_a_damaged_table_is_refused_and_a_short_one_is_built_again(open_cached, tmp_path):
    expected = first_steps(open_cached().packed(16))
    for path in stored(tmp_path):
        flip_bit(path, 8 * 300)
        with pytest.raises(ts.DataError, match=f"{path.name}.*Delete it"):
            first_steps(open_cached().packed(16))
        os.truncate(path, 1000)
        assert first_steps(open_cached().packed(16)) == expected


def test_only_tables_that_nobody_has_open_make_room(open_cached, tmp_path):
    kept = open_cached(cache_size=1).packed(16)
    expected, in_use = first_steps(kept), set(stored(tmp_path))
    for length in (8, 9, 10):
        open_cached(cache_size=1).packed(length)
    assert in_use < set(stored(tmp_path)) and len(stored(tmp_path)) == 3
    assert first_steps(kept) == expected


def test_a_cache_that_cannot_be_written_costs_only_a_warning(data, open_cached, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="every process builds it in memory"):
        rows = open_cached(cache_dir=tmp_path / "file/cache").packed(16)
    assert first_steps(rows) == in_memory(KINDS["packed"], data)
