"""Loss masks and metadata that other tools wrote, read in place."""

import csv
import gzip
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

import torchshards as ts
from torchshards.cli import main

from support import no_warnings_shown, plain, write_tokens
from support.foreign import FIXTURES, expected_of, write_samples

RANDOM = np.random.default_rng(0)
DOCUMENTS = [[*RANDOM.integers(1, 50_000, n).tolist(), 0] for n in RANDOM.integers(1, 150, 30)]
MASKS = [(RANDOM.random(len(document)) < 0.6).tolist() for document in DOCUMENTS]
LABELS = [np.where(mask, ids, -100).tolist() for ids, mask in zip(DOCUMENTS, MASKS, strict=True)]
IDS, FLAGS = np.concatenate(DOCUMENTS), np.concatenate(MASKS)


def labels_of(corpus):
    with no_warnings_shown():
        rows = corpus.windows(len(IDS) // 7, across_files=True)
    (batch,) = ts.Loader(rows, 7, shuffle=False, fields=["labels"])
    return batch["labels"].ravel().tolist()


def check_labels(corpus, flags=FLAGS):
    assert labels_of(corpus) == np.where(flags, IDS, -100)[: len(IDS) // 7 * 7].tolist()


def write_olmo(folder, dtype="uint16"):
    for part, (ids, flags) in enumerate(
        zip(np.array_split(IDS, 2), np.array_split(FLAGS, 2), strict=True)
    ):
        write_tokens(folder / f"token_ids_part_{part:04}.npy", ids, dtype)
        flags.tofile(folder / f"labels_mask_part_{part:04}.npy")
    return folder


def write_arrow(path, **columns):
    table = pa.table({"input_ids": DOCUMENTS, **columns})
    pyarrow.feather.write_feather(table, path, compression="uncompressed", chunksize=7)
    return path


@pytest.mark.parametrize("opened", ["", "token_ids_*.npy", "*.npy"])
def test_olmos_masks_are_applied(tmp_path, opened):
    check_labels(pickle.loads(pickle.dumps(ts.open(write_olmo(tmp_path) / opened))))


def test_masks_that_numpy_saved_and_datatroves_are_applied(tmp_path):
    np.save(tmp_path / "input_ids.npy", IDS)
    np.save(tmp_path / "label_mask.npy", FLAGS)
    write_tokens(tmp_path / "a.ds", IDS)
    FLAGS.tofile(tmp_path / "a.ds.loss")
    check_labels(ts.open(tmp_path / "input_ids.npy"))
    check_labels(ts.open(tmp_path / "a.ds"))


def test_masks_are_read_from_object_storage(http):
    write_olmo(http.root)
    write_arrow(http.root / "a.arrow", labels=LABELS, n=range(30))
    check_labels(ts.open(f"{http.url}/token_ids_*.npy"))
    check_labels(remote := ts.open(f"{http.url}/a.arrow"))
    assert remote.column("n").to_pylist() == list(range(30))


@pytest.mark.parametrize(
    ("name", "values", "item"),
    [
        ("labels", LABELS, "int64"),
        ("labels", LABELS, "int32"),
        ("assistant_masks", MASKS, "bool"),
        *(
            ("completion_mask", [list(map(int, m)) for m in MASKS], t)
            for t in ("int8", "uint16", "int64")
        ),
    ],
)
def test_arrow_columns_of_every_type_are_applied(tmp_path, name, values, item):
    column = pa.array(values, pa.list_(pa.type_for_alias(item)))
    check_labels(ts.open(write_arrow(tmp_path / "a.arrow", **{name: column})))


def test_several_columns_all_apply_unless_one_is_chosen(tmp_path):
    even = [[token % 2 == 0 for token in document] for document in DOCUMENTS]
    path = write_arrow(tmp_path / "a.arrow", assistant_masks=MASKS, completion_mask=even, mine=even)
    check_labels(ts.open(path), FLAGS & (IDS % 2 == 0))
    check_labels(ts.open(path, loss_mask="mine"), IDS % 2 == 0)
    check_labels(ts.open(path, loss_mask=False), True)
    with pytest.raises(ts.DataError, match="has no loss mask 'mien'"):
        ts.open(path, loss_mask="mien")


def test_labels_for_another_task_are_no_mask(tmp_path):
    check_labels(ts.open(write_arrow(tmp_path / "a.arrow", labels=[[1, 2]] * 30)), True)


@pytest.mark.parametrize(
    ("columns", "fault"),
    [
        ({"completion_mask": [MASKS[1], MASKS[0], *MASKS[2:]]}, "rows of other lengths"),
        ({"labels": [[*labels[1:], -100] for labels in LABELS]}, "neither -100 nor the token"),
        ({"loss_mask": [[2] * len(mask) for mask in MASKS]}, "other than 0 and 1"),
        ({"loss_mask": [*MASKS[:9], None, *MASKS[10:]]}, "holds nulls"),
    ],
)
def test_a_column_that_does_not_fit_is_refused_and_its_way_out_works(tmp_path, columns, fault):
    path = write_arrow(tmp_path / "a.arrow", **columns)
    with pytest.raises(ts.DataError, match=f"a.arrow: .*{fault}.*loss_mask=False"):
        ts.open(path)
    check_labels(ts.open(path, loss_mask=False), True)


def test_a_mask_file_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(ts.DataError, match='pass dtype="uint32"'):
        ts.open(write_olmo(tmp_path, "uint32"))
    check_labels(ts.open(tmp_path, dtype="uint32"))
    mask = write_olmo(tmp_path) / "labels_mask_part_0001.npy"
    size = mask.stat().st_size
    for content, fault in ((bytes(size - 1), "needs one for each"), (b"\2" * size, "other than 0")):
        mask.write_bytes(content)
        with pytest.raises(ts.DataError, match=f"{mask.name}: .*{fault}"):
            ts.open(tmp_path)
    mask.unlink()
    with pytest.warns(UserWarning, match="token_ids_part_0001.npy: has no loss mask"):
        ts.open(tmp_path)


def test_masks_in_memory_must_fit_and_empty_ones_are_counted():
    for masks, message in (
        ([[1]], "1 loss masks for 2"),
        ([[1], [1]], "document 0: .* 1 values for 2"),
    ):
        with pytest.raises(ts.DataError, match=message):
            ts.from_tokens([[5, 6], [7]], loss_masks=masks)
    with pytest.warns(UserWarning, match="1 of the documents have nothing to train on"):
        corpus = ts.from_tokens([[5, 6], [7]], loss_masks=[None, [0]])
    assert corpus.summary == {"nothing_to_train_on": 1}


def test_a_run_that_was_saved_without_masks_keeps_its_rows(tmp_path):
    def loader(**options):
        return ts.Loader(ts.open(tmp_path, eos_id=0, **options).packed(64), 2)

    write_olmo(tmp_path)
    next(iter(first := loader(loss_mask=False)))
    state, expected = first.state_dict(), plain(next(iter(first)))
    with pytest.warns(UserWarning, match="its loss masks are applied.*loss_mask=False"):
        (masked := loader()).load_state_dict(state)
    with no_warnings_shown():
        (unmasked := loader(loss_mask=False)).load_state_dict(masked.state_dict())
    found = plain(next(iter(masked)))
    assert found["input_ids"] == expected["input_ids"] and found["targets"] != expected["targets"]
    assert plain(next(iter(unmasked))) == expected
    for path in tmp_path.glob("labels_mask*"):
        path.rename(path.with_name(f".{path.name}"))
    with pytest.warns(UserWarning, match="had loss masks in the saved run, and has none now"):
        loader().load_state_dict(masked.state_dict())


@pytest.mark.slow
def test_a_dataset_that_hugging_face_saved_has_its_masks_and_columns(tmp_path):
    import datasets

    meta = [{"score": n / 2} if n % 4 else None for n in range(30)]
    columns = {
        "input_ids": DOCUMENTS,
        "labels": LABELS,
        "url": list(map(str, range(30))),
        "meta": meta,
    }
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path, num_shards=3)
    check_labels(corpus := ts.open(tmp_path))
    assert corpus.select([29, 4, 3, 3]).column("meta.score").to_pylist() == [14.5, None, 1.5, 1.5]
    assert isinstance(urls := corpus.column("url"), pa.Array) and urls.to_pylist() == columns["url"]
    with pytest.raises(ts.DataError, match=r"no column 'ulr' \(found: url, meta\)"):
        corpus.column("ulr")
    with pytest.raises(ts.DataError, match="own index of documents, which is not in use"):
        ts.open(tmp_path, eos_id=0, use_index=False).column("url")


def test_dolmas_index_has_columns():
    folder = FIXTURES / "dolma_uint16" / expected_of("dolma_uint16")["open"]
    corpus, rows = ts.open(folder), []
    for path in corpus.files:
        with gzip.open(path.with_suffix(".csv.gz"), "rt", newline="") as file:
            rows += [[row[2], row[3], int(row[4])] for row in csv.reader(file)]
    columns = [corpus.column(name).to_pylist() for name in ("id", "src", "loc")]
    assert list(map(list, zip(*columns, strict=True))) == rows


def test_mds_columns_are_read_but_no_pickle(tmp_path):
    def sample(n):
        parts = [json.dumps({"score": n}).encode(), b"no pickle", bytes(8), f"é{n}".encode()]
        sizes = np.array(list(map(len, parts)), "<u4").tobytes()
        return sizes + np.int64(-n).tobytes() + b"".join(parts)

    size = write_samples(tmp_path / "shard.00000.mds", [sample(n) for n in range(3)], b"{}")
    shard = {
        "format": "mds",
        "samples": 3,
        "raw_data": {"basename": "shard.00000.mds", "bytes": size},
    }
    shard["column_names"] = ["id", "meta", "object", "tokens", "url"]
    shard["column_encodings"] = ["int", "json", "pkl", "bytes", "str"]
    shard["column_sizes"] = [8, None, None, None, None]
    (tmp_path / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))
    corpus = ts.open(tmp_path, dtype="int64")
    found = [corpus.column(name).to_pylist() for name in ("id", "meta.score", "url")]
    assert found == [[0, -1, -2], [0, 1, 2], ["é0", "é1", "é2"]]
    with pytest.raises(ts.DataError, match=r"no column 'object' \(found: id, meta, url\)"):
        corpus.column("object")


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_mask_files_may_have_wider_numbers(tmp_path, dtype):
    np.save(tmp_path / "input_ids.npy", IDS)
    np.save(tmp_path / "loss_mask.npy", FLAGS.astype(dtype))
    write_tokens(tmp_path / "a_input_ids.bin", IDS)
    FLAGS.astype(dtype).tofile(tmp_path / "a_loss_mask.bin")
    for name in ("input_ids.npy", "a_input_ids.bin"):
        check_labels(ts.open(tmp_path / name))


