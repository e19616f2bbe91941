"""Files that are not tokenizers, or cannot be read, are refused by name."""

import hashlib
import json
import shutil

import pytest

import torchshards as ts

from support import DATA, run_python
from support.tokenizer_files import added, bpe, hub_file, write_ranks, write_tokenizer

FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n"
CONTENTS = {
    "Git LFS pointer": POINTER,
    "HTML page": "<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "error message in JSON": '{"error":"Invalid username or password."}',
    "error message, not": "Entry not found",
    "is empty": "",
    "is not (a tokenizer.json|valid JSON)": '{"model": {"vocab": {"a"',
}


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(tmp_path / "t", bpe("a"), [added(1, "</s>")])


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("cause", CONTENTS)
def test_a_failed_download_is_named(folder, name, cause):
    (folder / name).write_text(CONTENTS[cause])
    with pytest.raises(ts.DataError, match=f"{name}: .*{cause}"):
        ts.load_tokenizer(folder)


def test_a_pointer_is_named_as_a_rank_file_and_in_a_corpus(tmp_path):
    (tmp_path / "cl100k_base.tiktoken").write_text(POINTER)
    corpus = shutil.copytree(DATA / "frozen/corpus-v1-tiktoken", tmp_path / "corpus")
    next(corpus.glob("tokenizer-*")).write_text(POINTER)
    for given in (f"tiktoken:{tmp_path}/cl100k_base.tiktoken", corpus):
        with pytest.raises(ts.DataError, match="Git LFS pointer"):
            ts.load_tokenizer(given)


@pytest.mark.parametrize("name", FILES[1:])
@pytest.mark.parametrize("kind", ["dangling link", "loop of links", "folder"])
def test_a_config_that_cannot_be_read_is_not_taken_for_none(folder, name, kind):
    if kind == "folder":
        (folder / name).mkdir()
    else:
        (folder / name).symlink_to("gone" if kind == "dangling link" else name)
    with pytest.raises(ts.DataError, match=f"{name}: cannot be read"):
        ts.load_tokenizer(folder)


def test_a_dangling_link_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t5-small").symlink_to("unmounted")
    with pytest.raises(ts.DataError, match="t5-small: cannot be read"):
        ts.load_tokenizer("t5-small")


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token": 1},
        {"eos_token": ["</s>"]},
        {"added_tokens_decoder": {"x": {"content": "a"}}},
        {"added_tokens_decoder": {"1": "a"}},
    ],
)
def test_a_config_with_a_wrong_value_is_refused_by_key(folder, config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ts.DataError, match=f'"{next(iter(config))}" must'):
        ts.load_tokenizer(folder)


@pytest.mark.parametrize("number", [-1, 2**32, 1.5, "1"])
def test_an_id_that_is_none_is_refused(tmp_path, number):
    write_tokenizer(tmp_path, bpe("a") | {"vocab": {"a": number}})
    with pytest.raises(ts.DataError, match="ids must be integers"):
        ts.load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("google-t5/t5-small", "spiece.model"),
        ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"),
    ],
)
def test_a_sentencepiece_model_is_told_how(tmp_path, name, file):
    path = shutil.copy(hub_file(name, file), tmp_path / "tokenizer.model")
    with pytest.raises(ts.DataError, match=r"is a SentencePiece model.*SentencePieceProcessor"):
        ts.load_tokenizer(path)
    with pytest.raises(ts.DataError, match=r"holds no tokenizer\.json.*save_pretrained"):
        ts.load_tokenizer(tmp_path)


def test_a_published_rank_file_that_was_cut_short_is_questioned(tmp_path):
    path = write_ranks(tmp_path / "cl100k_base.tiktoken", [b"ab"])
    with pytest.warns(UserWarning, match="has 257 ranks, but the published cl100k_base has 100,25"):
        ts.load_tokenizer(path)
    path.write_bytes(path.read_bytes()[:-2])  # its last rank is now 25
    with pytest.raises(ts.DataError, match="ranks must be distinct"):
        ts.load_tokenizer(path)


