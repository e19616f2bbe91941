"""Which files of a folder or a glob are data, for open, prepare and stream alike."""

import errno
import glob
import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import torchshards as ts
from torchshards.storage import paths
from torchshards.text.read.inputs import resolve
from torchshards.text.read.options import TextOptions

from support import texts_of, write_jsonl, write_tokens
from support.foreign import FIXTURES, write_megatron

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    """Each file holds its own name: as a record, as text, or as its length in one token."""
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".jsonl":
            write_jsonl(path, [str(path)])
        elif path.suffix in (".bin", ".npy"):
            write_tokens(path, [len(path.name)])
        else:
            path.write_text(str(path))


def chosen(inputs):
    return [os.path.relpath(path) for path in resolve(inputs, TextOptions()).entries]


def prepare(inputs):
    return ts.prepare(inputs, "out", "bytes", workers=1)


def stream(inputs):
    return ts.stream(inputs, "bytes", 4)


@pytest.mark.parametrize("read", [prepare, stream])
@pytest.mark.parametrize(
    "names",
    [
        [f"{split}-00000-of-00001.jsonl" for split in ("train", "validation", "test")],
        ["train/00.jsonl", "train/01.jsonl", "val.jsonl"],
        ["wiki.train.txt", "wiki.valid.txt"],
    ],
)
def test_a_folder_of_splits_is_refused_and_a_glob_of_them_is_warned_of(read, names):
    write(*(f"data/{name}" for name in names))
    with pytest.raises(ts.DataError, match=r"training and held-out data \(.*train"):
        read("data")
    for pattern in ("data/*", Path("data").rglob("*.*")):
        with pytest.warns(UserWarning, match="held-out"):
            assert len(chosen(pattern)) == len(names)
    assert all("train" in name for name in chosen("data/*train*"))
    assert len(chosen([f"data/{name}" for name in names])) == len(names)


@pytest.mark.parametrize(
    "names", [("web.jsonl", "test.jsonl"), ("Training Day.txt", "The Acid Test.txt")]
)
def test_a_held_out_name_among_plain_ones_or_in_a_title_is_only_suspicious(names):
    write(*(f"data/{name}" for name in names))
    with pytest.warns(UserWarning, match="held-out"):
        assert len(chosen("data")) == 2


def test_the_titles_of_pages_are_not_splits():
    write(*(f"docs/{name}.md" for name in ("train", "how-to-test", "dev/a", "b", "c", "d", "e")))
    assert len(chosen("docs")) == 7


@pytest.mark.slow
def test_a_saved_dataset_is_the_files_in_its_state():
    import datasets

    texts = list("abcdef")
    for shards in (3, 2):  # the first three files stay behind
        datasets.Dataset.from_dict({"text": texts}).save_to_disk("saved", num_shards=shards)
    loaded = datasets.load_from_disk("saved")
    loaded.map(lambda row: {"n": len(row["text"])})
    loaded.shuffle(seed=0)
    assert len(glob.glob("saved/cache-*.arrow")) == 2
    assert texts_of(prepare("saved")) == texts
    assert (
        bytes(np.concatenate(list(ts.stream("saved", "bytes", 2, shuffle_buffer=0)))[::2].tolist())
        == b"abcdef"
    )
    with pytest.warns(UserWarning, match="two sets of shards"):
        assert len(chosen("saved/*")) == 5
    with pytest.warns(UserWarning, match="cache that the datasets library made"):
        chosen(glob.glob("saved/cache-*") + glob.glob("saved/*2.arrow"))
    assert len(chosen("saved/cache-*")) == 2
    os.remove("saved/data-00001-of-00002.arrow")
    with pytest.raises(ts.DataError, match=r"00001-of-00002\.arrow: is listed in state\.json"):
        chosen("saved")


def test_a_glob_of_saved_tokens_leaves_out_caches_and_side_files():
    folder = shutil.copytree(next((FIXTURES / "hf_list_int32").glob("*/state.json")).parent, "d")
    expected = ts.open(folder).tokens()
    shutil.copy(glob.glob("d/*.arrow")[0], "d/cache-0123456789abcdef.arrow")
    assert ts.open("d/*.arrow").tokens().equal(expected) and ts.open("d/*").tokens().equal(expected)


