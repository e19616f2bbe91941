"""Sidecars, indexes and columns that say more about the tokens beside them."""

import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import torchshards as ts

from support import DATA, documents_of, write_jsonl, write_tokens
from support.foreign import FIXTURES, check_against_fixture, write_megatron, write_samples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIDECAR = {"format": "mini-diffusion-lm-packed-tokens-v1", "dtype": "uint32", "token_count": 2}


@pytest.fixture
def wide(tmp_path):
    return write_tokens(tmp_path / "X.bin", [70000, 5], "uint32")


@pytest.mark.parametrize("name", ["X.meta.json", "X.bin.meta.json", "X.json"])
def test_a_sidecar_is_found_by_its_format(tmp_path, wide, name):
    (tmp_path / name).write_text(json.dumps(SIDECAR))
    for opened in (".", "*", "X", "X.bin", name):
        assert ts.open(tmp_path / opened).tokens().tolist() == [70000, 5], opened
    (tmp_path / name).write_text(json.dumps(SIDECAR)[:-5])
    with pytest.raises(ts.DataError, match=f"{name}: is not valid JSON"):
        ts.open(wide)


@pytest.mark.parametrize("text", ['{"dtype": "uint32"}', ""])
def test_a_sidecar_that_is_not_understood_is_warned_of(tmp_path, wide, text):
    (tmp_path / "X.meta.json").write_text(text)
    with pytest.warns(UserWarning, match=r"read as uint16, though X\.meta\.json"):
        ts.open(wide)
    assert ts.open(wide, dtype="uint32").num_tokens == 2


def test_other_json_beside_tokens_is_left_alone(tmp_path):
    write_jsonl(tmp_path / "X.json", ["the", "source"])
    (tmp_path / "X.meta.json").write_text('{"dtype": "uint16", "tokenizer": "gpt2"}')
    assert ts.open(write_tokens(tmp_path / "X.bin", [1, 2])).num_tokens == 2


def test_a_shard_takes_its_type_from_the_manifest_beside_it(tmp_path, wide):
    counts = {"token_count": 2, "document_count": 1}
    manifest = {"format": "mini-diffusion-lm-packed-manifest-v1", "dtype": "uint32", **counts}
    (tmp_path / "manifest.json").write_text(
        json.dumps(manifest | {"shards": [{"path": "X.bin", **counts}]})
    )
    assert ts.open(tmp_path / "*.bin").tokens().tolist() == [70000, 5]


def test_a_damaged_state_of_a_saved_dataset_is_not_taken_to_be_missing(tmp_path):
    state = next(shutil.copytree(FIXTURES / "hf_list_int32", tmp_path / "d").rglob("state.json"))
    state.write_text(state.read_text()[:60])
    with pytest.raises(ts.DataError, match=r"state\.json: is not valid JSON"):
        ts.open(state.parent)


def test_gpt_neoxs_merged_index_gives_a_document_a_sequence(tmp_path):
    prefix = write_megatron(tmp_path / "a", np.arange(1, 7, dtype="u2"), [2, 1, 3], table=[0])
    assert documents_of(ts.open(prefix)) == [[1, 2], [3], [4, 5, 6]]
    write_megatron(prefix, np.arange(1, 7, dtype="u2"), [2, 1, 3], table=[1])
    with pytest.raises(ts.DataError, match="document table"):
        ts.open(prefix)


@pytest.mark.parametrize("size", [0, 1 << 20])
@pytest.mark.parametrize("options", [{}, {"dtype": "uint32", "vocab_size": 2**18}])
def test_an_empty_dolma_part_is_passed_over(tmp_path, size, options):
    folder = shutil.copytree(FIXTURES / "dolma_uint32/data", tmp_path / "data")
    (folder / "part-1-00000.npy").write_bytes(bytes(size))
    (folder / "part-1-00000.csv.gz").write_bytes(gzip.compress(b""))
    for opened in (folder, sorted(folder.glob("*.npy"))):
        check_against_fixture(ts.open(opened, **options), "dolma_uint32")
    (folder / "part-1-00000.npy").write_bytes(b"\1\0\0\0" + bytes(size))  # it was interrupted
    with pytest.raises(ts.DataError, match=r"part-1-00000.*unfinished"):
        ts.open(folder, **options)


def write_arrow(folder, columns):
    table = pa.table({name: [values] for name, values in columns.items()})
    with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table)


def one_sample(folder, parts):
    sizes = np.array(list(map(len, parts)), "<u4").tobytes()
    return write_samples(folder / "shard", [sizes + b"".join(parts)])


def write_mds(folder, columns):
    parts = [
        bytes([4, len(values)]) + np.array(values, "<i4").tobytes() for values in columns.values()
    ]
    shard = {
        "format": "mds",
        "samples": 1,
        "raw_data": {"basename": "shard", "bytes": one_sample(folder, parts)},
        "column_names": list(columns),
        "column_sizes": [None, None],
        "column_encodings": ["ndarray:int32"] * 2,
    }
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))


