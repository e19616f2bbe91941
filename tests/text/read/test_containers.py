"""Archives are read by what they hold, and what is not text is never read as text."""

import gzip
import io
import json
import lzma
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

import torchshards as ts
from torchshards.text.prepare import plan

from support import texts_of, write_jsonl
from support.arrays import write_arrow

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PAGES = ["First page.\nIts second line.", "Café 你好", "WARC/1.0\n\nis how a record starts"]
LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n".encode()
HTML = b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head></html>\n"
S3_ERROR = b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>'


@pytest.fixture
def prepare(tmp_path):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content)
        return texts_of(ts.prepare(tmp_path / name, tmp_path / "out", "bytes", **options))

    return run


def wet(compressed=True, kind="conversion"):
    buffer = io.BytesIO()
    writer = WARCWriter(buffer, gzip=compressed)
    writer.write_record(writer.create_warcinfo_record("a.wet", {"software": "none"}))
    http = StatusAndHeaders("200 OK", [], protocol="HTTP/1.0") if kind == "response" else None
    for page in map(str.encode, PAGES):
        content = {"payload": io.BytesIO(page), "length": len(page), "http_headers": http}
        writer.write_record(writer.create_warc_record("http://a.invalid/", kind, **content))
    return buffer.getvalue()


def tar(files, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content or b"")
            member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content or b""))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.warc.wet.gz", wet()), ("a.wet", wet(False)), ("a.txt.gz", gzip.compress(wet(False)))],
    ids=["a member for each record", "plain", "one member"],
)
def test_a_wet_file_gives_a_document_for_each_record(prepare, tmp_path, name, content):
    assert prepare(name, content) == PAGES
    rows = ts.stream(tmp_path / name, "bytes", 99, rows="documents", shuffle_buffer=0)
    assert [bytes(row[:-1].tolist()).decode() for row in rows] == PAGES


def test_a_wet_file_that_is_cut_inside_a_record_or_misstates_a_length_is_refused(prepare):
    whole = wet(False)
    second = whole.index(b"WARC/1.0", whole.index(b"second line"))
    cut = [whole[:size] for size in range(second + 3, whole.index("你".encode()), 41)]
    for content in [*cut, whole.replace(b"Content-Length: 28", b"Content-Length: 20")]:
        with pytest.raises(ts.DataError, match=r"a\.wet: this WARC file is cut short or damaged"):
            prepare("a.wet", content, on_error="skip")


@pytest.mark.parametrize("kind", ["response", "metadata"])
def test_a_warc_file_without_extracted_text_is_refused(prepare, kind):
    with pytest.raises(ts.DataError, match="Use the crawl's WET files"):
        prepare("a.warc.gz", wet(kind=kind))


