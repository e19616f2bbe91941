"""The cache, the lock, crashes and rebuilds."""

import errno
import functools
import gc
import json
import multiprocessing.connection
import os
import pickle
import shutil
import signal
import struct
import sys
import time
from contextlib import ExitStack, redirect_stderr
from types import SimpleNamespace

import pytest

import torchshards as ts
from torchshards.storage import atomic
from torchshards.text.encoder import Encoder
from torchshards.text.prepare import digests, folder
from torchshards.text.prepare.folder import folder_at

from support import (
    no_warnings_shown,
    run_python,
    sample_texts,
    snapshot,
    texts_of,
    wait_until,
    write_jsonl,
)

TEXTS = sample_texts(30)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def encoded(monkeypatch):
    """How many documents each bundle that was tokenised in this process held."""
    sizes, encode = [], Encoder.encode

    def spy(*arguments):
        result = encode(*arguments)
        sizes.append(len(result[0]))
        return result

    monkeypatch.setattr(Encoder, "encode", spy)
    return sizes


def prepare(*arguments, **options):
    return ts.prepare(*arguments, **{"tokenizer": "bytes", "workers": 1} | options)


def stamps(path):
    return {file.name: file.stat().st_mtime_ns for file in path.glob("[!.]*")}


def test_the_same_content_is_not_tokenised_again_wherever_it_lies(source, out, encoded, tmp_path):
    prepare(source, out)
    before = stamps(out)
    assert texts_of(prepare(source.rename(tmp_path / "moved.jsonl"), out)) == TEXTS
    assert stamps(out) == before and encoded == [30]
    for _ in range(2):
        prepare(iter(TEXTS), out)
    assert encoded == [30, 30]