def write_litdata(folder, columns):
    one_sample(folder, [np.array(values, "<i4").tobytes() for values in columns.values()])
    spec = json.dumps([1, {"context": json.dumps(list(columns))}])
    config = {"data_format": ["no_header_numpy:2"] * 2, "data_spec": spec}
    chunks = [{"filename": "shard", "chunk_size": 1}]
    (folder / "index.json").write_text(json.dumps({"chunks": chunks, "config": config}))


@pytest.mark.parametrize("write", [write_arrow, write_mds, write_litdata])
@pytest.mark.parametrize(
    ("name", "masking", "plain"),
    [
        ("labels", [-100, -100, 7, 8], [5, 6, 7, 8]),
        ("completion_mask", [0, 0, 1, 1], [1, 1, 1, 1]),
        ("assistant_masks", [0, 1, 1, 1], [1, 1, 1, 1]),
        ("attention_mask", [1, 1, 1, 0], [1, 1, 1, 1]),
    ],
)
def test_a_mask_that_is_not_applied_is_warned_of(tmp_path, write, name, masking, plain):
    if write is write_arrow and name != "attention_mask":  # Only masks of floats are not applied.
        masking = list(map(float, masking))
    else:
        write(tmp_path, {"input_ids": [5, 6, 7, 8], name: plain})
        assert documents_of(ts.open(tmp_path)) == [[5, 6, 7, 8]]
    write(tmp_path, {"input_ids": [5, 6, 7, 8], name: masking})
    with pytest.warns(UserWarning, match=name):
        ts.open(tmp_path)


def write_other_column(folder, tool, name, code, data):
    ids = np.array([5, 6, 7, 8], "<i4").tobytes()
    (write_mds if tool == "mds" else write_litdata)(folder, {"input_ids": [], name: []})
    size = one_sample(folder, [bytes([4, 4]) + ids if tool == "mds" else ids, data])
    index = json.loads((folder / "index.json").read_text())
    if tool == "mds":
        index["shards"][0]["column_encodings"][1] = code
        index["shards"][0]["raw_data"]["bytes"] = size
    else:
        index["config"]["data_format"][1] = code
    (folder / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("tool", "name", "code", "masking", "plain"),
    [
        ("litdata", "loss_mask", "no_header_tensor:19", b"\0\0\1\1", b"\1\1\1\1"),
        ("litdata", "loss_mask", "no_header_tensor:0", bytes(16), None),
        ("mds", "labels", "json", b"[-100, -100, 7, 8]", None),
        ("mds", "attention_mask", "bytes", b"\1\0" * 3 + b"\0\0", b"\1\0" * 4),
    ],
)
def test_a_mask_of_any_type_is_warned_of(tmp_path, tool, name, code, masking, plain):
    if plain:
        write_other_column(tmp_path, tool, name, code, plain)
        assert documents_of(ts.open(tmp_path)) == [[5, 6, 7, 8]]
    write_other_column(tmp_path, tool, name, code, masking)
    with pytest.warns(UserWarning, match=name):
        ts.open(tmp_path)


def test_a_mask_of_half_the_length_and_twice_the_width_is_refused(tmp_path):
    np.save(tmp_path / "input_ids.npy", np.arange(300, 316).reshape(4, 4))
    np.save(tmp_path / "label_mask.npy", np.ones((2, 4), "int64"))
    with pytest.raises(ts.DataError, match=r"has 8 values.* its 16 tokens"):
        ts.open(tmp_path)


def test_prepared_shards_that_are_opened_without_their_masks_are_warned_of(tmp_path):
    ts.prepare(iter([{"p": "Q", "text": "A"}]), tmp_path, "bytes", prompt_field="p")
    with pytest.warns(UserWarning, match="without the loss masks"):
        ts.open(tmp_path / "*.bin")
    assert ts.open(tmp_path / "*.bin", loss_mask=False).tokens().tolist() == [81, 65, 256]


def test_a_glob_warns_of_a_datatrove_index_whose_tokens_are_gone(tmp_path):
    for name in ("000", "001"):
        write_tokens(tmp_path / f"{name}.ds", [300, int(name)])
        write_tokens(tmp_path / f"{name}.ds.index", [2], "uint64")
    (tmp_path / "001.ds").unlink()
    with pytest.warns(UserWarning, match=r"has no 001\.ds beside it"):
        assert ts.open(tmp_path / "*").num_tokens == 2


def test_one_parts_vocabulary_is_not_the_whole_corpuss(tmp_path):
    prepared, bare = DATA / "frozen/corpus-v1", write_tokens(tmp_path / "a.bin", [300])
    assert ts.open(prepared).vocab_size == ts.open([prepared, prepared]).vocab_size == 257
    assert ts.open([prepared, bare]).vocab_size is None