def test_a_readme_is_data_only_among_other_prose():
    write("data/README.md", "data/a.jsonl", "docs/README.md", "docs/b.md")
    assert chosen("data/*") == ["data/a.jsonl"] and len(chosen("docs/*")) == 2
    assert chosen("data/README*") == ["data/README.md"]


def test_a_corpus_of_readmes_or_licences_is_data():
    write(*(f"{name}.{ending}" for name in ("code", "readme") for ending in ("bin", "jsonl")))
    write("parts/code/a.bin", "parts/license/a.bin")
    assert len(ts.open("*.bin").files) == len(ts.open(".").files) == len(chosen("*.jsonl")) == 2
    assert len(ts.open("parts/*").files) == 2


@pytest.mark.parametrize(("read", "ending"), [(chosen, "jsonl"), (ts.open, "bin")])
def test_names_that_only_resemble_a_split_are_ordinary(read, ending):
    write(*(f"{name}.{ending}" for name in ("web", "contest", "latest", "dev-docs", "medieval")))
    read(".")
    for held_out in ("dev", "dev_data", "web-dev-00"):
        write(name := f"{held_out}.{ending}")
        with pytest.warns(UserWarning, match="held-out"):
            read(f"*.{ending}")
        os.remove(name)
    write(f"train-docs.{ending}")
    with pytest.warns(UserWarning, match=r"held-out data \(dev-docs"):
        read(f"*.{ending}")


def test_megatron_prefixes_that_differ_by_a_number_are_ordinary():
    for start, prefix in enumerate(["wiki", "wiki_2023", "wiki_2024"]):
        write_megatron(f"{prefix}_text_document", np.arange(100, dtype="u2") + start, [100])
    assert ts.open(".").num_documents == 3


def test_a_merge_of_any_name_is_warned_of():
    tokens = np.random.default_rng(0).integers(1, 50257, 900)
    for name, part in (("books", tokens[:400]), ("web", tokens[400:]), ("all", tokens[::-1])):
        write_tokens(f"{name}.bin", part)
    ts.open(".")
    write_tokens("all.bin", tokens)
    with pytest.warns(UserWarning, match=r"all\.bin: looks like the merge of books"):
        ts.open(".")


@pytest.mark.parametrize(
    "names",
    [
        ("a.bin", "a - Copy.bin"),
        ("a.bin", "a.bin.1"),
        ("a.bin", "a_backup.bin"),
        ("0_unshuffled.ds", "0_doc_shuffled.ds"),
        tuple(f"train-00000-of-00001-{digit * 16}.bin" for digit in "ab"),
    ],
)
def test_a_second_copy_or_upload_is_warned_of(names):
    for name in (*names, "b (1).bin", "b (2).bin"):
        write_tokens(name, [5, 6])
    ts.open("b*")
    with pytest.warns(UserWarning, match="may be read twice"):
        ts.open(names, dtype="uint16")


def test_megatrons_partitions_are_not_read_beside_their_merge():
    tokens = np.random.default_rng(0).integers(1, 50257, 2000).astype("u2")
    write_megatron("P_text_document", tokens, [10] * 200)
    for number, part in enumerate(np.split(tokens, 2)):
        write_megatron(f"P_{number}_text_document", part, [10] * 100)
    with pytest.raises(ts.DataError, match="merge of P_0_text_document"):
        ts.open(".")
    for chosen_by_hand in ("*.bin", sorted(glob.glob("*.idx"))):
        with pytest.warns(UserWarning, match="read twice"):
            ts.open(chosen_by_hand)
    assert ts.open("P_text_document").num_documents == ts.open("P_[01]_*").num_documents == 200


def test_partitions_of_text_are_not_read_beside_the_whole():
    texts = [f"{number} " * 40 for number in range(6)]
    write_jsonl(Path("c.jsonl"), texts)
    for number in range(2):
        write_jsonl(Path(f"c_{number}.jsonl"), texts[number::2])
    with pytest.raises(ts.DataError, match="read twice"):
        chosen(".")


