"""Kept fields and origins. Each text names its own record, so any slip in a join shows."""

import csv
import gzip
import json
import tarfile

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import torchshards as ts
from torchshards.cli import main
from torchshards.text.prepare import plan
from torchshards.text.prepare.folder import Folder

from support import DATA, no_warnings_shown, snapshot, texts_of

KEEP = ["url", "meta.score"]


def records_of(numbers, words=3):
    """Every seventh has no text, and every fifth no score."""
    return [
        {
            "text": f"{n} {'word ' * (words + n % 9)}" if n % 7 else "",
            "url": f"https://example.org/{n}",
            "meta": {"score": n / 4} if n % 5 else None,
        }
        for n in numbers
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def check(corpus, numbers=None, record_of=lambda n: n + 1):
    """Gives each document's input file."""
    found = [int(text.split()[0]) for text in texts_of(corpus)]
    assert numbers is None or found == [n for n in numbers if n % 7]
    assert corpus.column("url").to_pylist() == [f"https://example.org/{n}" for n in found]
    assert corpus.column("meta.score").to_pylist() == [n / 4 if n % 5 else None for n in found]
    assert corpus.column("input_record").to_pylist() == list(map(record_of, found))
    return corpus.column("input_file").to_pylist()


def saved_as(kind, folder, records):
    path, table = folder / f"a.{kind}", pa.Table.from_pylist(records)
    if kind == "jsonl":
        return write_lines(path, records)
    if kind == "jsonl.gz":
        path.write_bytes(gzip.compress(write_lines(folder / "b", records).read_bytes()))
    elif kind == "json":
        path.write_text(json.dumps(records))
    elif kind == "parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=17)
    elif kind == "arrow":
        pyarrow.feather.write_feather(table, path, chunksize=17)
    else:
        return {"iterator": iter(records), "table": table, "frame": pd.DataFrame(records)}[kind]
    return path


@pytest.mark.parametrize(
    "kind", ["jsonl", "jsonl.gz", "json", "parquet", "arrow", "iterator", "table", "frame"]
)
def test_fields_stay_with_their_documents(tmp_path, kind):
    given = saved_as(kind, tmp_path, records_of(range(300)))
    options = {
        "keep": KEEP,
        "shard_size": 900,
        "min_tokens": 25,
        "filter": lambda text: "3" not in text,
    }
    corpus = ts.prepare(given, tmp_path / "out", "bytes", **options)
    files = check(corpus)
    assert 50 < corpus.num_documents < 200 and len(corpus.files) > 5
    assert len(set(files)) == 1 and (files[0] == str(given) or files[0].startswith("the "))
    check(corpus.split(0.5)[1].select([3, 0, 0, 20]))
    assert main(["verify", str(tmp_path / "out")]) == 0


@pytest.mark.slow
def test_a_hugging_face_dataset(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_list(records_of(range(1, 50)))
    check(ts.prepare(dataset, tmp_path / "a", "bytes", keep=KEEP), range(1, 50), lambda n: n)
    with pytest.raises(ts.DataError, match=r"no record has the field 'ulr' \(found: text, url"):
        ts.prepare(dataset, tmp_path / "b", "bytes", keep="ulr")


def test_csv_cells_stay_text_and_an_empty_one_is_null(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["Zip", "text"], ["007", "two\nlines"], ["", "b"], ["é", "c"]])
    corpus = ts.prepare(tmp_path / "a.csv", tmp_path / "out", "bytes", keep="zip")
    assert corpus.column("zip").to_pylist() == ["007", None, "é"]
    assert corpus.column("input_record").to_pylist() == [2, 4, 5]


def test_lines_count_through_a_file_that_several_tasks_read(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_TASK", 1)
    path = write_lines(tmp_path / "a.jsonl", records_of(range(900)))
    lines = path.read_text().splitlines()
    lines[7], lines[700] = "", "not JSON"
    path.write_bytes("\r\n".join(lines).encode())
    for _ in range(2):  # The second call reuses the tasks.
        corpus = ts.prepare(
            path, tmp_path / "out", "bytes", keep=KEEP, shard_size=700, on_error="skip"
        )
        check(corpus, range(900))
    assert len(json.loads((tmp_path / "out/manifest.json").read_text())["tasks"]) > 5


def test_origins_are_stored_without_being_asked_for(tmp_path, http):
    (tmp_path / "b.txt").write_text("one\n\ntwo\nand\n\nthree")
    with tarfile.open(http.root / "a.tar", "w") as archive:
        archive.add(tmp_path / "b.txt", "inner/b.txt")
    inputs = [tmp_path / "b.txt", f"{http.url}/a.tar?signature=secret"]
    corpus = ts.prepare(inputs, tmp_path / "out", "bytes", split="paragraph")
    files = [str(tmp_path / "b.txt")] * 3 + [f"{http.url}/a.tar/inner/b.txt"] * 3
    assert corpus.column("input_file").to_pylist() == files
    assert corpus.column("input_record").to_pylist() == [1, 3, 6] * 2


def test_appends_may_keep_other_fields_of_other_types(tmp_path):
    calls = [
        ([{"text": "a", "n": 1, "id": 5, "meta": {"x": 1}}], ["n", "id", "meta"]),
        ([{"text": "b"}], []),
        (
            [{"text": "c", "n": 0.5, "id": "x", "meta": {"y": "z"}}, {"text": "d", "id": [2**70]}],
            ["n", "id", "meta"],
        ),
    ]
    for records, keep in calls:
        corpus = ts.prepare(iter(records), tmp_path, "bytes", keep=keep, append=True)
    assert corpus.column("n").to_pylist() == [1, None, 0.5, None]
    assert corpus.column("id").to_pylist() == ["5", None, "x", f"[{2**70}]"]
    assert corpus.column("meta.y").to_pylist() == [None, None, "z", None]
    assert corpus.head(1).column("meta.y").to_pylist() == [None]
    assert len(corpus.select([]).column("n")) == 0


def test_an_append_that_passes_over_repeats_keeps_the_rest_aligned(tmp_path):
    records = records_of(range(60))
    first = write_lines(tmp_path / "a.jsonl", records[:30])
    ts.prepare(first, tmp_path / "out", "bytes", keep=KEEP)
    grown = write_lines(first, records)
    with no_warnings_shown():
        corpus = ts.prepare(grown, tmp_path / "out", "bytes", keep=KEEP, append=True, filter=bool)
    check(corpus, range(60))


def test_a_crash_changes_no_byte(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "a.jsonl", records_of(range(200)))
    options = {"tokenizer": "bytes", "keep": KEEP, "shard_size": 900}
    ts.prepare(path, tmp_path / "whole", **options)
    save = Folder.save_progress

    def save_and_crash(folder, progress):
        save(folder, progress)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(Folder, "save_progress", save_and_crash)
        for _ in range(4):
            with pytest.raises(KeyboardInterrupt):
                ts.prepare(path, tmp_path / "crashed", **options)
    check(ts.prepare(path, tmp_path / "crashed", **options), range(200))
    assert snapshot(tmp_path / "crashed", hidden=False) == snapshot(
        tmp_path / "whole", hidden=False
    )


def test_a_mistyped_name_is_an_error_that_lists_the_fields(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", records_of(range(1, 9)))
    with pytest.raises(
        ts.DataError, match=r"no record has the field 'score' \(found: .*meta.score"
    ):
        ts.prepare(path, tmp_path / "out", "bytes", keep=["url", "score"])
    with pytest.raises(
        ts.DataError, match=r"no record has the field 'meta.scroe' \(found: .*meta.score"
    ):
        ts.prepare(path, tmp_path / "out", "bytes", keep=["meta.scroe"])
    corpus = ts.prepare(path, tmp_path / "out", "bytes", keep=KEEP)
    with pytest.raises(ts.DataError, match=r"no column 'score' \(found: url, meta.score, input_f"):
        corpus.column("score")
    with pytest.raises(ts.DataError, match=r"no column 'url' \(found: none\)"):
        ts.open(DATA / "frozen/corpus-v1").column("url")
    with pytest.raises(TypeError, match="unknown option 'keep'"):
        ts.stream(path, "bytes", 8, keep=KEEP)


def test_metadata_is_read_only_when_it_is_asked_for_and_is_then_checked(tmp_path):
    ts.prepare(iter(records_of(range(9))), tmp_path, "bytes", keep=KEEP)
    (path,) = tmp_path.glob("*.metadata.arrow")
    assert pyarrow.feather.read_table(path).column_names == KEEP
    path.write_bytes(path.read_bytes()[:-1])
    corpus = ts.open(tmp_path)
    assert len(texts_of(corpus)) == len(corpus.column("input_record")) == 7
    with pytest.raises(ts.DataError, match=f"{path.name}: its checksum"):
        corpus.column("url")


def test_a_stored_corpus_with_metadata_and_masks_opens():
    corpus = ts.open(DATA / "frozen/corpus-v2")
    assert corpus.column("meta.score").to_pylist() == [0.5, None]
    assert corpus.column("input_file").to_pylist() == ["the generator"] * 2
    assert corpus.column("input_record").to_pylist() == [1, 3]
    (batch,) = ts.Loader(corpus.packed(12), 1, fields=["labels"])
    assert batch["labels"].tolist() == [
        [-100, -100, 99, 100, 256, -100, -100, -100, 104, 256, -100, -100]
    ]


@pytest.mark.parametrize("shard_size", [4, 1000])
def test_one_odd_value_leaves_the_fields_beside_it_alone(tmp_path, shard_size):
    metas = [{"score": n / 2, "in": {"year": 2000 + n}} for n in range(8)]
    metas[2]["in"]["year"], metas[5] = "unknown", "none"
    records = ({"text": "a", "meta": meta} for meta in metas)
    corpus = ts.prepare(records, tmp_path, "bytes", keep="meta", shard_size=shard_size)
    assert corpus.column("meta.score").to_pylist() == [0, 0.5, 1, 1.5, 2, None, 3, 3.5]
    assert corpus.head(3).column("meta.in.year").to_pylist() == ["2000", "2001", "unknown"]
    with pytest.raises(ts.DataError, match=r"no column 'meta\.scor'"):
        corpus.column("meta.scor")


def test_the_columns_of_a_table_keep_their_types(tmp_path):
    columns = {
        "score": pa.array([0.7, None], pa.float32()),
        "hash": pa.array([2**64 - 1, 1], pa.uint64()),
        "meta": pa.array([{"p": 0.7}, None], pa.struct({"p": pa.float32()})),
    }
    coded = pa.array(["en", "fr"]).dictionary_encode()
    table = pa.table({"text": ["a", "b"], "language": coded, **columns})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    corpus = ts.prepare(tmp_path / "a.parquet", tmp_path / "out", "bytes", keep=table.column_names)
    assert {name: corpus.column(name) for name in columns} == columns
    assert corpus.select([1, 0]).column("language").to_pylist() == ["fr", "en"]
