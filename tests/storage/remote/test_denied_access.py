"""What is there but cannot be read is an error, and is never taken for missing."""

import io
import shutil

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import torchshards as ts
from torchshards.storage.unpacked_sizes import arrow_batches

from support import DATA, texts_of, write_jsonl, write_tokens
from support.foreign import write_megatron
from support.stand_ins import s3_error

DENIED = s3_error(403, "AccessDenied", "Access Denied")
EXPIRED = s3_error(400, "ExpiredToken", "The provided token has expired.")


def write_three_folders(root):
    for number, name in enumerate("abc"):
        (root / name).mkdir(parents=True)
        write_jsonl(root / name / "text.jsonl", [f"{name} {n}" for n in range(100)])
        write_tokens(root / name / "ids.bin", [number + 300] * 100)


@pytest.mark.parametrize("answer", [DENIED, EXPIRED], ids=["denied", "expired"])
def test_a_subfolder_that_s3_will_not_list_leaves_the_old_corpus(flaky_s3, tmp_path, answer):
    write_three_folders(flaky_s3.bucket / "in")
    options = {"storage_options": flaky_s3.options}
    whole = ts.prepare("s3://bucket/in", tmp_path / "out", "bytes", workers=1, **options)
    assert whole.num_documents == ts.open("s3://bucket/in/*/*.bin", **options).num_tokens == 300

    flaky_s3.list_fault = lambda prefix: prefix == "in/b/" and answer
    refusal = r"s3://bucket/in/b: cannot be listed \((AccessDenied|ExpiredToken)"
    for inputs in ("in", "in/*", "in/*/text.jsonl", "in/**/*.jsonl"):
        with pytest.raises(ts.DataError, match=refusal):
            ts.prepare(f"s3://bucket/{inputs}", tmp_path / "out", "bytes", workers=1, **options)
    for pattern in ("in/*/*.bin", "in/**/*.bin", "in/*"):
        with pytest.raises(ts.DataError, match=refusal):
            ts.open(f"s3://bucket/{pattern}", **options)
    assert ts.open(tmp_path / "out").fingerprint == whole.fingerprint
    assert ts.open("s3://bucket/in/[ac]/*.bin", **options).num_tokens == 200


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_linked_folder_that_gives_no_page_fails_the_glob(http, status):
    write_three_folders(http.root)
    (http.root / "empty").mkdir()
    assert ts.open(f"{http.url}/*/*.bin").num_tokens == 300
    http.fault = lambda path: status if path == "/b/" else None
    with pytest.raises(ts.DataError, match=r"/b: .*list"):
        ts.open(f"{http.url}/*/*.bin")


def test_an_index_that_is_listed_but_denied_is_not_left_out(http, flaky_s3):
    for root in (http.root, flaky_s3.bucket):
        write_megatron(root / "a", np.arange(70_000, 70_100, dtype="i4"), np.array([60, 40]))
    http.fault = lambda path: 403 if path.endswith(".idx") else None
    flaky_s3.fault = lambda path: DENIED if path.endswith(".idx") else None
    for url, options in ((http.url, None), ("s3://bucket", flaky_s3.options)):
        with pytest.raises(ts.DataError, match=r"a\.idx: cannot be read"):
            ts.open(f"{url}/a.bin", storage_options=options)


def test_credentials_that_expire_between_a_file_and_its_index_are_an_error(http):
    write_megatron(http.root / "a", np.arange(70_000, 70_100, dtype="i4"), np.array([60, 40]))
    http.fault = lambda path: None if path == "/a.bin" else EXPIRED
    with pytest.raises(ts.DataError, match="credentials have expired"):
        ts.open(f"{http.url}/a.bin")


def test_a_bucket_that_may_not_be_listed_still_opens_by_its_manifest(flaky_s3):
    folder = shutil.copytree(DATA / "frozen/corpus-v1", flaky_s3.bucket / "corpus")
    flaky_s3.fault = lambda path: None if (flaky_s3.root / path[1:]).is_file() else DENIED
    corpus = ts.open("s3://bucket/corpus", storage_options=flaky_s3.options)
    assert texts_of(corpus) == texts_of(ts.open(folder))


def test_an_empty_object_with_a_folders_name_does_not_hide_the_folder(flaky_s3):
    write_three_folders(flaky_s3.bucket)
    (flaky_s3.bucket / "b/.marked").touch()
    assert ts.open("s3://bucket/*/*.bin", storage_options=flaky_s3.options).num_tokens == 300


def test_a_token_that_the_hub_stops_taking_is_not_an_empty_folder(hub):
    write_three_folders(hub.root)
    hub.fault = lambda path: (401, {"X-Error-Code": "RepoNotFound"}) if path[-2:] == "/b" else None
    with pytest.raises(ts.DataError, match=r"(?s)/b: cannot be listed.*401"):
        ts.open("hf://datasets/owner/data/*/*.bin", storage_options=hub.options)


class LikeGcsfs(MemoryFileSystem):
    """gcsfs raises a plain OSError for a 403, with this wording."""

    protocol, forbidden = "likegcsfs", ""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("likegcsfs://"))

    def _check(self, path):
        if path == self.forbidden:
            raise OSError(f"Forbidden: b/bucket/o\nThe caller has no access to {path}.")

    def ls(self, path, **options):
        self._check(path)
        return super().ls(path, **options)

    def cat_file(self, path, **options):
        self._check(path)
        return super().cat_file(path, **options)


@pytest.mark.parametrize("forbidden", ["b", "b/ids.bin"])
def test_a_403_from_gcsfs_is_refused_at_once(tmp_path, monkeypatch, pauses, forbidden):
    fsspec.register_implementation("likegcsfs", LikeGcsfs, clobber=True)
    for name in "ab":
        LikeGcsfs().pipe(f"/{tmp_path.name}/{name}/ids.bin", b"\1\2" * 100)
    monkeypatch.setattr(LikeGcsfs, "forbidden", f"/{tmp_path.name}/{forbidden}")
    with pytest.raises(ts.DataError, match=rf"(?s){forbidden}: .*Forbidden.*credentials"):
        ts.open(f"likegcsfs://{tmp_path.name}/*/*.bin")
    assert not pauses


def test_a_mask_that_the_server_will_not_show_is_warned_of(http):
    np.save(http.root / "input_ids.npy", np.arange(300, 310))
    http.fault = lambda name: None if name == "/input_ids.npy" else 403
    with pytest.warns(UserWarning, match="no loss mask could be seen"):
        ts.open(f"{http.url}/input_ids.npy")


def test_a_failed_read_of_an_arrow_header_is_not_called_damage():
    class Unreadable(io.BytesIO):
        def size(self):
            return 100

        def read(self, count):
            raise ts.DataError("the server answered 403")

    with pytest.raises(ts.DataError, match="403"):
        list(arrow_batches(Unreadable()))