def test_a_settled_file_is_not_even_read_again_until_it_changes(source, out, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NANOSECONDS", 0)
    time.sleep(0.02)
    prepare(source, out)
    with monkeypatch.context() as patched:
        patched.setattr(digests, "hash_sections", None)
        prepare(source, out)
    status = source.stat()
    source.write_text(source.read_text().replace("Text", "Next"))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert texts_of(prepare(source, out)) == [text.replace("Text", "Next") for text in TEXTS]


class Shifted:
    vocab_size, eos_id = 300, 0

    def __init__(self, shift):
        self.shift, self.words = shift, {"a", "b", "c"}

    def encode(self, text):
        return [len(text) % 100 + self.shift]


def test_a_changed_tokenizer_option_or_callback_rebuilds_and_an_equal_one_does_not(
    source, out, encoded
):
    def longer_than(length):
        return lambda text: len(text) > length

    def defined(body):
        namespace = {"__name__": "__main__"}
        exec(f"def helper(text): return {body}\ndef keep(text): return helper(text)", namespace)
        namespace["keep"].__module__ = namespace["helper"].__module__ = __name__
        return namespace["keep"]

    variants = [
        dict,
        lambda: {"eos": False},
        lambda: {"eos_id": 5},
        lambda: {"tokenizer": Shifted(1)},
        lambda: {"tokenizer": Shifted(2)},
        lambda: {"filter": longer_than(20)},
        lambda: {"filter": longer_than(21)},
        lambda: {"filter": defined("'a' in text")},
        lambda: {"filter": defined("'e' in text")},
    ]
    for builds, options in enumerate(variants, 1):
        prepare(source, out, **options())
        prepare(source, out, **options())
        assert len(encoded) == builds


def test_an_input_that_changes_while_it_is_read_is_refused(source, out):
    with pytest.raises(ts.DataError, match="changed while"):
        prepare(source, out, filter=lambda text, path=str(source): os.utime(path, (1, 1)) is None)


def test_a_rebuild_leaves_readers_and_the_users_files_alone(source, out):
    old = prepare(source, out, shard_size=200)
    saved, old_files = pickle.dumps(old), old.files
    mine = [out / "notes.txt", out / "shard-00000-000-0123456789abcdef.uint16.bin"]
    for path in mine:
        path.write_text("mine")
    write_jsonl(source, ["other"])
    assert texts_of(prepare(source, out)) == ["other"]
    assert texts_of(old) == texts_of(pickle.loads(saved)) == TEXTS  # mapped only now
    del old
    gc.collect()
    prepare(source, out)
    assert not any(path.exists() for path in old_files)
    assert all(path.read_text() == "mine" for path in mine)


def test_a_failed_rebuild_keeps_the_old_corpus(source, out):
    prepare(source, out)
    source.write_text("{broken")
    with pytest.raises(ts.DataError):
        prepare(source, out)
    assert texts_of(ts.open(out)) == TEXTS


def test_someone_elses_manifest_is_not_overwritten(source, out):
    out.mkdir()
    (out / "manifest.json").write_text('{"name": "mine"}')
    with pytest.raises(ts.DataError, match="not written by torchshards"):
        prepare(source, out)
    assert snapshot(out) == {"manifest.json": b'{"name": "mine"}'}


def test_lost_files_are_made_again_and_force_repairs_damaged_ones(source, out):
    corpus = prepare(source, out)
    whole = snapshot(out, hidden=False)
    for name in whole:
        (out / name).unlink()
        prepare(source, out)
        assert snapshot(out, hidden=False) == whole
    corpus.files[0].write_bytes(bytes(2 * corpus.num_tokens))
    assert texts_of(prepare(source, out, force=True)) == TEXTS


def test_a_read_only_copy_serves_the_same_call_and_refuses_another(
    source, out, tmp_path, monkeypatch
):
    prepare(source, out)
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    before = snapshot(copy)

    def refuse(self):  # root ignores permissions
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(folder.Folder, "create", refuse)
    assert texts_of(prepare(source, copy)) == TEXTS
    with pytest.raises(ts.DataError, match="cannot be written to"):
        prepare(source, copy, eos=False)
    assert snapshot(copy) == before


def test_appending_adds_only_what_is_new(source, out, tmp_path, encoded):
    first = prepare(source, out, append=True).files
    (tmp_path / "b.txt").write_text("more")
    source.rename(tmp_path / "c.jsonl")
    for inputs in (
        tmp_path / "b.txt",
        tmp_path / "b.txt",
        [tmp_path / "c.jsonl", tmp_path / "b.txt"],
    ):
        corpus = prepare(inputs, out, append=True)
        assert texts_of(corpus) == [*TEXTS, "more"] and corpus.files[:1] == first
    assert encoded == [30, 1]
    with pytest.raises(ts.DataError, match="another tokenizer"):
        prepare(iter(["x"]), out, tokenizer=Shifted(1), append=True)


def test_a_full_disk_at_any_write_leaves_nothing_that_opens_and_loses_no_shard(
    source, tmp_path, monkeypatch
):
    prepare(source, tmp_path / "whole", shard_size=1000)
    whole, write = snapshot(tmp_path / "whole", hidden=False), atomic.PendingFile.write
    for allowed in range(100):
        out, writes = tmp_path / str(allowed), iter(range(allowed))

        def write_until_full(self, data, writes=writes):
            if next(writes, None) is None:
                write(self, data[: len(data) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
            write(self, data)

        with monkeypatch.context() as patched:
            patched.setattr(atomic.PendingFile, "write", write_until_full)
            try:
                prepare(source, out, shard_size=1000)
                break
            except OSError as error:
                assert "finished shards are kept" in str(error)
        with pytest.raises(ts.DataError, match="has not finished"):
            ts.open(out)
        assert not list(out.rglob("*.tmp"))
        prepare(source, out, shard_size=1000)
        assert snapshot(out, hidden=False) == whole
    assert 10 < allowed < 99


def forked(function, *arguments):
    """It starts much sooner than a new Python."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def exit_code_of(process):
    # This pipe closes only once its workers have gone too.
    assert multiprocessing.connection.wait([process.sentinel], timeout=60)
    process.join()
    return process.exitcode


def prepare_until_killed(source, out, renames):
    allowed, replace = iter(range(renames)), os.replace

    def replace_or_die(*paths):
        if next(allowed, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    os.replace = replace_or_die
    prepare(source, out, shard_size=900_000, workers=2)


@pytest.mark.slow
def test_kill_9_before_any_rename_leaves_nothing_that_opens_and_keeps_finished_shards(
    tmp_path, encoded
):
    source = write_jsonl(tmp_path / "a.jsonl", [f"{number:999}" for number in range(3500)])
    prepare(source, tmp_path / "whole", shard_size=900_000)
    whole, redone = snapshot(tmp_path / "whole", hidden=False), []
    for renames in range(100):
        out = tmp_path / str(renames)
        exit_code = exit_code_of(forked(prepare_until_killed, source, out, renames))
        if exit_code != -signal.SIGKILL:
            break
        with pytest.raises(ts.DataError):
            ts.open(out)
        encoded.clear()
        prepare(source, out, shard_size=900_000)
        redone.append(sum(encoded))
        assert snapshot(out, hidden=False) == whole and not list(out.rglob("*.tmp"))
    assert exit_code == 0
    assert redone == sorted(redone, reverse=True) and len(set(redone)) >= 4 and redone[-1] == 0


def prepare_as_a_rank(source, out, log, report):
    def keep(text):
        with log.open("a") as file:
            file.write("+")
        while not log.with_suffix(".go").exists():
            time.sleep(0.01)
        return True

    with report.open("w", buffering=1) as file, redirect_stderr(file):
        print(ts.prepare(source, out, "bytes", filter=keep).fingerprint, file=file)


@pytest.mark.slow
def test_of_eight_ranks_one_builds_and_a_dead_holder_blocks_nobody(source, out, tmp_path):
    log, reports = tmp_path / "log", [tmp_path / f"rank-{number}" for number in range(8)]
    with ExitStack() as stack:

        def start(report):
            report.touch()
            process = forked(prepare_as_a_rank, source, out, log, report)
            stack.callback(process.kill)
            return process

        holder = start(tmp_path / "holder")
        wait_until(log.exists)
        ranks = list(map(start, reports))
        wait_until(lambda: all("waiting for another process" in r.read_text() for r in reports))
        holder.kill()
        holder.join()
        log.with_suffix(".go").touch()
        assert list(map(exit_code_of, ranks)) == [0] * 8
    assert {report.read_text().split()[-1] for report in reports} == {ts.open(out).fingerprint}
    assert len(log.read_text()) == 1 + len(TEXTS)


def test_a_worker_that_dies_is_reported(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", ["x" * 1000] * 2000)
    with pytest.raises(RuntimeError, match="process died"):
        prepare(source, out, workers=2, filter=lambda text: os._exit(1))


ON_RAY = """
import os, pathlib, signal, sys
import ray, torchshards as ts
from torchshards.text.prepare import plan
plan._SMALLEST_TASK = 1
folder = pathlib.Path(sys.argv[1])
def keep(text):
    if text.startswith("Text 200:") and (folder / "armed").exists():
        (folder / "armed").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return "42" not in text
def prepare(name, source, **options):
    inputs = [folder / source, iter(["a feed"])]
    return ts.prepare(inputs, folder / name, "bytes", shard_size=1000, filter=keep, **options)
prepare("local", "a.jsonl")
(folder / "armed").touch()
ray.init(address="local", num_cpus=2, include_dashboard=False,
         _node_ip_address="127.0.0.1", object_store_memory=10**8)
prepare("ray", "a.jsonl", engine="ray")
for engine in ("local", "ray"):
    ts.prepare(folder / "pairs.jsonl", folder / f"{engine}-pairs", "bytes", shard_size=1000,
               prompt_field="prompt", keep=["meta.line"], engine=engine)
try:
    prepare("bad", "bad.jsonl", engine="ray")
except ts.DataError as error:
    print(error)
"""


@pytest.mark.slow
def test_ray_with_a_killed_worker_writes_the_same_bytes(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", sample_texts(400))
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{')
    lines = range(1, 300)
    pairs = [{"prompt": "Say", "text": "it" * (n % 7), "meta": {"line": n}} for n in lines]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    # Ray asks cloud metadata servers who hosts it, even with usage stats off, unless this says.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    # Outside cluster mode it binds to the loopback address, and looks for no other.
    variables = {"HOME": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    output = run_python(ON_RAY, tmp_path, env=os.environ | variables)
    assert not (tmp_path / "armed").exists()
    assert snapshot(tmp_path / "ray", hidden=False) == snapshot(tmp_path / "local", hidden=False)
    assert f"{tmp_path}/bad.jsonl, line 2: is not valid JSON" in output
    on_ray, local = tmp_path / "ray-pairs", tmp_path / "local-pairs"
    assert snapshot(on_ray, hidden=False) == snapshot(local, hidden=False)
    for name in ("meta.line", "input_record"):
        assert ts.open(on_ray).column(name).to_pylist() == [n for n in lines if n % 7]


def test_without_a_ray_cluster_this_machine_does_the_work(source, out, monkeypatch):
    def find_nothing(address):
        raise ConnectionError("Could not find any running Ray instance")

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=bool, init=find_nothing))
    with pytest.warns(UserWarning, match="no Ray cluster"):
        assert texts_of(prepare(source, out, engine="ray")) == TEXTS


# The first release saved this progress when it was stopped after its first shard.
RELEASED_PROGRESS = {
    "key": "510c19355be19feaec280a0f242cbb11",
    "shards": [
        {
            "num_tokens": 8,
            "num_documents": 2,
            "tokens": {
                "path": "shard-00000-000-4a71c341cb87c815.uint16.bin",
                "sha256": "4a71c341cb87c81550acce3af3f174a5c24cab79f8fa958d0289c2f1388841ca",
            },
            "ends": {
                "path": "shard-00000-000-9e54f85a3a0cf726.ends",
                "sha256": "9e54f85a3a0cf72632f4099451c1b64049fd4a1c6f7e36825a199677252f54f7",
            },
        }
    ],
    "summary": {},
    "bundle": 0,
    "documents": 2,
}


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_first_releases_progress_is_resumed_unless_it_is_damaged(tmp_path, out, is_damaged):
    source = tmp_path / "a.jsonl"
    source.write_text("".join(f'{{"text": "{text}"}}\n' for text in ["one", "", "two", "six"]))
    (out / ".torchshards/tasks").mkdir(parents=True)
    progress = RELEASED_PROGRESS | ({"documents": "2"} if is_damaged else {})
    (out / f".torchshards/tasks/{progress['key']}.json").write_text(json.dumps(progress))
    tokens, ends = (out / progress["shards"][0][kind]["path"] for kind in ("tokens", "ends"))
    tokens.write_bytes(struct.pack("<8H", *b"one", 256, *b"two", 256))
    ends.write_bytes(struct.pack("<2Q", 4, 8))
    os.utime(tokens, (0, 0))
    corpus = prepare(source, out, shard_size=8)
    assert (texts_of(corpus), corpus.summary["skipped_empty"]) == (["one", "two", "six"], 1)
    was_written_again = tokens.stat().st_mtime > 0
    assert was_written_again == is_damaged


def test_progress_with_a_changed_count_is_not_resumed(tmp_path):
    (folder := folder_at(tmp_path)).create()
    progress = RELEASED_PROGRESS
    folder.save_progress(progress)
    assert folder.load_progress(progress["key"]) == progress
    path = tmp_path / f".torchshards/tasks/{progress['key']}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"documents": 3}))
    assert folder.load_progress(progress["key"]) is None


def test_a_script_that_prepares_and_appends_can_run_again(source, out, encoded):
    for _ in range(3):
        with no_warnings_shown():
            prepare(source, out)
        corpus = prepare(map(str, range(9000)), out, append=True, max_documents=2)
        assert texts_of(corpus) == [*TEXTS, "0", "1"]
    assert len(encoded) == 2
    with pytest.warns(UserWarning, match="also holds what was appended"):
        prepare(source, out)
    assert texts_of(prepare(source, out, force=True)) == TEXTS


def test_append_takes_what_a_limit_left_out_and_other_fields_of_the_same_file(out, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(f'{{"text": "{name}", "title": "T"}}')
    prepare(tmp_path / "*.jsonl", out, max_documents=1)
    with pytest.warns(UserWarning, match="already holds the start"):
        prepare(tmp_path / "b.jsonl", out, append=True)
    assert texts_of(prepare(tmp_path / "b.jsonl", out, append=True, text_field="title")) == [
        "a",
        "b",
        "T",
    ]


def test_edits_behind_a_cache_or_a_local_import_rebuild(
    source, out, tmp_path, monkeypatch, encoded
):
    monkeypatch.syspath_prepend(tmp_path)

    def imports_its_rule(text):
        import own_rule

        return own_rule.KEEP

    for number in (1, 2):
        (tmp_path / "own_rule.py").write_text(f"KEEP = {number}")
        prepare(source, out, filter=imports_its_rule)
    for number in (1, 1, 2):
        prepare(source, out, filter=functools.cache(lambda text, keep=number: keep))
    assert len(encoded) == 4