def test_a_pattern_that_would_drop_text_is_refused_or_questioned(tmp_path):
    path = write_ranks(tmp_path / "own.tiktoken")
    for pattern, cause in [("cl100k", "neither one of"), ("(a", "not a regular expression")]:
        with pytest.raises(ts.DataError, match=cause):
            ts.load_tokenizer(path, pattern=pattern)
    with pytest.warns(UserWarning, match="does not match is dropped"):
        ts.load_tokenizer(path, pattern=r"\w+")


@pytest.mark.parametrize("pieces", [["00"], ["zz"] * 5, 3])
def test_a_compact_vocabulary_with_damaged_pieces_is_refused(tmp_path, pieces):
    saved = {"compact_to_gpt2": [-1, -2, -3, -4, 0], "pieces_hex": pieces}
    (tmp_path / "vocab.json").write_text(json.dumps(saved))
    with pytest.raises(ts.DataError, match='"pieces_hex" must'):
        ts.load_tokenizer(tmp_path / "vocab.json")


def test_files_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    causes = {}
    for name in FILES[:2]:
        huge, deep = (write_tokenizer(tmp_path / f"{i}-{name}", bpe("a")) for i in range(2))
        with (huge / name).open("wb") as file:
            file.write(b'{"model": ')
            file.truncate(8 << 30)
        (deep / name).write_bytes(b'{"model": ' + b"[" * 10**7)
        causes |= {huge: "at most 128 MiB", deep: "is not"}
    code = """
        import resource, sys
        import torchshards as ts
        load = ts.load_tokenizer
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        for path in sys.argv[1:]:
            try:
                load(path)
            except ts.DataError as error:
                print(error)
    """
    lines = run_python(code, *causes).splitlines()
    assert all(cause in line for cause, line in zip(causes.values(), lines, strict=True))


def test_a_post_processor_whose_token_is_no_string_is_refused(tmp_path):
    processor = {"type": "BertProcessing", "cls": [{}, 0], "sep": ["a", 0]}
    write_tokenizer(tmp_path, bpe("ab"), post_processor=processor)
    with pytest.raises(ts.DataError, match=r"tokenizer\.json: .*post-processor must be strings"):
        ts.load_tokenizer(tmp_path)


def test_a_pattern_that_matches_an_empty_string_is_refused(tmp_path):
    with pytest.raises(ts.DataError, match=r"a\.tiktoken: .*never matches an empty string"):
        ts.load_tokenizer(write_ranks(tmp_path / "a.tiktoken"), pattern=r"\d*")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranks": "\ud800 0"}, "is not a base64 token"),
        ({"pattern": "["}, "tiktoken cannot load it"),
        ({"pattern": "x*"}, "never matches an empty string"),
        ({"specials": {"<s>": -1}}, "specials.* must be an integer >= 0"),
    ],
)
def test_a_stored_encoding_with_wrong_values_is_refused(tmp_path, change, message):
    folder = shutil.copytree(DATA / "frozen/corpus-v1-tiktoken", tmp_path / "copy")
    manifest = json.loads((folder / "manifest.json").read_text())
    path = folder / (entry := manifest["tokenizer"]["file"])["path"]
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    entry["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ts.DataError, match=message):
        ts.load_tokenizer(folder).encode("text")


def test_text_that_a_tokenizer_has_no_token_for_is_a_data_error(tmp_path):
    write_tokenizer(tmp_path, {"type": "Unigram", "vocab": [["a", -1.0]], "unk_id": None})
    with pytest.raises(ts.DataError, match=r"tokenizer\.json: cannot encode a text"):
        ts.load_tokenizer(tmp_path).encode("b")


def test_a_file_at_which_the_library_panics_is_refused(tmp_path):
    write_tokenizer(tmp_path, bpe(["a", "b", "ab"], ["a b"], continuing_subword_prefix="##"))
    with pytest.raises(ts.DataError, match=r"tokenizer\.json: .*cannot load it"):
        ts.load_tokenizer(tmp_path).encode("ab")


def test_a_stray_huge_id_is_refused_before_a_table_of_all_ids_is_made(tmp_path):
    model = bpe(["a"]) | {"vocab": {"a": 0, "b": 2**24}}
    tokenizer = ts.load_tokenizer(write_tokenizer(tmp_path / "model", model))
    with pytest.raises(ts.DataError, match="past the limit of 16,777,216"):
        ts.from_tokens([[0, 0]]).find("a", tokenizer=tokenizer)