def test_numbered_files_beside_an_unnumbered_one_are_ordinary():
    for name, tokens in (("a", [1, 2]), ("a_1", [3]), ("a_2", [4])):
        write_tokens(f"{name}.bin", tokens)
    assert ts.open(".").tokens().tolist() == [1, 2, 3, 4]


def test_copies_under_another_name_are_warned_of():
    write("packed/a.jsonl", "linked/a.jsonl")
    Path("packed/a.jsonl.gz").write_bytes(gzip.compress(Path("packed/a.jsonl").read_bytes()))
    os.symlink("a.jsonl", "linked/latest.jsonl")
    for folder, message in (("packed", "only in their endings"), ("linked", "one file under two")):
        with pytest.warns(UserWarning, match=message):
            chosen(folder)


@pytest.mark.parametrize("opened", ["sft", "sft/*.npy"])
def test_olmos_label_masks_are_not_tokens(opened):
    os.mkdir("sft")
    write_tokens("sft/token_ids_part_0000.npy", range(1000, 1400))
    (np.arange(400) % 200 >= 80).tofile("sft/labels_mask_part_0000.npy")
    Path("sft/token_ids_part_0000.csv.gz").write_bytes(gzip.compress(b"0,200\n200,400\n"))
    assert ts.open(opened).tokens().tolist() == list(range(1000, 1400))


@pytest.mark.parametrize(
    ("tokens", "companion"),
    [
        ("train.bin", "train_mask.bin"),
        ("input_ids.npy", "labels.npy"),
        ("tokens.bin", "offsets.bin"),
        ("X_text_document.bin", "X_label_document.bin"),
    ],
)
def test_other_arrays_beside_tokens_are_left_out(tokens, companion):
    write(tokens, companion)
    with pytest.warns(UserWarning, match=companion):
        assert [file.name for file in ts.open(".").files] == [tokens]
    with pytest.warns(UserWarning, match=f"{companion}: is read as tokens"):
        assert ts.open([tokens, companion]).num_tokens == 2


def test_tokens_about_masks_are_tokens():
    write("face_mask.bin", "news.bin")
    assert ts.open(".").num_tokens == 2


def test_what_training_with_megatron_leaves_is_passed_over():
    write_megatron("P", np.arange(1, 10, dtype="u2"), [4, 5])
    write("P_train_indexmap_5ns_8sl_1s_doc_idx.npy", "P/cache/GPTDataset_indices/a.txt")
    assert ts.open(".").num_documents == ts.open("P").num_documents == 2


@pytest.mark.parametrize(("read", "ending"), [(chosen, "jsonl"), (ts.open, "bin")])
def test_an_unfinished_download_is_warned_of(read, ending):
    write(f"a.{ending}", f"b.{ending}.part")
    with pytest.warns(UserWarning, match="unfinished download"):
        read(".")


def test_a_gap_among_shards_and_an_empty_file_are_warned_of():
    write(*(f"part-0000{number}-of-00009.jsonl" for number in (0, 1)), "a.bin")
    assert len(chosen(".")) == 2
    write("part-00003-of-00009.jsonl")
    with pytest.warns(UserWarning, match=r"00001-of-00009\.jsonl: the shard after it is missing"):
        chosen(".")
    assert len(chosen("*.jsonl")) == 3
    Path("b.bin").touch()
    with pytest.warns(UserWarning, match="has 0 bytes"):
        ts.open("*.bin")


def test_overlapping_paths_and_a_second_download_are_warned_of():
    write("a.bin", "b.bin")
    assert ts.open(["a.bin", "a.bin"]).num_tokens == 2
    with pytest.warns(UserWarning, match="more than one of the paths"):
        ts.open(["a.bin", "*.bin"])
    shutil.copy("a.bin", "a (1).bin")
    with pytest.warns(UserWarning, match=r"copy of a\.bin"):
        ts.open(".")


def test_an_empty_path_is_not_the_working_folder():
    write("a.jsonl")
    with pytest.raises(ts.DataError, match="empty path"):
        prepare("")


