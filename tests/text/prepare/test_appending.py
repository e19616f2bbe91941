"""An append that is run again adds nothing, however its inputs and its filter are known."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import threading

import pytest

import torchshards as ts

from support import DATA, documents_of, snapshot, texts_of, write_jsonl
from support.appends import append_everything
from support.servers import FlakyServer
from support.stand_ins import HubHandler

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FROZEN = DATA / "frozen"
URL = "hf://datasets/owner/name"
FIRST_COMMIT = {
    "README.md": b"first",
    "data/a.jsonl": b'{"text": "one"}\n',
    "data/b.jsonl": b'{"text": "two"}\n',
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def append(out):
    def run(inputs, **options):
        return texts_of(ts.prepare(inputs, out, "bytes", append=True, workers=1, **options))

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHSHARDS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with FlakyServer(tmp_path / "hub", HubHandler) as server:
        server.options = {"endpoint": server.url, "token": False, "skip_instance_cache": True}
        commit(server, FIRST_COMMIT)
        yield server


def commit(hub, files):
    for name, content in files.items():
        (hub.root / name).parent.mkdir(exist_ok=True)
        (hub.root / name).write_bytes(content)


@pytest.mark.parametrize("make_unpicklable", [threading.Lock, threading.local])
def test_a_filter_that_cannot_be_pickled_adds_each_input_once(append, tmp_path, make_unpicklable):
    def keeping(letter):
        held = make_unpicklable()
        return lambda text: held and letter in text

    write_jsonl(tmp_path / "b.jsonl", ["x1", "x2", "y3", "x4"])
    for _ in range(3):
        assert append(tmp_path / "*.jsonl", filter=keeping("x")) == ["x1", "x2", "x4"]
    write_jsonl(tmp_path / "a.jsonl", ["x5"])
    assert append(tmp_path / "*.jsonl", filter=keeping("x")) == ["x1", "x2", "x4", "x5"]
    with pytest.warns(UserWarning, match="b.jsonl: was added .* another filter"):
        assert append(tmp_path / "b.jsonl", filter=keeping("y"))[4:] == ["y3"]


def test_such_a_filter_never_reuses_tokens(out, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    view = memoryview(bytearray(3))  # which cannot be pickled
    for wanted in ("one", "two"):
        view[:] = wanted.encode()
        corpus = ts.prepare(source, out, "bytes", filter=lambda text: view == text.encode())
        assert texts_of(corpus) == [wanted]


@pytest.mark.parametrize("as_iterator", [False, True])
def test_a_filter_whose_state_changes_adds_nothing_twice(append, tmp_path, as_iterator):
    source, seen = write_jsonl(tmp_path / "a.jsonl", ["one", "two"]), []
    for _ in range(3):
        inputs = iter(["one", "two"]) if as_iterator else source
        assert append(inputs, filter=lambda text: not seen.append(text)) == ["one", "two"]


def test_changed_options_add_nothing_twice_without_a_warning(append, tmp_path):
    write_jsonl(tmp_path / "b.jsonl", ["1", "three"])
    append(tmp_path / "*.jsonl")
    (tmp_path / "a.jsonl").write_text('{"text": "new"}\n{broken\n')
    for options in ({"on_error": "skip"}, {"on_error": "skip", "collapse_whitespace": True}):
        assert append(tmp_path / "*.jsonl", **options) == ["1", "three", "new"]
    with pytest.warns(UserWarning, match="there twice"):
        assert append(tmp_path / "b.jsonl", min_characters=2) == ["1", "three", "new", "three"]


def test_a_file_that_has_grown_is_added_whole_with_a_warning(append, tmp_path):
    append(write_jsonl(tmp_path / "a.jsonl", ["one", "two"]))
    with pytest.warns(UserWarning, match="first 2 documents are already in"):
        found = append(write_jsonl(tmp_path / "a.jsonl", ["one", "two", "three"]))
    assert found == ["one", "two", "one", "two", "three"]
    assert append(write_jsonl(tmp_path / "a.jsonl", ["eno", "owt", "x"]))[5:] == ["eno", "owt", "x"]


def test_a_new_file_that_starts_like_the_corpus_is_kept_whole_under_the_same_filter(
    append, tmp_path
):
    append(write_jsonl(tmp_path / "a.jsonl", ["notice"]), filter=str.isalpha)
    with pytest.warns(UserWarning, match="first 1 documents are already in"):
        found = append(write_jsonl(tmp_path / "b.jsonl", ["notice", "new"]), filter=str.isalpha)
    assert found == ["notice", "notice", "new"]


@pytest.mark.parametrize("shard_size", [2, 1000])
def test_no_more_copies_are_dropped_than_the_corpus_holds(append, tmp_path, shard_size):
    source = f"local://{tmp_path}/a.jsonl"
    for texts in (["a"], ["a", "a", "a", "b"]):
        write_jsonl(tmp_path / "a.jsonl", texts)
        assert append(source, shard_size=shard_size) == texts


def test_a_damaged_list_of_inputs_does_not_make_them_look_new(append, out, tmp_path):
    append(write_jsonl(tmp_path / "a.jsonl", ["one"]))
    next(out.glob("inputs-*")).write_bytes(b"")
    with pytest.raises(ts.DataError, match=r"inputs-.*checksum"):
        append(tmp_path / "a.jsonl")


def test_an_append_does_not_replace_a_corpus_whose_manifest_is_gone(append, out):
    append(iter(["one"]))
    (out / "manifest.json").unlink()
    with pytest.raises(ts.DataError, match=r"manifest\.json is gone"):
        append(iter(["two"]))
    shutil.copy(next(out.glob(".manifest-*")), out / "manifest.json")
    assert append(iter(["two"])) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "tokenizer", "eos_id"),
    [
        ("untyped-plain", "untyped", None),
        ("gemma-eos-given", "gemma", 2),
        ("config-eos-given", "config", 3),
    ],
)
def test_a_right_corpus_stays_finished_after_its_tokenizer_was_corrected(
    out, name, tokenizer, eos_id
):
    released = FROZEN / "tokenizers-v1"
    shutil.copytree(released / "corpora" / name, out)
    before = json.loads((out / "manifest.json").read_text())["tasks"]
    for appending in (False, True):
        options = {"eos_id": eos_id, "bos": False, "append": appending}
        ts.prepare(released / "plain.txt", out, released / tokenizer, **options)
        assert json.loads((out / "manifest.json").read_text())["tasks"] == before


def test_only_the_input_that_held_invalid_unicode_is_warned_of(append):
    with pytest.warns(UserWarning, match="invalid Unicode"):
        append(iter(["\ud800"]))
    assert append(iter(["clean"])) == ["\ufffd", "clean"]


@pytest.mark.parametrize("shard_size", [9, 1000])
def test_objects_that_were_uploaded_again_are_not_added_again(append, out, tmp_path, shard_size):
    (tmp_path / "in").mkdir()
    expected = []
    for day in range(1, 4):
        expected += [f"{day}{number}" for number in range(4)]
        write_jsonl(tmp_path / f"in/{day}.jsonl", expected[-4:])
        for path in (tmp_path / "in").iterdir():
            os.utime(path, (day, day))
        assert append(f"local://{tmp_path}/in", shard_size=shard_size) == expected
    assert len(list(out.glob("*.bin"))) == len(ts.open(out).files)


@pytest.mark.slow
def test_hub_files_are_known_by_content_and_not_by_commit(append, hub, out):
    options = {"storage_options": hub.options}
    assert append(f"{URL}/data", **options) == ["one", "two"]
    commit(hub, {"README.md": b"second"})
    before, downloads = snapshot(out, hidden=False), len(hub.log)
    assert append(f"{URL}/data", **options) == ["one", "two"]
    ts.prepare(f"{URL}/data", out, "bytes", **options)
    assert (snapshot(out, hidden=False), len(hub.log)) == (before, downloads)
    commit(hub, {"data/0.jsonl": b'{"text": "new"}\n', "data/b.jsonl": b'{"text": "TWO"}\n'})
    assert append(f"{URL}/data", **options) == ["one", "two", "new", "TWO"]


@pytest.mark.parametrize("appending", [False, True])
def test_a_released_corpus_of_hub_files_is_finished_and_outlives_commits(
    append, hub, out, appending
):
    shutil.copytree(FROZEN / "corpus-v1-hub", out)
    ts.prepare(f"{URL}/data", out, "bytes", append=appending, storage_options=hub.options)
    assert len(hub.log) == 0
    commit(hub, {"data/0.jsonl": b'{"text": "new"}\n'})
    assert append(f"{URL}/data", storage_options=hub.options) == ["one", "two", "new"]


@pytest.mark.parametrize("added", [{}, {"data/c.jsonl": b'{"text": "three"}\n'}])
def test_a_released_corpus_does_not_double_after_a_commit(append, hub, out, added):
    shutil.copytree(FROZEN / "corpus-v1-hub", out)
    commit(hub, {"README.md": b"second", **added})
    for _ in range(2):
        found = append(f"{URL}/data", storage_options=hub.options)
        assert found == ["one", "two", "three"][: 2 + len(added)]


def test_a_hub_repository_is_refused_as_the_output_before_any_input_is_read(hub):
    texts = iter(["one"])
    with pytest.raises(ts.DataError, match=r"cannot be the output.*hf upload"):
        ts.prepare(texts, f"{URL}/corpus", "bytes", storage_options=hub.options)
    assert list(texts) == ["one"]


def test_the_appends_that_made_a_released_corpus_add_nothing_to_it(out, tmp_path, capsys):
    released = shutil.copytree(FROZEN / "corpus-v1-appended", out)
    documents = documents_of(ts.open(FROZEN / "corpus-v1-appended"))
    tasks = json.loads((released / "manifest.json").read_text())["tasks"]
    assert documents_of(append_everything(tmp_path, out)) == documents and len(documents) == 19
    assert json.loads((released / "manifest.json").read_text())["tasks"] == tasks
    # The release hashed the last call's filter at random, so only that call tokenises again.
    assert capsys.readouterr().err.count("passed over") == 1


def test_a_finished_corpus_is_served_where_locks_are_not_supported(out, tmp_path, monkeypatch):
    inputs = write_jsonl(tmp_path / "a.jsonl", ["one"])
    ts.prepare([inputs, iter(["two"])], out, "bytes")
    before = snapshot(out)

    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(fcntl, "fcntl", unsupported)
    for append in (False, True):
        corpus = ts.prepare([inputs, iter(["two"])], out, "bytes", append=append)
        assert texts_of(corpus) == ["one", "two"]
    with pytest.raises(ts.DataError, match=r"cannot be written to.*lock"):
        ts.prepare(inputs, out, "bytes", eos=False)
    assert snapshot(out) == before
    with pytest.raises(OSError, match="lock"):
        ts.prepare(inputs, tmp_path / "new", "bytes")


def test_a_list_of_inputs_that_is_not_text_is_refused_despite_its_checksum(tmp_path):
    ts.prepare(iter(["one"]), tmp_path, "bytes")
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / manifest["inputs"]["path"]).write_bytes(b"\xff")
    manifest["inputs"]["sha256"] = hashlib.sha256(b"\xff").hexdigest()
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ts.DataError, match=r"\.sha256: is not a list of hashes"):
        ts.prepare(iter(["two"]), tmp_path, "bytes", append=True)