@pytest.mark.parametrize("layout", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_openwebtexts_archives_are_read_at_each_level(prepare, layout):
    def part(*texts):
        files = {f"{'0' * 120}-{text}.txt": text.encode() for text in texts}
        return lzma.compress(tar(files, format=layout), preset=0)

    assert prepare("urlsf_subset00-1_data.xz", part("one", "two")) == ["one", "two"]
    parts = {"openwebtext": None, "openwebtext/1_data.xz": part("b"), "0_data.xz": part("a")}
    assert prepare("urlsf_subset00.tar", tar(parts)) == ["b", "a"]


def test_an_archives_files_are_chosen_and_read_as_a_folders_are(prepare):
    files = {
        "./README.md": b"about",
        "./a.jsonl.gz": gzip.compress(b'{"text": "one"}\n{"text": "two"}'),
        "./._a.txt": b"\0\5\x16\7",
        "./b.csv": b"id,text\n1,three\n",
        "./empty.txt": b"",
    }
    assert prepare("a.tgz", gzip.compress(tar(files))) == ["one", "two", "three"]
    assert prepare("a.tar", tar({"a.txt": b"one"}) + tar({"b.txt": b"two"})) == ["one", "two"]
    with pytest.warns(UserWarning, match="1 of its files, such as 'wiki_00'"):
        assert prepare("a.tar", tar({"a.txt": b"one", "wiki_00": b"two"})) == ["one"]
    with pytest.raises(ts.DataError, match="holds no text files"):
        prepare("a.tar", tar({"wiki_00": b"two"}))
    assert prepare("a.tar", tar({"wiki_00": b"two"}), format="text") == ["two"]
    with pytest.warns(UserWarning, match="held-out"):
        prepare("a.tar", tar({"train/1.txt": b"one", "test/1.txt": b"two"}))
    with pytest.raises(ts.DataError, match=r"a\.tar/b\.jsonl, line 2: is not valid JSON"):
        prepare("a.tar", tar({"b.jsonl": b'{"text": "one"}\n{'}))


def test_a_folders_archives_are_read_unless_they_were_unpacked(tmp_path):
    def prepare(source, **options):
        return texts_of(ts.prepare(source, tmp_path / "out", "bytes", **options))

    (folder := tmp_path / "in").mkdir()
    (folder / "README.md").write_text("about")
    (folder / "books.tar.gz").write_bytes(gzip.compress(tar({"books/a.txt": b"one"})))
    (folder / "crawl.warc.wet.gz").write_bytes(wet())
    assert prepare(folder) == ["one", *PAGES]
    (folder / "crawl.warc.wet.gz").unlink()
    (folder / "books").mkdir()
    (folder / "books/a.txt").write_text("one")
    assert prepare(folder) == prepare(folder, format="text") == ["one"]
    with pytest.warns(UserWarning, match=r"a\.txt: may have been unpacked from books\.tar\.gz"):
        assert prepare(folder / "books*") == ["one", "one"]


def test_a_crawls_junk_does_not_stop_its_archive_from_being_read(prepare):
    content = tar({"a.txt": b"404 Not Found", "b.txt": b"%PDF-1.4\n", "c.txt": b"one"})
    with pytest.raises(ts.DataError, match=r"a\.tar/b\.txt, line 1: is a PDF.*--on-error skip"):
        prepare("a.tar", content)
    with pytest.warns(UserWarning, match="is a PDF"):
        assert prepare("a.tar", content, on_error="skip") == ["404 Not Found", "one"]


def test_a_cut_or_damaged_archive_is_never_a_shorter_corpus(prepare):
    whole = tar({"a.txt": b"one", "b.txt": b"x" * 700})
    damaged = [whole[:size] for size in (513, 600, 1024, 1100, 1536, 2000, 2560)]
    for content in [*damaged, whole[:1030] + b"?" + whole[1031:]]:
        with pytest.raises(ts.DataError, match="tar archive is cut short or damaged"):
            prepare("a.tar", content, on_error="skip")


@pytest.mark.parametrize("content", [wet(False), tar({"a.txt": "\n".join(PAGES).encode()})])
def test_a_large_archive_is_not_shared_out_as_if_it_were_lines(prepare, monkeypatch, content):
    monkeypatch.setattr(plan, "_SMALLEST_TASK", 1)
    lines = [line for page in PAGES for line in page.splitlines() if line]
    assert prepare("data", content, split="line", shard_size=30) == lines


def npy():
    buffer = io.BytesIO()
    np.save(buffer, np.full(5000, 0x4141, "<u2"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", npy(), {}, "NumPy array"),
        ("a.txt", pickle.dumps(["some text " * 500], 4), {}, "a pickle"),
        ("a.txt", b"%PDF-1.7\n", {}, "PDF"),
        ("a.txt.gz", gzip.compress(gzip.compress(b"text")), {}, "compressed twice"),
        ("a.txt.gz", b"404: Not Found", {}, "server's error"),
        ("a.jsonl", HTML, {"on_error": "skip"}, "HTML page"),
        ("a.jsonl", b"Entry not found", {"on_error": "skip"}, "server's error"),
        ("a.csv", S3_ERROR, {}, "server's error"),
        ("a.parquet", S3_ERROR, {}, "server's error"),
        ("a.tar", HTML, {}, "HTML page"),
        ("a.wet", S3_ERROR, {}, "server's error"),
        ("a.txt", LFS, {}, "Git LFS"),
        ("a.jsonl.zst", LFS, {"on_error": "skip"}, "Git LFS"),
        ("a", LFS, {"format": "parquet"}, "Git LFS"),
        ("a.tar", tar({"a.txt": LFS}), {}, "Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_surely_not_the_text_is_refused_by_name(prepare, name, content, options, message):
    with pytest.raises(ts.DataError, match=message):
        prepare(name, content, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [(HTML, "HTML page"), (S3_ERROR, "server's error"), (b"a" * 5000 + bytes(5000), "NUL bytes")],
    ids=["html", "xml", "hole"],
)
def test_text_that_a_failed_download_may_have_left_is_warned_of(prepare, content, message):
    with pytest.warns(UserWarning, match=message):
        assert prepare("a.txt", content) == [content.decode().strip()]


def test_markup_and_messages_that_are_meant_give_no_warning(prepare):
    assert prepare("a.html", HTML) == prepare("a.txt", HTML, format="text") == [HTML.decode()[:-1]]
    assert prepare("a.jsonl", b'{"message": "one"}', text_field="message") == ["one"]
    assert prepare("a.xsd", b'<?xml version="1.0"?><a/>') == ['<?xml version="1.0"?><a/>']
    assert prepare("a.txt", b"WARC/1.0\nis a standard") == ["WARC/1.0\nis a standard"]


def test_skipping_does_not_hide_a_file_with_no_readable_record(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["one"])
    (tmp_path / "b.jsonl").write_text("{'text': 'Python, not JSON'}\n" * 3)
    with pytest.warns(UserWarning, match=r"b\.jsonl, line 1: .*all skipped"):
        ts.prepare(tmp_path, tmp_path / "out", "bytes", on_error="skip")


def test_empty_parts_are_passed_over_but_not_a_download_that_left_nothing(tmp_path):
    for number, content in enumerate([b'{"text": "one"}', b"", b"\n"]):
        (tmp_path / f"part-{number}.json.gz").write_bytes(gzip.compress(content))
    (tmp_path / "part-3.csv").write_text("\n")
    pa.parquet.write_table(pa.table({}), tmp_path / "part-4.parquet")
    assert texts_of(ts.prepare(tmp_path, tmp_path / "out", "bytes")) == ["one"]
    (tmp_path / "part-5.json.gz").touch()
    with pytest.raises(ts.DataError, match=r"part-5\.json\.gz: .*cut short.*0 bytes"):
        ts.prepare(tmp_path, tmp_path / "out", "bytes", on_error="skip")
    assert texts_of(ts.open(tmp_path / "out")) == ["one"]


def test_joined_arrow_streams_are_not_read_as_the_first_alone(prepare):
    table, sink = pa.table({"text": ["one"]}), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(ts.DataError, match="cannot be joined"):
        prepare("a.arrow", sink.getvalue() * 2)


def test_a_categorical_column_as_polars_writes_it_is_read(prepare):
    values = pa.array(["one", "two"], pa.string_view())
    table = pa.table({"text": pa.DictionaryArray.from_arrays([1, None, 0, 1], values)})
    sink = io.BytesIO()
    pa.feather.write_feather(table, sink)
    assert prepare("a.arrow", sink.getvalue()) == ["two", "one", "two"]


NESTED = [
    {"text": "outer", "meta": {"id": 1, "page": {"text": "one"}, "text": "two"}},
    {"text": "outer", "meta": None},
    {"text": "outer", "meta": {"id": 2, "page": None, "text": "three"}},
]
NESTED_WRITERS = {
    "a.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, NESTED))),
    "a.json": lambda path: path.write_text(json.dumps(NESTED, indent=1)),
    "a.parquet": lambda path: pa.parquet.write_table(pa.Table.from_pylist(NESTED), path),
    "a.feather": lambda path: pa.feather.write_feather(pa.Table.from_pylist(NESTED), path),
}


@pytest.mark.parametrize("name", [*NESTED_WRITERS, "iterator"])
def test_a_dotted_field_leads_into_nested_records(tmp_path, name):
    def prepare(field):
        source = tmp_path / name if name in NESTED_WRITERS else iter(NESTED)
        return ts.prepare(source, tmp_path / "out", "bytes", text_field=field)

    NESTED_WRITERS.get(name, id)(tmp_path / name)
    assert texts_of(prepare("meta.text")) == ["two", "three"]
    deeper = prepare("Meta.page.text")
    assert texts_of(deeper) == ["one"] and deeper.summary["skipped_empty"] == 2
    with pytest.raises(ts.DataError, match=r"found: 'meta.id', 'meta.page', 'meta.text'"):
        prepare("meta.body")


def test_a_field_with_a_dot_in_its_name_comes_first(prepare):
    record = {"meta": {"text": "nested"}, "meta.text": "flat"}
    assert prepare("a.jsonl", json.dumps(record).encode(), text_field="meta.text") == ["flat"]
    sink = io.BytesIO()
    pa.parquet.write_table(pa.Table.from_pylist([record]), sink)
    assert prepare("a.parquet", sink.getvalue(), text_field="meta.text") == ["flat"]


def test_a_bad_line_in_a_later_part_of_a_remote_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_TASK", 1)
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n' * 20 + "{")
    with pytest.raises(ts.DataError, match="line 21:"):
        ts.prepare(f"local://{tmp_path}/a.jsonl", tmp_path / "out", "bytes", shard_size=10)


@pytest.mark.parametrize("is_coded", [False, True])
@pytest.mark.parametrize("offset", [-5, 9, 2**30])
def test_an_arrow_file_with_a_wrong_offset_is_refused(tmp_path, offset, is_coded):
    texts = pa.array(["one", "three", "seven"])
    path = write_arrow(
        tmp_path / "a.arrow", {"text": texts.dictionary_encode() if is_coded else texts}
    )
    old, new = (np.array([0, second, 8, 13], "<i4").tobytes() for second in (3, offset))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ts.DataError, match=r"a\.arrow: this arrow file is cut short or damaged"):
        list(ts.stream(path, "bytes", 4))


def test_an_arrow_file_whose_column_name_is_not_utf8_is_refused(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", {"text": ["one"], "other": [1]})
    path.write_bytes(path.read_bytes().replace(b"other", b"\xffther"))
    with pytest.raises(ts.DataError, match=r"a\.arrow: this arrow file is cut short or damaged"):
        list(ts.stream(path, "bytes", 4))


def test_a_tar_header_with_an_impossible_length_is_refused(tmp_path):
    (member := tarfile.TarInfo("a.txt")).pax_headers = {"comment": "x" * 40}
    data = member.tobuf(tarfile.PAX_FORMAT).replace(b"52 comment=" + b"x" * 30, b"9" * 38 + b" a=")
    (tmp_path / "a.tar").write_bytes(data + bytes(1024))
    with pytest.raises(ts.DataError, match=r"a\.tar: .*damaged"):
        list(ts.stream(tmp_path / "a.tar", "bytes", 4))