def failing(monkeypatch, function, name, code):
    """Tests may run as root, which file modes do not stop."""
    real = getattr(os, function)

    def fail(path, *arguments, **options):
        if os.path.basename(path) == name:
            raise OSError(code, os.strerror(code), str(path))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, function, fail)


@pytest.mark.parametrize("code", [errno.EACCES, errno.ESTALE])
@pytest.mark.parametrize(
    ("read", "inputs"),
    [
        *((prepare, inputs) for inputs in ("data", "data/*/*.jsonl", "data/**/*.jsonl")),
        (stream, "data/*/*.jsonl"),
        (ts.open, "data/*/*.bin"),
        (ts.open, "data/**/*.bin"),
    ],
)
def test_a_folder_that_cannot_be_listed_is_an_error(monkeypatch, read, inputs, code):
    write(*(f"data/{part}/x.{ending}" for part in "abc" for ending in ("jsonl", "bin")))
    failing(monkeypatch, "scandir", "b", code)
    with pytest.raises(ts.DataError, match="data/b: cannot be listed"):
        read(inputs)
    assert not os.path.exists("out")


def test_lost_and_found_is_no_obstacle(monkeypatch):
    write("data/a/x.bin", "data/lost+found/x")
    failing(monkeypatch, "scandir", "lost+found", errno.EACCES)
    assert ts.open("data/**/*.bin").num_tokens == 1


@pytest.mark.parametrize("side", ["x.idx", "x.bin.json", "x.meta.json", "manifest.json"])
def test_a_side_file_that_cannot_be_read_is_not_taken_to_be_missing(monkeypatch, side):
    write("x.bin")
    os.symlink("gone", side)
    with pytest.raises(ts.DataError, match=f"{side}: .* link to gone"):
        ts.open("x.bin")
    os.remove(side)
    failing(monkeypatch, "stat", side, errno.EIO)
    with pytest.raises(ts.DataError, match=f"{side}: cannot be read"):
        ts.open("x.bin")


@pytest.mark.parametrize("inputs", ["data", "data/*/x.jsonl", "data/**/*.jsonl"])
def test_a_link_to_an_unmounted_folder_is_an_error(inputs):
    write("data/a/x.jsonl")
    os.symlink("/unmounted/b", "data/b")
    with pytest.raises(ts.DataError, match=r"data/b: .* link to /unmounted/b"):
        chosen(inputs)


def test_a_loop_of_links_gives_each_file_once():
    write("data/a/x.bin")
    os.symlink("..", "data/a/up")
    assert ts.open("data/**/*.bin").num_tokens == 1


@pytest.mark.parametrize(
    "pattern",
    [
        *("*", "**", "**/", "*/", "**/*.bin", "*/**/x*", ".*", "a/.h/*", "[ab]/?.bin", "l/**"),
        *("*/../*.bin", "a[[]1]/*", "*/x.bin", "**/**/x.bin", "missing/*", "x.bin/*"),
    ],
)
def test_globs_match_what_the_standard_library_matches(pattern):
    write("x.bin", ".x.bin", "a/x.bin", "a/.h/x.bin", "a/c/x.txt", "b/y.bin", "a[1]/x.bin")
    os.symlink("a", "l")
    expected = {Path(path).absolute() for path in glob.glob(pattern, recursive=True)}
    assert set(paths.matches(pattern)) - {Path.cwd()} == expected


def test_a_dataset_is_named_by_its_configuration_its_split_or_both(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    splits, languages = ("train", "test"), ("en", "de")
    write(*(f"hub/{language}/{split}.jsonl" for language in languages for split in splits))
    configs = [
        {"config_name": language, "default": language == "en", "data_dir": language}
        for language in languages
    ]
    Path("hub/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    expected = {":de": "de/train", ":test": "en/test", ":de:test": "de/test"}
    for words, name in expected.items():
        assert texts_of(prepare(f"dataset:{Path.cwd()}/hub{words}")) == [f"hub/{name}.jsonl"]
    with pytest.raises(ValueError, match="fr"):
        prepare(f"dataset:{Path.cwd()}/hub:fr")
