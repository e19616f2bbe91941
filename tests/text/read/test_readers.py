"""Files as people really save them give the clean file's documents, or an error with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchshards as ts
from torchshards.storage.codecs import zstd
from torchshards.text.prepare import plan
from torchshards.text.read import decoding
from torchshards.text.read.options import MAX_DOCUMENT_BYTES

from support import documents_of, sample_texts, texts_of

TEXTS = ["First, café.", 'Second "one"; with\ttabs', "Third \u2028 \u2029 \x85 \x0c kept 🙂"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
COMPRESSORS = {
    "gz": gzip.compress,
    "zst": zstd().compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.fixture
def prepare(tmp_path):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ts.prepare(tmp_path / name, tmp_path / "out", **{"tokenizer": "bytes"} | options)

    return run


def as_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows(rows)
    return buffer.getvalue()


CLEAN = {
    "jsonl": ("a.jsonl", JSONL, {}),
    "jsonl named json": ("a.json", JSONL, {}),
    "jsonl with no name": ("data", JSONL, {}),
    "array": (
        "a.json",
        json.dumps([{"Text": text} for text in TEXTS], indent=2, ensure_ascii=False) + "\n",
        {},
    ),
    "array of strings": ("a.JSON", json.dumps(TEXTS) + "\n", {}),
    "indented objects": (
        "a.json",
        "".join(json.dumps({"text": text}, indent=1) + "\n" for text in TEXTS),
        {},
    ),
    "lines": ("a.txt", "\n".join(TEXTS) + "\n", {"split": "line"}),
    "paragraphs": ("a.txt", "\n \n\n".join(TEXTS) + "\n", {"split": "paragraph"}),
    "marker": ("a.txt", "\n<|endoftext|>\n".join([*TEXTS, ""]), {"marker": "<|endoftext|>"}),
    "csv": ("a.csv", as_csv([("id", "text"), *enumerate(TEXTS)]), {}),
    "tsv": ("a.tsv", as_csv([("text", "id"), *((text, 1) for text in TEXTS)], delimiter="\t"), {}),
    "titled csv": (
        "a.csv",
        "sep=;\nMy export, 2024\n;\n"
        + as_csv([("Id", " TEXT "), *enumerate(TEXTS), ("", "")], delimiter=";"),
        {},
    ),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "bom under gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32-be": lambda text: ("\ufeff" + text).encode("utf-32-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n{text}\n \n".encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("kind", CLEAN)
def test_every_format_however_it_was_saved(prepare, kind, saved_as):
    name, content, options = CLEAN[kind]
    corpus = prepare(name, SAVED_AS[saved_as](content), **options)
    assert texts_of(corpus) == TEXTS
    assert not any(corpus.summary.values())


@pytest.mark.parametrize(
    ("saved_as", "stated"),
    [("utf-16-le", "utf-16"), ("utf-16-be", "UTF-16BE"), ("utf-32-le", "utf-32")],
)
@pytest.mark.parametrize("kind", CLEAN)
def test_wide_text_without_a_mark_is_read_in_the_stated_encoding(prepare, kind, saved_as, stated):
    name, content, options = CLEAN[kind]
    assert texts_of(prepare(name, content.encode(saved_as), encoding=stated, **options)) == TEXTS


@pytest.mark.parametrize(
    ("text", "encoding"), [("Latin text", "utf-32-le"), ("это не латинский текст", "utf-16-le")]
)
def test_wide_text_that_is_not_recognised_asks_for_its_encoding(prepare, text, encoding):
    with pytest.raises(ts.DataError, match="without a byte order mark, pass encoding="):
        prepare("a.txt", text.encode(encoding), on_error="skip")
    assert texts_of(prepare("a.txt", text.encode(encoding), encoding=encoding)) == [text]


def test_a_large_utf16_file_without_a_mark_is_not_divided_as_if_it_were_utf8(prepare, monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_TASK", 1)
    lines = [f"line {number}" for number in range(20)]
    content = "\n".join(lines).encode("utf-16-le")
    assert texts_of(prepare("a.txt", content, split="line", shard_size=4)) == lines


@pytest.mark.parametrize("stated", ["cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("saved_as", ["bom", "utf-16", "utf-16-be", "utf-32", "utf-32-be"])
def test_a_byte_order_mark_overrides_the_stated_encoding(prepare, saved_as, stated):
    assert texts_of(prepare("a.jsonl", SAVED_AS[saved_as](JSONL), encoding=stated)) == TEXTS


@pytest.mark.parametrize(
    ("text", "encoding"), [("a\x80é", "latin-1"), ("a─é", "cp437"), ("é", "cp1252")]
)
def test_an_encodings_name_means_what_it_does_in_python(prepare, text, encoding):
    assert texts_of(prepare("a.txt", text.encode(encoding), encoding=encoding)) == [text]


@pytest.mark.parametrize("saved_as", ["clean", "utf-16", "cr", "no final newline"])
def test_a_text_file_is_one_document_by_default(prepare, saved_as):
    assert texts_of(prepare("a.txt", SAVED_AS[saved_as]("  one\n\ntwo\n"))) == ["  one\n\ntwo"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "array", "lines", "paragraphs", "marker", "csv"])
@settings(max_examples=12)
@given(st.integers(200, 260))
def test_where_buffers_end_changes_nothing(prepare, monkeypatch, kind, buffer_bytes):
    monkeypatch.setattr(decoding, "BUFFER_BYTES", buffer_bytes)
    name, content, options = CLEAN[kind]
    data = (
        ((content + "\n") * 9)
        .replace("\n", "\r\n")
        .encode("utf-16" if buffer_bytes % 2 else "utf-8")
    )
    assert texts_of(prepare(name, data, force=True, **options)) == TEXTS * 9


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_joined_compressed_streams_give_the_documents_of_both(prepare, suffix):
    member = COMPRESSORS[suffix](JSONL.encode("utf-8-sig"))
    assert texts_of(prepare(f"a.jsonl.{suffix}", member + member)) == TEXTS * 2


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_cut_or_damaged_compressed_file_is_never_a_shorter_corpus(prepare, suffix):
    member = COMPRESSORS[suffix](JSONL.encode())
    cut = [(member * 2)[:size] for size in [*range(0, 2 * len(member), 7), 2 * len(member) - 1]]
    for data in [*cut, member + b"?" + member[1:]]:
        if data != member:
            with pytest.raises(ts.DataError, match=rf"a\.jsonl\.{suffix}"):
                prepare(f"a.jsonl.{suffix}", data, on_error="skip")


def test_special_tokens_in_text_stay_text(prepare, gpt2):
    corpus = prepare("a.jsonl", '{"text": "a<|endoftext|>b"}', tokenizer=gpt2)
    assert documents_of(corpus) == [[64, 27, 91, 437, 1659, 5239, 91, 29, 65, 50256]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", rb'{"text":"a\udbc0b"}'),
        ("a.jsonl", b'{"text":"a\xffb"}'),
        ("a.json", b'["a\xe9b"]'),
        ("a.txt", b"a\xc3b"),
        ("a.txt", "a\udbc0b".encode("utf-16", "surrogatepass")),
        ("a.csv", b"text\na\xffb"),
    ],
)
def test_invalid_unicode_is_replaced_counted_and_warned_of(prepare, gpt2, name, content):
    with pytest.warns(UserWarning, match="cp1252"):
        corpus = prepare(name, content, tokenizer=gpt2)
    assert documents_of(corpus) == [[64, 4210, 65, 50256]] and corpus.summary["repaired"] == 1


def test_a_windows_encoding_can_be_named(prepare):
    assert texts_of(prepare("a.csv", "text\ncafé €\n".encode("cp1252"), encoding="cp1252")) == [
        "café €"
    ]


def test_empty_texts_are_counted_and_other_fields_are_ignored(prepare):
    lines = [
        '{"text": "", "n": 1}',
        '{"text": null, "n": "x"}',
        '{"n": [NaN], "text": "kept"}',
        '{"text": " \\n"}',
    ]
    corpus = prepare("a.jsonl", "\n".join([*lines, '{"text": "too", "n": %s}' % ("9" * 5000)]))
    assert texts_of(corpus) == ["kept", "too"] and corpus.summary["skipped_empty"] == 3


@pytest.mark.parametrize(
    "bad",
    [
        '{"text": "cut',
        "words",
        '{"text": 5}',
        '{"text": {"a": 1}}',
        '{"other": "x"}',
        '{"text": ["a"]}',
        "[" * 10**5,
    ],
)
def test_a_malformed_line_is_named_or_skipped(prepare, bad):
    content = f"{JSONL}\n{bad}\n{JSONL}"
    with pytest.raises(ts.DataError, match=r"a\.jsonl, line 5: .*--on-error skip"):
        prepare("a.jsonl", content)
    corpus = prepare("a.jsonl", content, on_error="skip")
    assert texts_of(corpus) == TEXTS * 2 and corpus.summary["skipped_malformed"] == 1


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\n{"id": 1, "body": "x"}'),
        ("a.json", '[\n{"id": 1, "body": "x"}]'),
        ("a.csv", "id,body\n1,x\n2,text\n3,y"),
    ],
)
def test_a_mistyped_field_lists_the_fields_found(prepare, name, content, on_error):
    with pytest.raises(ts.DataError, match=r"no field 'text' \(found: 'id', 'body'\)"):
        prepare(name, content, on_error=on_error)


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.txt", "text")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text": "a"}, {"text": "b"', "line 1: is not valid JSON"),
        ("a.json", '[{"text": "a"},\n', "line 2: is not valid JSON"),
        ("a.csv", "text,id\na,1\nb, unquoted,2", "line 3: has 3 cells"),
        ("a.csv", 'text,id\n"never closed,1\nb,2\n', "line 2: a quote opens"),
        ("a.csv", ",type,body\n0,text,a\n1,image,b\n", "found: '', 'type', 'body'"),
        ("a.csv", "content\nfirst\nText\nlast\n", "found: 'content'"),
        ("a.tsv", 'id\ttext\n1\t"Run\n2\tit was 5"\n', "--no-quoting"),
        ("data", "id,text\n1,a\n", "looks like a table"),
        ("a.txt.gz", "<html>Not found</html>", "error page"),
        ("a.xlsx", zipped(), "ZIP archive"),
        ("a.bin", b"\1\0\0\0\2\0\0\0", "not text"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("a.parquet", b"PAR1\x15 cut short", "cut short"),
        ("a.jsonl", "", "no documents"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(prepare, name, content, message):
    with pytest.raises(ts.DataError, match=message):
        prepare(name, content)


def test_a_csv_row_that_ends_early_is_warned_of(prepare):
    with pytest.warns(UserWarning, match="line 2: has 2 cells .* needs quotes"):
        prepare("a.csv", "id,text,score\n1,an unquoted\nline break,0.5\n")


def test_csv_cells_keep_their_line_breaks(prepare):
    assert texts_of(prepare("a.csv", 'text\r\n"one\r\n\r\ntwo"\r\n')) == ["one\n\ntwo"]


@pytest.mark.parametrize(
    ("name", "start"), [("a.txt", b""), ("a.jsonl", b'{"text": "'), ("a.json", b'["')]
)
def test_a_document_over_the_limit_is_refused_before_it_is_read_in_full(prepare, name, start):
    # The cut tail would give another error, if reading got that far.
    endless = gzip.compress(start) + gzip.compress(b"x" * MAX_DOCUMENT_BYTES, 1) * 4
    with pytest.raises(ts.DataError, match="over the limit of 64 MiB"):
        prepare(name + ".gz", endless[:-9])


def write_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=300)


WRITERS = {
    "a.parquet": lambda table, path: pa.parquet.write_table(table, path, row_group_size=300),
    "a.feather": lambda table, path: pa.feather.write_feather(table, path, chunksize=300),
    "a.arrow": write_stream,
}


@pytest.mark.parametrize("name", WRITERS)
def test_tables_of_text_and_of_ids(tmp_path, name):
    texts, ids = sample_texts(700), [[n, 70000, 0][: 1 + n % 3] for n in range(700)]
    columns = {
        "text": [*texts, None],
        "large": pa.array([*texts, ""], pa.large_string()),
        "coded": pa.array([*texts, None]).dictionary_encode(),
        "ids": pa.array([*ids, None], pa.list_(pa.int32())),
    }
    WRITERS[name](pa.table(columns), tmp_path / name)
    for column in ("text", "large", "coded"):
        corpus = ts.prepare(tmp_path / name, tmp_path / "out", "bytes", text_field=column)
        assert texts_of(corpus) == texts and corpus.summary["skipped_empty"] == 1
    assert (
        documents_of(ts.prepare(tmp_path / name, tmp_path / "out", None, text_field="ids")) == ids
    )
    with pytest.raises(ts.DataError, match="found: 'text', 'large', 'coded', 'ids'"):
        ts.prepare(tmp_path / name, tmp_path / "out", "bytes", text_field="body")


def test_quotes_can_be_plain_text_and_spaces_can_follow_delimiters(prepare):
    assert texts_of(prepare("a.tsv", 'id\ttext\n1\t"Run," he said\n', quoting=False)) == [
        '"Run," he said'
    ]
    assert texts_of(prepare("a.csv", 'id, text\n1, "a, b"\n')) == ["a, b"]


@pytest.mark.parametrize("content", ['["a"]', '[ {"text": "a"} ]', '{\n "text": "a"\n}'])
def test_json_with_no_name_is_not_taken_for_text(prepare, content):
    assert texts_of(prepare("data", content)) == ["a"]


def test_an_arrow_stream_cut_between_batches_is_refused(prepare, tmp_path):
    write_stream(pa.table({"text": ["abcd"] * 600}), tmp_path / "a.arrow")
    with pytest.raises(ts.DataError, match="cut short"):
        prepare("a.arrow", (tmp_path / "a.arrow").read_bytes()[:-8])
