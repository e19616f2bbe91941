import gzip
import hashlib
import json
import pickle
import shutil
import struct

import numpy as np
import pyarrow as pa
import pytest
import torch

import torchshards as ts
from torchshards.cli import main
from torchshards.storage.codecs import zstd
from torchshards.tokens.formats import base

from support import documents_of, no_warnings_shown, run_python, snapshot, write_tokens
from support.foreign import (
    FIXTURES,
    HINTS,
    READABLE,
    check_against_fixture,
    expected_of,
    write_mds,
    write_megatron,
    write_samples,
)


def open_fixture(name, root=FIXTURES, **more):
    return ts.open(root / name / expected_of(name)["open"], **HINTS.get(name, {}), **more)


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Opening reads less of a large corpus, and leaves the rest until it is used."""
    if request.param == "large":
        monkeypatch.setattr(base, "INDEX_BYTES_TO_CHECK", 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", READABLE)
def test_fixtures_open_as_they_are(name, either_size, tmp_path):
    shutil.copytree(FIXTURES / name, tmp_path / name)
    corpus = open_fixture(name, tmp_path)
    check_against_fixture(corpus, name)
    check_against_fixture(pickle.loads(pickle.dumps(corpus)), name)
    assert corpus.fingerprint == open_fixture(name).fingerprint
    assert snapshot(tmp_path / name) == snapshot(FIXTURES / name)


@pytest.mark.parametrize("name", READABLE)
def test_batches_are_those_of_the_same_documents_in_memory(name, either_size):
    corpus = open_fixture(name, eos_id=expected_of(name)["eos_id"])
    twin = ts.from_tokens(documents_of(corpus), eos_id=corpus.eos_id)
    fields = ["input_ids", "targets", "position_ids", "cu_seqlens"]
    with no_warnings_shown():
        cuts = [
            (c.windows(37, across_files=True), c.packed(100), c.padded(50)) for c in (corpus, twin)
        ]
    for pair in zip(*cuts, strict=True):
        for ours, theirs in zip(*(ts.Loader(rows, 4, fields=fields) for rows in pair), strict=True):
            assert all(torch.equal(ours[field], theirs[field]) for field in fields)


def test_no_other_tool_is_imported():
    code = """
        import sys, torchshards as ts
        for path in sys.argv[1:]:
            assert ts.open(path).num_tokens
        assert not {"pyarrow", "datasets", "torch", "fsspec"} & sys.modules.keys()
    """
    run_python(code, *(FIXTURES / name / "data" for name in ("hf_list_int32", "mds_zstd_int32")))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("megatron_int32", [".", "*document.*", "corpus_text_document.idx", "*.bin"]),
        ("datatrove_merged_uint32", ["data/*", "data/*.ds"]),
        ("dolma_uint32", ["data/*", "data/*.npy"]),
        ("hf_list_int32", ["data/*.arrow", "data/state.json"]),
        ("litdata_tensor_int32", ["data/*.bin", "data/index.json"]),
        ("mds_zstd_int32", ["data/*.zstd", "data/index.json"]),
        ("llmc_llama3_uint32", ["."]),
        ("npy_2d_int32", ["."]),
    ],
)
def test_any_way_of_naming_the_files_gives_the_same_corpus(name, spellings):
    for spelling in spellings:
        check_against_fixture(ts.open(f"{FIXTURES / name}/{spelling}"), name)
    for start in ("file://", "file://localhost"):
        check_against_fixture(ts.open(f"{start}{FIXTURES / name}/{spellings[0]}"), name)


@pytest.mark.parametrize("name", ["npy_1d_uint32", "llmc_llama3_uint32"])
def test_content_decides_and_not_the_ending(name, tmp_path):
    source = open_fixture(name).files[0]
    for ending in (".bin", ".npy", ".ds", ""):
        copy = shutil.copy(source, tmp_path / f"renamed{ending}")
        assert torch.equal(ts.open(copy).tokens(), ts.open(source).tokens())


def test_llmc_documents_start_with_their_separator():
    corpus = open_fixture("llmc_gpt2_uint16", eos_id=50256)
    assert corpus.document(0)[0] == corpus.document(1)[0] == 50256
    assert open_fixture("llmc_gpt2_uint16", eos_id=50256, eos_first=False).document(0).tolist() == [
        50256
    ]


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("megatron_multimodal_int32", {}, "multimodal"),
        ("hf_dict_int64/data", {}, r"splits \['train', 'validation'\]"),
        ("hf_list_int32/data", {"column": "id"}, "attention_mask, input_ids with column="),
        ("mds_bytes_int64/data", {}, "dtype="),
        ("mds_ndarray_columns_uint16/data", {"column": "url"}, "column="),
        ("megatron_int32", {"dtype": "uint16"}, "holds int32"),
        ("dolma_uint16/data", {"dtype": "uint32"}, "holds uint16"),
        ("datatrove_uint32/data", {"dtype": "uint16"}, "holds uint32"),
        ("nanogpt_uint32", {"vocab_size": 128256}, "cannot hold vocab_size=128256"),
        ("nanogpt_uint16", {"vocab_size": 50257, "dtype": "uint32"}, "outside the vocabulary"),
    ],
)
def test_what_would_be_misread_is_refused(path, options, message):
    with pytest.raises(ts.DataError, match=message):
        ts.open(FIXTURES / path, **options)


def test_a_doubtful_width_names_dtype(tmp_path):
    shutil.copy(FIXTURES / "dolma_uint32/data/part-0-00000.npy", tmp_path)
    for path, options, likelier in [
        (FIXTURES / "nanogpt_uint32", {}, "uint32"),
        (tmp_path, {}, "uint32"),
        (FIXTURES / "mds_bytes_int64/data", {"dtype": "int32"}, "int64"),
    ]:
        with pytest.warns(UserWarning, match=f'dtype="{likelier}"'):
            ts.open(path, **options)


@pytest.mark.parametrize("ending", [".npy", ".ds"])
def test_splits_are_not_merged_in_silence(tmp_path, ending):
    for split in ("train", "val"):
        write_tokens(tmp_path / f"edu_{split}_000001{ending}", [1, 2])
    with pytest.raises(ts.DataError, match="held-out"):
        ts.open(tmp_path)
    with pytest.warns(UserWarning, match="held-out"):
        ts.open(tmp_path / "edu*")


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_every_integer_type_reads_exactly_or_is_refused(tmp_path, dtype):
    top = min(np.iinfo(dtype).max, 2**32 - 1)
    ids = np.random.default_rng(0).integers(0, top, 999, endpoint=True).astype(dtype)
    ids[500] = top
    np.save(tmp_path / "a.npy", ids)
    assert ts.open(tmp_path / "a.npy").tokens().tolist() == ids.tolist()
    for bad in (n for n in (-100, 2**32) if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max):
        for place in (0, 617, 998):
            np.save(tmp_path / "bad.npy", np.where(np.arange(999) == place, bad, ids).astype(dtype))
            with pytest.raises(ts.DataError, match=r"bad\.npy.*not token ids"):
                list(ts.Loader(ts.open(tmp_path / "bad.npy").windows(111), 3))


@pytest.mark.parametrize(
    "array",
    [
        np.ones(4, "f4"),
        np.ones(4, ">u2"),
        np.asfortranarray(np.ones((2, 3), "u2")),
        np.array([[1], "a"], object),
    ],
)
def test_other_numpy_arrays_are_refused_with_the_way_out(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ts.DataError, match="astype"):
        ts.open(tmp_path / "a.npy")


def test_llmc_weights_and_the_old_megatron_index_are_refused_by_name(tmp_path):
    write_tokens(tmp_path / "gpt2_124M.bin", [20240326, 3, 0], "int32")
    with pytest.raises(ts.DataError, match=r"a model of llm\.c"):
        ts.open(tmp_path / "gpt2_124M.bin")
    write_tokens(tmp_path / "a.bin", [1, 2])
    (tmp_path / "a.idx").write_bytes(b"TNTIDX\0\0" + bytes(40))
    with pytest.raises(ts.DataError, match="TNTIDX"):
        ts.open(tmp_path / "a")


def test_a_megatron_fault_that_opening_passes_over_is_found_when_it_is_used(tmp_path, monkeypatch):
    prefix = write_megatron(tmp_path / "a", np.arange(30_000, dtype="u2"), [3] * 10_000)
    with open(f"{prefix}.idx", "r+b") as index:
        index.seek(34 + 4 * 10_000 + 8 * 2000)
        index.write(struct.pack("<q", 2000 * 6 + 2))  # still in order
    with pytest.raises(ts.DataError, match="sequence 2,000"):
        ts.open(prefix)
    monkeypatch.setattr(base, "INDEX_BYTES_TO_CHECK", 0)
    corpus = ts.open(prefix)
    assert corpus.document(5000).tolist() == [15000, 15001, 15002]
    for number in (1999, 2000):
        with pytest.raises(ts.DataError, match=r"a\.idx.*disagree"):
            corpus.document(number)
    assert main(["verify", str(prefix)]) == 1


@pytest.mark.slow
def test_an_index_of_a_hundred_million_documents_is_not_copied(tmp_path):
    """Sparse: only the entries that are read are real."""
    count = 10**8
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(count * 200)
    with (tmp_path / "a.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        for first in (0, count // 2, count - 1024):
            numbers = np.arange(first, first + 1025)
            for at, values in (
                (4 * first, np.full(1024, 100, "<i4")),
                (4 * count + 8 * first, numbers[:-1] * 200),
                (12 * count + 8 * first, numbers),
            ):
                file.seek(34 + at)
                file.write(values.tobytes())
    code = """
        import re, sys, torch, torchshards as ts
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        ts.open, ts.Loader
        before = peak()
        corpus = ts.open(sys.argv[1])
        assert (corpus.num_documents, len(corpus.document(-1))) == (10**8, 100)
        next(iter(ts.Loader(corpus.windows(100), 4)))
        assert peak() - before < 50_000, peak() - before
    """
    run_python(code, tmp_path / "a")


def test_megatron_documents_of_any_number_of_sequences(tmp_path):
    generator = np.random.default_rng(0)
    lengths = generator.integers(0, 9, 3000)
    table = np.sort([0, 3000, *generator.integers(0, 3001, 1500)])
    tokens = np.arange(lengths.sum(), dtype="i4")
    corpus = ts.open(write_megatron(tmp_path / "a", tokens, lengths, table))
    starts = np.append(0, np.cumsum(lengths))[table]
    assert corpus.document_lengths().tolist() == np.diff(starts).tolist()
    for batch in ts.Loader(corpus.windows(50), 8, fields=["input_ids", "position_ids"]):
        ids = batch["input_ids"].numpy()
        first = np.maximum(starts[np.searchsorted(starts, ids, "right") - 1], ids[:, :1])
        assert np.array_equal(batch["position_ids"], ids - first)


def test_a_run_that_read_indexed_files_as_bare_ones_still_resumes(tmp_path):
    tokens = np.tile(np.array([70000, 5, 9, 7, 9], "i4"), 40)
    bare = write_tokens(tmp_path / "bare.bin", tokens, "uint32")
    prefix = write_megatron(tmp_path / "a", tokens, [10] * 20)
    for cut, hints in ((lambda c: c.windows(4), {}), (lambda c: c.padded(4), {"eos_id": 9})):
        old, new = (ts.Loader(cut(ts.open(p, dtype="uint32", **hints)), 2) for p in (bare, prefix))
        next(iter(old))
        new.load_state_dict(old.state_dict())
        assert torch.equal(next(iter(old))["input_ids"], next(iter(new))["input_ids"])


def test_a_state_of_documents_is_refused_under_another_index(tmp_path):
    tokens = np.arange(12, dtype="u2")
    first, second = (
        ts.Loader(ts.open(write_megatron(tmp_path / name, tokens, lengths)).padded(8), 1)
        for name, lengths in (("a", [4, 8]), ("b", [8, 4]))
    )
    with pytest.raises(ts.DataError, match="boundaries"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64"])
def test_mds_prefixes_of_every_length(tmp_path, dtype, either_size):
    lengths = [3, 255, 256, 257, 65535, 65536, 1, 65537]
    arrays = [(np.arange(length) % 200).astype(dtype) for length in lengths]
    assert documents_of(ts.open(write_mds(tmp_path, [arrays]))) == [a.tolist() for a in arrays]


def test_a_chunk_without_its_index_is_not_read_as_bare_tokens(tmp_path):
    shutil.copy(FIXTURES / "litdata_numpy_uint16/data/chunk-0-0.bin", tmp_path)
    with pytest.raises(ts.DataError, match=r"index\.json"):
        ts.open(tmp_path)


def test_litdata_items_that_are_dicts_in_compressed_chunks(tmp_path):
    items = [(b"seven..", np.arange(n, dtype="u2").tobytes()) for n in (3, 9)]
    chunk = tmp_path / "chunk-0-0.zstd.bin"
    write_samples(chunk, [struct.pack("<II", *map(len, item)) + b"".join(item) for item in items])
    chunk.write_bytes(zstd().compress(chunk.read_bytes()))
    config = {"compression": "zstd", "data_format": ["str", "no_header_numpy:5"]}
    config["data_spec"] = json.dumps([1, {"context": json.dumps(["name", "ids"])}])
    chunks = [{"filename": chunk.name, "chunk_size": 2, "dim": None}]
    (tmp_path / "index.json").write_text(json.dumps({"chunks": chunks, "config": config}))
    assert documents_of(ts.open(tmp_path, column="ids")) == [[0, 1, 2], list(range(9))]


def write_arrow(path, table, new=pa.ipc.new_stream, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)
    return path


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_columns_of_other_types_are_stepped_over(tmp_path, new):
    ids = [[1, 2], [], [70000], [4, 5, 6], [7]]
    table = pa.table(
        {
            "nothing": pa.nulls(5),
            "kind": pa.array(list("ababa")).dictionary_encode(),
            "view": pa.array(["long enough to lie elsewhere"] * 5, pa.string_view()),
            "meta": [{"a": "x", "b": [1.5]}] * 5,
            "pairs": pa.array([[("k", 1)]] * 5, pa.map_(pa.string(), pa.int8())),
            "labels": [[0] * len(row) for row in ids],
            "input_ids": ids,
        }
    )
    path = write_arrow(tmp_path / "a.arrow", table.slice(1), new)
    assert documents_of(ts.open(path)) == ids[1:]
    assert ts.open(path).fingerprint != ts.open(path, column="labels").fingerprint


def test_arrow_nulls_padding_and_compression(tmp_path):
    for rows in ([[1], None], [[1, None]]):
        with pytest.raises(ts.DataError, match="nulls"):
            ts.open(write_arrow(tmp_path / "a.arrow", pa.table({"input_ids": rows})))
    table = pa.table({"input_ids": [[5, 0]], "attention_mask": [[1, 0]]})
    with pytest.warns(UserWarning, match="padded"):
        ts.open(write_arrow(tmp_path / "a.arrow", table))
    with pytest.raises(ts.DataError, match=r"compressed.*torchshards prepare"):
        ts.open(write_arrow(tmp_path / "a.arrow", table, compression="zstd"))


def test_an_unfinished_dolma_part_is_refused(tmp_path, either_size):
    folder = shutil.copytree(FIXTURES / "dolma_uint16/data", tmp_path / "data")
    with (folder / "part-0-00001.npy").open("ab") as file:
        file.write(bytes(1000))
    with pytest.raises(ts.DataError, match="unfinished"):
        ts.open(folder)


def test_dolma_indexes_of_a_large_corpus_wait_until_documents_are_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "INDEX_BYTES_TO_CHECK", 0)
    folder = shutil.copytree(FIXTURES / "dolma_uint16/data", tmp_path / "data")
    (folder / "part-0-00001.csv.gz").write_bytes(gzip.compress(b"0,5,id,path,1\r\n"))
    corpus = ts.open(folder)
    assert len(list(ts.Loader(corpus.windows(2), 100))) == 14
    with pytest.raises(ts.DataError, match=r"00001\.csv\.gz"):
        corpus.document(0)


def length_prefixed(path, hints):
    if path.suffix != ".lp":
        return None
    data, at, offsets, counts = path.read_bytes(), 0, [], []
    while at < len(data):
        offsets.append(at + 1)
        counts.append(data[at])
        at += 1 + 2 * data[at]
    return ts.Description(
        "mine", [ts.TokenFile(path, "uint16", counts, offsets, np.cumsum(counts))]
    )


def test_a_users_own_format(tmp_path):
    (tmp_path / "a.lp").write_bytes(b"\2\5\0\6\0\1\7\1")
    assert documents_of(ts.open(tmp_path / "*.lp", format=length_prefixed)) == [[5, 6], [263]]
    (tmp_path / "a.lp").write_bytes(b"\2\5\0\6\0\2\7\1")
    with pytest.raises(ts.DataError, match=r"a\.lp.*do not hold"):
        ts.open(tmp_path / "a.lp", format=length_prefixed)


@pytest.mark.parametrize("name", ["megatron_int32", "dolma_uint16", "mds_zstd_int32"])
def test_the_command_line_reads_them(name, capsys):
    path = str(FIXTURES / name / expected_of(name)["open"])
    assert main(["info", path, "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out)["num_documents"] == expected_of(name)["num_documents"]
    )
    assert main(["verify", path, "--vocab-size", "128256"]) == 0
    assert main(["verify", path, "--vocab-size", "1000"]) == 1


def test_a_mask_is_never_taken_for_the_tokens(tmp_path):
    for table in (
        {"input_ids": [[[5, 6]]]},
        {"input_ids": [[5.0]], "other": [[5]]},
        {"text": ["a"]},
    ):
        path = write_arrow(tmp_path / "a.arrow", pa.table(table | {"attention_mask": [[1, 1]]}))
        with pytest.raises(ts.DataError, match="column="):
            ts.open(path)


def test_splits_in_folders_and_a_doubtful_width_are_both_warned_of(tmp_path):
    for split in ("train", "validation"):
        (tmp_path / split).mkdir()
        shutil.copy(FIXTURES / "nanogpt_uint32/train.bin", tmp_path / split / "0.bin")
    with pytest.warns(UserWarning) as caught:
        ts.open(tmp_path / "*/*.bin")
    assert ["held-out" in str(w.message) for w in caught] == [True, False]
    assert "dtype=" in str(caught[1].message)


def test_a_part_without_its_index_is_not_read_narrower_than_the_others(tmp_path):
    folder = shutil.copytree(FIXTURES / "dolma_uint32/data", tmp_path / "data")
    (folder / "part-0-00001.csv.gz").unlink()
    with pytest.raises(ts.DataError, match='dtype="uint32"'):
        ts.open(folder)
    assert ts.open(folder, dtype="uint32").num_tokens == expected_of("dolma_uint32")["num_tokens"]


@pytest.mark.parametrize("text", ['{"shards": ["x.bin"]}', "{}\n{}\n", '{"chunks": 1}', "[1]"])
def test_someone_elses_index_json_is_left_alone(tmp_path, text):
    (tmp_path / "index.json").write_text(text)
    path = write_tokens(tmp_path / "x.bin", [1, 2])
    assert ts.open(tmp_path).tokens().tolist() == ts.open(path).tokens().tolist() == [1, 2]


def test_a_faulty_megatron_index_can_be_done_without(tmp_path):
    prefix = write_megatron(tmp_path / "a", np.array([5, 6, 0, 7, 0], "u2"), [2, 1])
    with pytest.raises(ts.DataError, match="dtype= and eos_id="):
        ts.open(prefix)
    with pytest.warns(UserWarning, match="bare tokens"):
        assert documents_of(ts.open(prefix, dtype="uint16", eos_id=0)) == [[5, 6, 0], [7, 0]]


def test_a_compressed_shard_is_checked_against_its_hash(tmp_path):
    folder = shutil.copytree(FIXTURES / "mds_zstd_int32/data", tmp_path / "data")
    index = json.loads((folder / "index.json").read_text())
    for shard in index["shards"]:
        unpacked = zstd().decompress((folder / "shard.00000.mds.zstd").read_bytes())
        shard["raw_data"]["hashes"] = {"sha1": hashlib.sha1(unpacked).hexdigest()}
    (folder / "index.json").write_text(json.dumps(index))
    corpus = ts.open(folder)
    assert corpus.tokens(0, 16).tolist() == expected_of("mds_zstd_int32")["first_tokens"]
    with pytest.raises(ts.DataError, match=r"00001\.mds\.zstd.*checksum"):
        corpus.tokens()


def test_packed_samples_can_have_their_documents_found_by_separator():
    corpus = open_fixture("mds_fixed_uint32", eos_id=128001, use_index=False)
    documents = documents_of(pickle.loads(pickle.dumps(corpus)))
    assert all(128001 not in document[:-1] for document in documents)
    assert sum(document[-1] != 128001 for document in documents) <= len(corpus.files)
    assert corpus.windows(65)[30].tolist() == open_fixture("mds_fixed_uint32").document(30).tolist()


def test_naming_the_unsigned_type_does_not_turn_a_negative_value_into_an_id(tmp_path):
    np.save(tmp_path / "a.npy", np.array([5, -100], "i4"))
    with pytest.raises(ts.DataError, match="not token ids"):
        ts.open(tmp_path / "a.npy", dtype="uint32").tokens()


def test_formats_that_disagree_on_the_side_of_the_separator_are_not_listed_together():
    llmc = FIXTURES / "llmc_gpt2_uint16/corpus_train_*.bin"
    with pytest.raises(ts.DataError, match="before each document, and some after"):
        ts.open([llmc, FIXTURES / "nanogpt_uint16/train.bin"], eos_id=50256)
    alone = ts.open(llmc, eos_id=50256).document_lengths().tolist()
    indexed = ts.open([llmc, FIXTURES / "megatron_uint16"], eos_id=50256)
    assert indexed.document_lengths().tolist()[: len(alone)] == alone


def test_a_file_and_its_index_are_one_corpus_but_a_repeated_path_is_read_twice(tmp_path):
    prefix = write_megatron(tmp_path / "a", np.arange(9, dtype="u2"), [4, 5])
    assert ts.open([f"{prefix}.bin", f"{prefix}.idx"]).num_tokens == 9
    assert ts.open([f"{prefix}.bin", f"{prefix}.bin"]).num_tokens == 18


def test_a_folder_warns_of_tokens_that_it_leaves_out(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("a", "b", "more/c"):
        write_megatron(tmp_path / name, np.arange(9, dtype="u2"), [4, 5])
    (tmp_path / "b.bin").unlink()
    with pytest.warns(UserWarning) as caught:
        assert ts.open(tmp_path).num_tokens == 9
    missing, below = (str(warning.message) for warning in caught)
    assert "index for b.bin" in missing and "subfolder more" in below
    assert ts.open(tmp_path / "**/*.bin").num_tokens == 18


def test_splits_are_told_apart_in_camel_case_but_not_in_random_names(tmp_path):
    for name in ("qDevXa.bin", "b.bin"):
        write_tokens(tmp_path / name, range(9))
    assert ts.open(tmp_path).num_tokens == 18
    write_tokens(tmp_path / "trainData.bin", range(9))
    with pytest.raises(ts.DataError, match="training and held-out"):
        ts.open(tmp_path)


def test_wide_ids_of_a_tiny_vocabulary_are_noticed(tmp_path):
    write_tokens(tmp_path / "dna.bin", np.arange(999) % 5, "uint32")
    with pytest.warns(UserWarning, match='dtype="uint32"'):
        ts.open(tmp_path / "dna.bin")


def test_a_mix_warns_of_sources_with_other_separators():
    sources = {
        str(eos): ts.from_tokens([[1, eos]], eos_id=eos).windows(2) for eos in (50256, 128001)
    }
    with pytest.warns(UserWarning, match="Is the tokenizer the same"):
        ts.Mix(sources)


def test_verify_checks_the_hashes_of_plain_mds_shards(tmp_path, capsys):
    write_mds(tmp_path, [[np.arange(50, dtype="u2")]])
    index, shard = json.loads((tmp_path / "index.json").read_text()), tmp_path / "shard.00000.mds"
    index["shards"][0]["raw_data"]["hashes"] = {
        "sha1": hashlib.sha1(shard.read_bytes()).hexdigest()
    }
    (tmp_path / "index.json").write_text(json.dumps(index))
    assert main(["verify", str(tmp_path)]) == 0 and "sizes, checksums" in capsys.readouterr().out
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    assert main(["verify", str(tmp_path)]) == 1 and "checksum is not" in capsys.readouterr().err