@pytest.mark.parametrize("convert", [np.asfortranarray, np.float32])
def test_a_mask_that_cannot_be_read_in_place_is_warned_of(tmp_path, convert):
    np.save(tmp_path / "input_ids.npy", np.resize(IDS, (2, len(IDS)))[:, : len(IDS) // 2])
    np.save(tmp_path / "loss_mask.npy", convert(np.resize(FLAGS, (2, len(IDS) // 2))))
    with pytest.warns(UserWarning, match="loss_mask.npy: is not applied"):
        assert -100 not in labels_of(ts.open(tmp_path / "input_ids.npy"))


def test_stored_masks_with_nothing_to_train_on_are_never_silent(tmp_path, capsys):
    nothing = [[0] * len(mask) for mask in MASKS]
    write_tokens(tmp_path / "a.ds", IDS)
    np.zeros(len(IDS), bool).tofile(tmp_path / "a.ds.loss")
    for path in (tmp_path / "a.ds", write_arrow(tmp_path / "a.arrow", assistant_masks=nothing)):
        with pytest.warns(UserWarning, match="masks all .* tokens that were looked at"):
            ts.open(path)
    some = [[*mask[:-1], int(number % 3 > 0)] for number, mask in enumerate(nothing)]
    assert main(["verify", str(write_arrow(tmp_path / "b.arrow", assistant_masks=some))]) == 0
    assert "Documents with nothing to train on: 10." in capsys.readouterr().out


def test_a_mask_that_is_named_must_be_in_every_file(tmp_path):
    paths = [
        write_arrow(tmp_path / "a.arrow", my=MASKS),
        write_arrow(tmp_path / "b.arrow", m=MASKS),
    ]
    with pytest.raises(ts.DataError, match=r"b.arrow: has no loss mask 'my'.*\(lists: m\)"):
        ts.open(paths, loss_mask="my")


def test_a_nested_name_that_is_not_utf8_is_refused(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", meta=[{"score": 1}] * 30)
    path.write_bytes(path.read_bytes().replace(b"score", b"\xffcore"))
    with pytest.raises(ts.DataError, match=r"a\.arrow: 'meta' cannot be read"):
        ts.open(path).column("meta")
